"""Which class is which, what is refused, and what draws a warning."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import sepbench
from sepbench.plugins.models import adapted_model

X = torch.eye(4)[[1, 3] * 10] + 0.05 * torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
Y = np.arange(20) % 2
"""The identity answers 1 or 3 here, and its classes 0 and 2 are others."""
QUICK = {"attacks": "pgd", "verifiers": "none"}


def named(*names):
    module = nn.Identity()
    module.class_names = names
    return module


def fitted(model, labels, **options):
    task = sepbench.Task.from_arrays(x_test=X, y_test=np.array(labels)[Y if len(labels) == 2 else np.arange(20) % 4])
    return adapted_model(model, task, **options), task.test.y


@pytest.mark.parametrize(
    ("model", "labels", "options"),
    [
        (nn.Identity(), [1, 3], {}),
        (nn.Identity(), ["b", "a"], {"classes": ["c", "b", "d", "a"]}),
        (named("eel", "tabby, tabby cat", "fox", "Great Dane"), ["tabby_cat", "great-dane"], {}),
        (named("eel", "cat", "fox", "dog"), [1, 3], {}),
        (lambda x: x[:, [1, 3]], [-1, 1], {}),
        (lambda x: x[:, [3, 1]], ["cat", "dog"], {"classes": ["dog", "cat"]}),
        (lambda x: x.argmax(1), [1, 3], {}),
        (lambda x: x.argmax(1).float(), [1, 3], {}),
        (lambda x: x[:, 3] > 0.5, [1, 3], {}),
        (lambda x: x[:, 3] > 0.5, [False, True], {}),
        (LogisticRegression().fit(X, Y == 1), [False, True], {}),
        (lambda x: (x[:, 3] > 0.5) * 2 - 1, [-1, 1], {}),
        (lambda x: ["b" if row[1] > 0.5 else "a" for row in x], ["b", "a"], {}),
        (LogisticRegression().fit(np.eye(4), list("cbda")), ["b", "a"], {}),
        (LogisticRegression().fit(X, Y), [2, 1], {"classes": [2, 1]}),
        (LogisticRegression().fit(X, Y == 1), [0, 1], {}),
    ],
)
def test_classes_are_matched(model, labels, options):
    base, y = fitted(model, labels, **options)
    assert torch.equal(base(X), y) and not base.warnings


@pytest.mark.parametrize(
    ("model", "labels", "complaint"),
    [
        (nn.Identity(), ["cat", "dog"], "nothing says which"),
        (nn.Identity(), [1, 4], "scores only 4"),
        (named("eel", "cat", "fox", "dog"), ["cat", "dogs"], "no class 'dogs'. Did you mean 'dog'"),
        (named("crane", "cat", "crane", "dog"), ["cat", "crane"], r"several classes called 'crane': \[0, 2\]"),
        (LogisticRegression().fit(X, Y), [1, 2], "answers with the labels"),
        (LogisticRegression().fit(X, Y), [-1, 1], "answers with the labels"),
        (LogisticRegression().fit(X, np.array(["no", "yes"])[Y]), [0, 1], "answers with the labels"),
        (lambda x: (x[:, 3] > 0.5) * 5, [1, 2], "answers with the labels"),
        (named("eel", "cat", "fox", "dog"), ["a", "b", "c", "d"], r"Say classes=a\+b\+c\+d if"),
        (lambda x: ["yes"] * len(x), [0, 1], "answers with the labels"),
        (nn.Threshold(0.5, torch.nan), [1, 3], "NaN scores"),
        (lambda x: x.numpy() * np.nan, [1, 3], "NaN scores"),
    ],
)
def test_what_cannot_be_matched_is_refused(model, labels, complaint):
    with pytest.raises(sepbench.InputError, match=complaint):
        fitted(model, labels)


def test_an_answer_outside_the_datas_classes_is_an_error_and_no_rejection():
    """Classes 0 and 2 are twice as steep, so the nearest error of every point is one of them."""
    steep = nn.Linear(4, 4, bias=False)
    steep.weight.data = torch.diag(torch.tensor([9.0, 1, 9, 1]))
    x = torch.eye(4)[[1, 3, 1, 3]] + 1e-6
    task = sepbench.Task.from_arrays(x_test=x, y_test=[1, 3, 1, 3])
    rows = sepbench.benchmark(task, model=steep, eps=[0.09, 0.11], norm="inf", rejection="allowed", **QUICK)
    assert list(rows.adv_risk) == [0, 1]


def test_evaluate_keeps_the_users_class_numbers():
    rows = sepbench.evaluate(nn.Identity(), X, 2 * Y + 1, eps=0.1, **QUICK)
    assert np.array_equal(rows.attrs["details"].arrays[rows.record[0]]["y"], 2 * Y + 1)


def test_points_of_one_class_can_be_scored():
    rows = sepbench.evaluate(nn.Identity(), torch.eye(4)[[3, 3]] + 0.25, [3, 3], eps=[0.49, 0.51], norm="inf", **QUICK)
    assert list(rows.adv_risk) == [0, 1]


def test_a_model_that_is_merely_bad_is_scored_with_a_warning():
    with pytest.warns(UserWarning, match="10 of 20 clean points right, no more than a constant answer"):
        rows = sepbench.evaluate(lambda x: x[:, :2] + torch.tensor([9.0, 0]), X, Y, eps=0.1, **QUICK)
    assert rows.risk[0] == 0.5


def test_scores_that_turn_nan_off_the_data_are_no_answer_and_are_flagged():
    base, _ = fitted(lambda x: (x + 1).sqrt(), [1, 3])
    assert not base.flags
    assert (base(X - 2) == sepbench.ABSTAIN).all() and base.flags == ("nan-scores",)
