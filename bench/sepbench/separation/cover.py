"""Minimum vertex covers: exact on bipartite graphs (König), bracketed on the others."""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph


@dataclass(frozen=True)
class Cover:
    """`members` (n,) touch every edge, and no cover has fewer than `lower` vertices."""

    lower: float
    members: NDArray[np.bool_]


def vertex_cover(edges: NDArray[np.int32], n: int) -> Cover:
    """Cover the graph on `n` vertices with the given (m, 2) edges.

    `lower` is the LP relaxation: half the maximum matching of the bipartite double cover. When no vertex is
    in both columns of `edges`, as with two classes, the graph is bipartite and the cover is a minimum one.
    """
    size, ones, halves = relaxation(edges, n)
    if not halves.any():
        return Cover(size, ones)
    return Cover(size, ones | (halves & ~independent_set(edges[halves[edges].all(1)], halves)))


def relaxation(edges: NDArray[np.int32], n: int) -> tuple[float, NDArray[np.bool_], NDArray[np.bool_]]:
    """The LP's value, and which vertices (n,) are at 1 and at ½ in an optimal solution.

    Some minimum cover holds all the vertices at 1 and none of those at 0 (Nemhauser and Trotter 1975).
    """
    nothing = np.zeros(n, dtype=bool)
    if not len(edges):
        return 0.0, nothing, nothing.copy()
    u, v = edges.T
    if not (_occurs(u, n) & _occurs(v, n)).any():
        size, left, right = _konig(u, v, n)
        return float(size), left | right, nothing
    size, left, right = _konig(np.concatenate([u, v]), np.concatenate([v, u]), n)
    return size / 2, left & right, left ^ right


def _occurs(vertices: NDArray[np.int32], n: int) -> NDArray[np.bool_]:
    return np.bincount(vertices, minlength=n) > 0


def _konig(u: NDArray[np.int32], v: NDArray[np.int32], n: int) -> tuple[int, NDArray[np.bool_], NDArray[np.bool_]]:
    """The maximum matching's size, and a minimum cover's left and right members, by Dinic's maximum flow."""
    source, sink = 2 * n, 2 * n + 1
    each = np.arange(n, dtype=np.int32)
    tails = np.concatenate([u, np.full(n, source, np.int32), each + n])
    heads = np.concatenate([v + n, each, np.full(n, sink, np.int32)])
    network = sparse.csr_array((np.ones(len(tails), np.int32), (tails, heads)), shape=(sink + 1, sink + 1))
    del tails, heads
    result = csgraph.maximum_flow(network, source, sink, method="dinic")
    residual = (network - result.flow) > 0
    reached = np.zeros(sink + 1, dtype=bool)
    reached[csgraph.breadth_first_order(residual, source, return_predecessors=False)] = True
    return int(result.flow_value), ~reached[:n], reached[n:source]


def independent_set(edges: NDArray[np.int32], among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """A maximal independent set of the vertices `among`, taking the least degree first."""
    n = len(among)
    graph = sparse.csr_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(n, n))
    graph = (graph + graph.T).tocsr()
    neighbours = np.split(graph.indices, graph.indptr[1:-1])
    degree = np.diff(graph.indptr)
    free, chosen = among.copy(), np.zeros(n, dtype=bool)
    queue = sorted(zip(degree[among].tolist(), np.flatnonzero(among).tolist(), strict=True))
    while queue:
        _, vertex = heapq.heappop(queue)
        if not free[vertex]:
            continue
        dropped = neighbours[vertex][free[neighbours[vertex]]]
        chosen[vertex], free[vertex], free[dropped] = True, False, False
        if len(dropped):
            touched, times = np.unique(np.concatenate([neighbours[w] for w in dropped]), return_counts=True)
            degree[touched] -= times
            for w in touched[free[touched]].tolist():
                heapq.heappush(queue, (int(degree[w]), w))
    return chosen
