import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binomtest

from sepbench.reports.standings.contests import contests
from sepbench.reports.standings.curves import curve, leaders
from sepbench.reports.standings.outcomes import Losses
from sepbench.reports.standings.paired import holm, p_value
from sepbench.reports.standings.ranks import Rate, ranks
from support.report_tables import joined, losing, result, scored


def contest(*jobs):
    tables = joined(*jobs)
    return contests(tables.results, tables.points)[0]


def places(*jobs):
    return {entry.label: (str(entry.rank), str(entry.attack_rank)) for entry in contest(*jobs).boards[0].entries}


@pytest.mark.parametrize(("only_a", "only_b"), [(0, 0), (1, 0), (5, 0), (6, 0), (7, 7), (3, 12), (4800, 5000)])
def test_one_seed_gives_mcnemars_exact_test(only_a, only_b):
    a, b = (Losses(np.repeat(pattern, [only_a, only_b, 9, 9]), 1) for pattern in ([1, 0, 1, 0], [0, 1, 1, 0]))
    expected = binomtest(only_a, only_a + only_b).pvalue if only_a + only_b else 1
    assert p_value(a, b) == p_value(b, a) == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("seeds", [(3, 3), (2, 3), (1, 4)])
def test_several_seeds_match_every_flip_of_signs(seeds):
    rng = np.random.default_rng(0)
    a, b = (Losses(rng.integers(0, count + 1, 8), count) for count in seeds)
    gaps = [Fraction(int(x), a.seeds) - Fraction(int(y), b.seeds) for x, y in zip(a.counts, b.counts, strict=True)]
    totals = [abs(sum(flipped)) for flipped in itertools.product(*((gap, -gap) for gap in gaps))]
    assert p_value(a, b) == pytest.approx(np.mean([total >= abs(sum(gaps)) for total in totals]))


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_equally_good_rows_seldom_lose_first_place():
    rng, firsts = np.random.default_rng(0), []
    for _ in range(40):
        lost = (rng.random((12, 200)) < 0.3).astype(np.int64)
        firsts += [rank.place == 1 for rank in ranks([Rate(row.mean(), 0, 1, 0, Losses(row, 1)) for row in lost])]
    assert 0.95 <= np.mean(firsts) < 1


def test_shared_points_part_rows_whose_intervals_overlap():
    best = scored("a", losing(range(40)))
    assert places(best, scored("b", losing(range(48)))) == {"a": ("1", "1"), "b": ("2", "2")}
    assert places(best, scored("b", losing(range(100, 148))))["b"] == ("1=", "1=")
    assert places(best, ([result("b", 48, 48)], []))["b"] == ("1=", "1=")


def test_more_rows_ask_for_more_evidence():
    # Six points to none is p = 1/32: enough against one rival, and not against two.
    rows = scored("a", losing(range(40))), scored("b", losing(range(46)))
    assert places(*rows)["b"][0] == "2"
    assert places(*rows, scored("c", losing(range(1, 47))))["b"][0] == "1="


@pytest.mark.parametrize("change", [{"draws": 100}, {"adv_risk": 0.25}, {"adv_risk": 0.2001}, {"oblivious": True}])
def test_points_that_do_not_explain_a_rate_are_not_tested(change):
    (row,), points = scored("a", losing(range(40)))
    assert contest(([row], points)).entries[0].attacked.losses.counts.sum() == 40
    assert contest(([row | change], points)).entries[0].attacked.losses is None


def test_a_curve_holds_the_truth_between_the_grids_values():
    truth = np.linspace(0, 1, 201)[:-1]
    (by_eps,) = contest(
        scored("a", list(0.8 * truth + 1e-9 * (truth > 0)), list(1.25 * truth), radii=(0.2, 0.6))
    ).series.values()
    line = curve(by_eps)
    eps = np.array(line.eps)
    assert (eps[0], list(eps[line.measured])) == (0, [0.2, 0.6]) and (np.diff(eps) > 0).all()
    assert line.attacked == pytest.approx(eps / 1.25, abs=0.0051)
    assert line.proven == pytest.approx(eps / 0.8, abs=0.0051)


def test_a_band_claims_no_more_than_was_proved_between_the_grids_values():
    truth = (np.arange(200) + 0.5) / 200
    proved = np.select([truth > 0.6, truth > 0.2], [0.6, 0.2], 0) * (1 + 1e-9)
    (by_eps,) = contest(scored("a", list(proved), list(truth), radii=(0.2, 0.6))).series.values()
    line = curve(by_eps)
    assert line.attacked == pytest.approx(line.eps, abs=0.0051)
    assert line.proven[1:] == [0.2 if eps <= 0.2 else 0.6 for eps in line.eps[1:]]


def test_without_points_a_curve_has_the_grid_alone():
    (by_eps,) = contest(([result("a", 10, eps=0.1), result("a", 30, eps=0.3)], [])).series.values()
    line = curve(by_eps)
    assert (line.eps, line.attacked) == ([0.1, 0.3], [0.05, 0.15]) and all(map(math.isnan, line.proven))


def test_a_figure_has_every_row_of_a_few_and_the_newcomers_among_many():
    rows = [result(name, i, i, model=model) for i, name in enumerate("abcde") for model in ("mlp", "other")]
    assert len(leaders(contest((rows[:6], [])))) == 6
    shown = leaders(contest((rows, [])), {rows[-1]["record"]})
    assert [(series.label, series.model) for series in shown] == [("e", "other"), *((name, "mlp") for name in "abc")]
