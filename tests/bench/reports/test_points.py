"""The per-point results that a leaderboard keeps."""

import math

import numpy as np
import pytest

from sepbench import InputError
from sepbench.reports.folders.merging import open_folder
from sepbench.reports.folders.points import FILE, coarsened
from sepbench.reports.site import write_leaderboard
from sepbench.reports.standings.contests import contests
from support.report_tables import joined, scored

GRID = (4 / 255, 0.25)


@pytest.fixture(scope="module")
def exact():
    rng = np.random.default_rng(0)
    close = [eps * (1 + by) for eps in GRID for by in (-1e-3, -1e-7, 1e-7, 1e-3)]
    upper = np.array([0, 1e-30, 1234.5, math.inf, *close, *10 ** rng.uniform(-3, 1, 188)])
    lower = upper * np.where(np.arange(200) < 12, 1, rng.uniform(0.5, 1, 200))
    return joined(scored("a", list(lower), list(upper), radii=GRID))


def test_rounding_only_widens_a_bracket_and_twice_is_as_once(exact):
    before, after = exact.points, coarsened(exact.points, exact.results)
    assert (after.lower <= before.lower).all() and (before.upper <= after.upper).all()
    for end in ("lower", "upper"):
        assert after[end].to_numpy() == pytest.approx(before[end].to_numpy(), rel=0.01)
        assert sum(float(f"{value:.3g}") != value for value in after[end]) < 12
    assert coarsened(after, exact.results).equals(after)


def test_a_leaderboard_knows_the_same_lost_points_as_its_run(exact, tmp_path):
    write_leaderboard(exact, tmp_path, plots=False)
    read = open_folder(tmp_path).tables
    for eps, entry in zip(GRID, contests(read.results, read.points)[0].entries, strict=True):
        assert entry.attacked.losses.counts.tolist() == (exact.points.upper <= eps).tolist()
        assert entry.certified.losses.counts.tolist() == (exact.points.lower <= eps).tolist()
    whole = (tmp_path / FILE).read_bytes()
    for damaged in (whole[:200], whole[:50] + whole[80:], b"text"):
        (tmp_path / FILE).write_bytes(damaged)
        with pytest.raises(InputError, match=FILE):
            open_folder(tmp_path)
