"""The estimate itself: the conflict graph's minimum vertex cover, over n."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.separation.cover import vertex_cover
from sepbench.separation.graph import conflicts
from sepbench.separation.integer import minimum_cover


@dataclass(frozen=True)
class Separation:
    """Ŝ(2ε) on `n` points lies in [lower, upper], as shares of `n`. With two classes they are equal."""

    eps: float
    n: int
    lower: float
    upper: float


def estimate_separation(
    x: Tensor, y: Tensor, eps: float, norm: float = 2.0, *, box: Box | None = None, relaxed: bool = False
) -> Separation:
    """Ŝ(2ε) for inputs `x` (n, d) with integer labels `y` (n,), where no adversary moves a feature that `box` fixes.

    No deterministic classifier has an adversarial risk below `lower` on these points. With `relaxed`, `lower` is the
    cover's linear relaxation, which is at most ½ and also bounds the mean error of a random classifier.
    """
    return separation_of(conflicts(x, y, eps, norm, box=box), len(x), eps, relaxed=relaxed)


def separation_of(edges: NDArray[np.int32], n: int, eps: float, *, relaxed: bool) -> Separation:
    """Ŝ(2ε) from the conflicts among `n` points."""
    cover = (vertex_cover if relaxed else minimum_cover)(edges, n)
    return Separation(eps, n, cover.lower / n, int(cover.members.sum()) / n)
