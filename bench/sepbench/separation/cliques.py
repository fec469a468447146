"""A lower bound on the vertex cover from cliques: of k points that all conflict, at most one is classified robustly.

Give each clique C a weight w_C ≥ 0. An independent set has at most Σ w_C + Σ_v max(0, 1 − Σ_{C∋v} w_C) vertices, so
any weights are a proof. Good ones come from a fixed number of primal-dual steps (Chambolle and Pock 2011) on the
linear program, to which violated cliques are added as it goes.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sepbench.host.quiet import checkpoint

ROUNDS = 40
STEPS = 40
WORK = 12_000_000
"""Rounds times edges, at most. A large graph gets fewer rounds."""


@dataclass(frozen=True)
class CliqueBound:
    """No cover has fewer than `lower` vertices, and `members` (n,) is one. `cliques` (k, n) carry the proof."""

    lower: int
    members: NDArray[np.bool_]
    cliques: sparse.csr_array


def clique_bound(graph: sparse.csr_array, members: NDArray[np.bool_]) -> CliqueBound:
    """For a symmetric `graph` with no isolated vertex, of which `members` is a cover to improve on."""
    n, rng = len(members), np.random.default_rng(0)
    cliques, weights, kept, most = sparse.csr_array((0, n)), np.empty(0), np.full(n, 0.5), float(n)
    for _ in range(max(3, min(ROUNDS, 2 * WORK // graph.nnz))):
        checkpoint()
        grown = _grow(graph, np.argsort(-kept - 0.1 * rng.random(n)))
        grown = grown[np.unique(grown @ rng.random(n), return_index=True)[1]]
        grown = grown[np.flatnonzero(grown @ kept > 1.01)]
        useful = np.flatnonzero((weights > 0) | (cliques @ kept > 0.9))
        cliques = sparse.vstack([cliques[useful], grown], format="csr")
        weights = np.concatenate([weights[useful], np.zeros(grown.shape[0])])
        across = cliques.T.tocsr()
        primal, dual = 1 / np.maximum(np.diff(across.indptr), 1), 1 / np.diff(cliques.indptr)
        for _ in range(STEPS):
            missing = 1 - across @ weights
            most = min(most, float(weights.sum() + missing.clip(min=0).sum()))
            last, kept = kept, (kept + primal * missing).clip(0, 1)
            weights = (weights + dual * (cliques @ (2 * kept - last) - 1)).clip(min=0)
        members = min(members, _cover_in_order(graph, np.argsort(-kept, kind="stable")), key=np.count_nonzero)
        if n - most > members.sum() - 1 + 1e-6:
            break
    return CliqueBound(math.ceil(n - most - 1e-6), members, cliques[np.flatnonzero(weights > 0)])


def _grow(graph: sparse.csr_array, order: NDArray[np.intp]) -> sparse.csr_array:
    """(n, n): a maximal clique from each vertex, always adding the common neighbour that is first in `order`."""
    n, rank = len(order), order.argsort()
    rows, columns, common = [np.arange(n)], [np.arange(n)], graph
    while common.nnz:
        growing = np.flatnonzero(np.diff(common.indptr))
        added = order[np.minimum.reduceat(rank[common.indices], common.indptr[growing])]
        rows.append(rows[-1][growing])
        columns.append(added)
        common = common[growing].multiply(graph[added])
    places = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones(len(places[0])), places), shape=(n, n))


def _cover_in_order(graph: sparse.csr_array, order: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Spare each vertex in turn, unless a neighbour has been spared."""
    members = np.zeros(len(order), dtype=bool)
    for vertex in order.tolist():
        if not members[vertex]:
            members[graph.indices[graph.indptr[vertex] : graph.indptr[vertex + 1]]] = True
    return members
