"""Two ways to list the pairs of points, of different classes, that may lie within a distance of each other.

Each yields (m, 2) rows with the lower label first, and for each pair whether it is surely within `near`. No pair
within `far` is left out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from sepbench.contracts.geometry import length, norm_ratio
from sepbench.contracts.task import Split
from sepbench.separation.points import Points
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

BLOCK = 2048
SPARSE = 1 / 8
"""Measuring this share of a block's pairs one by one costs about as much as measuring them all together."""
SKETCH = 64
SKETCHED = range(4 * SKETCH, 8193)
"""In these dimensions, many points are first compared along their `SKETCH` principal axes."""
_UNIT = 2.0**-24
_QUERIES = 4096
_PAIRS = 2**20

Pairs = Iterator[tuple[Tensor, Tensor]]


def suits_a_tree(n: int, dimension: int) -> bool:
    """Whether a k-d tree on `n` points can split every axis, without which it prunes next to nothing."""
    return n > BLOCK and dimension <= math.log2(n) - 2


def by_tree(x: Tensor, y: Tensor, groups: Tensor | None, far: float, norm: float) -> Pairs:
    """Search k-d trees on `x` (n, d) float64. Classes are halved again and again, so no class meets itself.

    One more axis keeps different `groups` apart.
    """
    # Scaling by a power of two is exact, and clipping brings no two points apart, so neither loses a pair.
    unit = 2.0 ** min(1000, -math.frexp(far)[1])
    axes = [x.mul_(unit).clamp_(-1e150, 1e150), *([] if groups is None else [groups.double() * 2])]
    values, labels = torch.column_stack(axes).cpu().numpy(), y.cpu().numpy()
    reach = far * unit * (1 + 1e-9) + 1e-100
    pending = [np.arange(len(labels))]
    while pending:
        rows = pending.pop()
        present = np.unique(labels[rows])
        if len(present) < 2:
            continue
        early = labels[rows] < present[len(present) // 2]
        first, second = rows[early], rows[~early]
        pending += [first, second]
        # In a tree's own order, consecutive queries visit the same leaves.
        first, second = (side[KDTree(values[side], 64, balanced_tree=False).indices] for side in (first, second))
        tree = KDTree(values[second], 32)
        for start in range(0, len(first), _QUERIES):
            asked = first[start : start + _QUERIES]
            asked = asked[np.isfinite(tree.query(values[asked], p=norm, distance_upper_bound=reach)[0])]
            counts = tree.query_ball_point(values[asked], reach, p=norm, return_length=True)
            for some in filter(len, np.split(asked, np.flatnonzero(np.diff(counts.cumsum() // _PAIRS)) + 1)):
                lists = tree.query_ball_point(values[some], reach, p=norm, return_sorted=False)
                found = [some.repeat([len(each) for each in lists]), second[np.concatenate(lists).astype(np.intp)]]
                yield _unsure(torch.from_numpy(np.stack(found, 1)).to(y.device))


def by_blocks(points: Points, centre: Tensor, scale: float, near: float, far: float, norm: float) -> Pairs:
    """Screen all pairs in float32, with a worst-case bound on its error. `near` and `far` are in units of `scale`.

    Less `centre` and over `scale`, float32 neither overflows nor loses the differences to a common offset.
    """
    order = points.y.argsort(stable=True)
    points = points[order]
    screen = _Screen(centre, scale, near, far, norm)
    sketch = _sketch(points, centre, scale) if len(points) > 2 * BLOCK and points.dimension in SKETCHED else None
    rough = _Screen(centre.new_zeros(SKETCH), 1.0, 0.0, far * norm_ratio(norm, 2, points.dimension) + 1e-9, 2)
    last = int(torch.searchsorted(points.y, points.y[-1]))
    for i in range(0, last, BLOCK):
        a = slice(i, min(i + BLOCK, last))
        for j in range(int(torch.searchsorted(points.y, points.y[i], right=True)), len(points), BLOCK):
            b = slice(j, j + BLOCK)
            if sketch is not None:
                pairs, sure = _unsure(rough(sketch[a], sketch[b])[0])
            if sketch is None or len(pairs) > BLOCK**2 // 200:
                pairs, sure = screen(points[a], points[b])
            yield order[pairs + pairs.new_tensor([i, j])], sure


def _sketch(points: Points, centre: Tensor, scale: float) -> Points:
    """The points' coordinates on orthonormal axes along which they vary most. No distance is longer there."""
    sample = (points.sample(8 * SKETCH).read().double() - centre) / scale
    axes = sample[:SKETCH].T
    for _ in range(2):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    coordinates = torch.cat([(piece.double() - centre) / scale @ axes for piece in points.pieces()])
    return Points.of([Split(coordinates, points.y)])


def _unsure(pairs: Tensor) -> tuple[Tensor, Tensor]:
    return pairs, torch.zeros(len(pairs), dtype=torch.bool, device=pairs.device)


@dataclass(frozen=True)
class _Screen:
    centre: Tensor
    scale: float
    near: float
    far: float
    norm: float

    def __call__(self, a: Points, b: Points) -> tuple[Tensor, Tensor]:
        """A matrix product gives ℓ2 distances. In the other norms they are a sieve, which often leaves little."""
        rounding = (min(a.dimension, BLOCK) + 2 * math.ceil(a.dimension / BLOCK) + 8) * 2 * _UNIT
        measured, extent = self._squares(a, b)
        stretch = norm_ratio(self.norm, 2, a.dimension)
        near, far = (min(radius, 2 * extent) ** 2 for radius in (self.near, self.far * stretch))
        error = rounding * extent**2
        pairs = _within(measured, far * (1 + rounding) + error, a.y, b.y)
        if self.norm != L2:
            if len(pairs) <= SPARSE * measured.numel():
                return _unsure(pairs)
            measured, extent = self._distances(a, b)
            near, far, error = min(self.near, 2 * extent), min(self.far, 2 * extent), rounding * extent
            pairs = _within(measured, far * (1 + rounding) + error, a.y, b.y)
        return pairs, measured[pairs[:, 0], pairs[:, 1]] < near * (1 - rounding) - error

    def _slabs(self, a: Points, b: Points) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, a.dimension, BLOCK):
            columns = slice(start, start + BLOCK)
            u, v = (side.read(columns).double().sub_(self.centre[columns]).div_(self.scale).float() for side in (a, b))
            yield u, v

    def _squares(self, a: Points, b: Points) -> tuple[Tensor, float]:
        """Squared ℓ2 distances, and a bound on the sum of two points' lengths."""
        total, extent = None, 0.0
        for u, v in self._slabs(a, b):
            left, right = u.square().sum(1, keepdim=True), v.square().sum(1, keepdim=True)
            part = (
                torch.cat([-2 * u, left, torch.ones_like(left)], 1) @ torch.cat([v, torch.ones_like(right), right], 1).T
            )
            total = part if total is None else total.add_(part)
            extent = math.hypot(extent, float(left.max().sqrt() + right.max().sqrt()))
        assert total is not None
        return total, extent

    def _distances(self, a: Points, b: Points) -> tuple[Tensor, float]:
        """ℓ1 or ℓ∞ distances, and a bound on the sum of two points' lengths."""
        join = {L1: Tensor.add, LINF: Tensor.maximum}[Norm(self.norm)]
        total, extent = (torch.zeros((), device=self.centre.device) for _ in range(2))
        for u, v in self._slabs(a, b):
            total = join(total, torch.cdist(u, v, p=self.norm))
            extent = join(extent, length(u, self.norm).max() + length(v, self.norm).max())
        return total, float(extent)


def _within(measured: Tensor, limit: float, left: Tensor, right: Tensor) -> Tensor:
    """(m, 2) entries of at most `limit` whose row has a lower label than their column."""
    rows = (measured.amin(1) <= limit).nonzero()[:, 0]
    pairs = ((measured[rows] <= limit) & (left[rows, None] < right)).nonzero()
    pairs[:, 0] = rows[pairs[:, 0]]
    return pairs
