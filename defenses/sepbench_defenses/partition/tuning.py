"""Chooses the diameter by a race on validation data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

import sepbench
from sepbench_defenses.objective import Objective
from sepbench_defenses.partition.arrays import Floats, length

Laps: TypeAlias = Iterator[tuple[Floats, float]]
"""One more group of validation points' `Objective.losses`, and the effort so far, 1 being a fair share."""

_MAX_RUNGS = 10
_COSTLY = 2.5
_FEW = 8
_CLEAR = 0.8
"""A score below this share of a constant answer's is clearly better."""
_DESCENT = 16


@dataclass(frozen=True)
class Trials:
    """For a diameter: its `laps`, and whether its cells leave most validation points without voters."""

    laps: Callable[[float], Laps]
    deserted: Callable[[float], bool]


@dataclass(frozen=True)
class _Trial:
    score: float
    losses: Floats
    effort: float


def choose_diameter(offer: Trials, points: Floats, p: float, objective: Objective) -> tuple[float, bool, float]:
    """The best of a falling ladder of diameters, refined twice; whether it clearly beats a constant; its effort.

    The ladder starts at four times the typical ℓp distance between `points`, or as much higher as cells need to have
    voters. It runs down to twice the smallest ε, or to the first diameter whose cells take too much effort to label.
    In many dimensions it also ends past a clear dip.
    """
    sample = points[:512].astype(np.float64)
    spread = float(np.sqrt(np.mean(length(sample - np.roll(sample, 1, axis=0), p) ** 2))) or 1.0
    tops = [4 * spread * 2**rise for rise in range(_MAX_RUNGS)]
    top = next((top for top in tops if not offer.deserted(_short(top))), tops[-1])
    bottom = min(spread / 8, next((2 * eps for eps in objective.eps if eps > 0), spread / 64))
    ratio = max(2.0, (top / bottom) ** (1 / _MAX_RUNGS))
    trials: dict[float, _Trial] = {}

    def best() -> float:
        return min(trials, key=lambda diameter: trials[diameter].score)

    def attempt(diameter: float) -> None:
        diameter = _short(diameter)
        if any(trial.score == 0 or (trial.effort > _COSTLY and diameter < tried) for tried, trial in trials.items()):
            return
        try:
            trials[diameter] = _race(offer.laps(diameter), trials[best()] if trials else None, objective)
        except sepbench.NotApplicable:
            if not trials:
                raise
            trials[diameter] = _Trial(math.inf, np.empty(0), math.inf)

    for rung in range(round(math.log(top / bottom, ratio)) + 1):
        attempt(top / ratio**rung)
        scores = [trial.score for trial in trials.values()]
        # In few dimensions, a dip among huge cells is luck, and the lower rungs are cheap enough to try.
        if (
            points.shape[1] > _FEW
            and min(scores) < _CLEAR * objective.constant
            and min(scores[-2:]) > min(scores) + 0.02
        ):
            break
    for factor in (ratio ** (1 / 2), ratio ** (1 / 4)):
        middle = best()
        attempt(middle * factor)
        attempt(middle / factor)
    leader = trials[best()]
    return best(), leader.score < _CLEAR * objective.constant, leader.effort


def descend(offer: Trials, start: float, objective: Objective) -> float:
    """The best of `start` and smaller diameters, now with more data: a sample leaves small cells without voters.

    It ends where a diameter that beats a constant answer is followed by a clearly worse one, where labelling grows
    costly, or where the cells are deserted.
    """
    best, leader = start, _race(offer.laps(start), None, objective)
    for rung in range(1, _DESCENT + 1):
        diameter = _short(start / 2 ** (rung / 2))
        try:
            trial = _race(offer.laps(diameter), leader, objective)
        except sepbench.NotApplicable:
            break
        if trial.score < leader.score:
            best, leader = diameter, trial
        elif leader.score < 0.95 * objective.constant and trial.score > leader.score + 0.05:
            break
        if trial.effort > _COSTLY or offer.deserted(diameter):
            break
    return best


def _short(diameter: float) -> float:
    """Short enough to be typed back in."""
    return float(f"{diameter:.3g}")


def _race(laps: Laps, leader: _Trial | None, objective: Objective) -> _Trial:
    """Run the laps, but drop out when clearly behind the leader on the same points, or costly and not ahead."""
    losses: Floats = np.empty((0, 0))
    effort = 0.0
    for lap, effort in laps:
        losses = np.concatenate([losses, lap]) if len(losses) else lap
        if leader is not None and len(losses) < len(leader.losses):
            theirs = leader.losses[: len(losses)]
            behind = objective.score(losses) - objective.score(theirs)
            doubt = (losses - theirs)[:, 1:].mean(1).std() / math.sqrt(len(losses))
            if behind > 2 * doubt + 0.01 or (effort > 1 and behind > -1e-9) or effort > 2 * _COSTLY:
                # It would have cost more had it gone on.
                effort *= math.sqrt(len(leader.losses) / len(losses))
                return _Trial(leader.score + max(behind, 1e-9), losses, effort)
    return _Trial(_score(losses, objective), losses, effort)


def _score(losses: Floats, objective: Objective) -> float:
    """Where a constant answer gets as many points right, a lead over `objective.constant` is the sample's luck."""
    labels = objective.points.y
    if losses[:, 0].mean() < 1 - int(labels.bincount().max()) / len(labels) - 1e-9:
        return objective.score(losses)
    return max(objective.score(losses), objective.score(np.full_like(losses, objective.constant)))
