"""What schemes and searches need from a partition.

A cell is named by a key, a row of int64. Points `z` are float64 rows in the partition's `Frame`.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from sepbench_defenses.partition.arrays import Floats, Ints, Mask, blocks, firsts, length
from sepbench_defenses.partition.frame import Frame

OUTSIDE = np.iinfo(np.int64).min
"""Fills the key of a point that lies in no cell."""


class Partition(Protocol):
    stateful: ClassVar[bool]
    """Whether each point located adds to the partition's memory."""

    @property
    def width(self) -> int:
        """The length of a key."""

    def locate(self, z: Floats) -> Ints:
        """(n, width) keys of the cells that hold the points."""

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        """The centre, radius and p of an ℓp ball around the cell."""

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        """Between 1 and `count` points uniform in the cell."""

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        """(n,) distances in ℓ`norm` by which each input can move and stay in its cell."""


@dataclass(frozen=True)
class Nearby:
    """The balls near each of some points, as pairs sorted by point and then by the order of carving.

    Within the reach asked for, a point that lies in one of its listed balls belongs to the first of them.
    """

    point: Ints
    ball: Ints
    """Rows of `keys` and `centres`."""
    keys: Ints
    centres: Floats
    crowded: Mask
    """The points with too many balls to list. They have no pairs."""
    complete: bool = False
    """Whether a point in none of its listed balls is in no cell."""


@runtime_checkable
class Carved(Protocol):
    """A partition in which a point belongs to the first of a sequence of equal ℓp balls that holds it."""

    @property
    def radius(self) -> float: ...

    @property
    def p(self) -> float: ...

    def nearby(self, z: Floats, reach: float) -> Nearby:
        """The balls that come within `reach` of each point, up to the first that holds all within `reach`."""


def carved_padding(partition: Carved, z: Floats) -> Floats:
    """The ℓp distance from each point to the surface of its own ball or of an earlier one; 0 outside all."""
    padding = np.zeros(len(z))
    # A short reach lists fewer balls, and settles most points.
    todo = np.arange(len(z))
    for reach in partition.radius * np.array([1 / 16, 1 / 4, 1]):
        near = partition.nearby(z[todo], reach)
        gap = np.empty(len(near.point))
        for pairs in blocks(len(gap), z.shape[1]):
            offsets = z[todo[near.point[pairs]]] - near.centres[near.ball[pairs]]
            gap[pairs] = length(offsets, partition.p) - partition.radius
        holding = np.flatnonzero(gap <= 0)
        holding = holding[firsts(near.point[holding])]
        own = np.full(len(todo), -1)
        own[near.point[holding]] = holding
        matters = np.arange(len(gap)) <= own[near.point]
        found = np.where(own >= 0, reach, 0.0)
        np.minimum.at(found, near.point[matters], np.abs(gap[matters]))
        padding[todo] = np.maximum(padding[todo], found)
        todo = todo[found == reach]
    return padding
