"""Checks a proof about an ensemble of trees, whose scores are `offset` plus the `value` of one leaf of each tree.

An error needs Σ gain(leaf) ≥ need in every row of some clause. The proof halves the region into cases. In a case, for
weights w on the rows, a price μ on the ball and prices λ on facts "if tree t's leaf lies in the range I, so does x_f",

    Σ_t max_leaf (w·gain − Σ λ·[leaf ⊂ I])  +  Σ_f max_x (Σ λ·[x_f ∈ I] − μ·cost(x_f))  +  μ·ε^p

is at least w·Σ gain at every input of the case, if no multiplier is negative. Below w·need, it leaves no error there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sepbench_checker.files import document, require
from sepbench_checker.regions import Region
from sepbench_checker.rounding import TINY, Array

ULP = 2.0**-52
"""A sum of n terms is moved outward by n times this, times the sum of their sizes. Votes are too close for `SLACK`."""
QUANTUM, NUDGE = 2.0**-10, 1e-6


def read(data: bytes) -> Callable[[Region, int, int | None, dict[str, Any]], None]:
    model = document(data)
    children, labels = model["children"], list(model["labels"])
    reached = np.sort(np.append(model["roots"], children[children[:, 0] >= 0]))
    require((np.diff(reached) > 0).all() and reached[0] >= 0 and model["rounding"] >= 0, "its model is not a forest")

    def check(region: Region, label: int, target: int | None, part: dict[str, Any]) -> None:
        """An error is a rival that beats the label, or the target that beats every class."""
        require(len(region.least) == model["inputs"] and target != label, "its claim does not fit the trees")
        leaves, own, classes = _Leaves(model, region), labels.index(label), range(len(labels))
        ends, case = np.append(0, part["facts"].cumsum()), 0
        for rival in (at for at in classes if labels[at] != label and target in (None, labels[at])):
            beaten = [own] if target is None else [own, *(at for at in classes if at not in (own, rival))]
            gain, need = map(np.array, zip(*(leaves.stakes(rival, other) for other in beaten), strict=True))
            boxes = [(region.least[:, 0], region.most[:, 0])]
            while boxes:
                (low, high), feature = boxes.pop(), part["feature"][case]
                if feature < 0:
                    facts = (part[f"fact_{name}"][ends[case] : ends[case + 1]] for name in _FACT)
                    weights, mu = part["weights"][case], float(part["ball"][case])
                    excluded = leaves.excludes(low, high, gain, need, weights, mu, *facts)
                    require(excluded, f"its bound on case {case} is too weak")
                else:
                    (last, first), cut = leaves.apart(feature, part["edge"][case]), np.arange(len(low)) == feature
                    boxes += [
                        (np.where(cut, low.clip(min=first), low), high),
                        (low, np.where(cut, high.clip(max=last), high)),
                    ]
                case += 1

    return check


_FACT = ("tree", "feature", "edge", "right", "price")


class _Leaves:
    """The leaves that meet a region's box. By entry i, `leaf[i]` keeps `feature[i]` from `low[i]` to `high[i]`."""

    def __init__(self, model: dict[str, Any], region: Region) -> None:
        self.model, self.region, (least, most) = model, region, (region.least[:, 0], region.most[:, 0])
        self.limit = (0 if region.norm == np.inf else region.eps**region.norm) * (1 + (len(least) + 16) * ULP) + 1e-300
        # A marker of a missing value or of a category forces the side of some splits, where it is set.
        split, marker, right = (model[f"forced_{name}"] for name in ("split", "marker", "right"))
        require((least[marker] == most[marker]).all(), "its claim lets a category or a missing value change")
        edges, on = model["edge"].copy(), least[marker] != 0
        edges[split[on]] = np.where(right[on], -np.inf, np.inf)
        ends = np.stack(self.apart(model["feature"], edges), 1).tolist()
        found, entries, pending = [], [], [(tree, root, {}) for tree, root in enumerate(model["roots"].tolist())][::-1]  # type: ignore[var-annotated]
        while pending:
            tree, node, path = pending.pop()
            if model["children"][node, 0] < 0:
                entries += [(len(found), tree * len(least) + feature, *span) for feature, span in path.items()]
                found.append((tree, node))
                continue
            feature, (last, first) = int(model["feature"][model["split"][node]]), ends[model["split"][node]]
            low, high = path.get(feature, (-np.inf, np.inf))
            for child, span in zip(
                model["children"][node], ((low, min(high, last)), (max(low, first), high)), strict=True
            ):
                if max(span[0], least[feature]) <= min(span[1], most[feature]):
                    pending.append((tree, child, path | {feature: span}))
        self.tree, self.node = np.array(found).T
        self.starts = np.flatnonzero(np.diff(self.tree, prepend=-1))
        leaf, key, self.low, self.high = np.array(sorted(entries, key=lambda each: each[1])).reshape(-1, 4).T
        self.leaf, self.key, self.feature = leaf.astype(int), key, key.astype(int) % len(least)

    def apart(self, feature: Array, edge: Array) -> tuple[Array, Array]:
        """The last value that is at most `edge`, and the first above it."""
        require(np.all(feature >= 0) and edge.dtype == float and not np.isnan(edge).any(), "it has a malformed split")
        whole, after = self.region.whole[feature, 0], np.nextafter(edge, np.inf)
        return np.where(whole, np.floor(edge), edge), np.where(whole, np.ceil(after), after)

    def cost(self, feature: Array | slice, x: Array) -> Array:
        region, norm = self.region, self.region.norm
        return 0 * x if norm == np.inf else (abs(x - region.centre[feature, 0]) / region.unit[feature, 0]) ** norm

    def stakes(self, rival: int, other: int) -> tuple[Array, float]:
        """A gain for each leaf, and what they add up to at least if the estimator puts `rival` above `other`."""
        model, value = self.model, self.model["value"][self.node][:, [rival, other]]
        gain, need = value[:, 0] - value[:, 1], model["offset"][other] - model["offset"][rival] - model["rounding"]
        if model["exact"] and other < rival and not model["offset"].any():
            # A tie goes to `other`. Multiples of QUANTUM add up exactly; any other leaf forfeits that.
            gain, need = gain + NUDGE * (value % QUANTUM != 0).any(1), need + NUDGE
        worst = np.minimum.reduceat(gain, self.starts)
        size = np.maximum.reduceat(abs(value).sum(1), self.starts).sum() + abs(model["offset"]).sum() + 1
        gain, need = gain - worst[self.tree], need - worst.sum() - 4 * (len(worst) + 4) * ULP * size
        return gain, np.ceil(need) if (gain % 1 == 0).all() else need

    def excludes(
        self, low: Array, high: Array, gain: Array, need: Array, weights: Array, mu: float, *facts: Array
    ) -> bool:
        """Whether no input of the region between `low` and `high` gains enough in every row."""
        (tree, feature, edge, right, price), centre = facts, self.region.centre[:, 0]
        if (low > high).any() or (paid := self.cost(slice(None), near := centre.clip(low, high))).sum() > self.limit:
            return True
        first, last = np.maximum(self.low, low[self.feature]), np.minimum(self.high, high[self.feature])
        spare, nearest = self.limit - paid.sum(), centre[self.feature].clip(first, last)
        extra = np.where(first <= last, self.cost(self.feature, nearest) - paid[self.feature], np.inf)
        alive = np.bincount(self.leaf, extra, len(self.node)) <= spare
        alone = np.maximum.reduceat(gain * alive, self.starts, 1).sum(1) * (1 + len(self.starts) * ULP)
        if (alone < need).any():
            return True
        require(mu >= 0 and (weights >= 0).all() and (price >= 0).all(), "it has a negative multiplier")
        before, after = self.apart(feature, edge)
        start, stop = np.where(right, after, -np.inf), np.where(right, np.inf, before)
        fact, entry = _matches(tree * len(low) + feature, self.key)
        inside = (
            (feature[fact] == self.feature[entry]) & (start[fact] <= self.low[entry]) & (self.high[entry] <= stop[fact])
        )
        earned = weights @ gain - np.bincount(self.leaf[entry], price[fact] * inside, len(self.node))
        # A feature's best value is the nearest one to the centre, or the end of some fact's interval.
        owner, x = np.tile(feature, 2), np.append(near[feature], np.where(right, after, before))
        order = np.argsort(owner, kind="stable")
        owner, x, best = owner[order], x.clip(low[owner], high[owner])[order], -mu * paid
        fact, at = _matches(feature, owner)
        repaid = np.bincount(at, price[fact] * ((start[fact] <= x[at]) & (x[at] <= stop[fact])), len(x))
        cost = self.cost(owner, x)
        np.maximum.at(best, owner, np.where(cost - paid[owner] <= spare, repaid - mu * cost, -np.inf))
        bound = np.maximum.reduceat(np.where(alive, earned, -np.inf), self.starts).sum() + best.sum() + mu * self.limit
        size = weights @ (alone + abs(need)) + 2 * price.sum(dtype=float) + 3 * mu * self.limit
        terms = len(price) + len(low) + len(self.starts) + len(need) + 8
        return bool(bound + terms * ULP * size + TINY < weights @ need)


def _matches(keys: Array, ordered: Array) -> tuple[Array, Array]:
    """The pairs (i, j) with `keys[i]` = `ordered[j]`."""
    start, stop = np.searchsorted(ordered, keys), np.searchsorted(ordered, keys, "right")
    which = np.repeat(np.arange(len(keys)), stop - start)
    return which, np.arange(len(which)) + (stop - (stop - start).cumsum())[which]
