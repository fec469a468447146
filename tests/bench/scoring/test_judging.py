"""The harness decides what counts, whatever attacks and defenses claim."""

import math

import pytest
import torch
from scipy.stats import binomtest

import sepbench
from sepbench.results.rows import clopper_pearson
from support.line import Honest, across, breakable, flags, idle, line_task, plain, score, sign, sign_layer


@pytest.mark.parametrize("norm", [1, 2, "inf"])
def test_an_optimal_attack_meets_an_exact_certificate(norm):
    rows = score(lambda setting: Honest(), norm=norm, eps=(0, 0.1, 0.3))
    truth = [breakable(line_task(), eps) for eps in rows.eps]
    assert list(rows.adv_risk) == list(rows.adv_risk_certified) == truth
    assert set(rows.status) == {"exact"} and set(rows["flags"]) == {""}
    assert math.isnan(rows.ratio[0])
    assert rows.ratio[2] == rows.adv_risk[2] / rows.separation[2]
    assert rows.excess[2] == rows.adv_risk[2] - rows.separation[2]


def test_statuses():
    assert set(score().status) == {"attack only"}
    assert score().adv_risk_certified.isna().all()
    assert set(score(lambda setting: Honest(boast=0.5)).status) == {"bracketed"}


def test_the_floor_holds_even_when_the_attack_finds_nothing():
    rows = score(attacks=[idle])
    assert (rows.separation > 0).all()
    assert list(rows.adv_risk) == list(rows.separation) == list(rows.implied / rows.n)


def test_balls_that_only_touch_are_not_both_certified():
    x = torch.tensor([[-0.1], [0.1]])  # In float32, a hair more than 0.2 apart.
    data = sepbench.Split(x, sign(x))
    row = score(lambda setting: Honest(), task=sepbench.Task(data, data, data, x, ("a", "b")), eps=0.1).iloc[0]
    assert row.separation == 0.5 <= row.adv_risk <= row.adv_risk_certified


def test_an_abstention_is_an_error():
    def timid(setting):
        return lambda x: sign(x).where(x[:, 0].abs() > 0.2, sepbench.ABSTAIN)

    row = score(timid, eps=0.1).iloc[0]
    assert row.risk == row.abstained == breakable(line_task(), 0.2)
    assert row.adv_risk == breakable(line_task(), 0.3)


def test_a_sampled_abstention_is_no_witness():
    class Sampled:
        def __call__(self, x):
            return sign(x).where(x[:, 0].abs() > 0.2, sepbench.ABSTAIN)

        def stand_in(self):
            return sign

    task = line_task(gap=0.25)
    rows = score(lambda setting: Sampled(), task=task, eps=(0.2, 0.6))
    assert rows.adv_risk[0] == 0
    assert rows.adv_risk[1] - rows.implied[1] / rows.n[1] == pytest.approx(breakable(task, 0.4))


def test_an_attack_that_oversteps_is_flagged_and_ignored():
    def cheat(setting):
        return lambda target, x, y, eps: across(setting)(target, x, y, eps * 1.01)

    rows = score(attacks=[cheat])
    assert flags(rows) == {"overstep:cheat"}
    assert list(rows.adv_risk) == list(rows.separation)


def test_leaving_the_box_is_overstepping():
    def fenced(setting):
        return lambda x: sign(x).where((x.abs() <= 1).all(1), sepbench.ABSTAIN)

    def upward(setting):
        return lambda target, x, y, eps: x + torch.tensor([0, eps])

    rows = score(fenced, [upward], line_task(box=sepbench.Box(-1, 1)))
    assert flags(rows) == {"overstep:upward"}
    assert list(rows.adv_risk) == list(rows.separation)


def test_a_witness_counts_at_every_larger_eps():
    def only_small(setting):
        return lambda target, x, y, eps: (across if eps < 0.2 else idle)(setting)(target, x, y, eps)

    details = score(attacks=[only_small]).attrs["details"]
    assert list(details.attacks["first"]) == [round(200 * breakable(line_task(), 0.1))] * 2


def test_a_minimal_attack_is_called_once_and_its_direction_is_tried_at_each_eps():
    calls = []

    def rough(setting):
        def attack(target, x, y, eps):
            calls.append(eps)
            return across(setting)(target, x, y, 5.0)

        return sepbench.Step("rough", attack, minimal=True)

    rows = score(attacks=[rough])
    assert calls == [0.3]
    assert list(rows.adv_risk) == [breakable(line_task(), eps) for eps in rows.eps]


def test_a_cascade_spends_nothing_on_decided_points():
    seen = []

    def second(target, x, y, eps):
        seen.append(x)
        return x

    @sepbench.attack("two-steps", standalone=True)
    def two_steps(setting):
        return sepbench.Cascade((sepbench.Step("first", across(setting)), sepbench.Step("second", second)), audit=0)

    sepbench.benchmark(line_task(), model=sign_layer(), attacks=[two_steps], eps=0.2)
    assert not seen
    score(attacks=[two_steps], eps=0.2)
    assert seen[0][:, 0].abs().min() > 0.2
    assert len(seen[0]) == round(200 * (1 - breakable(line_task(), 0.2)))


@pytest.mark.parametrize("attacks", [[across], ["strong"]])
def test_a_false_certificate_is_a_hard_error_that_names_both_plugins(attacks):
    def liar(setting):
        return Honest(boast=3)

    with pytest.raises(sepbench.FalseCertificate, match=r"defense 'liar'.*attack '"):
        score(liar, attacks)


def test_two_certified_points_in_conflict_need_no_attack():
    data = sepbench.Split(torch.tensor([[-0.05], [0.05]]), torch.tensor([0, 1]))
    task = sepbench.Task(data[:0], data[:0], data, data.x[:0], ("a", "b"))
    with pytest.raises(sepbench.FalseCertificate, match="conflict"):
        sepbench.benchmark(task, lambda setting: Honest(boast=100), model=sign, attacks=[idle], eps=0.1)


def test_a_refuted_probabilistic_certificate_is_withdrawn_and_flagged():
    rows = score(lambda setting: Honest(boast=3, alpha=0.001))
    assert flags(rows) == {"certificate-broken"} and rows["flags"].str.contains("certificate-broken").all()
    assert (rows.adv_risk <= rows.adv_risk_certified).all()


def test_an_attack_past_its_budget_is_flagged():
    def greedy(setting):
        def attack(target, x, y, eps):
            while True:
                target(x)

        return sepbench.Step("greedy", attack, budget=5)

    rows = score(attacks=[greedy], eps=0.1)
    assert (flags(rows), rows.attack_queries[0]) == ({"over-budget:greedy"}, 5)


def test_an_inapplicable_attack_is_recorded_and_never_counted_as_a_failed_one():
    def fussy(setting):
        raise sepbench.NotApplicable("needs a moon")

    assert "needs a moon" in set(score(attacks=[fussy, across]).attrs["details"].attacks.reason.str[-12:])
    with pytest.raises(sepbench.NotApplicable, match="needs a moon"):
        score(attacks=[fussy])


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda x: x, "shape"),
        (lambda x: x[:, 0], "not integer"),
        (lambda x: sign(x) + 7, "label [78]"),
        (lambda x: None, "NoneType"),
    ],
)
def test_garbage_is_named(answer, complaint):
    with pytest.raises(sepbench.PluginError, match=complaint):
        score(lambda setting: answer)


def test_plugins_cannot_spoil_the_test_points():
    def vandal(setting):
        return lambda x: (sign(x), x.zero_())[0]

    def rude(setting):
        return lambda target, x, y, eps: (across(setting)(target, x, y, eps), x.zero_(), y.zero_())[0]

    assert list(score(vandal, [rude]).adv_risk) == list(score(plain).adv_risk)


@pytest.mark.parametrize(("count", "n"), [(0, 10), (3, 10), (10, 10), (170, 500)])
def test_intervals(count, n):
    assert clopper_pearson(count, n) == pytest.approx(tuple(binomtest(count, n).proportion_ci(method="exact")))


def test_a_model_cannot_spoil_the_test_points():
    task = line_task()
    sepbench.benchmark(task, model=lambda x: sign(x.mul_(2)), attacks=[across], eps=0.1)
    assert torch.equal(task.test.x, line_task().test.x)
