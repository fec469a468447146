"""One question about one point: can an adversary gain enough from the trees to meet a clause, within the radius?

The cuts divide each feature into *cells*. An adversary picks a cell of each feature, pays for those that are not the
point's own, and collects the gain of every leaf whose conditions hold.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.trees.ensemble import NONE
from sepbench_verifiers.trees.reach import LEEWAY, Clause, Reach


@dataclass(frozen=True)
class Region:
    """Each feature keeps to the cells `first` to `last`, and only the `alive` leaves can be part of a win."""

    first: Ints
    last: Ints
    alive: Bools


@dataclass(frozen=True)
class Duel:
    """Only the features that matter are counted, and their cells are numbered in one sequence.

    Attributes:
        features, home: for each feature, its index in `x` and the cell of `x`.
        owner, value, cost: for each cell, its feature, its value nearest to `x`, and the share of the radius that
            going there uses up. Costs add up to at most 1; in ℓ∞ they are all 0.
        edge: for each cell but a feature's first, the last value before it.
        gain, tree: for each leaf, in order of tree. In each of its rows, a win needs a total gain of `need`.
        leaf, feature, first, last: for each condition, the leaf that needs a feature to be in a run of cells.
    """

    x: Floats
    features: Ints
    home: Ints
    owner: Ints
    value: Floats
    cost: Floats
    edge: Floats
    gain: Floats
    tree: Ints
    need: Floats
    leaf: Ints
    feature: Ints
    first: Ints
    last: Ints

    @classmethod
    def of(cls, reach: Reach, clause: Clause, *, every_leaf: bool = False) -> "Duel":
        """Leaves that gain nothing are left out, unless `every_leaf` is wanted."""
        gain, need = reach.stakes(clause)
        kept, conditions, cuts = np.any(gain > 0, axis=0) | every_leaf, reach.paths, reach.cuts
        rows = kept[conditions.leaf]
        over, under = conditions.over[rows], conditions.under[rows]
        used = np.setdiff1d(np.concatenate([over, under]), [NONE])
        features, place, counts = np.unique(cuts.feature[used], return_inverse=True, return_counts=True)
        owner, ends = np.arange(len(features)).repeat(counts + 1), (counts + 1).cumsum()
        left_of, right = np.arange(len(used)) + place, reach.right[used]
        value, (cost, edge) = reach.x[features][owner], np.zeros((2, len(owner)))
        edge[left_of + 1] = cuts.below[used]
        beyond = np.where(right, left_of, left_of + 1)
        value[beyond] = np.where(right, cuts.below[used], cuts.above[used])
        cost[beyond] = 0 if reach.norm.is_box else reach.toll[used] / reach.limit
        home = np.delete(np.arange(len(owner)), beyond)
        feature = np.searchsorted(features, conditions.feature[rows])
        first = np.where(over == NONE, (ends - counts - 1)[feature], np.searchsorted(used, over) + feature + 1)
        last = np.where(under == NONE, ends[feature] - 1, np.searchsorted(used, under) + feature)
        leaf = (kept.cumsum() - 1)[conditions.leaf[rows]]
        cells, leaves = (owner, value, cost, edge), (gain[:, kept], reach.tree[kept], need)
        return cls(reach.x, features, home, *cells, *leaves, leaf, feature, first, last)

    @property
    def size_of_pass(self) -> int:
        """The work of going over the duel once: the entries touched, and as many as a call's overhead is worth."""
        return len(self.leaf) + len(self.owner) + 4000

    @cached_property
    def whole(self) -> Region:
        first = np.searchsorted(self.owner, np.arange(len(self.features)))
        last = np.searchsorted(self.owner, np.arange(len(self.features)), side="right") - 1
        return Region(first, last, np.ones(len(self.tree), dtype=bool))

    @cached_property
    def _tree_starts(self) -> Ints:
        return np.diff(self.tree, prepend=-1).nonzero()[0]

    def input_at(self, cells: Ints) -> Floats:
        x = self.x.copy()
        x[self.features] = self.value[cells]
        return x

    def nearest(self, region: Region) -> Ints:
        """The cheapest cells of a region."""
        return self.home.clip(region.first, region.last)

    def wins(self, cells: Ints) -> bool:
        """Whether choosing `cells`, one for each feature, gains enough."""
        return bool((self.gain @ (self._per_leaf(self._failed(cells)) == 0) >= self.need).all())

    def narrowed(self, region: Region) -> Region | None:
        """`region` without the cells and leaves that cost too much, or None if it plainly cannot gain enough."""
        paid = self.cost[self.nearest(region)]
        spare = 1 + LEEWAY - paid.sum()
        if spare < 0 or (region.first > region.last).any():
            return None
        region = self.kept_to(region, self.cost - paid[self.owner] <= spare)
        first = np.maximum(self.first, region.first[self.feature])
        last = np.minimum(self.last, region.last[self.feature])
        extra = self.cost[self.home[self.feature].clip(first, last)] - paid[self.feature]
        alive = region.alive & (self._per_leaf(np.where(first <= last, extra, 2.0)) <= spare)
        best = np.maximum.reduceat(self.gain * alive, self._tree_starts, 1).sum(1) if len(alive) else 0
        return Region(region.first, region.last, alive) if (best >= self.need).all() else None

    def kept_to(self, region: Region, cells: Bools) -> Region:
        """The least region that holds those of its cells that are marked. It is empty if a feature has none."""
        if not len(cells):
            return region
        index, starts = np.arange(len(cells)), self.whole.first
        cells = cells & (index >= region.first[self.owner]) & (index <= region.last[self.owner])
        first = np.minimum.reduceat(np.where(cells, index, len(cells) - 1), starts)
        return Region(first, np.maximum.reduceat(np.where(cells, index, 0), starts), region.alive)

    def climb(self, cells: Ints, steps: int) -> tuple[Ints, int]:
        """Improve the weakest row one feature at a time, by gain for cost. Gives affordable cells and the steps."""
        cells, count = cells.copy(), len(self.owner)
        for step in range(1, steps + 1):
            failed = self._failed(cells)
            failures = self._per_leaf(failed)
            spare, lead = 1 - self.cost[cells].sum(), self.gain @ (failures == 0) - self.need
            if not count or (spare >= 0 and lead.min() >= 0):
                return cells, step
            # A leaf depends on one feature alone when all its other conditions hold.
            hanging = self.gain[lead.argmin()][self.leaf] * (failures[self.leaf] == failed)
            levels = np.bincount(self.first, hanging, count + 1) - np.bincount(self.last + 1, hanging, count + 1)
            levels = levels[:count].cumsum()
            gained, paid = levels - levels[cells][self.owner], self.cost - self.cost[cells][self.owner]
            if spare < 0:
                merit = np.where(paid < 0, (gained - 1e-9) / np.clip(-paid, 1e-12, 1e-12 - spare), -math.inf)
            else:
                useful = (paid <= spare) & ((gained > 1e-9) | ((gained > -1e-12) & (paid < 0)))
                merit = np.where(useful, (gained + 1e-9) / np.maximum(paid + spare / 50, 1e-9), -math.inf)
            if merit[best := merit.argmax()] == -math.inf:
                return cells, step
            cells[self.owner[best]] = best
        return (cells if self.cost[cells].sum() <= 1 else self.home), steps

    def _failed(self, cells: Ints) -> Bools:
        chosen = cells[self.feature]
        return (chosen < self.first) | (chosen > self.last)

    def _per_leaf(self, values: Floats | Bools) -> Floats:
        return np.bincount(self.leaf, values, len(self.tree)).astype(np.float64, copy=False)
