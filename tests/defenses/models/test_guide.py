"""Runs the examples of docs/your-model.md as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd

from support.command import sepbench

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
            outcome = sepbench(*arguments)
            assert outcome.code == 0, outcome

    rows = {path.parent.name: pd.read_csv(path).iloc[0] for path in tmp_path.glob("runs/*/results.csv")}
    assert rows.keys() == {"module", "export", "forest", "boosted", "rule"}
    assert all(row.risk <= 0.15 for row in rows.values())
    assert rows["module"].adv_risk == rows["export"].adv_risk <= rows["module"].adv_risk_certified
