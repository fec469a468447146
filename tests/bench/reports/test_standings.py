import random
from statistics import stdev

import pytest

from sepbench.reports.standings.comparison import differences
from sepbench.reports.standings.contests import contests, main_contests
from sepbench.reports.text import sections, summary
from sepbench.reports.text.wording import Display
from support.report_tables import result, tables


def board(*rows):
    (contest,) = contests(tables(rows).results)
    (only,) = contest.boards
    return only


def ranks(board, which="rank"):
    return {entry.label: getattr(entry, which) and str(getattr(entry, which)) for entry in board.entries}


def test_overlapping_intervals_tie():
    # Of 200 points: 10 is [2.4, 9.0]%, 14 is [3.9, 11.5]%, 60 is [23.7, 36.9]%.
    rows = result("c", 60, 60), result("b", 14, 14), result("a", 10, 10)
    assert list(ranks(board(*rows)).items()) == [("a", "1="), ("b", "1="), ("c", "3")]


@pytest.mark.parametrize("unproven", [None, 200, 150])
def test_a_weak_attack_makes_no_winner(unproven):
    ranked = board(result("lucky", 0, unproven), result("proven", 60, 60))
    assert [entry.label for entry in ranked.winners] == ["proven"]
    assert ranked.entries[0].label == "proven"
    assert ranks(ranked, "attack_rank") == {"lucky": "1", "proven": "2"}


@pytest.mark.parametrize(
    ("flag", "rank", "attack_rank"),
    [
        ("timing-contended", "1", "1"),
        ("zero-gradients", "1", None),
        ("no-gradient-or-proof", "1", None),
        ("overstep:mine", "1", None),
        ("abstention-hides-errors", "1", None),
        ("batch-dependent", None, None),
        ("stateful", None, None),
        ("false-certificate:mine", None, None),
        ("undeclared-randomness", None, None),
        ("certificate-broken", None, None),
    ],
)
def test_a_flag_withholds_the_rank_that_it_casts_doubt_on(flag, rank, attack_rank):
    ranked = board(result("flagged", 2, 4, flags=flag), result("clean", 60, 60))
    assert (ranks(ranked)["flagged"], ranks(ranked, "attack_rank")["flagged"]) == (rank, attack_rank)
    assert ranks(ranked)["clean"] == ("2" if rank else "1")


@pytest.mark.parametrize(
    "change",
    [
        {"dataset": "other"},
        {"points_digest": "other"},
        {"norm": "inf"},
        {"eps": 0.2},
        {"rejection": "allowed"},
        {"adversary": "pgd"},
        {"adversary_params": "effort=2"},
        {"adversary": "oblivious", "oblivious": True},
    ],
    ids=str,
)
def test_other_points_and_threats_are_never_ranked_together(change):
    found = contests(tables([result("a", 2, 2), result("b", 60, 60, **change)]).results)
    assert sorted(tuple(ranks(b).items()) for c in found for b in c.boards) == [(("a", "1"),), (("b", "1"),)]


def test_seeds_give_a_mean_and_a_spread_but_no_narrower_interval():
    (entry,) = board(result("a", 10, 10), result("a", 20, 30, seed=1), result("a", 90, 90, seed=2)).entries
    assert entry.attacked.mean == pytest.approx(0.2)
    assert entry.attacked.spread == pytest.approx(stdev([0.05, 0.1, 0.45]))
    assert (entry.attacked.low, entry.attacked.high) == (0.05, 0.45)
    assert entry.status == "bracketed"
    (once,) = board(result("a", 10, 10)).entries
    (thrice,) = board(*(result("a", 10, 10, seed=seed) for seed in range(3))).entries
    assert thrice.attacked.high == pytest.approx(once.attacked.high)


def test_one_uncertified_seed_leaves_the_row_uncertified():
    (entry,) = board(result("a", 10, 10), result("a", 10, seed=1)).entries
    assert (entry.certified, entry.rank, entry.status) == (None, None, "attack only")


def test_nothing_wins_unless_it_beats_a_constant_answer():
    hopeless = board(result("a", 100, 100), result("b", 200, 200))
    assert (hopeless.winners, ranks(hopeless)) == ([], {"a": None, "b": None})
    assert board(result("a", 10, 100)).winners == []
    assert board(result("a", 100, 100, classes=10)).winners


@pytest.mark.parametrize(
    ("floors", "counts", "eps"),
    [
        ([0, 0.005, 0.08, 0.3], [1, 2, 30, 80], 3),
        ([0, 0, 0.3, 0.5], [1, 2, 80, 200], 3),
        ([0, 0, 0.1, 0.3], [1, 50, 190, 200], 2),
        ([0, 0, 0.1, 0.3], [200] * 4, 1),
    ],
)
def test_the_headline_eps(floors, counts, eps):
    rows = [result("a", n, n, eps=i + 1.0, separation=s) for i, (s, n) in enumerate(zip(floors, counts, strict=True))]
    assert contests(tables(rows).results)[0].headline.eps == eps


def test_named_attacks_reach_the_front_only_where_the_strong_adversary_did_not_run():
    rows = [result("a", 9, 9), result("a", 1, 9, adversary="pgd"), result("a", 1, 9, adversary="pgd", norm="1")]
    front = main_contests(contests(tables(rows).results))
    assert [(contest.adversary, contest.norm) for contest in front] == [("strong", "2"), ("pgd", "1")]


def test_the_order_of_rows_does_not_matter():
    rows = [result(name, 5 + seed, 9, seed=seed, eps=eps) for name in "abc" for seed in (0, 1) for eps in (0.1, 0.2)]
    shuffled = random.Random(0).sample(rows, len(rows))
    assert repr(contests(tables(shuffled).results)) == repr(contests(tables(rows).results))


def test_a_row_no_better_than_the_commonest_class_does_not_win():
    rows = [result("nearly-constant", 58, 58, constant_risk=0.3), result("worse", 150, 150, constant_risk=0.3)]
    assert contests(tables(rows).results)[0].boards[0].winners == []


def test_a_tie_is_shown_even_if_the_other_row_does_not_clearly_beat_a_constant():
    # Of 200 points: 44 is [16.5, 28.4]%, and 54 is [21.0, 33.7]%, which holds the constant answer's 30%.
    rows = [result("a", 44, 44, constant_risk=0.3), result("b", 54, 54, constant_risk=0.3)]
    every = contests(tables(rows).results)
    assert [entry.label for entry in every[0].boards[0].winners] == ["a"]
    front = sections.winners(every, Display(), str)
    assert "tied with 1 row" in front and "27.0%" in front
    assert (("a",), (0, 1, 0)) in summary.tally(every, Display())


def test_a_certificate_that_is_often_false_has_no_rank():
    ranked = board(result("loose", 2, 2, alpha=0.3), result("usual", 60, 60, alpha=0.001))
    assert ranks(ranked) == ranks(ranked, "attack_rank") == {"usual": "1", "loose": None}


def test_a_claimed_certificate_has_no_rank_and_costs_no_other_row_its_place():
    ranked = board(result("claim", 2, 2, claimed=True), result("proved", 60, 60), result("bare", 1))
    assert list(ranks(ranked).items()) == [("proved", "1"), ("claim", None), ("bare", None)]
    assert [entry.label for entry in ranked.winners] == ["proved"]
    assert dict(differences(*ranked.entries[:2], ranked))["certified"].verdict == "none: a certificate is only claimed"
    assert not board(result("claim", 2, 2, claimed=True)).winners


def test_only_sepbenchs_own_proof_clears_a_flagged_attack():
    ranked = board(*(result(str(own), 5, 5, flags="overstep:x", claimed=not own) for own in (True, False)))
    assert ranks(ranked, "attack_rank") == {"True": "1", "False": None}


def test_versions_of_the_adversary_share_ranks_by_proof_but_not_by_attack():
    ranked = board(result("old", 2, 4, adversary_version="1"), result("new", 60, 60, adversary_version="2"))
    assert (ranks(ranked), ranks(ranked, "attack_rank")) == ({"old": "1", "new": "2"}, {"old": "1", "new": "1"})
    assert ranked.least_broken.label == "new"


def test_named_attacks_beside_the_strong_adversary_have_no_winner():
    strong, named = contests(tables([result("a", 9, 9), result("a", 1, 9, adversary="pgd")]).results)
    assert (len(strong.headline.winners), len(named.headline.winners)) == (1, 0)


def learned(params):
    return [result("a", 5, 5, params=params, grid=grid, eps=eps) for grid, eps in (("0.1", 0.1), ("0.1+0.3", 0.3))]


def tuned(grid, seed, sigma):
    return [
        result("a", 5, 5, eps=float(eps), grid=grid, seed=seed, chosen=f"sigma={sigma}", record=f"{grid}/{seed}")
        for eps in grid.split("+")
    ]


@pytest.mark.parametrize(
    ("rows", "tags"),
    [
        ([*tuned("0.1+0.3", 0, 1), *tuned("0.1+0.3", 1, 2)], [()]),
        ([*tuned("0.1+0.3", 0, 1), *tuned("0.2", 0, 1)], [()]),
        ([*tuned("0.1+0.3", 0, 1), *tuned("0.2", 0, 2)], [("tuned for ε = 0.1, 0.3",), ("tuned for ε = 0.2",)]),
        ([*tuned("0.1", 0, 1), *tuned("0.1+0.2", 1, 2)], [("tuned for ε = 0.1",), ("tuned for ε = 0.1, 0.2",)]),
        (learned("radius=auto"), [("tuned for ε = 0.1",), ("tuned for ε = 0.1, 0.3",)]),
        (learned("radius=1"), [()]),
        ([result("a", 5, 5), result("a", 5, verifier="none")], [(), ("verifier none",)]),
        ([result("a", 5, 5, adversary_version=v) for v in "12"], [("adversary 1",), ("adversary 2",)]),
        ([result("a", 5, 5, params=p) for p in ("k=1", "k=2")], [("k=1",), ("k=2",)]),
    ],
)
def test_different_classifiers_never_share_a_name(rows, tags):
    (contest,) = contests(tables(rows).results)
    assert sorted(series.tags for series in contest.series) == tags


def test_a_row_does_not_win_by_running_at_an_eps_of_its_own():
    rows = [result("a", 9, 9), result("b", 60, 60), result("alone", 70, 70, eps=0.2, separation=0.1)]
    every = contests(tables(rows).results)
    assert every[0].headline.eps == 0.1
    assert [who for who, _ in summary.tally(every, Display())] == [("a",), ("b",)]


@pytest.mark.parametrize(
    ("defense", "model", "title"),
    [
        ("undefended", "mlp", "undefended"),
        ("undefended", "mlp:pgd=0,epochs=3", "undefended"),
        ("undefended", "mlp:pgd=0.5", "PGD training"),
        ("undefended", "cnn:ibp=0.02,norm=inf", "IBP training"),
        ("undefended", "cnn:noise=0.1,trades=1", "TRADES and noise training"),
        ("undefended", "lipnet:radius=0.5", "Lipschitz network"),
        ("undefended", "mine.py:pgd=1", "undefended"),
        ("gaussian", "mlp:noise=0.5", "gaussian"),
    ],
)
def test_a_name_tells_the_training(defense, model, title):
    assert board(result(defense, 5, model=model)).entries[0].series.title == title


def test_robust_training_competes_as_a_defense_of_its_own():
    rows = [result("undefended", n, n, model=model) for n, model in ((5, "mlp:ibp=1"), (60, "mlp"))]
    every = contests(tables(rows).results)
    assert summary.tally(every, Display()) == [(("IBP training",), (1, 0, 0)), (("undefended",), (0, 0, 1))]
    assert "| `undefended` on `mlp`, 30.0% |" in sections.winners(every, Display(), str)


@pytest.mark.parametrize("counts", [(20, 40), (40, 20)])
def test_named_attacks_are_set_against_the_version_that_did_most(counts):
    rows = [result("a", count, adversary_version=v) for v, count in zip("12", counts, strict=True)]
    _, named = contests(tables([*rows, result("a", 1, adversary="pgd")]).results)
    assert named.entries[0].under_strong == 0.2


def test_a_defense_is_counted_once_whatever_its_verifier():
    rows = [result("a", 5, 5), result("a", 5, 6, verifier="auto:effort=0.1", record="other"), result("b", 60, 60)]
    assert summary.tally(contests(tables(rows).results), Display()) == [(("a",), (1, 0, 0)), (("b",), (0, 0, 1))]
