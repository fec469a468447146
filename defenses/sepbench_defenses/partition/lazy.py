"""The Lipschitz partition in any dimension, drawn only where it is looked at. This project's own construction."""

from typing import ClassVar

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, blocks, distances, length, uniform_in_ball
from sepbench_defenses.partition.frame import Frame

MAX_REGIONS = 2**17
MAX_NUMBERS = 2**25
_BATCH = 128
_STRIDE = 2.0
_MAX_DRAWS = 256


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
        self._regions: Floats = np.empty((0, dimension))
        self._revealed_until: Floats = np.empty(0)
        self._centres: Floats = np.empty((0, dimension))
        self._arrivals: Floats = np.empty(0)
        self._member: dict[int, Floats] = {}

    def locate(self, z: Floats) -> Ints:
        keys = np.empty(len(z), dtype=np.int64)
        # Batches that are compact in space meet fewer of the old regions.
        order = np.argsort(z[:, 0], kind="stable") if len(z) > _BATCH else np.arange(len(z))
        for start in range(0, len(z), _BATCH):
            rows = order[start : start + _BATCH]
            keys[rows] = self._locate(z[rows])
        for key, row in zip(*np.unique(keys, return_index=True), strict=True):
            self._member.setdefault(int(key), z[row : row + 1].copy())
        return keys[:, None]

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self._centres[key[0]], self._radius, self._p

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        """By rejection, with a limit on the draws. If none falls in the cell, the first point seen in it."""
        centre = self._centres[key[0]]
        found = np.empty((0, len(centre)))
        for draws in (2 * count, max(_MAX_DRAWS, 2 * count)):
            wanted = count - len(found)
            draws = min(draws, int(1.5 * wanted * np.exp(min(20, self._arrivals[key[0]]))) + 2)
            points = centre + self._radius * uniform_in_ball(draws, len(centre), self._p, rng)
            found = np.concatenate([found, points[self.locate(points)[:, 0] == key[0]]])
            if len(found) >= count:
                break
        return found[:count] if len(found) else self._member[int(key[0])]

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        """Zero: the centres around a point are not drawn, so no ball about it is known to stay in its cell."""
        return np.zeros(len(z))

    def _locate(self, z: Floats) -> Ints:
        self._check_size(len(z))
        reach = float(length(z - z[0], self._p).max()) + 2.001 * self._radius
        old = np.flatnonzero(distances(z[:1], self._regions, self._p)[0] <= reach)
        best, when = self._earliest(z, np.flatnonzero(distances(z[:1], self._centres, self._p)[0] <= reach))
        todo, start = np.arange(len(z)), 0.0
        while len(todo):
            known, regions = len(self._centres), len(self._regions)
            self._reveal(z[todo], start, np.minimum(when[todo], start + _STRIDE), old)
            old = np.concatenate([old, np.arange(regions, len(self._regions))])
            new, then = self._earliest(z[todo], np.arange(known, len(self._centres)))
            sooner = then < when[todo]
            best[todo[sooner]], when[todo[sooner]] = new[sooner], then[sooner]
            start += _STRIDE
            todo = todo[when[todo] > start]
        return best

    def _earliest(self, z: Floats, among: Ints) -> tuple[Ints, Floats]:
        """Of the centres `among`, the first whose ball holds each point, and its time: infinite if none does."""
        if not len(among):
            return np.zeros(len(z), dtype=np.int64), np.full(len(z), np.inf)
        times = np.where(distances(z, self._centres[among], self._p) <= self._radius, self._arrivals[among], np.inf)
        return among[times.argmin(1)], times.min(1)

    def _reveal(self, z: Floats, start: float, until: Floats, old: Ints) -> None:
        """Extend the region of each point from `start` to `until`. Of the earlier regions, only `old` are near."""
        source = np.repeat(np.arange(len(z)), self._rng.poisson(until - start))
        places = z[source] + self._radius * uniform_in_ball(len(source), z.shape[1], self._p, self._rng)
        times = start + self._rng.random(len(source)) * (until[source] - start)
        known = (distances(places, z, self._p) <= self._radius) & (times[:, None] < until)
        fresh = np.flatnonzero(~(known & (np.arange(len(z)) < source[:, None])).any(1))
        for part in blocks(len(old), max(len(fresh), z.shape[1])):
            inside = distances(places[fresh], self._regions[old[part]], self._p) <= self._radius
            fresh = fresh[~(inside & (times[fresh, None] < self._revealed_until[old[part]])).any(1)]
        self._regions, self._revealed_until = _extended(self._regions, z), _extended(self._revealed_until, until)
        self._centres, self._arrivals = _extended(self._centres, places[fresh]), _extended(self._arrivals, times[fresh])

    def _check_size(self, more: int) -> None:
        regions = len(self._regions) + more
        if regions > MAX_REGIONS or regions * self._regions.shape[1] > MAX_NUMBERS:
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
