"""Follows a page of the manual as a reader would."""

import re
import runpy
import shlex
import sys
from pathlib import Path

from support.command import sepbench

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def follow(page, folder, monkeypatch):
    """Run its `python` and `sh` blocks in order, in `folder`. A block that starts with `# NAME.py` is saved as that.

    Returns the names that the other Python blocks define, and the outcome of each sepbench command.
    """
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    names, outcomes = {}, []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL):
        if file := re.match(r"# (\w+)\.py\n", code):
            Path(f"{file[1]}.py").write_text(code, encoding="utf-8")
            monkeypatch.setitem(sys.modules, file[1], None)  # So that the module is forgotten afterwards.
            del sys.modules[file[1]]
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
                if program == "python":
                    runpy.run_path(*arguments)
                else:
                    outcomes.append(sepbench(*arguments))
                    assert outcomes[-1].code == 0, outcomes[-1]
    return names, outcomes
