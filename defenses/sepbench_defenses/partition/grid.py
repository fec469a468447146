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
    A row leaves out the axes on which it has one value, free of cost: with large cells, nearly all.
    """
    sole = np.ceil(np.maximum(at - (radius + slack), low))
    settled = (sole == np.floor(np.minimum(at + (radius + slack), high))) & (np.abs(sole - at) < slack)
    axes = np.argsort(settled, axis=1, kind="stable")[:, : (~settled).sum(1).max(initial=1)]
    at, low, high = (np.take_along_axis(each, axes, 1).T.copy() for each in (at, low, high))
    rows = np.arange(len(sole))
    left = np.ones(len(sole))  # The share of radius^p not yet spent.
    crowded = np.zeros(int(groups.max(initial=-1)) + 1, dtype=bool)
    steps = []
    for turn in range(len(at)):
        if not len(rows):
            break
        here, group = at[turn][rows], groups[rows]
        span = radius * left ** (1 / p) + slack
        start = np.ceil(np.maximum(here - span, low[turn][rows]))
        sizes = np.maximum(np.floor(np.minimum(here + span, high[turn][rows])) - start + 1, 0)
        crowded |= np.bincount(group, sizes, len(crowded)) > limit
        counts = np.where(crowded[group], 0, sizes).astype(np.int64)
        parent = np.repeat(np.arange(len(rows)), counts)
        value = start[parent] + ranks_within(counts)
        rows, left = rows[parent], left[parent]
        if p < math.inf and radius > 0:
            left = np.maximum(left - (np.maximum(np.abs(value - here[parent]) - slack, 0) / radius) ** p, 0)
        steps.append((parent, value))
    points = sole[rows].astype(np.int64)
    trail = every = np.arange(len(rows))
    for turn, (parent, value) in reversed(list(enumerate(steps))):
        points[every, axes[rows, turn]], trail = value[trail], parent[trail]
    return rows, points, crowded
