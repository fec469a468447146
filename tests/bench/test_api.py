import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import sepbench


@pytest.fixture(scope="module")
def linear():
    generator = torch.Generator().manual_seed(0)
    x, layer = torch.randn(200, 2, 3, generator=generator), torch.nn.Linear(6, 2)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(2, 6, generator=generator))
        layer.bias.zero_()
    module = torch.nn.Sequential(torch.nn.Flatten(), layer)
    w = (layer.weight[1] - layer.weight[0]).detach()
    return module, x, (x.flatten(1) @ w > 0).long(), w


def truth(x, w, eps, norm):
    return float(((x.flatten(1) @ w).abs() <= eps * w.norm(sepbench.dual_norm(norm))).double().mean())


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_a_module_meets_the_closed_form_and_is_left_as_it_was(linear, norm):
    module, x, y, w = linear
    rows = sepbench.evaluate(module, x, y, eps=[0.3, 0.1], norm=norm)
    assert list(rows.adv_risk) == list(rows.adv_risk_certified) == [truth(x, w, eps, norm) for eps in (0.1, 0.3)]
    assert module.training and all(p.requires_grad and p.grad is None for p in module.parameters())


def test_a_function_keeps_the_shape_and_the_labels_it_knows(linear):
    module, x, y, w = linear

    def signs(batch):
        assert batch.shape[1:] == (2, 3)
        return module(batch).argmax(1) * 2 - 1

    rows = sepbench.evaluate(signs, x.numpy(), y.numpy() * 2 - 1, eps=0.3)
    assert rows.risk[0] == 0
    assert rows.adv_risk[0] == pytest.approx(truth(x, w, 0.3, 2), abs=0.01)


def test_an_estimator_with_text_labels(linear):
    _, x, y, _ = linear
    flat, words = x.flatten(1).numpy(), np.array(["no", "yes"])[y]
    estimator = LogisticRegression().fit(flat, words)
    margins = estimator.decision_function(flat) * (2 * y.numpy() - 1) / np.linalg.norm(estimator.coef_)
    assert sepbench.evaluate(estimator, flat, words, eps=0.3).adv_risk[0] == pytest.approx(
        (margins <= 0.3).mean(), abs=0.01
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"eps": -1}, "eps"),
        ({"norm": 3}, "norm"),
        ({"box": (0, 1)}, "box"),
        ({"y": torch.arange(200) % 3}, "scores only 2"),
        ({"x": torch.full((200, 2, 3), torch.nan)}, "NaN"),
        ({"classifier": lambda batch: batch.view(-1, 2, 3)}, "one label for each"),
    ],
)
def test_bad_arguments(linear, change, complaint):
    module, x, y, _ = linear
    with pytest.raises(sepbench.InputError, match=complaint):
        sepbench.evaluate(**({"classifier": module, "x": x, "y": y, "eps": 0.1} | change))


@pytest.mark.parametrize("eps", [[0.3, 0.1], (0.1, 0.3), np.array([0.1, 0.3])])
def test_build_takes_a_threat_as_benchmark_does(eps):
    threat = sepbench.build("iris", model="linear", eps=eps, norm="inf").setting.threat
    assert (threat.norm, threat.eps) == (math.inf, (0.1, 0.3))
