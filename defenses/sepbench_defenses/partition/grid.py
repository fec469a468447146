"""Lists the integer points near real ones, for the cells of a cube partition and the balls of a lattice."""

import math

import numpy as np

from sepbench_defenses.partition.arrays import Floats, Ints, Mask, ranks_within


def integer_points(
    at: Floats, low: Floats, high: Floats, *, radius: float, p: float, slack: float, groups: Ints, limit: int
) -> tuple[Ints, Ints, Mask]:
    """Every integer v with low ≤ v ≤ high and ‖max(|v − at| − slack, 0)‖p ≤ radius, for each row of `at`.

    Returns each v's row, in ascending order; the v; and which of the `groups`, numbered from 0, were given up
    for holding more than `limit`. One axis is added at a time, and each axis keeps only what is still in range.
    """
    rows = np.arange(len(at))
    left = np.ones(len(at))  # The share of radius^p not yet spent.
    crowded = np.zeros(int(groups.max(initial=-1)) + 1, dtype=bool)
    steps = []
    for axis in range(at.shape[1]):
        here = at[rows, axis]
        span = radius * left ** (1 / p) + slack
        start = np.ceil(np.maximum(here - span, low[rows, axis]))
        sizes = np.maximum(np.floor(np.minimum(here + span, high[rows, axis])) - start + 1, 0)
        crowded |= np.bincount(groups[rows], sizes, len(crowded)) > limit
        counts = np.where(crowded[groups[rows]], 0, sizes).astype(np.int64)
        parent = np.repeat(np.arange(len(rows)), counts)
        value = start[parent] + ranks_within(counts)
        rows, left = rows[parent], left[parent]
        if p < math.inf and radius > 0:
            left = np.maximum(left - (np.maximum(np.abs(value - here[parent]) - slack, 0) / radius) ** p, 0)
        steps.append((parent, value))
    points = np.empty((len(rows), at.shape[1]), dtype=np.int64)
    trail = np.arange(len(rows))
    for axis, (parent, value) in reversed(list(enumerate(steps))):
        points[:, axis], trail = value[trail], parent[trail]
    return rows, points, crowded
