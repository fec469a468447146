"""The reference pages say what the product does."""

import io
import re
from pathlib import Path

import pandas as pd
import pytest
import typer

from sepbench import Registry, public
from sepbench.cli.app import app
from sepbench.results.tables import COLUMNS
from sepbench.running.plan import Plan
from sepbench.suites.suite import load_suite
from support.manual import blocks

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_readmes_example_closes_its_bracket(capsys):
    exec(blocks("../README.md", "python")[0], {})
    rows = pd.read_csv(io.StringIO(capsys.readouterr().out), sep=r"\s+")
    assert list(rows.adv_risk) == list(rows.adv_risk_certified)
    assert 0 < rows.adv_risk[0] < rows.adv_risk[1] < 1


def test_the_example_suite_plans(tmp_path):
    (tmp_path / "suite.toml").write_text(blocks("commands.md", "toml")[0])
    plan = Plan(Registry())
    plan.add_suite(load_suite(str(tmp_path / "suite.toml")))
    assert len(plan.jobs) == 2 * (5 + 4)


def test_every_flag_and_column_is_documented():
    commands = (ROOT / "docs" / "commands.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"sepbench {name}" in commands
        assert all(flag in commands for each in command.params for flag in each.opts if flag.startswith("--"))
    formats = (ROOT / "docs" / "formats.md").read_text()
    for column in (*COLUMNS["results"], *COLUMNS["attacks"]):
        assert f"`{column}`" in formats or column.endswith(("_low", "_high"))


def test_every_public_name_is_documented():
    named = re.findall(r"`(\w+)[`(\[]", (ROOT / "docs" / "reference.md").read_text())
    assert set(public.__all__) - set(named) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def exists(name, anchor):
        target = page.parent / (name or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        return anchor in anchors if anchor else target.exists()

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


def test_the_headline_table_is_the_published_leaderboard():
    rows = pd.read_csv(ROOT / "leaderboard" / "results.csv").query("adversary == 'strong' and norm == 2")
    means = rows.groupby(["label", "dataset", "model", "eps"])[["adv_risk", "adv_risk_certified"]].mean()
    contests = [("gaussians", "brittle", 0.02), ("digits", "mlp", 0.5)]
    table = re.findall(r"^\| `([^`]+)` \|(.*)\|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert table
    for label, cells in table:
        for contest, cell in zip(contests, cells.split("|"), strict=True):
            bounds = means.loc[(label, *contest)].dropna() if (label, *contest) in means.index else []
            assert re.findall(r"[\d.]+", cell) == list(dict.fromkeys(f"{100 * bound:.1f}" for bound in bounds))
