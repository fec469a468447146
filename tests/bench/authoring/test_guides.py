"""Runs the examples of the guides, as a reader would type them."""

import re
import shlex
import subprocess
import sys

import pytest

import sepbench
from sepbench.authoring.checks import run_checks
from sepbench.reports.folders.csv_tables import read_tables
from support.manual import DOCS, blocks


def test_the_guides_commands_put_a_new_defense_beside_the_built_ins(tmp_path):
    for line in blocks("add-a-defense.md", "sh")[0].replace("\\\n", "").splitlines():
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
    assert set(read_tables(tmp_path / "runs" / "mine").results["defense"]) == {"my-defense", "undefended", "cube"}
    assert "`my-defense`" in (tmp_path / "runs" / "mine" / "README.md").read_text(encoding="utf-8")


PLUGINS = [b for page in ("add-a-defense.md", "plugins.md") for b in blocks(page, "python") if "@sepbench." in b]


@pytest.mark.parametrize("source", PLUGINS, ids=lambda source: re.search(r'@sepbench\.\w+\("(.*?)"', source)[1])
def test_each_plugin_in_the_guides_passes_its_checks(tmp_path, source):
    (tmp_path / "example.py").write_text(source, encoding="utf-8")
    results = list(run_checks(tmp_path / "example.py"))
    assert [result for result in results if result.outcome == "failed"] == []
    assert sum(result.outcome == "passed" for result in results) >= (5 if "sepbench.verifier" in source else 6)


def test_the_guides_certificate_closes_the_bracket(tmp_path):
    (tmp_path / "example.py").write_text(next(b for b in PLUGINS if "nearest-mean" in b), encoding="utf-8")
    registry = sepbench.Registry([tmp_path / "example.py"])
    row = sepbench.benchmark("gaussians", "nearest-mean", model="linear", eps=0.6, points=100, registry=registry).iloc[
        0
    ]
    assert (row.status, row.adv_risk > row.risk) == ("exact", True)


def test_the_reference_lists_every_check():
    page = (DOCS / "plugins.md").read_text(encoding="utf-8")
    names = {check.name for spec in ("cube", "strong", "iris", "mlp") for check in sepbench.conformance_checks(spec)}
    assert {name for name in names if f"`{name}`" not in page} == set()
