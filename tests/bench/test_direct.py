"""`adversarial_examples`, `certify` and `radii`, held against closed forms and against the caller's own model."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import sepbench
from sepbench.scoring import harness

NORMS = [1, 2, math.inf]


@pytest.fixture(scope="module")
def linear():
    """A module on inputs of 2 × 3, its weights, and each row's signed margin. Two rows are labelled wrongly."""
    generator = torch.Generator().manual_seed(0)
    x, layer = torch.randn(40, 2, 3, generator=generator), nn.Linear(6, 2, bias=False)
    layer.weight.data = torch.randn(2, 6, generator=generator)
    w = (layer.weight[1] - layer.weight[0]).detach().double()
    y = (x.flatten(1).double() @ w > 0).long()
    y[:2] = 1 - y[:2]
    return nn.Sequential(nn.Flatten(), layer), x, y, w, (2 * y - 1) * (x.flatten(1).double() @ w)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"age": rng.integers(20, 70, 40), "income": rng.normal(50, 15, 40)}, index=range(140, 100, -1))
    y = np.where(x.age + x.income > 95, "good", "bad")
    return LogisticRegression().fit(x, y), x, y


@pytest.mark.parametrize("norm", NORMS)
def test_each_answer_meets_the_closed_form(linear, norm):
    module, x, y, w, margin = linear
    truth = (margin / w.norm(sepbench.dual_norm(norm))).clamp(min=0)
    moved, found = sepbench.adversarial_examples(module, x, y, eps=0.4, norm=norm)
    assert torch.equal(found, truth <= 0.4) and 2 < found.sum() < 40
    assert (moved.shape, moved.dtype) == (x.shape, x.dtype)
    assert torch.equal(module(moved).argmax(1) != y, found)
    assert torch.equal(moved[~found], x[~found]) and (moved - x).flatten(1).norm(norm, 1).max() <= 0.4
    assert torch.equal(sepbench.certify(module, x, y, eps=0.4, norm=norm), ~found)
    lower, upper = torch.tensor(sepbench.radii(module, x, y, norm=norm).to_numpy()).T
    assert (lower <= truth).all() and (truth <= upper).all() and (upper <= 1.006 * lower + 1e-4).all()


def test_they_do_only_their_own_work(linear, monkeypatch):
    module, x, y, *_ = linear
    for name in ("time_queries", "conflicts_at_each_eps", "floor_of_all"):
        monkeypatch.delattr(harness, name)
    assert sepbench.certify(module, x[5:6], y[5:6], eps=1e-3).all()
    assert sepbench.radii(module, x[5:6], y[5:6]).upper.lt(math.inf).all()


@pytest.mark.parametrize("norm", NORMS)
def test_the_highest_loss_of_a_linear_model_is_at_its_steepest_step(linear, norm):
    module, x, y, w, margin = linear
    moved, found = sepbench.adversarial_examples(module, x, y, eps=0.2, norm=norm, highest_loss=True)
    left = (2 * y - 1) * (moved.flatten(1).double() @ w)
    assert left == pytest.approx(margin - 0.2 * w.norm(sepbench.dual_norm(norm)), abs=1e-3)
    assert torch.equal(found, left < 0)


def test_a_table_comes_back_as_it_was_given(table):
    model, x, y = table
    threat = {"eps": 1, "norm": "inf", "unit": {"age": 3, "income": 2}, "integers": ["age"], "increase": ["age"]}
    moved, found = sepbench.adversarial_examples(model, x, y, **threat)
    assert moved.index.equals(x.index) and moved.dtypes.equals(x.dtypes) and found.index.equals(x.index)
    assert (moved.age - x.age).between(0, 3).all() and (moved.income - x.income).abs().max() <= 2
    assert moved[~found].equals(x[~found]) and list(model.predict(moved) != y) == list(found)
    corners = [x.assign(age=x.age + age, income=x.income + income) for age in (0, 3) for income in (-2, 2)]
    breakable = np.any([model.predict(corner) != y for corner in corners], 0)
    assert list(found) == list(breakable) == list(~sepbench.certify(model, x, y, **threat)) and found.any()


def test_with_a_target_only_that_answer_is_found():
    x, y = 2.1 * np.eye(3)[[0, 0, 1, 2]], [0, 1, 1, 2]
    x[2, 2] = -9
    moved, found = sepbench.adversarial_examples(nn.Identity(), x, y, eps=1.1, norm="inf", target=2)
    assert list(found) == [True, True, False, False] and list(moved.argmax(1)) == [2, 2, 1, 2]


def test_the_radii_of_a_tree_are_the_distances_to_its_thresholds():
    x = np.random.default_rng(0).uniform(size=(30, 2))
    tree = DecisionTreeClassifier(max_depth=1).fit(x, x[:, 0] > 0.5)
    truth, ends = abs(x[:, 0] - tree.tree_.threshold[0]), sepbench.radii(tree, x, x[:, 0] > 0.5, norm="inf")
    assert (ends.lower <= truth + 1e-7).all() and (ends.upper / ends.lower < 1.01).all()


def test_a_black_box_gets_errors_and_says_why_it_has_no_certificate():
    x = np.array([[-3.0, 0], [-0.1, 0], [40, 0]])

    def model(rows):
        return (np.asarray(rows)[:, 0] > 0).astype(int)

    with pytest.warns(UserWarning, match="nothing is certified"):
        assert not sepbench.certify(model, x, [0, 0, 1], eps=0.01).any()
    with pytest.warns(UserWarning, match="nothing is certified"):
        ends = sepbench.radii(model, x, [0, 0, 1], attacks="line-search")
    assert not ends.lower.any() and list(ends.upper) == pytest.approx([3, 0.1, 40], rel=0.02)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"eps": [0.1, 0.2]}, "one value"), ({"attacks": "oblivious"}, "oblivious"), ({"attacks": []}, "at least one")],
)
def test_bad_arguments(linear, change, complaint):
    with pytest.raises(sepbench.InputError, match=complaint):
        sepbench.certify(*linear[:3], **({"eps": 0.1} | change))


def test_a_row_has_one_example_for_each_broken_point_within_its_eps(linear):
    module, x, y, *_ = linear
    rows = sepbench.evaluate(module, x, y, eps=[0.1, 0.5])
    details = rows.attrs["details"]
    for number, row in rows.iterrows():
        points, examples = details.examples(number)
        examples = torch.from_numpy(examples)
        assert len(set(points)) == len(points) == round(row.adv_risk * row.n)
        assert (examples - x[points]).flatten(1).double().norm(dim=1).max() <= row.eps
        assert (module(examples).argmax(1) != y[points]).all()
    assert np.array_equal(details.arrays[row.record]["witness"], examples.flatten(1))
