"""Decides each radius of each point: by the trees one at a time, then by local search, then by branch and bound."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import Floats, Ints, fitted_of
from sepbench_defenses.verifiers.trees.contest import Duel
from sepbench_defenses.verifiers.trees.ensemble import NONE, Ensemble, ensemble_of
from sepbench_defenses.verifiers.trees.libraries import is_known
from sepbench_defenses.verifiers.trees.reach import Reachable
from sepbench_defenses.verifiers.trees.search import OutOfWork, Work, climbed, search

CLOSE = 1e-3
"""An error this near to a radius, relatively, is searched on to its exact distance. Data on a grid puts many there."""


@dataclass
class Case:
    """A point of label `y` between the limits `low` and `high`. It is safe within `lower`; `error` lies at `upper`."""

    ensemble: Ensemble
    labels: Ints
    judge: Callable[[Floats], int]
    """The estimator's own label for one input."""
    x: Floats
    y: int
    low: Floats
    high: Floats
    norm: float
    lower: float
    upper: float
    error: Floats | None = None

    def next_radius(self, radii: tuple[float, ...]) -> float | None:
        """The least radius that is still worth a search."""
        for radius in radii:
            if self.lower < radius < self.upper:
                return radius
            if radius * (1 - CLOSE) < self.upper <= radius and self.lower < self.upper * (1 - 1e-9):
                return self.upper * (1 - 1e-10)
        return None

    def settle(self, radii: tuple[float, ...], work: Work) -> None:
        """Raises `OutOfWork` with whatever was learnt kept."""
        reach = Reachable.of(self.ensemble, self.x, self.low, self.high, self.norm, min(radii[-1], self.upper))
        own = int(np.argmax(self.labels == self.y))
        safe = {int(rival): reach.safe_radius(own, rival) for rival in (self.labels != self.y).nonzero()[0].tolist()}
        rivals = sorted(safe, key=lambda rival: safe[rival])
        radius, leaf = safe[rivals[0]] if rivals else (reach.radius, NONE)
        self.lower = max(self.lower, radius)
        if leaf != NONE:
            self._offer(reach.nearest_in(leaf))
        work.spend(len(reach.toll) + 10 * len(reach.leaves) * len(rivals))
        while (radius_wanted := self.next_radius(radii)) is not None:
            near = reach.within(radius_wanted)
            if not self._decide(near, own, [rival for rival in rivals if safe[rival][0] < near.radius], work):
                return

    def _decide(self, reach: Reachable, own: int, rivals: list[int], work: Work) -> bool:
        """Prove the reach safe or find an error in it. False if that cannot be done."""
        work.spend(10 * len(reach.conditions.leaf))
        for rival in rivals:
            contest = Duel.of(reach, own, rival)
            work.spend(6 * contest.size_of_pass)
            found = climbed(contest, contest.home, work)
            if found is not None and self._offer(contest.input_at(found)):
                return True
        for rival in rivals:
            contest = Duel.of(reach, own, rival)
            if (found := search(contest, work)) is None:
                continue
            if self._offer(contest.input_at(found)) or self._break_ties(reach, own, rival, work):
                return True
            if not self.ensemble.repeatable:
                return False
        self.lower = reach.radius
        return True

    def _break_ties(self, reach: Reachable, own: int, rival: int, work: Work) -> bool:
        """Search again where rounding decides, which depends on every tree's leaf. Whether an error was found."""
        contest = Duel.of(reach, own, rival, every_leaf=True)

        def wins(cells: Ints) -> bool:
            work.spend(20_000 * len(self.ensemble.roots))
            return self._offer(contest.input_at(cells))

        return search(contest, work, wins) is not None

    def _offer(self, x: Floats) -> bool:
        """Whether `x` is an error, and the nearest so far. The estimator is asked only where rounding decides."""
        scores = self.ensemble.scores(x[None])[0]
        lead = scores[self.labels != self.y].max() - scores[self.labels == self.y].max()
        if lead < -self.ensemble.rounding or (lead <= self.ensemble.rounding and self.judge(x) == self.y):
            return False
        distance = float(np.linalg.norm(x - self.x, self.norm))
        if distance < self.upper:
            self.upper, self.error = distance, x
        return True


def tree_search(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """A proof or an error for each point and radius, unless the point's budget runs out first."""
    fitted = fitted_of(target, is_known, "an ensemble of trees")
    model = target.model
    assert model is not None
    ensemble = ensemble_of(fitted, model, query.x, query.box)

    def judge(x: Floats) -> int:
        return int(model(torch.from_numpy(x[None]).to(query.x)))

    x, low, high = (each.double().cpu().numpy() for each in (query.x, *sepbench.limits(query.x, query.box)))
    known = zip(query.y.tolist(), query.lower.tolist(), query.upper.tolist(), strict=True)
    cases = [
        Case(ensemble, fitted.labels, judge, x[row], y, low[row], high[row], query.norm, lower, upper)
        for row, (y, lower, upper) in enumerate(known)
    ]
    for case in cases:
        with contextlib.suppress(OutOfWork):
            case.settle(query.radii, Work(query.budget))
    errors = np.stack([np.full_like(case.x, math.nan) if case.error is None else case.error for case in cases])
    radius = query.lower.new_tensor([case.lower for case in cases])
    return sepbench.Evidence(radius.where(radius > query.lower, 0), candidates=torch.from_numpy(errors).to(query.x))
