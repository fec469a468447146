"""Branch and bound over the cells of one contest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import Ints
from sepbench_defenses.verifiers.trees.contest import Duel, Region
from sepbench_defenses.verifiers.trees.relaxation import Relaxation, Solution

CLIMB = 200
"""The most steps of one local search."""


class OutOfWork(Exception):
    """The budget ended before the answer."""


@dataclass
class Work:
    """What is `left` of a budget. The unit is about one array entry of one pass over a contest."""

    left: float

    def spend(self, amount: float) -> None:
        if self.left <= 0:
            raise OutOfWork
        self.left -= amount


def climbed(contest: Duel, start: Ints, work: Work) -> Ints | None:
    """Cells that gain enough, if a local search from `start` finds some."""
    cells, steps = contest.climb(start, contest.need, min(CLIMB, 1 + int(max(0, work.left) / contest.size_of_pass)))
    work.spend(steps * contest.size_of_pass)
    return cells if contest.total(cells) >= contest.need else None


def search(contest: Duel, work: Work, wins: Callable[[Ints], bool] = lambda _: True) -> Ints | None:
    """Cells within the radius that gain enough and that `wins` accepts, or None if there are none.

    `wins` must answer alike for all choices that reach the same leaves.
    """
    need, pending, relaxation, visited = contest.need, [contest.whole], None, 0
    while pending:
        sepbench.checkpoint()
        work.spend(2 * contest.size_of_pass)
        if (region := contest.narrowed(pending.pop(), need)) is None:
            continue
        nearest = contest.nearest(region)
        if contest.total(nearest) >= need:
            if wins(nearest):
                return nearest
            # Rounding saved a tie. Any other choice that matters changes whether some leaf is reached.
            if (cell := _first_open(contest, region)) is not None:
                pending += _halves(contest, region, cell)
            continue
        if (region.first == region.last).all():
            continue
        if relaxation is None:
            work.spend(20 * contest.size_of_pass)
            relaxation = Relaxation(contest)
        pivot = 300 + relaxation.size // 4
        solution = relaxation.solve(region, need, 1 + int(max(0, work.left) / pivot))
        work.spend(solution.pivots * pivot + 4 * relaxation.size + 2 * contest.size_of_pass)
        if solution.bound < need:
            continue
        region = replace(region, alive=region.alive & ~(solution.with_leaf < need))
        region = contest.kept_to(region, ~(solution.with_cell < need))
        rounded = contest.whole.first + np.bincount(contest.owner, solution.onward > 0.5).astype(np.int64) - 1
        rounded = rounded.clip(region.first, region.last)
        visited += 1
        doubt = np.minimum(solution.onward, 1 - solution.onward)
        if visited % 4 == 1 or doubt.max() < 1e-6:
            found = climbed(contest, rounded, work)
            if found is not None and wins(found):
                return found
        cell = _choice(contest, region, solution)
        if cell is None:
            pending.append(region)
            continue
        before, after = _halves(contest, region, cell)
        pending += [before, after] if solution.onward[cell] > 0.5 else [after, before]
    return None


def _choice(contest: Duel, region: Region, solution: Solution) -> int | None:
    """The cell at which to divide a region, or None if it has one cell of each feature."""
    cells = np.arange(len(contest.owner))
    divides = (cells > region.first[contest.owner]) & (cells <= region.last[contest.owner])
    doubt = np.minimum(solution.onward, 1 - solution.onward).clip(min=0)
    merit = np.nan_to_num((doubt + 1e-9) * (solution.pressure + 1e-6))
    return int(np.where(divides, merit, -1).argmax()) if divides.any() else None


def _first_open(contest: Duel, region: Region) -> int | None:
    """A cell at which a condition of a living leaf divides the region."""
    alive, first, last = region.alive[contest.leaf], region.first[contest.feature], region.last[contest.feature]
    cells = np.concatenate(
        [contest.first[alive & (contest.first > first)], contest.last[alive & (contest.last < last)] + 1]
    )
    return int(cells[0]) if len(cells) else None


def _halves(contest: Duel, region: Region, cell: int) -> list[Region]:
    """The parts of `region` before `cell`, and from it on."""
    first, last = region.first.copy(), region.last.copy()
    first[contest.owner[cell]], last[contest.owner[cell]] = cell, cell - 1
    return [replace(region, last=last), replace(region, first=first)]
