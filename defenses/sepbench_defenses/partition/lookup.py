"""Two ways to find the centres near a point in ℓ2. Both only narrow the field: `within` decides."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, Mask, blocks, firsts, length
from sepbench_defenses.partition.frame import principal_axes

Lookup: TypeAlias = Literal["auto", "scan", "tree"]

_TREE_AXES = 8
_AUTO_TREE_AXES = 4
_AUTO_TREE_CENTRES = 512


def within(z: Floats, rows: Ints, centres: Floats, columns: Ints, radius: float) -> Mask:
    """Whether z[rows] is within `radius` of centres[columns]: in float64, and the same in any batch."""
    inside = np.empty(len(rows), dtype=bool)
    for part in blocks(len(rows), 16 * z.shape[1]):  # Small enough for the processor's cache.
        gaps = np.subtract(z.take(rows[part], axis=0), centres.take(columns[part], axis=0), dtype=np.float64)
        inside[part] = length(gaps, 2) <= radius
    return inside


class Index(Protocol):
    def pairs(self, z: Floats, radius: float) -> tuple[Ints, Ints]:
        """(point, centre) pairs that include all those within `radius`."""

    def first(self, z: Floats, radius: float, order: Ints, rank: Ints) -> Ints:
        """The least rank of a centre within `radius` of each point, or `len(order)`. `rank` inverts `order`."""


class Scan:
    """The linear scan of Appendix C, as float32 matrix products. A point leaves the scan at its first ball."""

    def __init__(self, centres: Floats) -> None:
        self._centres = centres
        self._origin = centres[:64].mean(0, dtype=np.float64)
        self._unit = float(np.abs(centres[:64] - self._origin).max()) or 1.0
        # Twice the worst rounding error of a float32 product, so that no true pair is lost.
        self._shrink = 1 - (centres.shape[1] + 8) * 2.0**-22
        self._rows = np.empty((len(centres), centres.shape[1] + 1), dtype=np.float32)
        for part in blocks(*centres.shape):
            scaled = (centres[part] - self._origin) / self._unit
            self._rows[part, :-1], self._rows[part, -1] = -2 * scaled, self._shrink * length(scaled, 2) ** 2

    def pairs(self, z: Floats, radius: float) -> tuple[Ints, Ints]:
        queries, bounds = self._queries(z, radius)
        size = len(self._rows)
        found = [
            np.flatnonzero(queries[part] @ self._rows.T <= bounds[part, None]) + part.start * size
            for part in blocks(len(z), size // 8)
        ]
        return np.divmod(np.concatenate([np.empty(0, dtype=np.int64), *found]), size)

    def first(self, z: Floats, radius: float, order: Ints, rank: Ints) -> Ints:
        queries, bounds = self._queries(z, radius)
        result = np.full(len(z), len(order))
        todo, start = np.arange(len(z)), 0
        while len(todo) and start < len(order):
            sepbench.checkpoint()
            step = max(min(max(start, 64), 2048), 2**16 // (len(todo) * z.shape[1]))
            columns = order[start : start + step]
            table = self._rows.take(columns, axis=0).T
            for part in blocks(len(todo), len(columns)):
                rows = todo[part]
                close = queries[rows] @ table <= bounds[rows, None]
                place = close.argmax(1)
                hit = np.flatnonzero(close[np.arange(len(rows)), place])
                true = within(z, rows[hit], self._centres, columns[place[hit]], radius)
                result[rows[hit[true]]] = start + place[hit[true]]
                if not true.all():  # A near miss came first, so check all the point's pairs.
                    again, place = np.divmod(np.flatnonzero(close[hit[~true]]), len(columns))
                    rows = rows[hit[~true]][again]
                    true = within(z, rows, self._centres, columns[place], radius)
                    np.minimum.at(result, rows[true], start + place[true])
            todo, start = todo[result[todo] == len(order)], start + step
        return result

    def _queries(self, z: Floats, radius: float) -> tuple[Floats, Floats]:
        # A point this far out is in no ball, and clipping it keeps float32 from overflowing.
        scaled = ((z - self._origin) / self._unit).clip(-1e15, 1e15)
        queries = np.ones((len(z), z.shape[1] + 1), dtype=np.float32)
        queries[:, :-1] = scaled
        bounds = (radius / self._unit) ** 2 / self._shrink - self._shrink * length(scaled, 2) ** 2
        return queries, bounds.clip(-1e38, 1e38).astype(np.float32)


class Tree:
    """A k-d tree over a few orthonormal `axes`. Projecting shortens distances, so no true pair is lost."""

    def __init__(self, centres: Floats, axes: Floats) -> None:
        from scipy.spatial import KDTree

        self._centres, self._axes = centres, axes
        self._tree = KDTree(centres @ axes.T, balanced_tree=False)
        self._rounding = 1e-12 * float(np.abs(centres).max()) * centres.shape[1]

    def pairs(self, z: Floats, radius: float) -> tuple[Ints, Ints]:
        from scipy.spatial import KDTree

        queries = KDTree(z @ self._axes.T, leafsize=1 if len(z) < self._tree.n else 8, balanced_tree=False)
        reach = radius * (1 + 1e-9) + self._rounding
        found = queries.sparse_distance_matrix(self._tree, reach, output_type="ndarray")
        return found["i"], found["j"]

    def first(self, z: Floats, radius: float, order: Ints, rank: Ints) -> Ints:
        result = np.full(len(z), len(order))
        for part in blocks(len(z), 128):
            rows, columns = self.pairs(z[part], radius)
            rows, ranks = np.divmod(np.sort((rows + part.start) * len(order) + rank[columns]), len(order))
            best = firsts(rows)
            true = within(z, rows[best], self._centres, order[ranks[best]], radius)
            result[rows[best[true]]] = ranks[best[true]]
            rest = np.flatnonzero(result[rows] == len(order))
            rest = rest[within(z, rows[rest], self._centres, order[ranks[rest]], radius)]
            np.minimum.at(result, rows[rest], ranks[rest])
        return result


@dataclass(frozen=True)
class Indexer:
    """Builds a tree for at least `tree_from` centres if it has `axes`, and otherwise a scan."""

    axes: Floats | None
    tree_from: int = 0

    @classmethod
    def suited_to(cls, points: Floats, spacing: float, lookup: Lookup) -> "Indexer":
        """`auto` takes the tree where `points` lie within about `spacing` of the span of a few axes."""
        if lookup == "scan":
            return cls(None)
        _, variances, axes = principal_axes(points[:256])
        unexplained = max(1e-12 * variances.sum(), min(0.01 * variances.sum(), spacing**2))
        needed = int(np.searchsorted(np.cumsum(variances), variances.sum() - unexplained)) + 1
        if lookup == "tree":
            return cls(axes[: min(needed, _TREE_AXES)])
        return cls(axes[:needed] if needed <= _AUTO_TREE_AXES else None, _AUTO_TREE_CENTRES)

    def __call__(self, centres: Floats) -> Index:
        return Scan(centres) if self.axes is None or len(centres) < self.tree_from else Tree(centres, self.axes)
