"""The Lipschitz partition of Charikar et al. (1998), from a sequence of randomly shifted lattices of balls."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import (
    FARTHEST,
    Floats,
    Ints,
    Mask,
    blocks,
    length,
    ranks_within,
    uniform_in_ball,
)
from sepbench_defenses.partition.cells import OUTSIDE, Nearby, carved_padding
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.grid import integer_points
from sepbench_defenses.partition.sampling import CarvedCell, Sampler
from sepbench_defenses.partition.table import distinct

MAX_LATTICES = 1000
"""The most lattices that a point may need on average."""
_DRAWN = 36
"""Lattices drawn, over those needed on average. A point is in none of their balls with probability e^−36."""
_SEARCHED = 14


def lattices_needed(dimension: int, p: float, spacing: float) -> float:
    """The mean number of lattices tried for a point: the volume of a lattice's cell over that of its ball."""
    log_ball = dimension * (math.log(2) + math.lgamma(1 + 1 / p)) - math.lgamma(1 + dimension / p)
    return math.exp(min(700, dimension * math.log(spacing) - log_ball))


@dataclass(frozen=True)
class Lattices:
    """Lattice i has disjoint ℓp balls about (v + shifts[i]) · pitch for all integer v. The key is (i, v)."""

    radius: float
    p: float
    pitch: float
    shifts: Floats
    sampler: Sampler
    stateful: ClassVar[bool] = False

    @classmethod
    def draw(
        cls, dimension: int, diameter: float, p: float, spacing: float, sampler: Sampler, rng: np.random.Generator
    ) -> "Lattices":
        """`spacing` is the pitch in radii, at least 2."""
        count = _DRAWN * math.ceil(lattices_needed(dimension, p, spacing))
        return cls(diameter / 2, p, spacing * diameter / 2, rng.random((count, dimension)), sampler)

    @property
    def width(self) -> int:
        return len(self.shifts[0]) + 1

    def locate(self, z: Floats) -> Ints:
        first = self._first(z, self.radius, len(self.shifts))
        found = (first < len(self.shifts)) & (length(z, math.inf) < FARTHEST * self.pitch)
        keys = np.full((len(z), self.width), OUTSIDE)
        keys[found, 0] = first[found]
        keys[found, 1:] = np.rint(z[found] / self.pitch - self.shifts[first[found]])
        return keys

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self._centres(key[None])[0], self.radius, self.p

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        centre = self.enclosure(key)[0]
        if self.sampler == "rejection" and self.width > 5:
            # Here it is cheaper to put a few points to the earlier lattices than to list their balls.
            points = centre + self.radius * uniform_in_ball(8 * count, len(centre), self.p, rng)
            points = points[self._first(points, self.radius, int(key[0])) == key[0]]
            if len(points) >= count:
                return np.asarray(points[:count])
        if self.pitch >= 4 * self.radius:  # Only the nearest ball of a lattice can meet this one.
            offsets = self.shifts[: key[0]] - centre / self.pitch
            earlier = (offsets - np.rint(offsets)) * (self.pitch / self.radius)
            earlier = earlier[length(earlier, self.p) < 2]
        else:
            keys = self._balls(centre[None], 2 * self.radius, key[:1], 2**62)[1]
            earlier = (self._centres(keys) - centre) / self.radius
        return centre + self.radius * CarvedCell(earlier, self.p).sample(count, self.sampler, rng)

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        parts = [carved_padding(self, z[rows]) for rows in blocks(len(z), self.shifts.size)]
        return np.concatenate([np.empty(0), *parts]) / frame.stretch(norm, self.p)

    def nearby(self, z: Floats, reach: float) -> Nearby:
        searched = len(self.shifts) * _SEARCHED // _DRAWN
        counts = np.minimum(self._first(z, self.radius - reach, searched) + 1, searched)
        limit = 2**15 if z.shape[1] <= 3 else 2**11 if z.shape[1] <= 6 else 2**6
        points, keys, crowded = self._balls(z, self.radius + reach, counts, limit)
        keys, balls = distinct(keys)
        return Nearby(points, balls, keys, self._centres(keys), crowded)

    def _centres(self, keys: Ints) -> Floats:
        centres: Floats = (keys[:, 1:] + self.shifts[keys[:, 0]]) * self.pitch
        return centres

    def _first(self, z: Floats, radius: float, among: int) -> Ints:
        """The first lattice with a centre within `radius` of each point, or `among` if none before it has."""
        first = np.full(len(z), among)
        todo, start = np.arange(len(z) if radius > 0 else 0), 0
        while len(todo) and start < among:
            sepbench.checkpoint()
            step = max(len(self.shifts) // _DRAWN, 256 // len(todo))
            shifts = self.shifts[start : min(among, start + step)]
            for part in blocks(len(todo), shifts.size):
                offsets = z[todo[part], None] / self.pitch - shifts
                inside = length(offsets - np.rint(offsets), self.p) <= radius / self.pitch
                first[todo[part]] = np.where(inside.any(1), start + inside.argmax(1), among)
            todo, start = todo[first[todo] == among], start + step
        return first

    def _balls(self, z: Floats, radius: float, counts: Ints, limit: int) -> tuple[Ints, Ints, Mask]:
        """(point, key) pairs of the centres within `radius`, in each point's first `counts` lattices."""
        points, lattice = np.repeat(np.arange(len(z)), counts), ranks_within(counts)
        at = z[points] / self.pitch - self.shifts[lattice]
        scaled = radius / self.pitch * (1 + 1e-9)
        close = length(at - np.rint(at), self.p) <= scaled
        points, lattice, at = points[close], lattice[close], at[close]
        rows, v, crowded = integer_points(
            at, at - scaled, at + scaled, radius=scaled, p=self.p, slack=0, groups=points, limit=limit
        )
        return points[rows], np.column_stack([lattice[rows], v]), np.pad(crowded, (0, len(z) - len(crowded)))
