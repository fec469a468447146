"""The linear relaxation of a contest, after Kantchelian et al. (2016), with the conditions of each tree pooled.

A variable for each leaf says that it is reached, and one for each cell that its feature is in that cell or a later
one. HiGHS only proposes multipliers: the bound is recomputed from them, so it holds whatever the solver did.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepbench_defenses.verifiers.estimators.pipeline import Bools, Floats, Ints
from sepbench_defenses.verifiers.trees.contest import Duel, Region
from sepbench_defenses.verifiers.trees.reach import LEEWAY


@dataclass(frozen=True)
class Solution:
    """No choice in a region gains more than `bound`.

    Attributes:
        with_leaf, with_cell: the same for the choices that reach each leaf, and that pick each cell.
        onward: for each cell, the relaxation's share of that cell and the later ones.
        pressure: for each cell, the gain that the multipliers set on crossing into it from the cell before.
        pivots: the simplex iterations taken.
    """

    bound: float
    with_leaf: Floats
    with_cell: Floats
    onward: Floats
    pressure: Floats
    pivots: int


class Relaxation:
    """Maximise `gain`·v subject to `matrix`·v ≤ `limits`. Each solve starts from the basis of the one before."""

    def __init__(self, contest: Duel) -> None:
        import highspy
        from scipy import sparse

        self.contest, leaves, cells = contest, len(contest.gain), len(contest.owner)
        self.gain = np.pad(contest.gain, (0, cells))
        later = np.delete(np.arange(cells), contest.whole.first)
        steps = np.diff(contest.cost, prepend=0)
        steps[contest.whole.first] = contest.cost[contest.whole.first]
        trees, tree = np.unique(contest.tree, return_inverse=True)
        one_leaf = sparse.coo_array((np.ones(leaves), (tree, np.arange(leaves))), (len(trees), leaves))
        each = sparse.identity(cells, format="csr")
        rising, at = self._pooled(contest.first > contest.whole.first[contest.feature], contest.first, 1)
        falling, after = self._pooled(contest.last < contest.whole.last[contest.feature], contest.last + 1, -1)
        blocks = [[rising, -each[at]], [falling, each[after]], [one_leaf, None], [None, each[later] - each[later - 1]]]
        self.matrix = sparse.csr_array(sparse.bmat([*blocks, [None, sparse.csr_array(steps[None])]]))
        self.limits = np.repeat([0, 1, 1, 0, 1 + 2 * LEEWAY], [len(at), len(after), len(trees), len(later), 1])
        self._linked, self._transposed = np.concatenate([at, after]), self.matrix.T.tocsr()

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

    @property
    def size(self) -> int:
        return len(self.limits) + len(self.gain)

    def solve(self, region: Region, need: float, pivots: int) -> Solution:
        """Stop after `pivots` iterations, or once the bound is below `need`."""
        contest, solver, leaves = self.contest, self._solver, len(region.alive)
        cells = np.arange(len(contest.owner))
        low = np.concatenate([np.zeros(leaves), cells <= region.first[contest.owner]])
        high = np.concatenate([region.alive, cells <= region.last[contest.owner]]).astype(np.float64)
        solver.changeColsBounds(len(low), self._columns, low, high)
        solver.setOptionValue("simplex_iteration_limit", min(pivots, 2**30))
        solver.setOptionValue("objective_bound", 1e-3 - need)
        solver.run()
        found = solver.getSolution()
        prices = np.nan_to_num(-np.array(found.row_dual)).clip(0, 1e6)
        reduced = self.gain - self._transposed @ prices
        error = 1e-13 * (self.gain.sum() + prices.sum())
        # Given the prices, each leaf is free, and each feature picks the cell with the best running sum.
        running = reduced[leaves:].cumsum()
        running -= (running - reduced[leaves:])[contest.whole.first][contest.owner]
        running[(cells < region.first[contest.owner]) | (cells > region.last[contest.owner])] = -np.inf
        best = np.maximum.reduceat(running, contest.whole.first)
        bound = float(prices @ self.limits + reduced[:leaves].clip(min=0) @ region.alive + best.sum() + error)
        return Solution(
            bound,
            bound + reduced[:leaves].clip(max=0),
            bound + running - best[contest.owner],
            np.array(found.col_value)[leaves:],
            np.bincount(self._linked, prices[: len(self._linked)], len(cells)).astype(np.float64),
            max(0, solver.getInfo().simplex_iteration_count),
        )

    def _pooled(self, binding: Bools, cell: Ints, way: int) -> tuple[object, Ints]:
        """A row for each tree and cell that a condition names, over the tree's leaves that ask as much or more."""
        from scipy import sparse

        contest, count = self.contest, len(self.contest.owner) + 1
        leaf, cell = contest.leaf[binding], cell[binding]
        keys, one, row = np.unique(contest.tree[leaf] * count + way * cell, return_index=True, return_inverse=True)
        group = contest.tree[leaf[one]] * count + way * contest.owner[cell[one]]
        spans = row - np.searchsorted(group, group)[row] + 1
        rows = row.repeat(spans) - (np.arange(spans.sum()) - (spans.cumsum() - spans).repeat(spans))
        shape = (len(keys), len(contest.gain))
        return sparse.coo_array((np.ones(len(rows)), (rows, leaf.repeat(spans))), shape), cell[one]
