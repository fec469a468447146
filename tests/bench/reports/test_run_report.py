import io
import math
import re
import subprocess
import sys
from html import unescape

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from sepbench.reports.folders.totals import totals
from sepbench.reports.run import run_report_files, write_run_report
from sepbench.reports.standings.contests import contests
from sepbench.reports.standings.curves import curve
from sepbench.reports.text import wording
from sepbench.reports.text.terminal import print_table
from support.report_tables import HOSTILE, hostile_tables, job, joined, result, scored, tables


def page(tables):
    return run_report_files(tables)["README.md"].decode()


def printed(tables, **options):
    console = Console(file=io.StringIO(), color_system=None, **options)
    print_table(tables, console)
    return console.file.getvalue()


def step(attack, alone, seed, eps):
    counts = {"alone": alone, "together": 10, "sample": 32, "first": alone, "tried": 40, "queries": 4000}
    return job("a", attack=attack, seed=seed, eps=eps, record=f"job {seed}", seconds=0.2, **counts)


STEPS = [step(*found, seed, eps) for found in (("white-box", 10), ("pgd", 4)) for seed in (0, 1) for eps in (0.1, 0.2)]


def test_the_first_table_names_the_proven_winner_and_the_unproven_challenger():
    text = page(tables([result("lucky", 0), result("best", 40, 42), result("next", 80, 80)]))
    row = "| 0.1 | 1.0% | `best` on `mlp` | 21.0% | 20.0 | `next` on `mlp`, 40.0% | `lucky` on `mlp`, 0.0% under"
    assert row in text[: text.index("## data")]


def test_oblivious_rows_have_their_own_table():
    rows = [result("a", 50, 50), result("a", 3, adversary="oblivious", adversary_params="k=8", oblivious=True)]
    strong, oblivious = page(tables(rows)).split("### ℓ2, ")[1:]
    assert ("1.5%" in strong, "1.5%" in oblivious, "25.0%" in oblivious) == (False, True, False)


def test_named_attacks_stand_beside_the_strong_adversary_on_the_same_seeds():
    rows = [result("a", 50, 50), result("a", 90, 90, seed=1), result("a", 10, 50, adversary="pgd")]
    assert "| 5.0% <sub>2.4–9.0</sub> | 25.0% |" in page(tables(rows)).split("### ℓ2, pgd")[1]


def test_jobs_without_a_result_are_listed_with_their_reason():
    skipped = [job("b", outcome="failed", reason="it crashed", seed=seed) for seed in (0, 1)]
    text = page(tables(skipped=[*skipped, job("c", outcome="not applicable", reason="too many dimensions")]))
    assert "**2 jobs failed." in text
    assert "| 2 | it crashed |" in text
    assert "| 1 | too many dimensions |" in text


def test_the_breakdown_counts_a_jobs_cost_once():
    summed = totals(tables(attacks=STEPS).attacks)
    assert summed[["alone", "together", "queries"]].to_numpy().tolist() == [[40, 40, 8000], [16, 40, 8000]]
    assert totals(summed).equals(summed)
    text = page(tables([result("a", 10, 10)], STEPS))
    assert "| `a` | `mlp` | 40 | **40%** | 100% | 40% |" in text
    assert "| `pgd` | 16 | 100 | 5.00 |" in text


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text_in_markdown_and_in_the_terminal(name):
    def rendered(name):
        html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(page(hostile_tables([name])))
        html = re.sub("</?code>", "", html)
        return re.findall("<[^>]*>", html), unescape(re.sub("<[^>]*>", "", html))

    (tags, text), (tame_tags, tame_text) = rendered(name), rendered("TAME")
    assert tags == tame_tags
    assert text == tame_text.replace("TAME", name)
    assert printed(hostile_tables([name])).count(name) == 5


def test_control_characters_never_reach_the_terminal():
    assert "\x1b" not in printed(hostile_tables(["a\x1b[2Jb"]))


@pytest.mark.parametrize("width", [80, 100, 120])
def test_the_terminal_table_fits_and_cuts_no_number(width):
    rows = [result("ball-carving:scheme=A,project=8", 199, 200, model="mlp:noise=0.25", query_us=12345.0)]
    text = printed(tables([rows[0] | {"flags": "zero-gradients"}]), width=width, force_terminal=True)
    assert max(map(len, text.splitlines())) <= width
    assert re.search(r"0\.0 +99\.5 +100\.0 .* 99\.5 +12,345 +bracketed", text)
    assert "…" not in text
    assert "!1 zero-gradients: " in text


def test_a_piped_row_stays_on_one_line():
    name = "long" * 30
    assert re.search(rf"{name} +mlp +0\.0 +2\.5 +2\.5 .* exact", printed(tables([result(name, 5, 5)]), width=80))


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0.0%"), (1e-4, "<0.1%"), (0.9999, ">99.9%"), (1, "100.0%"), (math.nan, "–")]
)
def test_a_rate_is_never_rounded_to_none_or_all(share, text):
    assert wording.percent(share) == text


def test_a_run_does_not_load_matplotlib():
    code = "import sys, sepbench.reports.run, sepbench.reports.text.terminal; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_run_without_eps_draws_the_curve_out_to_its_farthest_error(tmp_path):
    distances = [(i + 0.5) / 100 for i in range(100)]
    found = joined(scored("a", [0.9 * d for d in distances], distances, radii=(0.25, 0.5), curve=True))
    line = curve(*contests(found.results, found.points)[0].series.values())
    assert line.eps[-1] == 0.995 and line.attacked == pytest.approx(line.eps, abs=0.01)
    assert line.proven == pytest.approx([min(1, eps / 0.9) for eps in line.eps], abs=0.011)
    write_run_report(found, tmp_path)
    page = (tmp_path / "README.md").read_text()
    assert "at least 0.45 and at most 0.5" in page and "(plots/data.l2.curve.png)" in page
    assert (tmp_path / "plots/data.l2.curve.png").read_bytes().startswith(b"\x89PNG")
    write_run_report(tables([result("a", 1)]), tmp_path)
    assert not list(tmp_path.glob("plots/*"))
