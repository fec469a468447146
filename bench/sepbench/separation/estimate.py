"""The estimate itself: the conflict graph's minimum vertex cover, over n."""

from dataclasses import dataclass

from torch import Tensor

from sepbench.separation.cover import vertex_cover
from sepbench.separation.graph import conflicts


@dataclass(frozen=True)
class Separation:
    """Ŝ(2ε) on `n` points lies in [lower, upper], as shares of `n`. With two classes they are equal."""

    eps: float
    n: int
    lower: float
    upper: float


def estimate_separation(x: Tensor, y: Tensor, eps: float, norm: float = 2.0) -> Separation:
    """Ŝ(2ε) for inputs `x` (n, d) with integer labels `y` (n,)."""
    n = len(x)
    cover = vertex_cover(conflicts(x, y, eps, norm), n)
    return Separation(eps, n, cover.lower / n, int(cover.members.sum()) / n)
