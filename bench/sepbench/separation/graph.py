"""The conflict graph: two points of different classes are joined when an adversary can move both to one input."""

import math
import sys
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import distance, slack
from sepbench.contracts.task import Split
from sepbench.host.quiet import checkpoint
from sepbench.separation.pairs import BLOCK, by_blocks, by_tree, suits_a_tree
from sepbench.separation.points import PIECE, Points

MAX_EDGES = 20_000_000
"""Matching needs about 130 bytes an edge with many classes, so this keeps a run under 4 GB."""
PILOT = 1024


class TooDense(InputError):
    """The conflict graph would not fit in memory."""


def conflicts(
    x: Tensor, y: Tensor, eps: float, norm: float, max_edges: int = MAX_EDGES, *, box: Box | None = None
) -> NDArray[np.int32]:
    """(m, 2) row numbers (i, j) with y[i] < y[j] and ‖x[i] − x[j]‖ ≤ 2ε, ties included.

    The two rows must also agree on every feature that `box` fixes.
    """
    return conflicts_among(Points.of([Split(x, y)]), eps, norm, max_edges, box)


def conflicts_among(points: Points, eps: float, norm: float, max_edges: int, box: Box | None) -> NDArray[np.int32]:
    """As `conflicts`."""
    _refuse_if_dense(points, eps, norm, max_edges, box)
    # One growing buffer: small arrays kept between large ones stop the allocator from reusing its memory.
    found = bytearray()
    for edges in _edge_blocks(points, eps, norm, box):
        found += edges.int().cpu().numpy().tobytes()
        if len(found) // 8 > max_edges:
            raise _too_dense(len(found) // 8, len(points), eps, max_edges)
    return np.frombuffer(found, dtype=np.int32).reshape(-1, 2)


def refuse_if_dense(
    x: Tensor, y: Tensor, eps: float, norm: float, max_edges: int = MAX_EDGES, *, box: Box | None = None
) -> None:
    """Raise `TooDense` at once if a random thousand of the points show that the graph cannot fit."""
    _refuse_if_dense(Points.of([Split(x, y)]), eps, norm, max_edges, box)


def pilot_edges(points: Points, eps: float, norm: float, box: Box | None) -> int:
    """The number of conflicts among a random `PILOT` of the points."""
    return sum(len(edges) for edges in _edge_blocks(points.sample(PILOT), eps, norm, box))


def _refuse_if_dense(points: Points, eps: float, norm: float, max_edges: int, box: Box | None) -> None:
    if len(points) <= BLOCK or len(points) ** 2 / 2 <= max_edges:
        return
    sampled = pilot_edges(points, eps, norm, box)
    expected = sampled * (len(points) / PILOT) ** 2
    if sampled > 100 and expected > 1.5 * max_edges:
        raise _too_dense(expected, len(points), eps, max_edges)


def _too_dense(edges: float, n: int, eps: float, max_edges: int) -> TooDense:
    fits = int(0.8 * n * math.sqrt(max_edges / edges))
    return TooDense(
        f"eps={eps:g}: the conflict graph of {n:,} points has about {edges:,.0f} edges or more, and the limit is "
        f"{max_edges:,}. Use a smaller ε, or a subsample: --points {fits}."
    )


def movable(dimension: int, box: Box | None) -> list[int]:
    """The features in which two conflicting points may differ."""
    return sorted({*range(dimension)} - {*(box.fixed if box else ())})


def _edge_blocks(points: Points, eps: float, norm: float, box: Box | None) -> Iterator[Tensor]:
    """List the pairs that may conflict, and measure the close calls in float64."""
    if not len(points):
        return
    widths, centre, scale = _survey(points, eps, norm)
    far = min(2 * (eps + float(widths.max())), sys.float_info.max)
    groups, free = points.groups(box), movable(points.dimension, box)
    if suits_a_tree(len(points), len(free)):
        listed = by_tree(torch.cat([piece[:, free].double() for piece in points.pieces()]), points.y, groups, far, norm)
    else:
        listed = by_blocks(points, centre, scale, 2 * eps / scale, far / scale, norm)
    for pairs, sure in listed:
        checkpoint()
        if groups is not None:
            alike = groups[pairs[:, 0]] == groups[pairs[:, 1]]
            pairs, sure = pairs[alike], sure[alike]
        for close in (~sure).nonzero()[:, 0].split(max(1, PIECE // 8 // points.dimension)):
            u, v = pairs[close].T
            sure[close] = distance(points[u].read(), points[v].read(), norm) <= 2 * eps + widths[u] + widths[v]
        yield pairs[sure]


def _survey(points: Points, eps: float, norm: float) -> tuple[Tensor, Tensor, float]:
    """Each point's `slack`, the mean point, and the largest distance of any value from its mean."""
    first = points[:1].read()[0].double()
    widths, total, low, high, start = first.new_empty(len(points)), torch.zeros_like(first), first, first, 0
    for x in points.pieces():
        widths[start : start + len(x)] = slack(x, eps, norm)
        total += x.sum(0, dtype=torch.float64)
        low, high, start = low.minimum(x.amin(0)), high.maximum(x.amax(0)), start + len(x)
    centre = total / len(points)
    return widths, centre, float(torch.maximum(high - centre, centre - low).max()) or 1.0
