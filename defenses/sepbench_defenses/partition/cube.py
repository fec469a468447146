"""The cube partition: a grid, shifted uniformly at random."""

from dataclasses import dataclass
from math import inf
from typing import ClassVar

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import FARTHEST, Floats, Ints, length
from sepbench_defenses.partition.cells import OUTSIDE
from sepbench_defenses.partition.frame import Frame


@dataclass(frozen=True)
class Cubes:
    """The cell with key v is {z : v ≤ z / side + shift < v + 1}. Its ℓp diameter is side · d^(1/p)."""

    side: float
    shift: Floats
    stateful: ClassVar[bool] = False

    @classmethod
    def draw(cls, dimension: int, diameter: float, p: float, rng: np.random.Generator) -> "Cubes":
        return cls(diameter / dimension ** (1 / p), rng.random(dimension))

    @property
    def width(self) -> int:
        return len(self.shift)

    def position(self, z: Floats) -> Floats:
        """The points in units of cells, whose floor is the key."""
        position: Floats = z / self.side
        # Broadcasting over short rows is several times slower than adding a whole array.
        position += np.tile(self.shift, (len(z), 1)) if self.width < 8 else self.shift
        return position

    def corner(self, keys: Ints) -> Floats:
        """The lowest corner of each cell."""
        corner: Floats = (keys - self.shift) * self.side
        return corner

    def locate(self, z: Floats) -> Ints:
        position = self.position(z)
        if position.min(initial=0) <= -FARTHEST or position.max(initial=0) >= FARTHEST:
            position[length(position, inf) >= FARTHEST] = OUTSIDE
        return np.floor(position, out=position).astype(np.int64)

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self.corner(key) + self.side / 2, self.side / 2, inf

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        return self.corner(key) + self.side * rng.random((count, self.width))

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        inside = self.position(z) % 1
        gaps = np.minimum(inside, 1 - inside) * self.side
        if frame.axes is not None:
            gaps /= length(frame.axes, sepbench.dual_norm(norm))
        padding: Floats = gaps.min(1)
        return padding
