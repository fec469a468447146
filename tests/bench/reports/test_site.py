import io
import re

import numpy as np
import pytest
from PIL import Image

from sepbench import InputError
from sepbench.reports.figures.planar import planar_plot
from sepbench.reports.figures.plots import paper_figure
from sepbench.reports.folders.csv_tables import read_tables
from sepbench.reports.run import write_run_report
from sepbench.reports.site import write_leaderboard
from sepbench.reports.standings.contests import contests
from sepbench.reports.text.latex import escape
from sepbench.reports.text.wording import Display
from sepbench.results.tables import Picture
from support.report_tables import hostile_tables, job, result, tables


def picture(record, witness_eps=0.1):
    """Class 0 below, class 1 above, and one witness."""
    labels = np.repeat([0, 1], 50).reshape(10, 10)
    x, witness = np.array([[0.5, 0.45], [0.2, 0.9]]), np.array([[0.5, 0.55]])
    return Picture(
        record, (0, 1, 0, 1), labels, labels, x, np.arange(2), np.array([0]), witness, np.array([witness_eps])
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    rows = [
        result(name, broken + seed, unproven, dataset="plane", dimension=2, seed=seed, eps=eps)
        for name, broken, unproven in (("a", 5, 9), ("b", 50, None))
        for seed in (0, 1)
        for eps in (0.1, 0.2)
    ]
    rows += [
        result("a", 7, 7, dataset="plane", dimension=2, points_digest="tail"),
        result("a", 3, dataset="only oblivious", adversary="oblivious", adversary_params="k=1", oblivious=True),
    ]
    attacks = [
        job("a", dataset="plane", attack="pgd", seed=seed, record=str(seed), seconds=0.1 + seed / 3, tried=3)
        for seed in (0, 1)
    ]
    skipped = [job("c", dataset="Plane", outcome="failed", reason="it crashed")]
    runs = [{"run": "r", "command": "sepbench run full", "version": "0.1.0", "hardware": "two cores"}]
    out = tmp_path_factory.mktemp("site")
    write_leaderboard(tables(rows, attacks, skipped, runs, [picture(rows[0]["record"])]), out)
    return out


def test_pages_regenerate_from_the_csv_byte_for_byte(site, tmp_path):
    write_leaderboard(read_tables(site), tmp_path, plots=False)
    assert contents(tmp_path) == {
        name: data for name, data in contents(site).items() if not name.startswith(("plots", "figures"))
    }


def test_every_link_leads_somewhere_and_every_file_is_linked(site):
    linked = {
        (page.parent / target).resolve()
        for page in site.rglob("*.md")
        for target in re.findall(r"\]\(([^#)]+)\)", page.read_text())
    }
    assert linked == {path for path in site.rglob("[!.]*") if path.is_file()}
    assert len(list(site.glob("datasets/*"))) == 3
    assert len(list(site.glob("plots/*.cells.png"))) == 1


def test_each_page_says_what_made_it(site):
    for page in site.rglob("*.md"):
        assert "| `sepbench run full` | 0.1.0 | two cores |" in page.read_text()


def test_claims_are_linked_if_they_are_there(tmp_path):
    (tmp_path / "claims").mkdir()
    (tmp_path / "claims" / "README.md").write_text("claims")
    for claims, linked in ((None, True), (False, False)):
        write_leaderboard(tables(), tmp_path, claims=claims)
        assert ("claims/README.md" in (tmp_path / "README.md").read_text()) == linked


def test_users_files_are_neither_deleted_nor_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        write_leaderboard(tables(), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    (tmp_path / "README.md").write_text("mine too")
    write_run_report(tables(), tmp_path / "run")
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / "run", tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="out: "):
            write_leaderboard(tables([result("a", 1)]), out)
    assert contents(tmp_path) == before


def test_hostile_names_make_tame_files(tmp_path):
    write_leaderboard(hostile_tables(), tmp_path / "deep" / "out", plots=False)
    write_leaderboard(hostile_tables(["_../$\\frac{$ 日本"]), tmp_path / "deep" / "out")
    assert all(re.fullmatch(r"deep/out/(datasets/|plots/|figures/)?\w[\w.-]*", name) for name in contents(tmp_path))


def test_latex_is_escaped(tmp_path):
    assert escape(r"a_b & 5% \x{~}") == r"a\_b \& 5\% \textbackslash{}x\{\textasciitilde{}\}"
    write_leaderboard(hostile_tables(), tmp_path, plots=False)
    source = (tmp_path / "leaderboard.tex").read_bytes().decode("ascii")
    bare = [re.sub(r"\\[&%$#_{}]", "", line) for line in source.splitlines() if not line.startswith("%")]
    assert all(line.count("{") == line.count("}") and line.count("$") % 2 == 0 for line in bare)
    assert not any(char in line for line in bare for char in "%#~^")
    for layout, body in re.findall(r"tabular}{(\w+)}(.*?)\\end{tabular", "\n".join(bare), re.DOTALL):
        spanned = [re.sub(r"multicolumn{(\d)}", lambda n: "&" * (int(n[1]) - 1), line) for line in body.splitlines()]
        assert {line.count("&") for line in spanned if "&" in line} == {len(layout) - 1}


def test_a_planar_plot_is_upright_and_shows_only_witnesses_within_eps():
    row = result("a", 1, 1, dimension=2)
    (contest,) = contests(tables([row]).results)
    within, beyond = (
        np.asarray(
            Image.open(
                io.BytesIO(planar_plot(contest, {row["record"]: picture(row["record"], eps)}, Display()))
            ).convert("RGB")
        )
        for eps in (0.1, 0.2)
    )
    assert (within.max(2) < 80).sum() > (beyond.max(2) < 80).sum()
    panel = beyond[:290].astype(int)
    blue, orange = (np.nonzero(sign * (panel[..., 2] - panel[..., 0]) > 40)[0].mean() for sign in (1, -1))
    assert orange < blue


def test_the_picture_of_cells_shows_one_base_model():
    rows = [result(name, 1, 1, dimension=2, model=model) for name in "abcd" for model in ("mlp", "mlp:pgd=1")]
    pictures = {row["record"]: picture(row["record"]) for row in rows}
    both, one = (planar_plot(contests(tables(own).results)[0], pictures, Display()) for own in (rows, rows[::2]))
    assert both == one


def test_figures_for_papers_are_vector_graphics(site):
    assert b"/FontFile2" in (site / "figures" / "only-oblivious.l2.pdf").read_bytes()
    drawing = (site / "figures" / "only-oblivious.l2.svg").read_text()
    assert "<image" not in drawing and "adversarial risk (%)" in drawing and "a on mlp" in drawing


def test_a_figure_marks_the_rows_that_a_reader_should_doubt():
    rows = [result("a", 5, 9, claimed=True), result("b", 5), result("c", 5, flags="no-gradient-or-proof")]
    (contest,) = contests(tables([*rows, result("d", 5, adversary_version="2")]).results)
    drawing = paper_figure(contest, Display())["svg"].decode()
    marked = re.findall(r">(\w) on mlp(.*?)<", drawing)
    assert dict(marked) == {"a": " (claimed)", "b": "", "c": " (flagged)", "d": " (adversary v2)"}
