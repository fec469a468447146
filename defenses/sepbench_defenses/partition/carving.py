"""The ball-carving partition: equal ℓ2 balls about the points of a net, in random order."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sepbench_defenses.partition.arrays import Floats, Ints, blocks, length
from sepbench_defenses.partition.cells import OUTSIDE, Nearby, carved_padding
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.net import Net
from sepbench_defenses.partition.sampling import CarvedCell, Sampler


@dataclass(frozen=True)
class BallCarving:
    """A point belongs to the first ball that holds it, and its key is that ball's place in `order`."""

    net: Net
    radius: float
    order: Ints
    rank: Ints
    sampler: Sampler
    p: ClassVar[float] = 2.0
    width: ClassVar[int] = 1
    stateful: ClassVar[bool] = False

    @classmethod
    def draw(cls, net: Net, diameter: float, sampler: Sampler, rng: np.random.Generator) -> "BallCarving":
        """The radius is uniform in (Δ/4, Δ/2]: the balls cover what a Δ/4-net does, and are at most Δ across."""
        radius = diameter * (2 - rng.random()) / 4
        order = rng.permutation(len(net.centres))
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        return cls(net, radius, order, rank, sampler)

    def locate(self, z: Floats) -> Ints:
        first = self.net.index.first(z, self.radius, self.order, self.rank)
        return np.where(first < len(self.order), first, OUTSIDE)[:, None]

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self.net.centres[self.order[key[0]]].astype(np.float64), self.radius, self.p

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        centre = self.enclosure(key)[0]
        ranks = np.arange(key[0])
        if len(ranks) > 2048:
            ranks = np.sort(self.rank[self.net.index.pairs(centre[None], 2 * self.radius)[1]])
            ranks = ranks[ranks < key[0]]
        earlier = (self.net.centres.take(self.order[ranks], axis=0) - centre) / self.radius
        cell = CarvedCell(earlier[length(earlier, 2) < 2], self.p)
        return centre + self.radius * cell.sample(count, self.sampler, rng)

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        parts = [carved_padding(self, z[rows]) for rows in blocks(len(z), 16 * z.shape[1])]
        return np.concatenate([np.empty(0), *parts]) / frame.stretch(norm, self.p)

    def nearby(self, z: Floats, reach: float) -> Nearby:
        size = len(self.order)
        last = np.full(len(z), size)
        if reach < self.radius:
            last = self.net.index.first(z, self.radius - reach, self.order, self.rank)
        points, columns = self.net.index.pairs(z, self.radius + reach)
        ranks = self.rank[columns]
        points, ranks = np.divmod(np.sort((points * size + ranks)[ranks <= last[points]]), size)
        keys, balls = np.unique(ranks, return_inverse=True)
        centres = self.net.centres[self.order[keys]].astype(np.float64)
        return Nearby(points, balls, keys[:, None], centres, np.zeros(len(z), dtype=bool), complete=True)
