"""What conflicts between test points prove without a witness."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sepbench.contracts.box import Box
from sepbench.contracts.geometry import Threat
from sepbench.contracts.task import Split
from sepbench.separation.estimate import Separation, separation_of
from sepbench.separation.graph import conflicts_among
from sepbench.separation.points import Points


@dataclass(frozen=True)
class Conflicts:
    """The pairs of test points of which a classifier must lose one at `eps`.

    The `relaxed` floor is the one that also bounds a random classifier's mean error.
    """

    eps: float
    edges: NDArray[np.int32]
    floor: Separation
    relaxed: bool

    def among(self, points: NDArray[np.bool_]) -> NDArray[np.int32]:
        """(m, 2) the conflicts with both ends among `points` (n,)."""
        edges: NDArray[np.int32] = self.edges[points[self.edges].all(1)]
        return edges

    def implied(self, broken: NDArray[np.bool_]) -> int:
        """How many of the surviving points must be breakable too.

        Of two conflicting points one is wrong at their midpoint, so the breakable survivors cover the conflicts
        among survivors. Counting them keeps `adv_risk ≥ separation` where abstention hides the witness, or where
        float32 has no point midway between two balls that only touch.
        """
        n = len(broken)
        cover = separation_of(self.among(~broken), n, self.eps, relaxed=self.relaxed)
        return max(math.ceil(n * cover.lower - 1e-6), math.ceil(n * self.floor.lower - 1e-6) - int(broken.sum()))


def conflicts_at_each_eps(points: Split, threat: Threat, box: Box | None, *, relaxed: bool) -> Iterator[Conflicts]:
    for eps in threat.eps:
        edges = conflicts_among(Points.of([points]), threat.at(eps), box)
        yield Conflicts(eps, edges, separation_of(edges, len(points), eps, relaxed=relaxed), relaxed)
