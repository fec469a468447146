"""Attacks a copy of the classifier that was learnt from its labels, and checks each result on the real one."""

from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench
from sepbench import Logits, Method, NotApplicable, Partitioned, Setting, Target
from sepbench_attacks.extraction import survey
from sepbench_attacks.extraction.grid import Grid, find_grid
from sepbench_attacks.extraction.knapsack import steepest_on_grid
from sepbench_attacks.gradients import MAX_RIVALS, linearise
from sepbench_attacks.guides.guide import aimed
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import Probe, first_of_each, found

MAX_WEIGHTS = 1600
"""The size of the largest linear copy: (classes − 1)·(d + 1)."""
_RIVALS = 4
_ROUNDS = 4
_FEWEST_CROSSINGS = 64
_TESTS = 128


@dataclass(frozen=True)
class Copy:
    """What the labels gave away. Either part may be missing. A `faithful` copy is right even near the boundary."""

    grid: Grid | None = None
    linear: Logits | None = None
    faithful: bool = False


@sepbench.attack("extraction")
def extraction(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Learns from labels a linear copy of the classifier and any rounding of its inputs, then attacks the copy.

    This project's own, after Lowd and Meek 2005. The copy is learnt once, within the budget of a single point.
    """
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    queries = by_dimension(setting, 15_000, 160_000, 60_000)
    return Plan("extraction", _search, queries, queries, minimal=True)


def learn(probe: Probe, budget: int) -> Copy:
    """Spends at most `budget` queries, in a way that does not depend on the probe's points."""
    weights = (probe.setting.classes - 1) * (probe.dimension + 1)
    affordable = 3 * budget // (4 * survey.COST)
    # A partition's cells vote on the base model, so where that has a gradient, only the grid is worth learning.
    known = isinstance(probe.target.classifier, Partitioned) and probe.target.transfer is not None
    fits = not known and weights <= min(MAX_WEIGHTS, affordable // 2)
    if not fits and 8 * probe.dimension > budget:
        return Copy()
    count = min(affordable, 4 * weights + 256) if fits else _FEWEST_CROSSINGS
    crossings = survey.find_crossings(probe, count) if _FEWEST_CROSSINGS <= count <= affordable else None
    if crossings is None:
        return Copy()
    grid = find_grid(probe, crossings, budget - count * survey.COST - _TESTS)
    if not fits:
        return Copy(grid)
    ends = crossings.ends if grid is None else grid.snap(crossings.ends)
    linear = survey.fit_linear(ends, crossings.labels, probe.setting.classes)
    if linear is None:
        return Copy(grid)
    noise = probe.normal(min(count, _TESTS), "tests")
    near = probe.in_range(crossings.ends[0, : len(noise)] + crossings.spread / 30 * noise)
    agreed = linear(near if grid is None else grid.snap(near)).argmax(1) == probe.target(near)
    return Copy(grid, linear, bool(agreed.float().mean() > 0.9))


def has_faithful_copy(target: Target) -> bool:
    return any(isinstance(note, Copy) and note.faithful for note in target.notes.values())


def _search(probe: Probe, eps: float) -> Tensor:
    if probe.target.sampled or probe.target.random:
        raise NotApplicable("it needs thousands of exact answers, and this defense samples; use a gradient attack")
    radii, best = probe.radii(eps), probe.nothing()
    own = 2 * len(radii) * _ROUNDS * (1 + 2 * MAX_RIVALS)
    key = Copy, probe.seed, probe.budget
    if key not in probe.target.notes:
        probe.target.notes[key] = learn(probe, probe.budget - own)
    copy = probe.target.notes[key]
    # Behind a grid there is often the base model, whose gradient the other attacks could not put to use.
    models = [model for model in (copy.linear, probe.target.transfer if copy.grid else None) if model is not None]
    models = [aimed(model, probe.moves.rules.target) for model in models]
    for radius in radii:
        for model in models:
            rows = ~found(best)
            if rows.any():
                best[rows] = _attack(probe[rows], model, copy.grid, radius)
    return best


def _attack(probe: Probe, model: Logits, grid: Grid | None, eps: float) -> Tensor:
    """Take the steepest move toward each rival. After a near miss, try again with the slope there, and jitter."""

    def seen(x: Tensor) -> Tensor:
        return x if grid is None else grid.snap(x).float()

    count = min(MAX_RIVALS if probe.norm.is_box else _RIVALS, probe.rivals)
    rivals = linearise(model, seen(probe.x), probe.own).best(probe, eps, count)
    rows = torch.arange(len(probe), device=probe.x.device).repeat_interleave(count)
    classes, lead, slope = (each.transpose(0, 1).flatten(0, 1) for each in (rivals.classes, rivals.lead, rivals.slope))
    best = probe.nothing()
    for turn in range(_ROUNDS):
        part = probe[rows]
        z = _steepest(part, slope * (0.1 * turn * probe.normal(1, "jitter", turn)).exp(), eps, grid)
        wrong = part.wrong(z)
        hits = wrong.nonzero()[:, 0]
        hits = hits[first_of_each(rows[hits])]
        best[rows[hits]] = z[hits]
        close = ((seen(z) - seen(part.x)) * slope).sum(1) > -0.6 * lead
        again = close & ~found(best)[rows]
        if not again.any():
            break
        rows, classes, lead, z, slope = rows[again], classes[again], lead[again], z[again], slope[again]
        there = linearise(model, seen(z), probe.own[rows], classes[:, None]).slope[0]
        slope = torch.lerp(slope, there, 1 / (turn + 2))
    return best


def _steepest(probe: Probe, slope: Tensor, eps: float, grid: Grid | None) -> Tensor:
    x = probe.x.double()
    if grid is None or probe.norm.is_box:
        return probe.within(x + probe.steepest(slope, eps), eps)
    return probe.within(x + steepest_on_grid(probe.moves, slope, eps, grid), eps)
