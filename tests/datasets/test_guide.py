"""Runs the examples of docs/your-data.md, in order, in an empty folder."""

import re
import shlex
from pathlib import Path

from support.command import results, sepbench

GUIDE = Path(__file__).parents[2] / "docs" / "your-data.md"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
    names = {}
    for file, language, code in blocks:
        if file:
            Path(file).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, names)
        else:
            for command in code.splitlines():
                outcome = sepbench(*shlex.split(command)[1:])
                assert outcome.code == 0, (command, outcome.err)
    for name in ("blobs", "trees", "photos", "moons"):
        (row,) = results(tmp_path / "runs" / name).itertuples()
        assert row.risk < 0.3
        assert row.separation <= row.adv_risk <= row.adv_risk_certified
