"""What a reader must be told is told in the terminal, Markdown, HTML and LaTeX alike."""

import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from sepbench.reports.run import run_report_files
from sepbench.reports.site import write_leaderboard
from sepbench.reports.text import notes
from sepbench.reports.text.terminal import print_table
from sepbench.reports.text.wording import Display
from sepbench.results import flags
from support.report_tables import job, result, tables

EVERYWHERE = {"separation": 0.0, "separation_all": 0.02, "n_all": 5000}
TABLES = tables(
    [
        result("boaster", 9, 9, claimed=True, **EVERYWHERE),
        result("honest", 50, 60, proof="crown", replayed=0.875, query_single_us=432.0, **EVERYWHERE),
        result("odd", 70, proof_note="the operator Gelu is not supported", **EVERYWHERE),
        result("noisy", 80, draws=256, flags="undeclared-randomness", **EVERYWHERE),
        result("liar", 200, flags="false-certificate", **EVERYWHERE),
        result("masked", 90, flags="no-gradient-or-proof", adversary_version="2", **EVERYWHERE),
        result("undefended", 95, model="mlp:pgd=1", **EVERYWHERE),
        result("honest", 50, verifier="none", **EVERYWHERE),
        result("honest", 20, 60, adversary="pgd", **EVERYWHERE),
        result("detector", 30, rejection="allowed", separation=0.035),
        result("wary", 10, threat="Age only increases.", units="years"),
    ],
    skipped=[job("liar", outcome="failed", reason="it lied")],
)


def formats(folder, display):
    write_leaderboard(TABLES, folder, plots=False, display=display)
    console = Console(file=io.StringIO())
    print_table(TABLES, console, accuracy=display.accuracy)
    files = {name: (folder / name).read_text() for name in ("datasets/data.md", "index.html", "leaderboard.tex")}
    texts = {"terminal": console.file.getvalue(), "run": run_report_files(TABLES)["README.md"].decode(), **files}
    return {name: " ".join(text.split()) for name, text in texts.items()}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    return folder, formats(folder, Display())


@pytest.mark.parametrize(
    "told",
    [
        "lower is better",
        "exact (claimed)",
        "so it has no rank and cannot win",
        "crown",
        "the operator Gelu is not supported",
        "mean errors over 256 fresh draws",
        "undeclared-randomness",
        "false-certificate",
        flags.MEANINGS["no-gradient-or-proof"],
        "PGD training",
        "v2, where most rows met",
        "verifier none",
        notes.NAMED_ATTACKS,
        "rejection allowed",
        "norm (the Euclidean distance). Units: years. Age only increases.",
        "87.5",  # The share that replayed.
        "432",  # The time of a single query.
        "A defense may reject a changed input here.",
        "95% intervals overlap",
        "12.5",  # The ratio of 25% to the floor of all data.
    ],
)
def test_it_is_told_in(site, told):
    assert [name for name, text in site[1].items() if told not in text.replace("\\%", "%")] == []


def test_a_claim_is_shown_on_the_front_page_and_does_not_win(site):
    front = (site[0] / "README.md").read_text()
    assert "| `honest` on `mlp` | 30.0% | 30.0 | `boaster` on `mlp`, 4.5% under attack, 4.5% claimed |" in front
    assert "| `boaster` (claimed) | 0 | 0 | 1 |" in front
    assert "| – | `boaster` |" in site[1]["datasets/data.md"] and "– boaster mlp" in site[1]["terminal"]
    assert set(re.findall(r"textbf{(.*?)}", site[1]["leaderboard.tex"])) == {"1", "30.0"}
    assert "detector" not in front.split("## With rejection allowed")[0]
    assert "Floor Ŝ(ε) = 3.5%" in site[1]["datasets/data.md"]


def test_accuracy_and_names_change_what_is_shown_and_nothing_else(site, tmp_path):
    texts = formats(tmp_path, Display(accuracy=True, names={"honest": "Ours"}))
    assert re.search(r"1 honest mlp 100\.0 75\.0 70\.0", texts["terminal"]) and "higher is better" in texts["terminal"]
    assert "| **1** | `Ours` | `mlp` | 100.0% | 75.0% <sub>68.4–80.8</sub> | 70.0%" in texts["datasets/data.md"]
    assert r"Ours & mlp & 100.0 & 75.0 & \textbf{70.0} & crown" in texts["leaderboard.tex"]
    assert (tmp_path / "results.csv").read_bytes() == (site[0] / "results.csv").read_bytes()


def test_the_manual_says_what_each_flag_costs():
    manual = (Path(__file__).parents[3] / "docs" / "leaderboard.md").read_text()
    rows = re.findall(r"^\| (`.*`) \|.*\| (by attack|both|neither) \|$", manual, re.MULTILINE)
    costs = dict.fromkeys(flags.MEANINGS, "by attack") | dict.fromkeys(flags.AGAINST_PROOF, "both")
    listed = {flag: cost for names, cost in rows for flag in re.findall("`([a-z-]+)", names)}
    assert listed == costs | dict.fromkeys(flags.HARMLESS, "neither")
