"""The leaves that an adversary can reach from one point, and what each tree alone could do with them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sepbench_defenses.verifiers.estimators.pipeline import Bools, Floats, Ints
from sepbench_defenses.verifiers.trees.ensemble import NONE, Ensemble

LEEWAY = 1e-12
"""Relative, for the float64 rounding of distances."""
QUANTUM = 2.0**-10
"""Multiples of this add up exactly."""
NUDGE = 1e-6


@dataclass(frozen=True)
class Conditions:
    """A leaf is reached when all its rows hold: its `feature` lies above the cut `over` and below the cut `under`.

    `leaf` counts within a `Reachable`. A cut that no allowed input fails is `NONE`. A leaf names a feature only once.
    """

    leaf: Ints
    feature: Ints
    over: Ints
    under: Ints


@dataclass(frozen=True)
class Reachable:
    """The `leaves` within `radius` of `x`, in order of tree. A cost is a distance to the power p, or itself in ℓ∞.

    `toll` is what it costs to cross each cut, and `right` tells on which side of it `x` lies.
    """

    ensemble: Ensemble
    x: Floats
    norm: float
    radius: float
    toll: Floats
    right: Bools
    leaves: Ints
    cost: Floats

    @classmethod
    def of(cls, ensemble: Ensemble, x: Floats, low: Floats, high: Floats, norm: float, radius: float) -> "Reachable":
        """Each feature stays between `low` and `high`."""
        cuts = ensemble.cuts
        right = x[cuts.feature] >= cuts.above
        allowed = np.where(right, cuts.below >= low[cuts.feature], cuts.above <= high[cuts.feature])
        distance = np.abs(np.where(right, cuts.below, cuts.above) - x[cuts.feature])
        toll = np.where(allowed, distance ** _power(norm), math.inf)
        # The last entry is that of `NONE`.
        up, down = np.append(np.where(right, 0, toll), 0), np.append(np.where(right, toll, 0), 0)
        nodes, cost, found = ensemble.roots, np.zeros(len(ensemble.roots)), []
        while len(nodes):
            ended = ensemble.cut[nodes] == NONE
            found.append((nodes[ended], cost[ended]))
            nodes, cost = ensemble.children[nodes[~ended]].flatten(), cost[~ended].repeat(2)
            (over, under), (was_over, was_under) = ensemble.between[nodes].T, ensemble.before[nodes].T
            now, was = up[over] + down[under], up[was_over] + down[was_under]
            cost = np.maximum(cost, now) if norm == math.inf else cost + (now - was)
            kept = (cost <= _limit(radius, norm)) & ((over < under) | (under == NONE))
            nodes, cost = nodes[kept], cost[kept]
        leaves, cost = (np.concatenate(part) for part in zip(*found, strict=True))
        order = leaves.argsort()
        return cls(ensemble, x, norm, radius, toll, right, leaves[order], cost[order])

    @property
    def limit(self) -> float:
        """The greatest cost allowed."""
        return _limit(self.radius, self.norm)

    def within(self, radius: float) -> "Reachable":
        """The same for a smaller radius."""
        kept = self.cost <= _limit(radius, self.norm)
        return Reachable(
            self.ensemble, self.x, self.norm, radius, self.toll, self.right, self.leaves[kept], self.cost[kept]
        )

    @cached_property
    def tree(self) -> Ints:
        return self.ensemble.tree[self.leaves]

    @cached_property
    def starts(self) -> Ints:
        """Where each tree's leaves begin. Each tree has one at least: that of `x`."""
        return np.searchsorted(self.tree, np.arange(len(self.ensemble.roots)))

    def stakes(self, own: int, rival: int) -> tuple[Floats, float]:
        """A gain for each leaf, 0 for the worst of its tree, and what they must add up to if `rival` is to win."""
        ensemble = self.ensemble
        ours, theirs = ensemble.value[self.leaves, own], ensemble.value[self.leaves, rival]
        gain, need = theirs - ours, ensemble.offset[own] - ensemble.offset[rival] - ensemble.rounding
        if ensemble.first_wins_ties and own < rival and ensemble.rounding < NUDGE / 2:
            # Forests often tie, which is no error here. Only a sum that is rounded could turn a tie into one.
            gain, need = gain + NUDGE * ((ours % QUANTUM != 0) | (theirs % QUANTUM != 0)), need + NUDGE
        worst = np.minimum.reduceat(gain, self.starts)
        gain, need = gain - worst[self.tree], need - worst.sum()
        if (gain % 1 == 0).all():
            need = math.ceil(need) - NUDGE
        return gain, float(need)

    def safe_radius(self, own: int, rival: int) -> tuple[float, int]:
        """A radius within which `rival` cannot win even if each tree picks its own leaf; and the leaf that ends it.

        The leaf is `NONE` if the radius is the whole reach. For a single tree this is the exact distance.
        """
        gain, need = self.stakes(own, rival)
        if np.maximum.reduceat(gain, self.starts).sum() < need:
            return self.radius, NONE
        order = np.lexsort((self.cost, self.tree))
        # Ranks make one running maximum serve all the trees, with no rounding.
        values, rank = np.unique(gain[order], return_inverse=True)
        best = values[np.maximum.accumulate(rank + self.tree * len(values)) % len(values)]
        rise = np.diff(best, prepend=0)
        rise[self.starts] = best[self.starts]
        order, rise = order[rise > 0], rise[rise > 0]
        by_cost = self.cost[order].argsort(kind="stable")
        if need <= 0:
            return 0.0, NONE
        leaf = int(order[by_cost[min(int(np.searchsorted(rise[by_cost].cumsum(), need)), len(order) - 1)]])
        return float(self.cost[leaf] ** (1 / _power(self.norm)) * (1 - LEEWAY)), leaf

    @cached_property
    def conditions(self) -> Conditions:
        ensemble, width = self.ensemble, len(self.x)
        leaf, node, paths = np.arange(len(self.leaves)), self.leaves, [np.zeros((2, 0), dtype=np.int64)]
        while len(leaf := leaf[(climbing := ensemble.parent[node] != NONE)]):
            paths.append(np.stack([leaf, node[climbing]]))
            node = ensemble.parent[node[climbing]]
        leaf, node = np.concatenate(paths, 1)
        feature = ensemble.cuts.feature[ensemble.cut[ensemble.parent[node]]]
        crossable = np.append(self.toll <= self.limit, False)
        between = np.where(crossable[ensemble.between[node]], ensemble.between[node], NONE)
        binding = (between != NONE).any(1).nonzero()[0]
        # The first row of each leaf and feature is the deepest, and so the tightest.
        kept = binding[np.unique(leaf[binding] * width + feature[binding], return_index=True)[1]]
        return Conditions(leaf[kept], feature[kept], between[kept, 0], between[kept, 1])

    def nearest_in(self, leaf: int) -> Floats:
        """The input nearest to `x` that reaches a leaf, which is counted within this reach."""
        ensemble, cuts, x, node = self.ensemble, self.ensemble.cuts, self.x.copy(), self.leaves[leaf]
        while (parent := ensemble.parent[node]) != NONE:
            cut = ensemble.cut[parent]
            feature, right = cuts.feature[cut], ensemble.children[parent, 1] == node
            x[feature] = max(x[feature], cuts.above[cut]) if right else min(x[feature], cuts.below[cut])
            node = parent
        return x


def _power(norm: float) -> float:
    return 1.0 if norm == math.inf else norm


def _limit(radius: float, norm: float) -> float:
    return float(radius ** _power(norm) * (1 + LEEWAY))
