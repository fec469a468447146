"""The leaves that an adversary can reach from one point, and what each tree alone could do with them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.problems.norms import Norm
from sepbench_verifiers.problems.regions import Regions
from sepbench_verifiers.trees.ensemble import NONE, Cuts

LEEWAY = 1e-11
"""Relative, for the float64 rounding of distances."""
QUANTUM = 2.0**-10
"""Multiples of this add up exactly."""
NUDGE = 1e-6


@dataclass(frozen=True)
class Clause:
    """Scores s meet it where each entry of `weight`·s is at most its `limit`, or below it if `strict`."""

    weight: Floats
    limit: Floats
    strict: Bools

    @property
    def spread(self) -> Floats:
        """How much each row is rounded, compared with a difference of two scores."""
        spread: Floats = np.abs(self.weight).sum(1) / 2
        return spread


@dataclass(frozen=True)
class Paths:
    """A leaf is reached when all its rows hold: its `feature` lies above the cut `over` and below the cut `under`.

    `leaf` counts within a `Reach`. A cut that no allowed input fails is `NONE`. A leaf names a feature only once.
    """

    leaf: Ints
    feature: Ints
    over: Ints
    under: Ints


@dataclass(frozen=True)
class Reach:
    """The `leaves` within `radius` of `x`, in order of tree. A cost is a distance to the norm's `power`.

    `toll` is what it costs to cross each cut, and `right` tells on which side of it `x` lies.
    """

    cuts: Cuts
    x: Floats
    norm: Norm
    radius: float
    toll: Floats
    right: Bools
    leaves: Ints
    cost: Floats

    @classmethod
    def of(cls, cuts: Cuts, region: Regions, row: Floats) -> "Reach":
        """For one `region` that holds its centre. `row` is what the trees compare there."""
        ensemble, norm, radius = cuts.ensemble, region.norm, float(region.eps)
        x, down, up = (each[0].cpu().numpy() for each in (region.x, region.low, region.high))
        unit = np.ones_like(x) if region.unit is None else region.unit[0].cpu().numpy()
        # Where only the ball limits a feature, tolls decide.
        low, high = np.where(down > -radius * unit, x + down, -math.inf), np.where(up < radius * unit, x + up, math.inf)
        right, free = x[cuts.feature] > cuts.below, down < up
        allowed = (
            np.where(right, cuts.below >= low[cuts.feature], cuts.above <= high[cuts.feature]) & free[cuts.feature]
        )
        distance = np.abs(np.where(right, cuts.below, cuts.above) - x[cuts.feature]) / unit[cuts.feature]
        toll, sides = np.where(allowed, distance**norm.power, math.inf), ensemble.sides(row, x, free)
        # The last entry is that of `NONE`.
        open_cut = np.append(free[cuts.feature], False)
        rise, fall = (np.where(open_cut, np.append(np.where(way, toll, 0), 0), 0) for way in (~right, right))
        (between, before), nodes, cost, found = cuts.ranges, ensemble.roots, np.zeros(len(ensemble.roots)), []
        while len(nodes):
            ended = ensemble.split[nodes] == NONE
            found.append((nodes[ended], cost[ended]))
            parents, cost = nodes[~ended], cost[~ended].repeat(2)
            nodes, taken = ensemble.children[parents].flatten(), sides[ensemble.split[parents], None] == [False, True]
            (over, under), (was_over, was_under) = between[nodes].T, before[nodes].T
            now, was = rise[over] + fall[under], rise[was_over] + fall[was_under]
            cost = np.maximum(cost, now) if norm.is_box else cost + (now - was)
            possible = np.where(
                open_cut[cuts.cut[parents]].repeat(2), (over < under) | (under == NONE), taken.flatten()
            )
            kept = possible & (cost <= _limit(radius, norm))
            nodes, cost = nodes[kept], cost[kept]
        leaves, cost = (np.concatenate(part) for part in zip(*found, strict=True))
        order = leaves.argsort()
        return cls(cuts, x, norm, radius, toll, right, leaves[order], cost[order])

    @property
    def limit(self) -> float:
        """The greatest cost allowed."""
        return _limit(self.radius, self.norm)

    def within(self, radius: float) -> "Reach":
        """The same for a smaller radius."""
        kept = self.cost <= _limit(radius, self.norm)
        return replace(self, radius=radius, leaves=self.leaves[kept], cost=self.cost[kept])

    def short_of(self, cost: float) -> float:
        """A radius that does not pay for that `cost`."""
        return float(cost ** (1 / self.norm.power) * (1 - 2 * LEEWAY))

    @cached_property
    def tree(self) -> Ints:
        return self.cuts.ensemble.tree[self.leaves]

    @cached_property
    def starts(self) -> Ints:
        """Where each tree's leaves begin. Each tree has one at least: that of `x`."""
        return np.searchsorted(self.tree, np.arange(len(self.cuts.ensemble.roots)))

    def stakes(self, clause: Clause) -> tuple[Floats, Floats]:
        """For each row: a gain for each leaf, 0 for the worst of its tree, and the sum that the row needs."""
        ensemble, weight = self.cuts.ensemble, clause.weight
        value, rounding = ensemble.value[self.leaves], ensemble.rounding * clause.spread
        gain, need = -weight @ value.T, weight @ ensemble.offset - clause.limit - rounding
        if (tied := clause.strict & ensemble.exact & (clause.limit == 0) & (rounding < NUDGE / 2)).any():
            # Forests often tie, which a strict row does not count. Only a sum that is rounded could break a tie.
            tied &= (weight % 1 == 0).all(1)
            rounded = np.abs(weight) @ (value % QUANTUM).T > 0
            gain, need = gain + NUDGE * (rounded & tied[:, None]), need + NUDGE * tied
        worst = np.minimum.reduceat(gain, self.starts, 1)
        gain, need = gain - worst[:, self.tree], need - worst.sum(1)
        return gain, np.where((gain % 1 == 0).all(1), np.ceil(need) - NUDGE, need)

    def safe_radius(self, clause: Clause) -> tuple[float, int]:
        """A radius within which the clause fails even if each tree picks its own leaf; and the leaf that ends it.

        The leaf is `NONE` if no leaf does. For one tree and one row this is the exact distance.
        """
        return max(map(self._safe_radius, *self.stakes(clause)))

    def _safe_radius(self, gain: Floats, need: float) -> tuple[float, int]:
        if np.maximum.reduceat(gain, self.starts).sum() < need:
            return self.radius, NONE
        if need <= 0:
            return 0.0, NONE
        order = np.lexsort((self.cost, self.tree))
        # Ranks make one running maximum serve all the trees, with no rounding.
        values, rank = np.unique(gain[order], return_inverse=True)
        best = values[np.maximum.accumulate(rank + self.tree * len(values)) % len(values)]
        rise = np.diff(best, prepend=0)
        rise[self.starts] = best[self.starts]
        order, rise = order[rise > 0], rise[rise > 0]
        by_cost = self.cost[order].argsort(kind="stable")
        leaf = int(order[by_cost[min(int(np.searchsorted(rise[by_cost].cumsum(), need)), len(order) - 1)]])
        return self.short_of(self.cost[leaf]), int(self.leaves[leaf])

    @cached_property
    def paths(self) -> Paths:
        cuts, parent = self.cuts, self.cuts.ensemble.parent
        leaf, node, steps = np.arange(len(self.leaves)), self.leaves, [np.zeros((2, 0), dtype=np.int64)]
        while len(leaf := leaf[(climbing := parent[node] != NONE)]):
            steps.append(np.stack([leaf, node[climbing]]))
            node = parent[node[climbing]]
        leaf, node = np.concatenate(steps, 1)
        between, crossable = cuts.ranges[0][node], np.append(self.toll <= self.limit, False)
        between = np.where(crossable[between], between, NONE)
        binding = (between != NONE).any(1)
        leaf, between, feature = leaf[binding], between[binding], cuts.feature[cuts.cut[parent[node[binding]]]]
        # The first row of each leaf and feature is the deepest, and so the tightest.
        kept = np.unique(leaf * len(self.x) + feature, return_index=True)[1]
        return Paths(leaf[kept], feature[kept], between[kept, 0], between[kept, 1])


def _limit(radius: float, norm: Norm) -> float:
    return float(radius**norm.power * (1 + LEEWAY))
