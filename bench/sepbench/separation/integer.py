"""The minimum vertex cover itself, where the graph is not bipartite: exact, or bounded under a limit on work."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csgraph

from sepbench.host.quiet import checkpoint
from sepbench.separation.cover import Cover, independent_set, relaxation

MAX_NODES = 200
MAX_EDGES = 8000


def minimum_cover(edges: NDArray[np.int32], n: int) -> Cover:
    """As `vertex_cover`, but `lower` is a whole number, and the size of `members` wherever the search ends."""
    _, members, halves = relaxation(edges, n)
    lower = int(members.sum())
    edges = edges[halves[edges].all(1)]
    graph = sparse.csr_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(n, n))
    component = csgraph.connected_components(graph, directed=False)[1][edges[:, 0]]
    order = component.argsort(kind="stable")
    for part in np.split(edges[order], np.flatnonzero(np.diff(component[order])) + 1) if len(edges) else []:
        checkpoint()
        vertices, local = np.unique(part, return_inverse=True)
        bound, chosen = _solve(local.astype(np.int32).tobytes(), len(vertices))
        lower += bound
        members[vertices[chosen]] = True
    return Cover(float(lower), members)


@lru_cache(maxsize=64)
def _solve(packed: bytes, n: int) -> tuple[int, NDArray[np.bool_]]:
    edges = np.frombuffer(packed, np.int32).reshape(-1, 2)
    lower, members = math.ceil(n / 2), ~independent_set(edges, np.ones(n, bool))
    if lower == members.sum() or len(edges) > MAX_EDGES:
        return lower, members
    rows = sparse.csr_array((np.ones(edges.size), edges.ravel(), np.arange(0, edges.size + 1, 2)), (len(edges), n))
    options = {"node_limit": MAX_NODES, "mip_rel_gap": 0}
    result = milp(
        np.ones(n), constraints=LinearConstraint(rows, 1), integrality=1, bounds=Bounds(0, 1), options=options
    )
    if result.x is None:
        return lower, members
    return max(lower, math.ceil(result.mip_dual_bound - 1e-4)), min(members, result.x > 0.5, key=np.sum)
