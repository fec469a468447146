"""The statistics of smoothing. Radii are in ℓ2, in units of σ."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

FIRST_STAGE = 16
GIVE_UP = 0.01
"""About the chance, at each stage, of dropping a radius that the remaining samples would have certified."""


def stages(n: int, alpha: float) -> list[tuple[int, float]]:
    """(samples so far, chance of error) at each look at the votes. The chances add up to `alpha`.

    The last look gets half, since it alone decides the largest radius that can be certified.
    """
    early = [FIRST_STAGE * 2**k for k in range(n.bit_length()) if FIRST_STAGE * 2**k <= n * 2 // 3]
    return [(size, alpha / 2 / len(early)) for size in early] + [(n, alpha / 2)]


def lower_radius(hits: NDArray[np.int64], n: int, alpha: float) -> NDArray[np.float64]:
    """Φ⁻¹ of the one-sided Clopper–Pearson lower bound on a class's probability. Negative below one half."""
    from scipy import special

    if not alpha:
        return np.full(hits.shape, -math.inf)
    distinct, place = np.unique(hits, return_inverse=True)
    lower = np.where(distinct > 0, special.betaincinv(distinct.clip(min=1), n - distinct + 1, alpha), 0.0)
    radius: NDArray[np.float64] = special.ndtri(lower)[place]
    return radius


def upper_radius(hits: NDArray[np.int64], n: int, alpha: float) -> NDArray[np.float64]:
    """Φ⁻¹ of the matching upper bound."""
    return -lower_radius(n - hits, n, alpha)


def radius_between(own: NDArray[np.float64], rival: NDArray[np.float64], lead: float) -> NDArray[np.float64]:
    """Within which a chance of at least Φ(`own`) stays more than 2·`lead` above one of at most Φ(`rival`).

    The bounds would meet at the chance Φ(middle). It ends before either has come within `lead` of that.
    """
    from scipy import special

    if not lead:
        return (own - rival) / 2
    with np.errstate(invalid="ignore"):
        chance = special.ndtr((own + rival) / 2)
        radius = np.minimum(own - special.ndtri(chance + lead), special.ndtri(chance - lead) - rival)
    return np.where(np.isnan(radius), -math.inf, radius)


def fewest(count: NDArray[np.int64], size: int, n: int) -> NDArray[np.int64]:
    """What a `count` among `size` samples may with luck grow to among `n`: at the lower bound on its rate."""
    from scipy import special

    rate = special.ndtr(lower_radius(count, size, GIVE_UP))
    grown: NDArray[np.int64] = count + (rate * (n - size)).astype(np.int64)
    return grown


def largest_radius(n: int, alpha: float) -> float:
    """What `n` unanimous votes certify."""
    return -NormalDist().inv_cdf(-math.expm1(math.log(alpha) / n))


def samples_needed(radius: float, alpha: float) -> float:
    """The fewest unanimous votes that certify `radius`; infinite if that is beyond all use."""
    miss = math.erfc(radius / math.sqrt(2)) / 2
    return math.floor(math.log(alpha) / math.log1p(-miss)) + 1 if miss > 1e-15 else math.inf


def is_decided(first: NDArray[np.int64], second: NDArray[np.int64], alpha: float) -> NDArray[np.bool_]:
    """PREDICT's two-sided binomial test between the counts of the two leading classes."""
    from scipy import special

    decided: NDArray[np.bool_] = 2 * special.bdtr(second, first + second, 0.5) <= alpha
    return decided
