"""The Lipschitz partition in any dimension, drawn only where it is looked at. This project's own construction."""

from typing import ClassVar

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import (
    PRODUCT_RANGE,
    Floats,
    Ints,
    distances,
    length,
    ranks_within,
    uniform_in_ball,
)
from sepbench_defenses.partition.frame import Frame

MAX_REGIONS = 2**17
MAX_NUMBERS = 2**25
_BATCH = 64
_STRIDE = 2.0
_MAX_DRAWS = 64


class _Events:
    """Places with a time each, added in groups. A ball around each group speeds up the search for near ones."""

    def __init__(self, dimension: int, p: float) -> None:
        self.places: Floats = np.empty((0, dimension))
        self.times: Floats = np.empty(0)
        self._p = p
        self._squares: Floats = np.empty(0)
        self._anchors: Floats = np.empty((0, dimension))
        self._groups: Floats = np.empty((0, 3))  # Radius, first place, size.

    def __len__(self) -> int:
        return len(self.times)

    def add(self, places: Floats, times: Floats, anchor: Floats, radius: float) -> None:
        """Add places that lie within `radius` of `anchor`, of shape (1, d)."""
        if len(times):
            self._anchors = _extended(self._anchors, anchor)
            self._groups = _extended(self._groups, np.array([[radius, len(self), len(times)]]))
            self.places, self.times = _extended(self.places, places), _extended(self.times, times)
            self._squares = _extended(self._squares, np.einsum("ij,ij->i", places, places) / 2)

    def near(self, anchor: Floats, radius: float) -> Ints:
        """The numbers of the places within `radius` of `anchor`, in order."""
        if len(self) * anchor.size < 2**14:
            return np.flatnonzero(distances(anchor, self.places, self._p)[0] <= radius)
        close = distances(anchor, self._anchors, self._p)[0] <= radius + self._groups[:, 0]
        starts, sizes = self._groups[close, 1:].T.astype(np.int64)
        rows: Ints = np.repeat(starts, sizes) + ranks_within(sizes)
        return rows if self._crowd(rows) else self.pairs(anchor, rows, radius)[1]

    def pairs(self, points: Floats, among: Ints, radius: float) -> tuple[Ints, Ints]:
        """The (point, place) pairs within `radius`: all of those with a place `among`, and perhaps others."""
        if self._crowd(among) and length(points, 2).max(initial=0) <= PRODUCT_RANGE * radius:
            scores = points @ self.places.T
            scores -= self._squares
            close = scores >= (np.einsum("ij,ij->i", points, points)[:, None] - radius**2) / 2
            return np.divmod(np.flatnonzero(close), len(self))
        close = distances(points, self.places.take(among, axis=0), self._p, radius) <= radius
        rows, columns = np.divmod(np.flatnonzero(close), len(among))
        return rows, among[columns]

    def _crowd(self, among: Ints) -> bool:
        """Whether a product with all the places is cheaper than gathering these."""
        return self._p == 2 and self.places.shape[1] >= 12 and len(among) > max(256, len(self) // 4)


class LazyBalls:
    """Centres arrive as a Poisson process in space × time, at rate 1 per ball; a point joins the first near it.

    The process is revealed in regions B(q) × [0, t), one for each point q looked at. To reveal a region, draw
    arrivals uniformly in it and discard those in an earlier region, whose arrivals are already known. The
    answers have exactly the law of the full partition, but which draw of it they show depends on the queries.
    A key is a centre's number.
    """

    width: ClassVar[int] = 1
    stateful: ClassVar[bool] = True

    def __init__(self, dimension: int, diameter: float, p: float, rng: np.random.Generator) -> None:
        self._radius, self._p, self._rng = diameter / 2, p, rng
        self._regions, self._centres = _Events(dimension, p), _Events(dimension, p)
        self._member: dict[int, Floats] = {}

    def locate(self, z: Floats) -> Ints:
        keys = np.empty(len(z), dtype=np.int64)
        # Batches that are compact in space meet fewer of the old regions.
        order = np.argsort(z[:, 0], kind="stable") if len(z) > _BATCH else np.arange(len(z))
        for start in range(0, len(z), _BATCH):
            rows = order[start : start + _BATCH]
            keys[rows] = self._locate(z[rows])
        for row, key in enumerate(keys.tolist()):
            if key not in self._member:
                self._member[key] = z[row : row + 1].copy()
        return keys[:, None]

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self._centres.places[key[0]], self._radius, self._p

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        """By rejection, with a limit on the draws. If none falls in the cell, the first point seen in it."""
        centre = self._centres.places[key[0]]
        found = np.empty((0, len(centre)))
        for draws in (2 * count, _MAX_DRAWS):
            wanted = count - len(found)
            draws = min(draws, int(1.5 * wanted * np.exp(min(20, self._centres.times[key[0]]))) + 2)
            points = centre + self._radius * uniform_in_ball(draws, len(centre), self._p, rng)
            found = np.concatenate([found, points[self.locate(points)[:, 0] == key[0]]])
            if len(found) >= count:
                break
        return found[:count] if len(found) else self._member[int(key[0])]

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        """Zero: the centres around a point are not drawn, so no ball about it is known to stay in its cell."""
        return np.zeros(len(z))

    def _locate(self, z: Floats) -> Ints:
        anchor = z.mean(0, keepdims=True)
        spread = float(length(z - anchor, self._p).max()) + 0.001 * self._radius
        old = self._regions.near(anchor, spread + 2 * self._radius)
        best, when = self._earliest(z, self._centres.near(anchor, spread + self._radius))
        todo, start = np.arange(len(z)), 0.0
        while len(todo):
            sepbench.checkpoint()
            self._check_size(len(todo))
            known, regions = len(self._centres), len(self._regions)
            until = np.minimum(when[todo], start + _STRIDE)
            self._centres.add(*self._arrivals(z[todo], start, until, old), anchor, spread + self._radius)
            self._regions.add(z[todo], until, anchor, spread)
            old = np.concatenate([old, np.arange(regions, len(self._regions))])
            new, then = self._earliest(z[todo], np.arange(known, len(self._centres)))
            sooner = then < when[todo]
            best[todo[sooner]], when[todo[sooner]] = new[sooner], then[sooner]
            start += _STRIDE
            todo = todo[when[todo] > start]
        return best

    def _earliest(self, z: Floats, among: Ints) -> tuple[Ints, Floats]:
        """Of the centres `among`, the first whose ball holds each point, and its time: infinite if none does."""
        rows, centres = self._centres.pairs(z, among, self._radius)
        times = self._centres.times[centres]
        best, when = np.zeros(len(z), dtype=np.int64), np.full(len(z), np.inf)
        np.minimum.at(when, rows, times)
        first = times == when[rows]
        best[rows[first]] = centres[first]
        return best, when

    def _arrivals(self, z: Floats, start: float, until: Floats, old: Ints) -> tuple[Floats, Floats]:
        """The places and times of new centres near the points, from `start` to `until`. `old` regions are near."""
        source = np.repeat(np.arange(len(z)), self._rng.poisson(until - start))
        places = z[source] + self._radius * uniform_in_ball(len(source), z.shape[1], self._p, self._rng)
        times = start + self._rng.random(len(source)) * (until[source] - start)
        known = (distances(places, z, self._p, self._radius) <= self._radius) & (times[:, None] < until)
        fresh = ~(known & (np.arange(len(z)) < source[:, None])).any(1)
        places, times = places[fresh], times[fresh]
        rows, regions = self._regions.pairs(places, old[self._regions.times[old] > start], self._radius)
        fresh = np.ones(len(times), dtype=bool)
        fresh[rows[times[rows] < self._regions.times[regions]]] = False
        return places[fresh], times[fresh]

    def _check_size(self, more: int) -> None:
        regions = len(self._regions) + more
        if regions > MAX_REGIONS or regions * self._regions.places.shape[1] > MAX_NUMBERS:
            raise sepbench.NotApplicable(
                f"one draw of the lazy partition was asked about {regions} points, votes included, and it must "
                "remember them all. Redraw it more often, or use construction=lattice with project=k."
            )


def _extended(array: Floats, more: Floats) -> Floats:
    """`array` followed by `more`, as a view of a buffer that doubles when it is full."""
    size, buffer = len(array) + len(more), array.base
    if buffer is None or len(buffer) < size:
        buffer = np.empty((2 * size, *array.shape[1:]))
        buffer[: len(array)] = array
    buffer[len(array) : size] = more
    return buffer[:size]
