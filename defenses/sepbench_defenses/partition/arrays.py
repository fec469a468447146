"""Array arithmetic shared by the partitions. Geometry runs in NumPy float64, whatever the model's device."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sepbench_verifiers.problems.norms import Norm

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]

BLOCK = 2**20
"""The most numbers that a temporary array should hold."""
PRODUCT_RANGE = 1000
"""A product of two points tells their distance only if they are at most this many times as long as it."""
FARTHEST = 2.0**62
"""A point this many grid steps from the origin has no int64 key, so it lies in no cell."""


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Slices of `range(rows)`, each small enough that its rows of `width` numbers fit in a `BLOCK`."""
    step = max(1, BLOCK // max(1, width))
    for start in range(0, rows, step):
        yield slice(start, min(rows, start + step))


def length(v: Floats, p: float) -> Floats:
    """ℓp length along the last axis."""
    return Norm(p).array_length(v)


def distances(a: Floats, b: Floats, p: float, scale: float = math.inf) -> Floats:
    """(len(a), len(b)) ℓp distances, whose last digits depend on the other rows.

    In ℓ2 their squares are accurate to about 1e-16 of the squared spread of `a`, and to 1e-9 of `scale`².
    """
    from scipy.spatial.distance import cdist

    named = {1.0: "cityblock", 2.0: "euclidean", math.inf: "chebyshev"}
    if p not in named:  # SciPy's Minkowski distance overflows and underflows at high powers.
        parts = [length(np.subtract(a[rows, None], b, dtype=np.float64), p) for rows in blocks(len(a), b.size)]
        return np.concatenate([np.empty((0, len(b))), *parts])
    if p != 2 or a.shape[1] < 12 or min(len(a), len(b)) < 4 or length(a - a[0], 2).max() > PRODUCT_RANGE * scale:
        result: Floats = cdist(a, b, named[p])
        return result
    a, b = a - a[0], b - a[0]
    result = (-2 * a) @ b.T
    result += np.einsum("ij,ij->i", a, a)[:, None]
    result += np.einsum("ij,ij->i", b, b)
    return np.asarray(np.sqrt(np.maximum(result, 0, out=result), out=result))


def uniform_in_ball(count: int, dimension: int, p: float, rng: np.random.Generator) -> Floats:
    """(count, dimension) points uniform in the unit ℓp ball (Barthe, Guédon, Mendelson and Naor 2005)."""
    shape = (count, dimension)
    if p == math.inf:
        return rng.uniform(-1, 1, shape)
    # The second form has density ∝ exp(−|t|^p), and does not underflow for large p.
    raw = (
        rng.standard_normal(shape)
        if p == 2
        else rng.gamma(1 + 1 / p, size=shape) ** (1 / p) * rng.uniform(-1, 1, shape)
    )
    points: Floats = raw * (rng.random(count) ** (1 / dimension) / length(raw, p))[:, None]
    return points


def ranks_within(counts: Ints) -> Ints:
    """0, …, counts[0] − 1, then 0, …, counts[1] − 1, and so on."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def firsts(groups: Ints) -> Ints:
    """Where each run of equal values starts."""
    return np.flatnonzero(np.diff(groups, prepend=groups[:1] - 1))


def least_of_each(groups: Ints, values: Floats) -> Ints:
    """The place of the least value in each group."""
    order = np.lexsort((values, groups))
    return order[firsts(groups[order])]
