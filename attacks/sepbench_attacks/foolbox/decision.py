"""Foolbox's decision-based attacks, which see nothing but labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.foolbox.adapter import Frame, Labels, launch, load_foolbox
from sepbench_attacks.line_search import starting_points
from sepbench_attacks.plan import Budget, Plan, by_dimension, require_norm
from sepbench_attacks.probe import Probe
from sepbench_verifiers.problems.norms import L2, LINF

_MAX_SAMPLES = 128
HOP_SKIP_JUMP = {L2: "l2", LINF: "linf"}
"""The norms that it serves, under Foolbox's names."""


def _search(make: Callable[[Labels], object], probe: Probe, eps: float) -> Tensor:
    """Foolbox gives up on a whole batch if one point has no start, so it gets only those that have one."""
    starts, spent = starting_points(probe)
    best = starts[0]
    distance = probe.distance(best)
    rows = (distance > probe.radii(eps)[0]) & distance.isfinite()
    if rows.any():
        load_foolbox()
        started = replace(probe[rows], budget=probe.budget - spent)
        model = Labels(started, Frame.unit_cube(started, best[rows]), best[rows])
        best[rows] = launch(make(model), model, starting_points=model.frame.inward(best[rows]))
    return best


@sepbench.attack("hop-skip-jump", library="Foolbox")
def hop_skip_jump(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Foolbox's HopSkipJump in ℓ2 or ℓ∞ (Chen et al. 2020), batched."""
    require_norm(setting, *HOP_SKIP_JUMP, instead="hyperplane")
    usual, frugal = by_dimension(setting, 1000, 5000, 5000), by_dimension(setting, 200, 500, 500)
    return replace(hop_skip_jump_plan(setting), usual=usual, frugal=frugal).step(setting, budget)


def hop_skip_jump_plan(setting: Setting) -> Plan:
    """The short run that is part of `strong`."""
    usual, frugal = by_dimension(setting, 200, 600, 400), by_dimension(setting, 60, 60, 0)
    return Plan("hop-skip-jump", partial(_search, _hop_skip_jump), usual, frugal, minimal=True, width=4 * _MAX_SAMPLES)


def _hop_skip_jump(model: Labels) -> object:
    from sepbench_attacks.foolbox import mended

    budget = model.probe.budget
    samples = max(2, min(_MAX_SAMPLES, 6 * model.probe.dimension, budget // 8))
    return mended.HopSkipJump(model, HOP_SKIP_JUMP[model.probe.norm], samples, max(4, min(12, budget.bit_length())))


@sepbench.attack("boundary", library="Foolbox")
def boundary(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Foolbox's Boundary attack in ℓ2 (Brendel et al. 2018): a random walk along the decision boundary."""
    require_norm(setting, L2, instead="hyperplane")
    usual = by_dimension(setting, 600, 2000, 2000)
    return Plan("boundary", partial(_search, _boundary), usual, usual // 4, minimal=True).step(setting, budget)


def _boundary(model: Labels) -> object:
    from foolbox.attacks.boundary_attack import BoundaryAttack

    # Its defaults suit 25,000 steps: these start larger and adapt sooner. No point stops early for the others.
    spherical = 0.5 / math.sqrt(model.probe.dimension)
    return BoundaryAttack(None, model.probe.budget, spherical, spherical**2 / 2, 0.0, update_stats_every_k=2)
