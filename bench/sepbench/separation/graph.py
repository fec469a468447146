"""The conflict graph: two points of different classes are joined when their closed ε-balls touch."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import distance, length, slack
from sepbench.host.quiet import checkpoint

MAX_EDGES = 20_000_000
"""Matching needs about 130 bytes an edge with many classes, so this keeps a run under 4 GB."""
_BLOCK = 2048
_UNIT = 2.0**-24


class TooDense(InputError):
    """The conflict graph would not fit in memory."""


def conflicts(x: Tensor, y: Tensor, eps: float, norm: float, max_edges: int = MAX_EDGES) -> NDArray[np.int32]:
    """(m, 2) row numbers (i, j) with y[i] < y[j] and ‖x[i] − x[j]‖ ≤ 2ε, ties included."""
    refuse_if_dense(x, y, eps, norm, max_edges)
    found, count = [np.empty((0, 2), dtype=np.int32)], 0
    for edges in _edge_blocks(x, y, eps, norm):
        count += len(edges)
        if count > max_edges:
            raise _too_dense(count, len(x), eps, max_edges)
        found.append(edges.int().cpu().numpy())
    return np.concatenate(found)


def refuse_if_dense(x: Tensor, y: Tensor, eps: float, norm: float, max_edges: int = MAX_EDGES) -> None:
    """Raise `TooDense` at once if a random thousand of the points show that the graph cannot fit."""
    if len(x) <= _BLOCK or len(x) ** 2 / 2 <= max_edges:
        return
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: _BLOCK // 2].to(x.device)
    sampled = sum(len(edges) for edges in _edge_blocks(x[rows], y[rows], eps, norm))
    expected = sampled * (len(x) / len(rows)) ** 2
    if sampled > 100 and expected > 1.5 * max_edges:
        raise _too_dense(expected, len(x), eps, max_edges)


def _too_dense(edges: float, n: int, eps: float, max_edges: int) -> TooDense:
    fits = int(0.8 * n * math.sqrt(max_edges / edges))
    return TooDense(
        f"eps={eps:g}: the conflict graph of {n:,} points has about {edges:,.0f} edges or more, and the limit is "
        f"{max_edges:,}. Use a smaller ε, or a subsample: --points {fits}."
    )


def _edge_blocks(x: Tensor, y: Tensor, eps: float, norm: float) -> Iterator[Tensor]:
    """Screen pairs in float32, with a worst-case bound on its error, and measure the close calls in float64."""
    if not len(x):
        return
    order = y.argsort(stable=True)
    # Centred and scaled, float32 neither overflows nor loses the differences to a common offset.
    centre = x.mean(0).double()
    scale = float(torch.maximum(x.amax(0) - centre, centre - x.amin(0)).max()) or 1.0
    screen = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    for part, rows in zip(screen.split(_BLOCK), order.split(_BLOCK), strict=True):
        part.copy_((x[rows].double() - centre) / scale)
    sizes = length(screen, norm)
    widths = slack(x, eps, norm)
    near, far = 2 * eps / scale, 2 * (eps + float(widths.max())) / scale
    ends = y[order].unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    for begin, end in zip([0, *ends], ends[:-1], strict=False):
        for i in range(begin, end, _BLOCK):
            for j in range(end, len(x), _BLOCK):
                checkpoint()
                a, b = slice(i, min(i + _BLOCK, end)), slice(j, j + _BLOCK)
                pairs, sure = _screen(screen[a], screen[b], sizes[a], sizes[b], near, far, norm)
                edges = order[pairs + torch.tensor([i, j], device=x.device)]
                for close in (~sure).nonzero()[:, 0].split(max(1, 2**21 // x.shape[1])):
                    u, v = edges[close].T
                    sure[close] = distance(x[u], x[v], norm) <= 2 * eps + widths[u] + widths[v]
                yield edges[sure]


def _screen(
    a: Tensor, b: Tensor, size_a: Tensor, size_b: Tensor, near: float, far: float, norm: float
) -> tuple[Tensor, Tensor]:
    """The pairs (m, 2) that may be within `far`, and which of them are surely within `near`."""
    rounding, extent = (a.shape[1] + 8) * 2 * _UNIT, float(size_a.max() + size_b.max())
    if norm == 2:
        measured = torch.addmm(size_b.square(), a, b.T, alpha=-2).add_(size_a.square()[:, None])
        near, far, error = min(near, 2 * extent) ** 2, min(far, 2 * extent) ** 2, rounding * extent**2
    else:
        measured = torch.cdist(a, b, p=norm)
        near, far, error = min(near, 2 * extent), min(far, 2 * extent), rounding * extent
    pairs = (measured <= far * (1 + rounding) + error).nonzero()
    return pairs, measured[pairs[:, 0], pairs[:, 1]] < near * (1 - rounding) - error
