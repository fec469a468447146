"""The linear relaxation of a duel, after Kantchelian et al. (2016), with the conditions of each tree pooled.

A variable for each leaf says that it is reached, and one for each cell that its feature is in that cell or a later
one. The gain of the first row is maximised, and the other rows are constraints.
HiGHS only proposes multipliers: the bound is recomputed from them, so it holds whatever the solver did.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.trees.duel import Duel, Region
from sepbench_verifiers.trees.proof import Multipliers
from sepbench_verifiers.trees.reach import LEEWAY

PENALTY = 1e3
"""For falling short in a row other than the first. With it the program always has a solution."""


@dataclass(frozen=True)
class Solution:
    """No choice in a region gains more than `bound` in the first row, and enough in the others.

    Attributes:
        with_leaf, with_cell: the same for the choices that reach each leaf, and that pick each cell.
        onward: for each cell, the relaxation's share of that cell and the later ones.
        pressure: for each cell, the gain that the multipliers set on crossing into it from the cell before.
        prices: the multipliers, as `Relaxation.multipliers` reads them.
        pivots: the simplex iterations taken.
    """

    bound: float
    with_leaf: Floats
    with_cell: Floats
    onward: Floats
    pressure: Floats
    prices: Floats
    pivots: int


class Relaxation:
    """Maximise `gain`·v subject to `matrix`·v ≤ `limits`. Each solve starts from the basis of the one before."""

    def __init__(self, duel: Duel) -> None:
        import highspy
        from scipy import sparse

        self.duel, leaves, cells = duel, len(duel.tree), len(duel.owner)
        self.gain = np.pad(duel.gain[0], (0, cells))
        later = np.delete(np.arange(cells), duel.whole.first)
        steps = np.diff(duel.cost, prepend=0)
        steps[duel.whole.first] = duel.cost[duel.whole.first]
        trees, tree = np.unique(duel.tree, return_inverse=True)
        rising, rising_tree, at = self._pooled(duel.first > duel.whole.first[duel.feature], duel.first, 1)
        falling, falling_tree, after = self._pooled(duel.last < duel.whole.last[duel.feature], duel.last + 1, -1)
        others = duel.gain[1:].nonzero()
        # For each kind of row, its entries: in which of those rows, in which columns, and their values.
        blocks: list[tuple[int, list[tuple[Any, Any, Any]]]] = [
            (len(at), [(*rising, 1), (np.arange(len(at)), leaves + at, -1)]),
            (len(after), [(*falling, 1), (np.arange(len(after)), leaves + after, 1)]),
            (len(trees), [(tree, np.arange(leaves), 1)]),
            (len(later), [(np.arange(len(later)), leaves + later - back, 1 - 2 * back) for back in (0, 1)]),
            (1, [(0, leaves + steps.nonzero()[0], steps[steps != 0])]),
            (len(duel.need) - 1, [(*others, -duel.gain[1:][others])]),
        ]
        starts = np.cumsum([0, *(count for count, _ in blocks)])
        parts = [
            np.broadcast_arrays(start + row, column, value)
            for start, (_, entries) in zip(starts, blocks, strict=False)
            for row, column, value in entries
        ]
        rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
        self.matrix = sparse.csr_array((values, (rows, columns)), (starts[-1], len(self.gain)), dtype=np.float64)
        limits = np.repeat([0, 1, 1, 0, 1 + 2 * LEEWAY], [len(at), len(after), len(trees), len(later), 1])
        self.limits, self._ball = np.append(limits, -duel.need[1:]), len(limits) - 1
        self._linked, self._transposed = np.concatenate([at, after]), self.matrix.T
        self._linked_tree, self._rising = np.concatenate([rising_tree, falling_tree]), len(at)

        solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        self._solver = solver
        options = {"output_flag": False, "presolve": "off", "solver": "simplex", "simplex_scale_strategy": 0}
        for name, value in (options | {"simplex_dual_edge_weight_strategy": 1}).items():
            solver.setOptionValue(name, value)
        self._columns = np.arange(len(self.gain), dtype=np.int32)
        solver.addVars(len(self.gain), np.zeros_like(self.gain), np.ones_like(self.gain))
        solver.changeColsCost(len(self.gain), self._columns, -self.gain)
        matrix, lowest = self.matrix, np.full(len(self.limits), -highspy.kHighsInf)
        solver.addRows(len(lowest), lowest, self.limits, matrix.nnz, matrix.indptr, matrix.indices, matrix.data)
        if len(soft := np.arange(len(limits), len(lowest), dtype=np.int32)):
            solver.addCol(PENALTY, 0, highspy.kHighsInf, len(soft), soft, -np.ones(len(soft)))

    @property
    def size(self) -> int:
        return len(self.limits) + len(self.gain)

    def solve(self, region: Region, pivots: int) -> Solution:
        """Stop after `pivots` iterations, or once the bound is too low for a win."""
        duel, solver, leaves = self.duel, self._solver, len(region.alive)
        cells = np.arange(len(duel.owner))
        low = np.concatenate([np.zeros(leaves), cells <= region.first[duel.owner]])
        high = np.concatenate([region.alive, cells <= region.last[duel.owner]]).astype(np.float64)
        solver.changeColsBounds(len(low), self._columns, low, high)
        solver.setOptionValue("simplex_iteration_limit", pivots)
        solver.setOptionValue("objective_bound", 1e-3 - duel.need[0])
        solver.run()
        found = solver.getSolution()
        prices = np.nan_to_num(-np.array(found.row_dual)).clip(0, 1e6)
        reduced = self.gain - self._transposed @ prices
        error = 1e-11 * (self.gain.sum() + prices.sum() + prices[self._ball + 1 :] @ duel.gain[1:].sum(1))
        # Given the prices, each leaf is free, and each feature picks the cell with the best running sum.
        running = reduced[leaves:].cumsum()
        running -= (running - reduced[leaves:])[duel.whole.first][duel.owner]
        running[(cells < region.first[duel.owner]) | (cells > region.last[duel.owner])] = -np.inf
        best = np.maximum.reduceat(running, duel.whole.first)
        bound = float(prices @ self.limits + reduced[:leaves].clip(min=0) @ region.alive + best.sum() + error)
        return Solution(
            bound,
            bound + reduced[:leaves].clip(max=0),
            bound + running - best[duel.owner],
            np.array(found.col_value)[leaves : len(low)],
            np.bincount(self._linked, prices[: len(self._linked)], len(cells)).astype(np.float64),
            prices,
            max(0, solver.getInfo().simplex_iteration_count),
        )

    def multipliers(self, solution: Solution) -> Multipliers:
        duel, used = self.duel, solution.prices[: len(self._linked)].nonzero()[0]
        cell, weights = self._linked[used], np.append(1, solution.prices[self._ball + 1 :])
        sides = self._linked_tree[used], duel.features[duel.owner[cell]], duel.edge[cell], used < self._rising
        return Multipliers(weights, float(solution.prices[self._ball]), *sides, solution.prices[used])

    def _pooled(self, binding: Bools, cell: Ints, way: int) -> tuple[tuple[Ints, Ints], Ints, Ints]:
        """A row for each tree and cell that a condition names, over the tree's leaves that ask as much or more."""
        duel, count = self.duel, len(self.duel.owner) + 1
        leaf, cell = duel.leaf[binding], cell[binding]
        _, one, row = np.unique(duel.tree[leaf] * count + way * cell, return_index=True, return_inverse=True)
        group = duel.tree[leaf[one]] * count + way * duel.owner[cell[one]]
        spans = row - np.searchsorted(group, group)[row] + 1
        rows = row.repeat(spans) - (np.arange(spans.sum()) - (spans.cumsum() - spans).repeat(spans))
        return (rows, leaf.repeat(spans)), duel.tree[leaf[one]], cell[one]
