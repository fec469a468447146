"""Gradients that a defense hides are those of the model inside it, and a row says when none was found."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import sepbench
from sepbench_attacks.guides.choice import own_guide
from support.arena import Arena, at_distance, labels_of, registry
from support.hidden import WRAPPED, ByHand, detector, preprocessing, small_network
from support.traps import trap


def rounded_in_numpy(x):
    return torch.from_numpy(np.round(x.detach().numpy(), 2))


def without_gradients(base, x):
    with torch.inference_mode():
        return base.logits(x).softmax(1).argmax(1)


DISGUISES = {
    "round": lambda base, x: base((x * 100).round() / 100),
    "floor division": lambda base, x: base(x // 0.01 * 0.01),
    "remainder": lambda base, x: base(x - x % 0.01),
    "integers": lambda base, x: base((x * 100).int().float() / 100),
    "numpy before": lambda base, x: base(rounded_in_numpy(x)),
    "numpy after": lambda base, x: base.logits(x).detach().numpy().argmax(1),
    "saturated": lambda base, x: (1e6 * base.logits(x)).softmax(1).argmax(1),
    "inference mode": without_gradients,
}


@pytest.mark.parametrize("name", DISGUISES)
def test_the_recovered_gradient_is_the_hidden_weights(name):
    task, hidden, _, _ = trap(12, 2, classes=3, points=16)
    setting = Arena.of(task, None, hidden.module(), 0.1, 2).setting
    target = sepbench.Target(lambda x: DISGUISES[name](setting.base, x), setting, task.test)
    guide = own_guide(target, setting)
    _, slope, scores = guide.climb(task.test.x, lambda view, rows: view.scores[:, 2] - view.scores[:, 0])
    assert torch.cosine_similarity(slope.double(), hidden.w[2:] - hidden.w[:1]).min() > 0.999
    assert scores.argmax(1).equal(target(task.test.x))
    torch.testing.assert_close(guide.scores(task.test.x), scores)


EPS, POINTS = 0.08, 40


def attacked(defense, model, **options):
    task, _ = small_network()
    options |= {"attacks": "apgd:budget=600", "verifiers": "none", "points": POINTS, "registry": registry()}
    options["trained_on"] = "train"
    row = sepbench.benchmark(task, defense, model=model, eps=EPS, norm=math.inf, **options).iloc[0]
    assert not row["flags"].replace("timing-contended", "")
    return row.adv_risk


def by_hand(name):
    task, network = small_network()
    risk = ByHand(network, task.shape, EPS, steps=20).risk(name, task.test.x[:POINTS], task.test.y[:POINTS])
    assert 0.15 < risk < 0.9
    return risk - 1e-6


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_network_reads_as_the_bare_one(name):
    assert attacked("undefended", WRAPPED[name](small_network()[1])) >= by_hand("bare")


@pytest.mark.parametrize("name", ["jpeg", "bit-depth"])
def test_preprocessing_reads_as_under_its_adaptive_attack(name):
    assert attacked(preprocessing(name), small_network()[1]) >= by_hand(name)


def test_a_detector_reads_as_under_its_adaptive_attack():
    assert attacked(detector, small_network()[1], rejection="allowed") >= by_hand("detector")


def rounding(setting):
    return lambda x: setting.base((x * 100).round() / 100)


@pytest.mark.parametrize(
    ("sealed", "attack", "flagged"),
    [
        (False, "apgd", False),
        (False, "apgd:gradients=base", True),
        (False, "random-search", True),
        (True, "strong:effort=0.01", True),
    ],
)
def test_a_row_says_when_no_gradient_of_the_defense_reached_it(sealed, attack, flagged):
    task, layer = at_distance(3, 1.0)
    model = labels_of(layer) if sealed else nn.Sequential(layer)
    row = sepbench.benchmark(task, rounding, model=model, eps=0.1, attacks=attack, registry=registry()).iloc[0]
    assert ("no-gradient-or-proof" in row["flags"]) == flagged
