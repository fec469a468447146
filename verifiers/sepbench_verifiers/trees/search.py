"""Decides one problem about an ensemble: by the trees one at a time, then by local search, then by branch and bound."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.problems import Outcome, Problems, Proved, Refuted, Unknown
from sepbench_verifiers.trees.branching import branched, climbed
from sepbench_verifiers.trees.duel import Duel
from sepbench_verifiers.trees.ensemble import NONE, Cuts
from sepbench_verifiers.trees.proof import Arrays, Case, written_out
from sepbench_verifiers.trees.reach import Clause, Reach


class TreeSearch:
    """For one `problem` about the scores, whose region holds its centre, where the trees compare `row`.

    It can be asked about any smaller radius too, and keeps what it learns: there is no counterexample within `lower`,
    and `error` is one at the distance `upper`. Where rounding decides, `judge` tells whether an input is one.
    """

    def __init__(
        self, cuts: Cuts, problem: Problems, row: Floats, judge: Callable[[Floats], bool], *, proofs: bool = False
    ) -> None:
        self._ensemble, self._region, self._row, self._judge, self._proofs = (
            cuts.ensemble,
            problem.regions,
            row,
            judge,
            proofs,
        )
        conditions, self._free = problem.conditions, (problem.regions.low < problem.regions.high)[0].cpu().numpy()
        parts = (conditions.matrix(len(cuts.ensemble.offset)), conditions.limit, conditions.strict)
        self._clauses = [Clause(*each) for each in zip(*(part.cpu().numpy() for part in parts), strict=True)]
        self._reach = reach = Reach.of(cuts, problem.regions, row)
        found = [reach.safe_radius(clause) for clause in self._clauses]
        self._safe = np.array([radius for radius, _ in found])
        self._cases: list[tuple[Case, float] | None] = [(Case(), 1.0)] * len(found)
        self._going: tuple[float, Steps[Unknown | None]] | None = None
        self.work = float(len(reach.toll) + 10 * len(reach.leaves) * len(found))
        """Done so far."""
        self.upper, self.error = math.inf, reach.x
        if (leaf := min(found, default=(0.0, NONE))[1]) != NONE:
            self._offer(cuts.toward(np.array([leaf]), reach.x[None], self._free[None])[0])

    @property
    def lower(self) -> float:
        return float(self._safe.min(initial=self._reach.radius))

    @property
    def proof(self) -> Arrays | None:
        """Of `lower`, if proofs were asked for. There is none where the `judge` decided a tie."""
        cases = [case for case in self._cases if case is not None]
        whole = self._proofs and len(cases) == len(self._cases)
        return written_out(cases, max((len(each.limit) for each in self._clauses), default=1)) if whole else None

    def run(
        self, budget: float = math.inf, radius: float | None = None, progress: Callable[[], None] = lambda: None
    ) -> Outcome[Arrays]:
        """Go on until `work` reaches the `budget`. A later call for the same radius continues from there."""
        radius = self._reach.radius if radius is None else min(radius, self._reach.radius)
        if self._going is None or self._going[0] != radius:
            self._going = radius, self._decide(self._reach.within(radius))
        while self.lower < radius < self.upper:
            if self.work >= budget:
                return Unknown()
            progress()
            try:
                self.work += next(self._going[1])
            except StopIteration as end:
                self._going = None
                if self.lower < radius < self.upper:
                    return end.value or Unknown("the nearest counterexample lies on the very boundary")
                break
        return Proved(self.proof) if radius <= self.lower else Refuted(torch.from_numpy(self.error))

    def _decide(self, reach: Reach) -> Steps[Unknown | None]:
        yield 10 * len(reach.paths.leaf)
        rivals = [int(at) for at in self._safe.argsort(kind="stable") if self._safe[at] < reach.radius]
        for at in rivals:
            duel = Duel.of(reach, self._clauses[at])
            yield 6 * duel.size_of_pass
            found = yield from climbed(duel, duel.home)
            if found is not None and self._offer(duel.input_at(found)):
                return None
        for at in rivals:
            duel, root = Duel.of(reach, self._clauses[at]), Case() if self._proofs else None
            if (found := (yield from branched(duel, root=root))) is not None:
                if self._offer(duel.input_at(found)):
                    return None
                # Rounding decides, and it depends on every tree's leaf.
                duel, root = Duel.of(reach, self._clauses[at], every_leaf=True), None
                if (yield from branched(duel, partial(self._breaks_tie, duel))) is not None:
                    return None
                if not self._ensemble.reading.repeatable:
                    return Unknown("rounding decides a tie, and the estimator adds its trees in no fixed order")
            self._safe[at], self._cases[at] = self._no_new_leaf(reach), (root, reach.limit) if root else None
        return None

    def _no_new_leaf(self, reach: Reach) -> float:
        """The largest radius at which the adversary has the choices of `reach`, as far as that is plain."""
        if not reach.norm.is_box:
            return reach.radius
        toll = reach.toll[reach.toll > reach.limit].min(initial=math.inf)
        return min(max(reach.radius, reach.short_of(toll)), self._reach.radius)

    def _breaks_tie(self, duel: Duel, cells: Ints) -> Steps[bool]:
        yield 20_000 * len(self._ensemble.roots)
        return self._offer(duel.input_at(cells))

    def _offer(self, x: Floats) -> bool:
        """Whether `x` is a counterexample. The nearest is kept."""
        ensemble = self._ensemble
        scores = ensemble.scores(ensemble.sides(self._row, x, self._free))
        excess = min(float(((each.weight @ scores - each.limit) / each.spread).max()) for each in self._clauses)
        if excess > ensemble.rounding or (excess >= -ensemble.rounding and not self._judge(x)):
            return False
        distance = float(self._region.length(self._region.x.new_tensor(x) - self._region.x))
        if distance < self.upper:
            self.upper, self.error = distance, x
        return True
