"""Branch and bound over the cells of one duel. Work is counted in array entries, of which a pass touches each once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sepbench_verifiers.arrays import Ints
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.trees.duel import Duel, Region
from sepbench_verifiers.trees.proof import Case
from sepbench_verifiers.trees.relaxation import Relaxation, Solution

CLIMB = 200
"""The most steps of one local search."""
SLICE = 1e7
"""The most work of one call of the solver."""


def climbed(duel: Duel, start: Ints) -> Steps[Ints | None]:
    """Cells that gain enough, if a local search from `start` finds some."""
    cells, steps = duel.climb(start, CLIMB)
    yield steps * duel.size_of_pass
    return cells if duel.wins(cells) else None


def branched(
    duel: Duel, accept: Callable[[Ints], Steps[bool]] | None = None, root: Case | None = None
) -> Steps[Ints | None]:
    """Cells within the radius that gain enough and that pass `accept`, or None if there are none.

    `accept` must answer alike for all choices that reach the same leaves. The cases are written down in a `root`.
    """
    need, pending, relaxation, visited = duel.need[0], [(duel.whole, root)], None, 0
    while pending:
        yield 2 * duel.size_of_pass
        given, case = pending.pop()
        if (region := duel.narrowed(given)) is None:
            continue
        if duel.wins(nearest := duel.nearest(region)):
            if accept is None or (yield from accept(nearest)):
                return nearest
            # Rounding saved a tie. Any other choice that matters changes whether some leaf is reached.
            if (cell := _first_open(duel, region)) is not None:
                pending += _halves(duel, region, cell, case)
            continue
        if (region.first == region.last).all():
            continue
        if relaxation is None:
            yield 20 * duel.size_of_pass
            relaxation = Relaxation(duel)
        solution = yield from _solved(relaxation, region)
        if solution.bound < need:
            if case is not None:
                case.multipliers = relaxation.multipliers(solution)
            continue
        if case is None:
            # A proof would need these multipliers too, at every case and not only at the last ones.
            region = replace(region, alive=region.alive & ~(solution.with_leaf < need))
            region = duel.kept_to(region, ~(solution.with_cell < need))
        rounded = duel.whole.first + np.bincount(duel.owner, solution.onward > 0.5).astype(np.int64) - 1
        visited += 1
        if visited % 4 == 1 or np.minimum(solution.onward, 1 - solution.onward).max() < 1e-6:
            found = yield from climbed(duel, rounded.clip(region.first, region.last))
            if found is not None and (accept is None or (yield from accept(found))):
                return found
        if (cell := _choice(duel, region, solution)) is None:
            pending.append((region, case))
        else:
            pending += _halves(duel, region, cell, case)[:: 1 if solution.onward[cell] > 0.5 else -1]
    return None


def _solved(relaxation: Relaxation, region: Region) -> Steps[Solution]:
    pivot = 300 + relaxation.size // 4
    most = 1 + int(SLICE / pivot)
    while True:
        solution = relaxation.solve(region, most)
        yield solution.pivots * pivot + 4 * relaxation.size + 2 * relaxation.duel.size_of_pass
        if solution.pivots < most:
            return solution


def _choice(duel: Duel, region: Region, solution: Solution) -> int | None:
    """The cell at which to divide a region, or None if it has one cell of each feature."""
    cells = np.arange(len(duel.owner))
    divides = (cells > region.first[duel.owner]) & (cells <= region.last[duel.owner])
    doubt = np.minimum(solution.onward, 1 - solution.onward).clip(min=0)
    merit = np.nan_to_num((doubt + 1e-9) * (solution.pressure + 1e-6))
    return int(np.where(divides, merit, -1).argmax()) if divides.any() else None


def _first_open(duel: Duel, region: Region) -> int | None:
    """A cell at which a condition of a living leaf divides the region."""
    alive, first, last = region.alive[duel.leaf], region.first[duel.feature], region.last[duel.feature]
    cells = np.concatenate([duel.first[alive & (duel.first > first)], duel.last[alive & (duel.last < last)] + 1])
    return int(cells[0]) if len(cells) else None


def _halves(duel: Duel, region: Region, cell: int, case: Case | None) -> list[tuple[Region, Case | None]]:
    """The parts of `region` before `cell`, and from it on."""
    first, last = region.first.copy(), region.last.copy()
    first[duel.owner[cell]], last[duel.owner[cell]] = cell, cell - 1
    parts = (None, None) if case is None else case.divide(int(duel.features[duel.owner[cell]]), duel.edge[cell])
    return [(replace(region, last=last), parts[0]), (replace(region, first=first), parts[1])]
