"""An estimator's trees over its own input, whatever the library and whatever steps come first.

A split on a column of numbers becomes a *cut* between two neighbouring float64 values of that column, found with the
estimator's own arithmetic. Where a column cannot move, or holds no number, a split keeps the side that it has at the
point.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.estimators.pipeline import Fitted, refuse
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.trees.readers import reader_of
from sepbench_verifiers.trees.readers.forms import Reading

NONE = -1
HUGE = 1e30
"""No input is larger. Scaling leaves such a value finite."""


@dataclass(frozen=True)
class Splits:
    """The distinct splits, as in `forms.Tree`. `members` are sorted, and each is (split << 32) + category."""

    column: Ints
    threshold: Floats
    missing_left: Bools
    categorical: Bools
    members: Ints

    def right(self, row: Floats) -> Bools:
        """The side of each split for a `row` of the numbers that the trees compare."""
        value, at = row[self.column], self.categorical.nonzero()[0]
        right = value > self.threshold
        if len(at):
            right[at] = ~np.isin((at << 32) + np.nan_to_num(value[at]).clip(-1, 2**31).astype(np.int64), self.members)
        return np.where(np.isnan(value), ~self.missing_left, right)


class Ensemble:
    """All the trees' nodes in one list. A leaf's `children` (nodes, 2) and `split`, and a root's `parent`, are `NONE`.

    Attributes:
        feature, below: for each split, the column of the input that it cuts, or `NONE`; and the last value on its left.
        value: (nodes, classes) what a leaf adds to `offset` to give the scores. The highest score wins.
        rounding: how far the estimator's arithmetic may move the difference of two scores.
        exact: whether sums that need no rounding are compared exactly, in favour of the earlier class.
    """

    def __init__(self, fitted: Fitted) -> None:
        reader = reader_of(fitted.final)
        if reader is None:
            raise Unsupported(f"{type(fitted.final).__name__} is not an ensemble of trees")
        self.fitted, self.reading = fitted, reader(fitted.final)
        trees = self.reading.trees
        refuse(not trees, "the ensemble has no trees")
        sizes = np.array([len(tree.left) for tree in trees])
        self.roots, self.tree = sizes.cumsum() - sizes, np.arange(len(trees)).repeat(sizes)
        children = np.concatenate([np.stack([tree.left, tree.right], 1).astype(np.int64) for tree in trees])
        self.children: Ints = np.where(children[:, :1] >= 0, children + self.roots[self.tree, None], NONE)
        self.inner = (children[:, 0] >= 0).nonzero()[0]
        self.parent, self.split = np.full((2, len(children)), NONE)
        self.parent[self.children[self.inner]] = self.inner[:, None]
        self.splits, self.split[self.inner] = _splits(self.reading, self.roots, self.inner)
        self.feature, self.below = _edges(fitted, self.reading, self.splits)
        self.value: Floats = np.concatenate([tree.value for tree in trees])
        self.exact, self.offset = not self.reading.boosted, np.zeros(self.value.shape[1])
        if self.reading.boosted:
            prepared = fitted.prepared(fitted.sample)
            self.offset = self.reading.scores(prepared)[0] - self.scores(self.splits.right(self.compared(prepared)[0]))
        largest = sum(np.abs(tree.value[tree.left < 0]).max(0) for tree in trees) + np.abs(self.offset) + 1
        terms = sum(tree.value.any(0) for tree in trees) + 8
        # Two scores are compared; each is rounded once where the offset is measured, and once more where it is used.
        # The extra terms and the extra 1 are for link functions, which merge scores that are nearly equal.
        self.rounding = 4 * float((terms * largest).max()) * (self.reading.unit + 2.0**-52)

    def compared(self, prepared: Any) -> Floats:
        """The numbers that the trees compare, for rows that have passed the pipeline."""
        row, absent = self.reading.seen(self.reading.encoded(prepared)), self.reading.absent(prepared)
        return row if absent is None else np.where(row == absent, np.nan, row)

    def sides(self, row: Floats, x: Floats, free: Bools) -> Bools:
        """Which splits go right at `x`, which is the point of that `compared` row in all but `free` columns."""
        return np.where(np.append(free, False)[self.feature], x[self.feature] > self.below, self.splits.right(row))

    def leaves(self, right: Bools) -> Ints:
        """The leaf of each tree at an input with these `sides`."""
        nodes: Ints = self.roots.copy()
        while (inner := self.split[nodes] != NONE).any():
            nodes[inner] = self.children[nodes[inner], right[self.split[nodes[inner]]].astype(np.int64)]
        return nodes

    def scores(self, right: Bools) -> Floats:
        scores: Floats = self.offset + self.value[self.leaves(right)].sum(0)
        return scores


@dataclass(frozen=True, eq=False)
class Cuts:
    """The distinct cuts of an `ensemble`, by `feature` and then by value. `cut` is that of each node, or `NONE`.

    `below` is the last value on the left and `above` the first on the right, both whole where the feature is.
    """

    ensemble: Ensemble
    feature: Ints
    below: Floats
    above: Floats
    cut: Ints

    @classmethod
    def of(cls, ensemble: Ensemble, whole: Bools) -> "Cuts":
        cutting, cut = ensemble.feature != NONE, np.full(len(ensemble.feature) + 1, NONE)
        feature, below = ensemble.feature[cutting], ensemble.below[cutting]
        first, cut[:-1][cutting] = _distinct(feature, below := np.where(whole[feature], np.floor(below), below))
        feature, below = feature[first], below[first]
        above = np.maximum(np.nextafter(below, np.inf), below + whole[feature])
        return cls(ensemble, feature, below, above, cut[ensemble.split])

    @cached_property
    def ranges(self) -> tuple[Ints, Ints]:
        """(nodes, 2) the cuts that a node lies above and below, on its parent's feature; and the parent's own."""
        children, parent, cut = self.ensemble.children, self.ensemble.parent, self.cut
        inner, feature = (cut != NONE).nonzero()[0], np.append(self.feature, NONE)[cut]
        between, before = np.full((2, len(cut), 2), NONE)
        # Climbing from each split, keep the tightest cut on either side that is on the same feature.
        bounds, rows, node = np.tile([NONE, len(self.feature)], (len(inner), 1)), np.arange(len(inner)), inner
        while len(rows := rows[(climbing := parent[node] != NONE)]):
            child, node = node[climbing], parent[node[climbing]]
            same, right = feature[node] == feature[inner[rows]], children[node, 1] == child
            for side, tighter, chosen in ((0, np.maximum, same & right), (1, np.minimum, same & ~right)):
                bounds[rows[chosen], side] = tighter(bounds[rows[chosen], side], cut[node[chosen]])
        before[children[inner]] = between[children[inner]] = bounds[:, None]
        between[children[inner, 0], 1] = np.minimum(bounds[:, 1], cut[inner])
        between[children[inner, 1], 0] = np.maximum(bounds[:, 0], cut[inner])
        between[between == len(self.feature)] = before[before == len(self.feature)] = NONE
        return between, before

    def toward(self, nodes: Ints, x: Floats, free: Bools) -> Floats:
        """Each of the inputs `x` (k, d), with its `free` columns moved no more than it takes to reach its node."""
        x, rows, parent = x.copy(), np.arange(len(nodes)), self.ensemble.parent
        while len(rows := rows[(climbing := parent[nodes] != NONE)]):
            child, nodes = nodes[climbing], parent[nodes[climbing]]
            kept = self.cut[nodes] != NONE
            cut, right = self.cut[nodes[kept]], self.ensemble.children[nodes[kept], 1] == child[kept]
            cell = rows[kept], self.feature[cut]
            moved = np.where(right, np.maximum(x[cell], self.above[cut]), np.minimum(x[cell], self.below[cut]))
            x[cell] = np.where(free[cell] & (np.abs(moved) < HUGE / 2), moved, x[cell])
        return x


def _splits(reading: Reading, roots: Ints, inner: Ints) -> tuple[Splits, Ints]:
    """The distinct splits of the `inner` nodes, and which of them each has."""
    column, threshold, missing_left = (
        np.concatenate([getattr(tree, name) for tree in reading.trees])
        for name in ("column", "threshold", "missing_left")
    )
    sets: dict[tuple[int, ...], int] = {(): 0}
    group = np.zeros(len(column), dtype=np.int64)
    for root, tree in zip(roots, reading.trees, strict=True):
        for node, members in tree.members.items():
            group[root + node] = sets.setdefault((0, *sorted(members.tolist())), len(sets))
    first, which = _distinct(column[inner], threshold[inner], missing_left[inner], group[inner])
    nodes, listed = inner[first], list(sets)
    keys = [
        (int(split) << 32) + each for split in group[nodes].nonzero()[0] for each in listed[group[nodes[split]]][1:]
    ]
    kept = column[nodes].astype(np.int64), threshold[nodes], missing_left[nodes], group[nodes] > 0
    return Splits(*kept, np.array(keys, dtype=np.int64)), which


def _edges(fitted: Fitted, reading: Reading, splits: Splits) -> tuple[Ints, Floats]:
    """For each split, the column of the input that it cuts, and the last value of it that goes left."""
    slopes = fitted.slopes
    origin = np.arange(len(slopes.bias)) if reading.origin is None else reading.origin
    moves, rises = slopes.size @ fitted.movable > 0, (np.diff(slopes.size.indptr) == 1) & (slopes.weight.sum(1) > 0)
    refuse((moves & ~rises).any(), "the pipeline mixes features")
    moving, cutting = (np.append(each, False)[origin[splits.column]] for each in (moves, rises))
    if (wrong := moving & splits.categorical).any():
        column = slopes.size.indices[slopes.size.indptr[origin[splits.column[wrong][0]]]]
        raise Unsupported(f"the trees read column {column} as categories, but it may move: name it in `fixed`")
    if (absent := reading.absent(fitted.prepared(fitted.sample))) is not None:
        apart = (absent <= splits.threshold) != splits.missing_left
        refuse((moving & apart).any(), f"the trees read {absent:g} as a missing value, in a column that may move")
    cutting &= ~splits.categorical
    outputs, threshold = origin[splits.column[cutting]], splits.threshold[cutting]
    columns = slopes.size.indices[slopes.size.indptr[outputs]].astype(np.int64)
    # Bisect on the float64 values in their order, all splits at once.
    end = int(np.float64(HUGE).view(np.int64))
    low, high = np.full(len(columns), -end), np.full(len(columns), end)
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        left = reading.seen(fitted.seen(columns, _float(middle), outputs)) <= threshold
        low, high = np.where(left, middle, low), np.where(left, high, np.maximum(middle, low + 1))
    feature, below = np.full(len(cutting), NONE), np.zeros(len(cutting))
    feature[cutting], below[cutting] = columns, _float(low)
    return feature, below


def _distinct(*keys: Ints | Floats | Bools) -> tuple[Ints, Ints]:
    """One place for each distinct tuple of `keys`, in their order, and which of these each tuple is."""
    order = np.lexsort(keys[::-1])
    new, which = np.ones(len(order), dtype=bool), np.empty_like(order)
    new[1:] = np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0)
    which[order] = new.cumsum() - 1
    return order[new], which


def _float(number: Ints) -> Floats:
    """The float64 that comes `number` places after 0."""
    values: Floats = np.sign(number) * np.abs(number).view(np.float64)
    return values
