"""The minimum vertex cover itself, where the graph is not bipartite: exact, or bounded under limits on counted work.

Two rules shrink the graph first. What is left is bounded by cliques, and then solved as a mixed-integer program if it
is small enough.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csgraph

from sepbench.host.quiet import checkpoint
from sepbench.separation.cliques import clique_bound
from sepbench.separation.cover import Cover, independent_set, relaxation

MAX_NODES = 50
MAX_PROGRAMS = 16
GROUP = 1000
"""Small components are solved together, about this many edges at a time."""
MAX_EDGES, MAX_GAP = 6000, 3
"""A program larger than two groups is tried only within these limits, as its first nodes alone can take a minute."""
MAX_PATHS = 50_000_000
"""Paths of two edges that the search for dominated vertices may follow."""
REDUCTIONS = 8


def minimum_cover(edges: NDArray[np.int32], n: int) -> Cover:
    """As `vertex_cover`, but `lower` is a whole number: the size of `members`, unless a limit was reached."""
    members, edges = _reduce(edges, n)
    lower = int(members.sum())
    for place, part in enumerate(_groups(edges, n)):
        checkpoint()
        vertices, local = np.unique(part, return_inverse=True)
        solve = _solve if len(part) <= 16 * MAX_EDGES else _solve.__wrapped__
        bound, chosen = solve(local.astype(np.int32).tobytes(), place < MAX_PROGRAMS)
        lower += bound
        members[vertices[chosen]] = True
    return Cover(float(lower), members)


def _reduce(edges: NDArray[np.int32], n: int) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
    """Vertices that belong to some minimum cover, and the edges left, at whose every vertex the LP is ½."""
    members = np.zeros(n, dtype=bool)
    for turns_left in reversed(range(REDUCTIONS)):
        _, ones, halves = relaxation(edges, n)
        members, edges = members | ones, edges[halves[edges].all(1)]
        if not (turns_left and len(edges) and (dominating := _dominating(_graph(edges, n))).any()):
            break
        members, edges = members | dominating, edges[~dominating[edges].any(1)]
    return members, edges


def _dominating(graph: sparse.csr_array) -> NDArray[np.bool_]:
    """The vertices v with a neighbour whose other neighbours are all v's too. Of twins, the first is left out."""
    degree = np.diff(graph.indptr).astype(np.int64)
    found = np.zeros(len(degree), dtype=bool)
    if degree @ degree <= MAX_PATHS:
        counts = graph.astype(np.int32)
        shared = (counts @ counts + counts).multiply(counts).tocoo()
        u, v = shared.row, shared.col
        found[v[(shared.data == degree[u]) & ((degree[u] < degree[v]) | (u < v))]] = True
    return found


def _groups(edges: NDArray[np.int32], n: int) -> list[NDArray[np.int32]]:
    """The edges, sorted, in groups of whole components."""
    if not len(edges):
        return []
    component = csgraph.connected_components(_graph(edges, n), directed=False)[1][edges[:, 0]]
    size = np.bincount(component)[component]
    order = np.lexsort((*edges.T, component, size))
    starts = np.flatnonzero(np.diff(component[order], prepend=-1))
    cuts = starts[1:][(np.diff(starts // GROUP) > 0) | (size[order[starts[1:]]] > GROUP)]
    return np.split(edges[order], cuts)[::-1]


def _graph(edges: NDArray[np.int32], n: int) -> sparse.csr_array:
    both = np.concatenate([edges, edges[:, ::-1]])
    return sparse.csr_array((np.ones(len(both), dtype=bool), tuple(both.T)), shape=(n, n))


@lru_cache(maxsize=64)
def _solve(packed: bytes, may_branch: bool) -> tuple[int, NDArray[np.bool_]]:
    """A bound and a cover. The rows of a run share their points, so they ask for the same graphs again and again."""
    edges = np.frombuffer(packed, np.int32).reshape(-1, 2)
    n = int(edges.max()) + 1
    found = clique_bound(_graph(edges, n), ~independent_set(edges, np.ones(n, dtype=bool)))
    lower, members = max(found.lower, math.ceil(n / 2)), found.members
    gap = int(members.sum()) - lower
    if not (gap and may_branch and len(edges) <= (MAX_EDGES if gap <= MAX_GAP else 2 * GROUP)):
        return lower, members
    pairs = sparse.csr_array((np.ones(edges.size), edges.ravel(), np.arange(0, edges.size + 1, 2)), (len(edges), n))
    rows = sparse.csc_array(sparse.vstack([found.cliques, pairs]))
    rows.indices, rows.indptr = rows.indices.astype(np.int32), rows.indptr.astype(np.int32)  # Older SciPy needs it.
    cliques = LinearConstraint(rows, ub=1)
    options = {"node_limit": MAX_NODES, "mip_rel_gap": 0}
    spared = milp(-np.ones(n), constraints=cliques, integrality=1, bounds=Bounds(0, 1), options=options)
    if spared.x is None:
        return lower, members
    bound = n + math.ceil(spared.mip_dual_bound - 1e-4)
    return max(lower, bound), min(members, spared.x < 0.5, key=np.count_nonzero)
