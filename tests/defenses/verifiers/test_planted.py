"""Random networks whose last bias is set so that an error lies just inside the ball. No method may prove that ball.

The methods are shown a model that never errs, so only their bounds stand between them and a false proof.
"""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sepbench
from sepbench_defenses.verifiers.auto import auto
from support.networks import Net

RADII = {1: 1.0, 2: 0.4, math.inf: 0.15}
BUDGET = 1e9
ACTIVATIONS = [
    F.relu,
    F.relu,
    torch.abs,
    lambda h: F.leaky_relu(h, -0.4),
    lambda h: F.leaky_relu(h, 2.5),
    lambda h: h.clamp(-0.2, 0.5),
    lambda h: torch.maximum(h, h.roll(1, 1)),
    lambda h: torch.minimum(h, h.flip(1)) + h,
    lambda h: h - 1.5 * h.relu(),
]


class Unerring:
    """A target whose model holds `source`, and answers 0 everywhere."""

    def __init__(self, source):
        self.model, self.source, self.notes = self, source, {}

    def __call__(self, x):
        return torch.zeros(len(x), dtype=torch.int64)

    def fooled(self, x, y):
        return self(x) != y

    def batch(self, x):
        return len(x)


def random_features(random):
    """A module on flat inputs, and their dimension."""

    def pair(low, high):
        return tuple(random.integers(low, high + 1, 2).tolist())

    first, second = (ACTIVATIONS[at] for at in random.integers(len(ACTIVATIONS), size=2))
    kind = random.integers(4)
    if kind == 0:
        d = int(random.integers(2, 10))
        return Net(lambda f, x: second(f[1](first(f[0](x)))), nn.Linear(d, 6), nn.Linear(6, 5)), d
    if kind == 1:
        layers = nn.Linear(8, 5), nn.Linear(5, 4)
        return Net(lambda f, x: second((h := f[0](x)) - first(f[1](h)) @ f[1].weight), *layers), 8
    mode = str(random.choice(["zeros", "circular", "reflect", "replicate"]))
    conv = nn.Conv2d(
        2, 2, pair(1, 2), pair(1, 3), pair(0, 2), pair(1, 2), int(random.integers(1, 3)), padding_mode=mode
    )
    pool = [nn.MaxPool2d(2, pair(1, 2), 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1, count_include_pad=False)][kind - 2]

    def forward(f, x):
        return torch.cat([f[2](first(f[1](f[0](x.view(-1, 2, 3, 4))))).flatten(1), x[:, ::7]], 1)

    return Net(forward, conv, nn.BatchNorm2d(2), pool), 24


def random_box(random, x):
    kind, d = random.integers(3), x.shape[1]
    if kind < 2:
        return [None, sepbench.Box(0, 1)][kind]
    below, above = torch.from_numpy(random.choice([0, 0.03, 0.2, math.inf], (2, d)))
    return sepbench.Box(x.amin(0) - below, x.amax(0) + above, fixed=[0], missing=[(1, 0)] if d > 2 else [])


def least_margins(module, x, eps, norm, box, generator):
    """(n, 2): the least margins of class 0 over the others that Frank–Wolfe meets, at valid inputs."""
    start, rival = x.repeat(32, 1), (torch.arange(32) % 2 + 1).repeat_interleave(len(x))
    moved, margins = start + sepbench.steepest(start, torch.randn(start.shape, generator=generator), eps, norm, box), []
    for step in range(30):
        moved = sepbench.shrink(start, moved, eps, norm, box).requires_grad_()
        scores = module(moved)
        margins.append(scores[:, 0] - scores.gather(1, rival[:, None])[:, 0])
        (slope,) = torch.autograd.grad(margins[-1].sum(), moved)
        moved = moved.detach().lerp(start + sepbench.steepest(start, -slope, eps, norm, box), 2 / (step + 2))
    return torch.stack(margins).detach().view(-1, 2, len(x)).amin(0).T


def provers(seed, norm, margins):
    """For each of `margins`, the methods that prove a ball in which an attack got the margin down to that."""
    random, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    features, d = random_features(random)
    x = (1.4 * torch.rand(2, d, generator=generator) - 0.2).clamp(0, 1)
    module = nn.Sequential(features.eval(), nn.Linear(features(x).shape[1], 3)).requires_grad_(False)
    for weight in module.parameters():
        weight.copy_(
            torch.randn(weight.shape, generator=generator) * (weight[0].numel() + 2 * (weight.ndim < 2)) ** -0.5
        )
    box, eps = random_box(random, x), RADII[norm] * random.uniform(0.3, 1.5)
    least, zero = least_margins(module, x, eps, norm, box, generator)[0], torch.zeros(2, dtype=torch.float64)
    level, found = module[1].bias[1:] + least, []
    for margin in margins:
        module[1].bias[1:] = level - torch.tensor([margin, 0.3]).roll(seed)
        target, names = Unerring(module), set()
        for method in auto(None):
            query = sepbench.Query(x.clone(), target(x), norm, box, zero.clone(), zero + math.inf, (eps,), BUDGET)
            try:
                names |= {method.name} if method.stage(target, query).radius[0] >= eps else set()
            except sepbench.NotApplicable:
                continue
        found.append(names)
    return found


@pytest.mark.parametrize(("seed", "norm"), [(12, 1), (4, 2), (8, math.inf)])
def test_a_ball_is_proved_with_a_small_margin_and_not_with_an_error(seed, norm):
    with_error, with_margin = provers(seed, norm, (-1e-5, 0.02))
    assert not with_error
    assert with_margin
