"""Runs the examples of docs/your-model.md as they are written, but with a weaker adversary."""

import re
import runpy
import shlex
import sys
from pathlib import Path

from support.command import results, sepbench

GUIDE = (Path(__file__).parents[3] / "docs" / "your-model.md").read_text(encoding="utf-8")


def test_every_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "net", raising=False)
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", GUIDE, flags=re.DOTALL):
        Path(name).write_text(source, encoding="utf-8")
    for line in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, flags=re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            runpy.run_path(*arguments)
        else:
            outcome = sepbench(*arguments, "--attack", "strong:effort=0.05", "--jobs", 1)
            assert outcome.code == 0, outcome

    rows = results(tmp_path / "runs" / "mine")
    assert len(rows) == 4 and (rows.risk <= 0.15).all()
    assert list(rows.model[rows.adv_risk != rows.adv_risk_certified]) == ["net.py:function=rule"]
