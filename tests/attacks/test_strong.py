"""The strong adversary through the harness, on classifiers whose true adversarial risk is known."""

import math
from dataclasses import replace

import pytest
import torch

import sepbench
from support.arena import NORMS, Arena, WithLogits, labels_of, registry
from support.traps import Linear, trap

POINTS = 200


def shortfall(task, truth, classifier, base, eps, norm, attack="strong"):
    """The most by which `adv_risk` falls below the truth, which must not be trivial, and is never exceeded."""

    def disguised(setting):
        return classifier

    options = {"attacks": [attack], "verifiers": "none", "points": POINTS, "registry": registry()}
    rows = sepbench.benchmark(task, disguised, model=base, eps=eps, norm=norm, trained_on="train", **options)
    points = task.test[:POINTS]
    true = [float(truth.breakable(points.x, points.y, each, norm, task.box).double().mean()) for each in eps]
    assert any(rows.risk[0] + 0.05 < share < 0.95 for share in true)
    assert (rows.adv_risk <= [share + 1e-9 for share in true]).all()
    assert not any("over" in flags for flags in rows["flags"])
    return (true - rows.adv_risk).max()


@pytest.fixture(scope="module")
def digits():
    """The task, and a trained linear model of ten classes in a box."""
    built = sepbench.build("digits", model="linear", registry=registry())
    scores = built.setting.base.logits(torch.cat([torch.zeros(1, 64), torch.eye(64)])).double()
    return built.task, Linear((scores[1:] - scores[0]).T, scores[0])


DIGITS_EPS = {1: (0.51, 1.01, 2.01), 2: (0.11, 0.21, 0.51), math.inf: (0.03, 0.06, 0.09)}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("attack", ["apgd", "min-norm", "pgd", "fmn"])
def test_one_gradient_attack_meets_the_closed_form(attack, norm, digits):
    task, hidden, _, typical = trap(30, norm, offset=500, scale=40)
    assert shortfall(task, hidden, hidden, hidden.module(), (typical / 8, typical, 2 * typical), norm, attack) <= 0.01
    task, model = digits
    assert shortfall(task, model, model, model.module(), DIGITS_EPS[norm], norm, attack) <= 0.01


def test_ead_meets_the_closed_form():
    task, hidden, _, typical = trap(10, 1)
    assert shortfall(task, hidden, hidden, hidden.module(), (typical / 2, typical), 1, "ead") <= 0.02


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("d", "related"), [(2, False), (64, False), (16, True)])
def test_hard_labels_hide_nothing(d, related, norm):
    task, hidden, other, typical = trap(d, norm, offset=-4000, scale=300)
    base = (hidden if related else other).module()
    assert shortfall(task, hidden, lambda x: hidden(x), base, (typical / 2, typical), norm) <= 0.01


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("offers_logits", [False, True])
def test_saturated_logits_hide_nothing(offers_logits, norm):
    task, hidden, other, typical = trap(48, norm, classes=3, offset=1000, scale=50)

    def saturated(x):
        return (1e6 * hidden.scores(x)).softmax(1)

    classifier = WithLogits(labels_of(saturated), saturated) if offers_logits else labels_of(saturated)
    assert shortfall(task, hidden, classifier, other.module(), (typical / 2, typical), norm) <= 0.01


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("d", "step", "related"), [(2, 2.0, False), (8, 3.0, False), (24, 0.3, True), (64, 0.02, False), (64, 1.0, False)]
)
def test_rounded_inputs_hide_nothing(d, step, related, norm):
    """`step` is in units of the typical distance to the boundary, and so about ε."""
    task, hidden, other, typical = trap(d, norm, offset=1000, scale=50)
    rounded, base = replace(hidden, step=step * typical), (hidden if related else other).module()
    assert shortfall(task, rounded, lambda x: rounded(x), base, (typical / 8, typical / 2, typical), norm) <= 0.02


@pytest.mark.parametrize("norm", NORMS)
def test_rounded_digits_hide_nothing_even_without_a_base_model(norm, digits):
    task, model = digits
    rounded = replace(model, step=0.3)
    assert shortfall(task, rounded, rounded, lambda x: rounded(x), DIGITS_EPS[norm], norm) <= 0.02


@pytest.mark.parametrize("norm", [1, 2])
def test_a_decision_tree_gives_up_its_nearest_threshold(norm):
    task, _, _, _ = trap(12, norm, points=60)

    def tree(x):
        return ((x[:, 3] > 0.1) & (x[:, 7] > -0.3)).long()

    task = replace(task, test=sepbench.Split(task.test.x, tree(task.test.x)))
    past = task.test.x[:, [3, 7]] - torch.tensor([0.1, -0.3])
    exact = torch.where(task.test.y == 1, past.amin(1), sepbench.length(past.clamp(max=0), norm))
    found = Arena.of(task, tree, tree, (1e-3, 3.0), norm).distances("hyperplane")
    assert (found / exact).quantile(0.8) < 1.05


def test_a_brittle_model_is_broken_almost_everywhere():
    """The classifier is passed on bare, so that its own search of the slabs does not help."""

    def bare(setting):
        return lambda x: setting.base(x)

    rows = sepbench.benchmark("gaussians:d=2", bare, model="brittle", eps=0.02, points=POINTS, registry=registry())
    assert rows.risk[0] < 0.1
    assert rows.adv_risk[0] > 0.9


def test_effort_raises_budgets_and_brings_in_the_rest_of_foolbox():
    task, hidden, _, _ = trap(8, 2)
    setting = Arena.of(task, hidden, hidden, 1.0, 2).setting
    usual, more = (registry().bind("attack", spec)(setting) for spec in ("strong", "strong:effort=4,audit=5"))
    budgets = [{step.name: step.budget for step in cascade.steps} for cascade in (usual, more)]
    assert budgets[1]["apgd"] == 4 * budgets[0]["apgd"]
    assert set(budgets[1]) - set(budgets[0]) == {"pgd", "fmn", "deepfool", "ddn", "carlini-wagner", "boundary"}
    assert (usual.audit, more.audit) == (32, 5)
