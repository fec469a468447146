"""Random search in the ε-ball."""

import math

import torch
from torch import Tensor

import sepbench
from sepbench import Setting, Step
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import Probe, found

_ROUND = 128


@sepbench.attack("random-search")
def random_search(setting: Setting, *, budget: Budget = "auto") -> Step:
    """Random points inside the ball, on its surface and at its corners."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    usual, frugal = by_dimension(setting, 400, 128, 48), by_dimension(setting, 32, 8, 2)
    return Plan("random-search", _search, usual, frugal, width=_ROUND)


def scatter(count: int, dimension: int, norm: float, generator: torch.Generator) -> Tensor:
    """(count, d) offsets in the unit ball. Of every four, two are on its surface, one extreme, one inside.

    Uniform points would all lie near the surface in high dimension, and never near a corner.
    """
    offsets = sepbench.sample_ball(count, dimension, norm, generator)
    extreme = offsets[1::4]
    if norm == math.inf:
        extreme.sign_()
    elif norm == 1:
        extreme.mul_(extreme.abs() == extreme.abs().amax(1, keepdim=True))
    offsets /= sepbench.length(offsets, norm)[:, None]
    inner = offsets[3::4]
    inner.mul_(torch.rand(len(inner), 1, generator=generator, dtype=torch.float64).sqrt())
    return offsets.float()


def _search(probe: Probe, eps: float) -> Tensor:
    best, generator = probe.nothing(), probe.generator(repr(eps))
    spent = 0
    while spent < probe.budget:
        rows = (~found(best)).nonzero()[:, 0]
        if not len(rows):
            break
        count = min(_ROUND, probe.budget - spent, 16 + 8 * spent)
        offsets = scatter(count, probe.dimension, probe.norm, generator).to(probe.x.device)
        part = probe[rows]
        best[rows] = part.first(part.valid(part.x + eps * (1 - 1e-6) * offsets[:, None]))
        spent += count
    return probe.within(best, eps)
