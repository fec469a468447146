"""Random search in the ε-ball."""

from collections.abc import Callable

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import Probe, found
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

_ROUND = 128
_EXTREME: dict[Norm, Callable[[Tensor], Tensor]] = {
    L1: lambda v: v * (v.abs() == v.abs().amax(1, keepdim=True)),
    L2: lambda v: v,
    LINF: torch.sign,
}
"""Toward the nearest extreme point of the ball."""


@sepbench.attack("random-search")
def random_search(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Random points inside the ball, on its surface and at its corners."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    usual, frugal = by_dimension(setting, 400, 128, 48), by_dimension(setting, 32, 8, 2)
    return Plan("random-search", _search, usual, frugal, width=_ROUND)


def scatter(count: int, dimension: int, norm: Norm, generator: torch.Generator) -> Tensor:
    """(count, d) offsets in the unit ball. Of every four, two are on its surface, one extreme, one inside.

    Uniform points would all lie near the surface in high dimension, and never near a corner.
    """
    offsets = sepbench.sample_ball(count, dimension, norm, generator)
    offsets[1::4] = _EXTREME[norm](offsets[1::4])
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
        z = part.x + eps * (1 - 1e-6) * offsets[:, None] * part.unit
        best[rows] = part.first(part.within(z, eps) if part.moves.rules.whole else part.valid(z))
        spent += count
    return probe.within(best, eps)
