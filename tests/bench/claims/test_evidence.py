import math

import numpy as np
import pytest
from scipy.stats import binomtest

from sepbench.claims.draws import cube_cut
from sepbench.claims.evidence import CONFIDENCE, pick, share, share_over_draws
from sepbench.claims.oblivious import CONSTANT, separation_probability


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_share_is_clopper_pearson(hits):
    estimate = share(hits, 50)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(binomtest(hits, 50).proportion_ci(CONFIDENCE)))


def test_intervals_cover_when_the_points_of_a_draw_are_dependent():
    rng = np.random.default_rng(0)
    tables = rng.random((300, 30, 200)) < rng.uniform(0.1, 0.5, (300, 30, 1))

    def misses(estimates):
        return sum(not estimate.low <= 0.3 <= estimate.high for estimate in estimates)

    assert misses(map(share_over_draws, tables)) <= 2
    assert misses(share(table.sum(), table.size) for table in tables) > 50


def test_draws_that_all_agree_still_leave_doubt():
    assert share_over_draws(np.zeros((10, 10))) == share(0, 100)


def test_no_check_passes_for_lack_of_measurements():
    with pytest.raises(LookupError):
        pick([], "a panel")


@pytest.mark.parametrize(
    ("d", "t", "value"), [(2, 0.3, 0.3197), (10, 0.2, 0.4062), (100, 0.05, 0.3304), (784, 0.02, 0.3615)]
)
def test_separation_formula_gives_the_reference_values_for_balls_of_radius_one(d, t, value):
    assert separation_probability(t / 2, d) == pytest.approx(value, abs=1e-4)


def test_the_constant_of_theorem_5_bounds_the_formula():
    for d in (2, 3, 10, 784, 10_000):
        for step in np.geomspace(1e-4, 1, 20):
            assert separation_probability(step / math.sqrt(d), d) <= CONSTANT * step


def test_cut_formula_by_brute_force():
    inside = np.random.default_rng(0).random((100_000, 4)) / 2  # A cube of diameter 1.
    assert (np.minimum(inside, 0.5 - inside).min(1) < 0.03).mean() == pytest.approx(cube_cut(0.03, 4), abs=0.005)
    assert cube_cut(0.3, 4) == 1
