"""`leaderboard`, `compare` and `show` on one real run, of a user's table and a user's images."""

import base64
import contextlib
import io
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binomtest

from support.browser import chromium
from support.command import rates, results, sepbench

PLUGIN = '''
import sepbench

@sepbench.defense("shifted")
def shifted(setting, *, by: float = 0.0):
    """Ask the base model about a shifted input."""
    return lambda x: setting.base(x + by)
'''
RUN = (
    "run --plugin mine.py --dataset flowers.csv:fixed=age --dataset bars.npz --model linear --defense undefended "
    "--defense shifted:by=0.4 --attack midpoints --eps 0.6 --eps 1.6 --points 40 --jobs 1 --out run"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    y = np.arange(140) % 2
    columns = {"petal": 2.0 * y + rng.normal(0, 0.3, 140), "age": np.ones(140), "label": np.array(["iris", "rose"])[y]}
    pd.DataFrame(columns).to_csv(folder / "flowers.csv", index=False)
    images = rng.uniform(0, 0.1, (140, 1, 4, 6))
    images[np.arange(140), 0, 3 * y] = 0.8
    np.savez(folder / "bars.npz", x=images, y=y)
    (folder / "mine.py").write_text(PLUGIN)
    with contextlib.chdir(folder):
        outcome = sepbench(*RUN.split())
        assert outcome.code == 0, outcome.err
        yield folder


@pytest.fixture
def board(home, monkeypatch):
    """`sepbench leaderboard` without its plots, which other tests draw."""
    monkeypatch.setattr("sepbench.reports.site._plots", lambda *_: ())
    return lambda *arguments: sepbench("leaderboard", *arguments)


def test_a_rows_command_reproduces_it_and_its_examples_are_on_the_page(home, board):
    assert board("run", "--out", "site").code == 0
    with chromium() as browser:
        page = browser.new_page()
        page.goto((home / "site" / "index.html").as_uri() + "#eps=1.6&search=shifted")
        for row in page.locator(".name").all():
            row.click()
        command = page.locator(".command").last.text_content()
        source = page.locator(".examples img").first.get_attribute("src")
        assert "petal: " in page.locator(".examples").last.inner_text()
    original = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
    assert original.shape == (4, 6) and sorted(original.min(1))[-1] == 255
    outcome = sepbench(*shlex.split(command)[1:])
    assert outcome.code == 0, outcome.err
    expected = rates(home / "run").query("label != 'undefended' and dataset != 'bars.npz'").reset_index(drop=True)
    pd.testing.assert_frame_equal(rates(home / "runs" / "row"), expected)


def test_a_leaderboard_merges_from_its_csv_files_as_from_the_records(home, board):
    assert board("run", "--out", "whole").code == board("run", "--only", "undefended", "--out", "old").code == 0
    assert board("run", "--only", "shifted", "--out", "new").code == 0
    outcome = board("old", "new", "--out", "old")
    assert re.search(r"undefended .*\n.*shifted:by=0.4", outcome.out) and not outcome.err
    for name in ("index.html", "leaderboard.tex", "README.md"):
        assert (home / "old" / name).read_text() == (home / "whole" / name).read_text()


@pytest.mark.parametrize(
    ("column", "value", "told"), [("points_digest", "x", "are not the 40"), ("eps", 9, "0.6, 1.6")]
)
def test_rows_that_meet_no_others_are_pointed_out(home, board, tmp_path, column, value, told):
    assert board("run", "--only", "shifted", "--out", tmp_path).code == 0
    results(tmp_path).query("eps == 0.6").assign(**{column: value}).to_csv(tmp_path / "results.csv", index=False)
    assert board("run", "--only", "undefended", "--out", "base").code == 0
    assert told in board("base", tmp_path, "--out", tmp_path / "both").err


def test_names_may_hold_equals_signs(home, board):
    assert board("run", "--out", "named", "--accuracy", "--name", "shifted:by=0.4=Ours, δ=0.4").code == 0
    assert r"Ours, $\delta$=0.4 & linear" in (home / "named" / "leaderboard.tex").read_text()


def test_compare_gives_mcnemars_test_and_the_classes(home):
    points = pd.read_csv(home / "run" / "points.csv").query("dataset != 'bars.npz'")
    a, b = (points.query("defense == @name").set_index("point") for name in ("undefended", "shifted"))
    lost_a, lost_b = a.upper <= 0.6, b.upper <= 0.6
    only_a, only_b = (lost_a & ~lost_b).sum(), (lost_b & ~lost_a).sum()
    out = sepbench("compare", "run", "undefended", "shifted", "--dataset", "flowers.csv:fixed=age", "--eps", "3/5").out
    (cells,) = re.findall(r"0.6 +adversarial risk +(.*)", out)
    assert only_a + only_b > 0 and cells.split()[2:4] == [str(only_a), str(only_b)]
    assert float(cells.split()[4].lstrip("<")) == pytest.approx(binomtest(only_a, only_a + only_b).pvalue, abs=1e-4)
    rose = re.search(r"rose +(.*)", out)[1].split()
    assert [rose[0], *rose[3:5]] == [
        str(a.y.sum()),
        *(f"{100 * lost[a.y == 1].mean():.1f}" for lost in (lost_a, lost_b)),
    ]


def test_show_lists_a_tables_changes_and_draws_images(home):
    outcome = sepbench("show", "run", "shifted", "--count", "2")
    table, found = pd.read_csv(home / "flowers.csv"), re.findall(r"Row (\d+), class (\w+), answer: (\w+)", outcome.out)
    assert len(found) == 2 and not re.search(r"^age ", outcome.out, re.MULTILINE)
    for (index, label, answer), before in zip(found, re.findall(r"petal +([-\d.]+) ", outcome.out), strict=True):
        assert table.label[int(index)] == label != answer
        assert table.petal[int(index)] == pytest.approx(float(before), abs=1e-4)
    (picture,) = (home / "run" / "examples").glob("*bars*.png")
    assert picture.name in outcome.out and Image.open(picture).width > 300
    assert "No adversarial example was found" in sepbench("show", "run", "undefended", "--eps", "0").out
    picture.write_text("mine")
    refused = sepbench("show", "run", "shifted")
    assert (refused.code, refused.out, picture.read_text()) == (2, "", "mine")
    picture.unlink()


@pytest.mark.parametrize(("flags", "eps"), [((), 1.6), (("--eps", "0.6"), 0.6), (("--eps", "1"), 1)])
def test_show_gives_one_example_for_each_point_broken_within_eps(home, flags, eps):
    points = pd.read_csv(home / "run" / "points.csv").query("dataset != 'bars.npz' and defense == 'shifted'")
    out = sepbench("show", "run", "shifted", "--dataset", "flowers.csv:fixed=age", "--count", 999, *flags).out
    assert sorted(map(int, re.findall(r"Row (\d+)", out))) == sorted(points["index"][points.upper <= eps])
    assert all(abs(float(a) - float(b)) <= eps + 1e-4 for a, b in re.findall(r"petal +([-\d.]+) +(\S+)\n", out))


def test_a_run_without_its_data_still_makes_a_leaderboard(home, board, tmp_path):
    shutil.move(home / "bars.npz", tmp_path)
    try:
        outcome = board("run", "--out", tmp_path / "site")
        assert (outcome.code, sepbench("show", "run").code) == (
            0,
            2,
        ) and "no adversarial examples of bars" in outcome.err
    finally:
        shutil.move(tmp_path / "bars.npz", home)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("compare run undefended shiftd", "Did you mean 'shifted"),
        ("compare run undefended undefended", "not two rows"),
        ("compare run undefended shifted --eps 9", "Choose from: 0.6, 1.6"),
        ("compare run undefended shifted --norm inf", "Choose from: 2"),
        ("compare nowhere a b", "holds no records"),
        ("show run --dataset bars", "Did you mean 'bars.npz'"),
        ("show .", "holds no records"),
        ("leaderboard run --out x --name nobody=N", "is not SPEC=NAME"),
        ("leaderboard run --out run", "is a run's folder"),
        ("leaderboard whole --only shifted --out whole", "would lose the rows"),
        ("run --beside run --defense undefended --eps 1 --out x", "fix this"),
        ("run --beside run --defense undefended --out x", "no such contest"),
    ],
)
def test_bad_input(home, arguments, told):
    outcome = sepbench(*arguments.split())
    assert outcome.code == 2 and told in outcome.err
