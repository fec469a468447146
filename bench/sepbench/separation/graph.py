"""The conflict graph: two points of different classes are joined when an adversary can move both to one input."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import MAX_SLACK, Threat, distance, slack
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Split
from sepbench.host.quiet import checkpoint
from sepbench.separation.meeting import meeting
from sepbench.separation.pairs import BLOCK, by_blocks, by_tree, suits_a_tree
from sepbench.separation.points import PIECE, Points
from sepbench_verifiers.problems.norms import Norm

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
    return conflicts_among(Points.of([Split(x, y)]), Threat(Norm(norm), (eps,)), box, max_edges)


def conflicts_among(points: Points, threat: Threat, box: Box | None, max_edges: int = MAX_EDGES) -> NDArray[np.int32]:
    """As `conflicts`, under any threat, at its largest ε."""
    refuse_if_dense(points, threat, box, max_edges)
    # One growing buffer: small arrays kept between large ones stop the allocator from reusing its memory.
    found = bytearray()
    for edges in _edges(points, threat, box):
        found += edges.int().cpu().numpy().tobytes()
        if len(found) // 8 > max_edges:
            raise _too_dense(len(found) // 8, len(points), threat.reach, max_edges)
    return np.frombuffer(found, dtype=np.int32).reshape(-1, 2)


def pilot_edges(points: Points, threat: Threat, box: Box | None) -> int:
    """How many pairs among a random `PILOT` of the points conflict, or must be looked at singly to tell."""
    return sum(len(pairs) for pairs in _near_pairs(points.sample(PILOT), threat, box))


def refuse_if_dense(points: Points, threat: Threat, box: Box | None, max_edges: int = MAX_EDGES) -> None:
    """Raise `TooDense` at once if a random thousand of the points show that the graph cannot fit."""
    if len(points) <= BLOCK or len(points) ** 2 / 2 <= max_edges:
        return
    sampled = pilot_edges(points, threat, box)
    expected = sampled * (len(points) / PILOT) ** 2
    if sampled > 100 and expected > 1.5 * max_edges:
        raise _too_dense(expected, len(points), threat.reach, max_edges)


def _too_dense(edges: float, n: int, eps: float, max_edges: int) -> TooDense:
    fits = int(0.8 * n * math.sqrt(max_edges / edges))
    return TooDense(
        f"eps={eps:g}: the conflict graph of {n:,} points has about {edges:,.0f} edges or more, and the limit is "
        f"{max_edges:,}. Use a smaller ε, or a subsample: --points {fits}."
    )


def movable(dimension: int, box: Box | None) -> list[int]:
    """The features in which two conflicting points may differ."""
    return sorted({*range(dimension)} - {*(box.fixed if box else ())})


def _edges(points: Points, threat: Threat, box: Box | None) -> Iterator[Tensor]:
    for pairs in _near_pairs(points, threat, box):
        if threat.rules.plain:
            yield pairs
        elif len(pairs):
            for some in pairs.split(max(1, PIECE // 8 // points.dimension)):
                checkpoint()
                yield some[_in_conflict(points[some[:, 0]], points[some[:, 1]], threat, box)]


def _in_conflict(first: Points, second: Points, threat: Threat, box: Box | None) -> Tensor:
    """(m,) whether every classifier loses one point of each pair."""
    a, b, eps, target = first.moves(threat, box), second.moves(threat, box), threat.reach, threat.rules.target
    if threat.conflict_scale == 1:
        return meeting(a, b, eps)[1]
    forth, back = (one.holds(two.x) & (one.distance(two.x) <= eps + one.slack(eps)) for one, two in ((a, b), (b, a)))
    if target is None:
        return forth | back
    return (forth & (second.y == target)) | (back & (first.y == target)) | (a.x == b.x).all(1)


def _near_pairs(points: Points, threat: Threat, box: Box | None) -> Iterator[Tensor]:
    """The conflicts under a plain threat. Under another, those of plain balls that contain all allowed inputs."""
    eps, rules = threat.reach * threat.conflict_scale, threat.rules
    if rules.unit and len(points):
        units = (Moves(piece, threat.norm, box, rules).unit for piece in points.pieces())
        points = replace(points, unit=torch.stack([unit.amax(0) for unit in units if unit is not None]).amax(0))
    return _edge_blocks(points, eps if rules.plain else eps * (1 + 4 * MAX_SLACK), threat.norm, box)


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
