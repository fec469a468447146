"""The form that every library's trees are read into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.estimators.pipeline import numbers

DOUBLE = 2.0**-53


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root. A row goes `left` where its `column` is at most the `threshold`. A leaf's `left` is −1.

    At a node in `members` it goes left if the column's whole part is one of these. NaN goes left where `missing_left`.
    A leaf adds its `value` (nodes, classes) to the classes' scores.
    """

    column: Ints
    threshold: Floats
    left: Ints
    right: Ints
    value: Floats
    missing_left: Bools
    members: Mapping[int, Ints] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """An estimator whose answer is the class with the highest sum over `trees`, plus a constant if `boosted`.

    Attributes:
        scores: the estimator's own sums (n, classes) for its rows, before any link function.
        seen: the number that a tree compares, for a number in a column. It never decreases.
        encoded: the columns that the trees read, before `seen`, for its rows. Categories are numbered.
        origin: for each of those, the column of the rows that it is, or −1 if none. None if they are the same.
        absent: from its rows, a number that stands for a missing value in them, or None.
        unit: the relative error of one of its additions.
        boosted: whether scores pass through a link function. If not, the first of equal classes wins.
        repeatable: whether it adds its trees in a fixed order.
    """

    trees: list[Tree]
    scores: Callable[[Any], Floats]
    seen: Callable[[Floats], Floats] = np.asarray
    encoded: Callable[[Any], Floats] = numbers
    origin: Ints | None = None
    absent: Callable[[Any], float | None] = lambda _: None
    unit: float = DOUBLE
    boosted: bool = False
    repeatable: bool = True


def for_output(value: Any, index: int, outputs: int) -> Floats:
    """The values of a boosted tree that serves one of several `outputs`."""
    return paired(np.outer(np.asarray(value, dtype=np.float64), np.eye(outputs)[index]))


def paired(margins: Any) -> Floats:
    """Scores (n, classes). A lone output is the second class's score, and the first one's is 0."""
    scores = np.asarray(margins, dtype=np.float64).reshape(len(margins), -1)
    return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


def bits(words: Any) -> Ints:
    """The members of a bit set that is stored in 32-bit words."""
    return np.unpackbits(np.asarray(words, dtype="<u4").view(np.uint8), bitorder="little").nonzero()[0]
