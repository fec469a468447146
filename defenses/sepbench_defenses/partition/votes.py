"""How many votes a cell takes, and how they are counted."""

import math
from dataclasses import dataclass

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Ints, Mask

LEAD = 0.5
"""The guarantee covers cells in which the commonest label's share exceeds every other's by this much."""
FAILURE = 0.01


@dataclass(frozen=True)
class Ballot:
    """A cell takes `votes` votes, or only its `first` ones if those all agree."""

    votes: int
    first: int
    classes: int

    @classmethod
    def hoeffding(cls, cells: int, classes: int) -> "Ballot":
        """With probability 1 − FAILURE, all of `cells` cells that have a LEAD get their true plurality.

        A rival label wins m votes with probability at most exp(−m·LEAD²/2) (Hoeffding), and sweeps the first k
        with probability at most ((1 − LEAD)/2)^k. Each way of failing gets half of FAILURE.
        """
        exponent = math.log(2 * cells * (classes - 1) / FAILURE)
        return cls(math.ceil(2 * exponent / LEAD**2), math.ceil(exponent / math.log(2 / (1 - LEAD))), classes)

    def tally(self, cells: Ints, labels: Ints, count: int) -> Ints:
        """(count, classes + 1) votes by cell. The last column counts the base model's abstentions."""
        width = self.classes + 1
        return np.bincount(cells * width + labels % width, minlength=count * width).reshape(count, width)

    def carried(self, loyal: Mask) -> Mask:
        """Whether a label wins however the others vote, if those marked in `loyal` (n, at least `first`) give it."""
        early = loyal[:, : self.first]
        won: Mask = early.all(1) | (early.any(1) & (2 * loyal.sum(1) > self.votes))
        return won

    def winner(self, tally: Ints) -> Ints:
        """The plurality of each row, the lowest label in a tie."""
        best = tally.argmax(1)
        return np.where(best == self.classes, sepbench.ABSTAIN, best)
