"""The nearest error, by gradients: APGD's steps in a ball that shrinks after an error and grows otherwise.

The rule for the radius is that of Rony et al. 2019 and Pintor et al. 2021. Several rival classes race first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.apgd.ascent import Rows, fading, normalised
from sepbench_attacks.gradients import likeliest
from sepbench_attacks.guides.choice import Source, guides
from sepbench_attacks.guides.guide import Guide
from sepbench_attacks.losses import Aim, Kind, leads_of
from sepbench_attacks.plan import Budget, Plan, by_dimension, only_if_steady
from sepbench_attacks.probe import Probe, found
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

_RACERS, _HEAT = 4, 15
_STRIDE = 3.0
MISLED = "min-norm found no error"
"""A note on the target: at many points the gradient led to no error at any distance."""
_MARGIN = 1e-4
"""The least lead that counts as an error, in the unit of the scores, so that it holds in any batch."""


@sepbench.attack("min-norm")
def min_norm(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Looks for each point's nearest error in ℓ1, ℓ2 or ℓ∞, which gives the curve between the values of ε."""
    return plan(setting, gradients).step(setting, budget)


def plan(setting: Setting, source: Source = "auto") -> Plan:
    usual = by_dimension(setting, 80, 120, {L1: 200, L2: 100, LINF: 100}[setting.threat.norm])
    return Plan("min-norm", partial(_search, source), usual, 20, "gradient", minimal=True, width=32)


@dataclass
class _Runs(Rows):
    """Moves are offsets from `x` in its `unit`, between `below` and `above`. `best` is the shortest to an error."""

    point: Tensor
    aim: Aim
    x: Tensor
    unit: Tensor
    below: Tensor
    above: Tensor
    move: Tensor
    radius: Tensor
    best: Tensor
    least: Tensor


def _search(source: Source, probe: Probe, eps: float) -> Tensor:
    usable = guides(probe.target, probe.setting, source)
    only_if_steady(probe)
    return nearest(usable[0], probe, eps)


def nearest(guide: Guide, probe: Probe, eps: float) -> Tensor:
    """The nearest errors of the guide's scores that were found; failing that, where the search ended."""
    steps = (probe.budget - 1) // (1 + probe.target.rejection)
    racers = max(1, min(_RACERS, probe.rivals, steps // (2 * _HEAT)))
    rivals = likeliest(probe, guide, eps, racers, softness=0.3)
    point = torch.arange(len(probe), device=probe.x.device).repeat(racers)
    field, slope = probe[point], rivals.slope.flatten(0, 1).float()
    move = field.steepest(slope, eps)
    radius = eps * (-1.01 * rivals.lead.flatten().float() / (slope * move).sum(1)).nan_to_num(1, 1, 1).clamp(1e-4, 4)
    move = field.steepest(slope, radius) / field.unit
    kind: Kind = "confident" if probe.target.rejection else "margin"
    aim = Aim(kind, field.own, rivals.classes.flatten(), rivals.unit[point])
    never = torch.full_like(radius, math.inf)
    runs = _Runs(point, aim, field.x, field.unit, *field.room(), move, radius, field.nothing(), never)
    if racers > 1:
        _approach(guide, probe, runs, _HEAT, 0.5, 0.3)
        standing = runs.least.minimum(1e3 * runs.radius).view(racers, -1)
        runs = runs[standing.argmin(0) * len(probe) + point[: len(probe)]]
        steps -= racers * _HEAT
    _approach(guide, probe, runs, steps, 0.3, 0.15)
    if runs.least.isinf().float().mean() > 0.25:
        probe.target.notes[MISLED] = True
    z = probe.x + runs.unit * runs.best.where(found(runs.best)[:, None], runs.move)
    if probe.moves.rules.whole:
        return torch.stack([probe.valid(z), probe.moves.shrink(z, math.inf, outward=True)])
    return probe.valid(z)


def _approach(guide: Guide, probe: Probe, runs: _Runs, steps: int, softness: float, rate: float) -> None:
    """The radius changes by up to `rate` at first. That and the steps fall to almost nothing along a cosine."""
    norm = probe.norm
    for step, width in enumerate(fading(softness, steps)):
        z = torch.addcmul(runs.x, runs.unit, runs.move)
        _, slope, scores = guide.climb(z, runs.aim, softness=width)
        lead = leads_of(scores, runs.aim.y).amax(1) / runs.aim.unit
        wrong = lead > _MARGIN
        if probe.target.rejection:
            wrong &= probe[runs.point].wrong(probe[runs.point].valid(z))
        size = norm.length(runs.move)
        better = wrong & (size < runs.least)
        runs.best, runs.least = runs.move.where(better[:, None], runs.best), size.where(better, runs.least)

        left = 0.01 + 0.99 * (1 + math.cos(math.pi * step / steps)) / 2
        grown = runs.radius * torch.where(runs.least.isinf(), 1 + max(rate, 0.2), 1 + rate * left)
        runs.radius = (size.minimum(runs.least) * (1 - rate * left)).where(wrong, grown.minimum(1.2 * runs.least))
        runs.radius = runs.radius.clamp(max=100 * probe.setting.threat.reach)
        stepped = torch.add(runs.move, _STEPS[norm](runs, slope.mul_(runs.unit)), alpha=left)
        runs.move = norm.project(stepped, runs.below, runs.above, runs.radius)


def _along(runs: _Runs, slope: Tensor, length: Tensor) -> Tensor:
    return length[:, None] * normalised(slope, runs.below - runs.move, runs.above - runs.move)


_STEPS: dict[Norm, Callable[[_Runs, Tensor], Tensor]] = {
    L1: lambda runs, slope: _along(runs, slope, _STRIDE * L2.length(runs.move).clamp(min=runs.radius / 100)),
    L2: lambda runs, slope: _along(runs, slope, runs.radius),
    LINF: lambda runs, slope: runs.radius[:, None] * slope.sign(),
}
"""The longest step. In ℓ1 it follows the whole gradient, and the projection alone makes the move sparse."""
