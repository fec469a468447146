"""Trees over sepbench's own float32 features, whatever the library and whatever scaling comes first.

Each threshold becomes a *cut* between two neighbouring float32 values, found with the estimator's own arithmetic.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import Fitted, Floats, Ints
from sepbench_defenses.verifiers.trees.libraries import Reading, read

NONE = -1
HUGE = float(np.float32(1e30))
"""No input is larger. Scaling leaves such a value finite."""
PROBED = 512
"""The most splits at which the reading is checked against the estimator."""


@dataclass(frozen=True)
class Cuts:
    """Sorted by `feature`, then by value. `below` is the last float32 on the left, `above` the first on the right."""

    feature: Ints
    below: Floats
    above: Floats


@dataclass(frozen=True)
class Ensemble:
    """All the trees' nodes in one list. A node's `children` (nodes, 2) and `cut`, or a root's `parent`, may be `NONE`.

    Attributes:
        between: (nodes, 2) the cuts that a node lies above and below, on the feature that its parent splits.
        before: the same for the node's parent, on that same feature.
        value: (nodes, classes) what a leaf adds to `offset` to give the scores. The highest score wins.
        rounding: how far the estimator's arithmetic may move the difference of two scores.
        first_wins_ties: whether sums that need no rounding are compared exactly, in favour of the earlier class.
        repeatable: whether the estimator always rounds alike for the same leaves.
    """

    cuts: Cuts
    roots: Ints
    tree: Ints
    parent: Ints
    children: Ints
    cut: Ints
    between: Ints
    before: Ints
    value: Floats
    offset: Floats
    rounding: float
    first_wins_ties: bool
    repeatable: bool

    def scores(self, x: Floats) -> Floats:
        """(n, classes) at the inputs `x` (n, d)."""
        scores = np.tile(self.offset, (len(x), 1))
        for start in range(0, len(x), 64):
            part = x[start : start + 64]
            nodes = np.tile(self.roots, (len(part), 1))
            while (inner := self.cut[nodes] != NONE).any():
                cut = self.cut[nodes[inner]]
                right = part[inner.nonzero()[0], self.cuts.feature[cut]] >= self.cuts.above[cut]
                nodes[inner] = self.children[nodes[inner], right.astype(np.int64)]
            scores[start : start + 64] += self.value[nodes].sum(1)
        return scores


def ensemble_of(fitted: Fitted, model: sepbench.Model, x: Tensor, box: sepbench.Box | None) -> Ensemble:
    """The estimator's trees, checked against its scores and `model`'s labels at `x` and on both sides of splits."""
    reading = read(fitted.final, len(fitted.labels))
    if not reading.trees:
        raise sepbench.NotApplicable("the ensemble has no trees")
    ensemble = _joined(reading, fitted)
    probes = _probes(ensemble, x, box)
    ours, theirs = ensemble.scores(probes), reading.scores(fitted.prepared(probes[:, fitted.columns]))
    offset = theirs[0] - ours[0] if reading.boosted else ensemble.offset
    largest = sum(np.abs(tree.value[tree.left < 0]).max(0) for tree in reading.trees) + np.abs(offset) + 1
    terms = sum(tree.value.any(0) for tree in reading.trees) + 8
    # Two scores are compared; each is rounded once where the offset is measured, and once more where it is used.
    # The extra terms and the extra 1 are for link functions, which merge scores that are nearly equal.
    rounding = 4 * float((terms * largest).max()) * (reading.unit + 2.0**-52)
    ours = ours + offset
    second, best = np.sort(ours, 1)[:, -2:].T
    answers = model(torch.from_numpy(probes).to(x)).cpu().numpy()
    differs = (fitted.labels[ours.argmax(1)] != answers) & (best - second > rounding)
    if differs.any() or not np.abs(ours - theirs).max() <= rounding:
        raise sepbench.NotApplicable("the estimator's answers are not those of its trees")
    return replace(ensemble, offset=offset, rounding=rounding)


def _joined(reading: Reading, fitted: Fitted) -> Ensemble:
    trees = reading.trees
    sizes = np.array([len(tree.left) for tree in trees])
    roots, owner = sizes.cumsum() - sizes, np.arange(len(trees)).repeat(sizes)
    children = np.concatenate([np.stack([tree.left, tree.right], 1).astype(np.int64) for tree in trees])
    inner = (children[:, 0] >= 0).nonzero()[0]
    children = np.where(children[:, :1] >= 0, children + roots[owner, None], NONE)
    parent, cut = np.full((2, len(owner)), NONE)
    parent[children[inner]] = inner[:, None]
    column = np.concatenate([tree.column for tree in trees])[inner].astype(np.int64)
    threshold = np.concatenate([tree.threshold for tree in trees])[inner]
    cuts, cut[inner] = _cuts(reading, fitted, column, threshold)
    between, before = np.full((2, len(owner), 2), NONE)
    # Climbing from each split, keep the tightest cut on either side that is on the same feature.
    bounds, rows, node = np.tile([NONE, len(cuts.feature)], (len(inner), 1)), np.arange(len(inner)), inner
    while len(rows := rows[(climbing := parent[node] != NONE)]):
        child, node = node[climbing], parent[node[climbing]]
        same, right = cuts.feature[cut[node]] == cuts.feature[cut[inner[rows]]], children[node, 1] == child
        for side, tighter, chosen in ((0, np.maximum, same & right), (1, np.minimum, same & ~right)):
            bounds[rows[chosen], side] = tighter(bounds[rows[chosen], side], cut[node[chosen]])
    before[children[inner]] = between[children[inner]] = bounds[:, None]
    between[children[inner, 0], 1] = np.minimum(bounds[:, 1], cut[inner])
    between[children[inner, 1], 0] = np.maximum(bounds[:, 0], cut[inner])
    between[between == len(cuts.feature)] = before[before == len(cuts.feature)] = NONE
    value = np.concatenate([tree.value for tree in trees])
    offset, exact = np.zeros(value.shape[1]), not reading.boosted
    return Ensemble(
        cuts, roots, owner, parent, children, cut, between, before, value, offset, 0.0, exact, reading.repeatable
    )


def _cuts(reading: Reading, fitted: Fitted, column: Ints, threshold: Floats) -> tuple[Cuts, Ints]:
    """The distinct cuts of some splits, and which of them each split is."""
    origin = _origins(fitted)
    column, threshold, split = _distinct(column, threshold)
    order = origin[column].argsort(kind="stable")
    source, place = origin[column], np.empty_like(column)
    place[order] = np.arange(len(order)) - np.searchsorted(source[order], source[order])
    rows = np.zeros((place.max(initial=0) + 1 if fitted.steps else 0, len(fitted.columns)))
    # Bisect on the float32 values in their order, all splits at once.
    end = int(np.float32(HUGE).view(np.int32))
    low, high = np.full(len(column), -end), np.full(len(column), end)
    while (high - low > 1).any():
        middle = (low + high) // 2
        values = _float32_number(middle)
        if fitted.steps:
            rows[place, source] = values
            values = fitted.prepared(rows)[place, column]
        left = reading.seen(values) <= threshold
        low, high = np.where(left, middle, low), np.where(left, high, np.maximum(middle, low + 1))
    feature, number, merged = _distinct(fitted.columns[source], low.astype(np.float64))
    low = number.astype(np.int64)
    return Cuts(feature, _float32_number(low), _float32_number(low + 1)), merged[split]


def _origins(fitted: Fitted) -> Ints:
    """For each column that the trees read, the column of the pipeline's input that it rises with."""
    origin = np.arange(len(fitted.columns))
    for step, stage in zip(fitted.steps, fitted.stages, strict=True):
        if (np.diff(stage.weight.indptr) > 1).any() or (stage.weight.data < 0).any():
            raise sepbench.NotApplicable(f"the pipeline's step {type(step).__name__} mixes features")
        origin = ((stage.weight > 0) @ origin).astype(np.int64)
    return origin


def _distinct(first: Ints, second: Floats) -> tuple[Ints, Floats, Ints]:
    """The distinct pairs in order, and which of them each given pair is."""
    values, rank = np.unique(second, return_inverse=True)
    count = max(1, len(values))
    keys, which = np.unique(first * count + rank, return_inverse=True)
    return keys // count, values[keys % count], which


def _float32_number(number: Ints) -> Floats:
    """The float32 that comes `number` places after 0."""
    values: Floats = np.sign(number) * np.abs(number).astype(np.int32).view(np.float32).astype(np.float64)
    return values


def _probes(ensemble: Ensemble, points: Tensor, box: sepbench.Box | None) -> Floats:
    """Some `points`, and pairs of inputs that reach a split and lie on either side of it. Fixed cells stay."""
    x = points.double().cpu().numpy()
    frozen = np.zeros(x.shape, dtype=bool) if box is None else box.frozen(points).cpu().numpy()
    cuts, inner = ensemble.cuts, (ensemble.cut != NONE).nonzero()[0]
    inner = inner[np.abs(cuts.below[ensemble.cut[inner]]) < HUGE / 2]
    splits = inner[np.linspace(0, len(inner) - 1, min(PROBED, len(inner))).astype(np.int64)]
    node = ensemble.children[splits].flatten()
    rows = np.arange(len(node))
    probes = x[origin := rows // 2 % len(x)]
    cut = ensemble.cut[splits]
    probes[rows, cuts.feature[cut].repeat(2)] = np.stack([cuts.below[cut], cuts.above[cut]], 1).flatten()
    while len(rows := rows[(climbing := ensemble.parent[node] != NONE)]):
        child, node = node[climbing], ensemble.parent[node[climbing]]
        cut = ensemble.cut[node]
        values = probes[rows, cuts.feature[cut]]
        right = ensemble.children[node, 1] == child
        moved = np.where(right, np.maximum(values, cuts.above[cut]), np.minimum(values, cuts.below[cut]))
        probes[rows, cuts.feature[cut]] = np.where(np.abs(moved) < HUGE / 2, moved, values)
    return np.concatenate([x[:PROBED], np.where(frozen[origin], x[origin], probes)])
