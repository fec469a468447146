"""The greedy net of ball carving, and the online net of Appendix C with its stopping rule."""

import math
from dataclasses import dataclass

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, Mask
from sepbench_defenses.partition.lookup import Index, Indexer, within

MAX_NUMBERS = 2**26
"""The most centres × dimensions that a net may have."""
MAX_SCAN_WORK = 4e12
"""The most points × centres × dimensions that building a net by linear scans may take."""


@dataclass(frozen=True)
class Net:
    """`centres` more than a spacing apart in ℓ2, that cover the first `seen` points of a stream within it."""

    centres: Floats
    index: Index
    seen: int


def patience_for(risk: float) -> int:
    """How many points in a row must add nothing before the online net is frozen: ln(1/R) / R.

    A net that leaves a mass above R uncovered passes one such run with probability below R.
    """
    return math.ceil(max(1.0, math.log(1 / risk)) / risk)


def greedy_net(stream: Floats, spacing: float, indexer: Indexer, patience: float = math.inf) -> Net:
    """Keep each point farther than `spacing` from all those kept, until `patience` in a row are not kept.

    The result is that of the plain loop. Points are taken in doubling blocks, so that few of those in a block
    that the net does not cover yet are close to each other.
    """
    kept: Ints = np.zeros(1, dtype=np.int64)
    seen = 1
    index = indexer(stream[kept])
    while seen < len(stream):
        sepbench.checkpoint()
        block = np.arange(
            seen, min(len(stream), seen + max(128, seen if indexer.axes is not None else min(seen, 4096)))
        )
        order = np.arange(len(kept))
        fresh = block[index.first(stream[block], spacing, order, order) == len(kept)]
        fresh = fresh[_spread_out(stream[fresh], spacing, indexer)]
        kept, seen = np.concatenate([kept, fresh]), seen + len(block)
        idle = np.flatnonzero(np.diff(kept, append=seen) > patience)
        if len(idle):
            kept = kept[: idle[0] + 1]
            return Net(stream[kept], indexer(stream[kept]), int(kept[-1] + patience) + 1)
        _check_size(len(kept), stream, len(stream) - seen if indexer.axes is None and patience == math.inf else 0)
        if len(fresh):
            index = indexer(stream[kept])
    return Net(stream[kept], index, seen)


def _spread_out(points: Floats, spacing: float, indexer: Indexer) -> Mask:
    """Which points the greedy rule keeps. Each round settles those with no unsettled earlier neighbour."""
    keep = np.ones(len(points), dtype=bool)
    if len(points) < 2:
        return keep
    later, earlier = indexer(points).pairs(points, spacing)
    later, earlier = later[later > earlier], earlier[later > earlier]
    close = within(points, later, points, earlier, spacing)
    later, earlier = later[close], earlier[close]
    while len(later):
        waiting = np.bincount(later, minlength=len(points)) > 0
        keep[later[~waiting[earlier]]] = False
        alive = keep[later] & keep[earlier]
        later, earlier = later[alive], earlier[alive]
    return keep


def _check_size(centres: int, stream: Floats, to_scan: int) -> None:
    dimension = stream.shape[1]
    if centres * dimension > MAX_NUMBERS or centres * dimension * to_scan > MAX_SCAN_WORK:
        limit = "memory" if centres * dimension > MAX_NUMBERS else "work"
        raise sepbench.NotApplicable(
            f"the net passed its {limit} limit at {centres} centres in {dimension} dimensions. "
            "Use a larger diameter, a smaller unlabeled=n, or project=k."
        )
