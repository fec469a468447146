"""The stages for networks that use the geometry of ℓ2: which points and radii each is spent on."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.reading import graph_of, in_proportion, network_of, oracle_of, problems_of
from sepbench_verifiers.graph.graph import Graph, Unsupported
from sepbench_verifiers.methods.euclidean import balls, semidefinite
from sepbench_verifiers.methods.euclidean.stretch import Stretch, stretch_work
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.work import SECOND, Steps, block, finish
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.problems.problems import Outcome, Proved, Refuted

SHARED = 100
"""The norms of the layers are found once, and may cost as much as this many points."""
TOO_LARGE = "the network is too large for this effort"

Prover = Callable[[sepbench.Query, Tensor, Tensor], Steps[list[Outcome[None]]]]
"""Takes some points, a radius for each, and the work left for each, which it lowers."""


def methods(effort: float) -> list[sepbench.Method]:
    """Each costs more than the one before, and proves more."""
    return [
        sepbench.Method("lipschitz", lipschitz, "cheap proof", budget=effort * SECOND / 10, pointwise=True, aware=True),
        sepbench.Method("ball-bounds", ball_bounds, budget=effort * SECOND / 2, pointwise=True, aware=True),
        sepbench.Method("semidefinite", semidefinite_bounds, budget=effort * SECOND, pointwise=True, aware=True),
    ]


def lipschitz(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Each margin over the product of the layers' norms. It costs a few forward passes, and serves every norm."""
    graph, network = graph_of(target, query), network_of(target, query)
    stretch, size = _stretch(target, graph, query), 16 * block(graph.device) // sum(node.size for node in graph.nodes)
    parts = (query[rows] for rows in torch.arange(len(query), device=graph.device).split(max(1, size)))
    return sepbench.Evidence(
        torch.cat([stretch.safe_radii(problems_of(network, part, part.goals[-1])) for part in parts])
    )


def ball_bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Linear bounds with ℓ2 balls carried through the layers."""
    if query.norm.is_box:
        raise sepbench.NotApplicable("an ℓ2 ball around a box is too large to help")
    network = network_of(target, query)
    if not (network.nonlinear and all(node.operator.entrywise for node in network.nonlinear.values())):
        raise sepbench.NotApplicable("it serves networks whose activations work entry by entry")
    if 2 * balls.LOOK * balls.step_work(network) > query.budget:
        raise sepbench.NotApplicable(TOO_LARGE)
    stretch = _stretch(target, network.graph, query)

    def prove(part: sepbench.Query, eps: Tensor, left: Tensor) -> Steps[list[Outcome[None]]]:
        return balls.ball_bounds(stretch, network, problems_of(network, part, eps), left)

    return sepbench.Evidence(_ascending(network, query, prove).radius)


def semidefinite_bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """The semidefinite relaxation, for the clauses that ball bounds leave open."""
    if query.norm != L2:
        raise sepbench.NotApplicable("it serves ℓ2 only")
    network = network_of(target, query)
    if not (network.nonlinear and network.is_piecewise_linear):
        raise sepbench.NotApplicable("it serves networks of ReLUs and other piecewise linear activations only")
    query = in_proportion(network, query)
    if not semidefinite.affordable(network.neurons // 8, network.graph.dimension, 1, query.budget):
        raise sepbench.NotApplicable(TOO_LARGE)
    stretch = _stretch(target, network.graph, query)

    def prove(part: sepbench.Query, eps: Tensor, left: Tensor) -> Steps[list[Outcome[None]]]:
        problems, oracle = problems_of(network, part, eps), oracle_of(target, part, eps)
        return semidefinite.semidefinite_bounds(stretch, network, problems, oracle, left)

    return _ascending(network, query, prove)


def _stretch(target: sepbench.Target, graph: Graph, query: sepbench.Query) -> Stretch:
    if (key := (Stretch, graph, query.norm)) not in target.notes:
        if stretch_work(graph) > SHARED * query.budget:
            raise sepbench.NotApplicable(TOO_LARGE)
        try:
            target.notes[key] = Stretch(graph, query.norm)
        except Unsupported as refusal:
            raise sepbench.NotApplicable(str(refusal)) from None
    stretch: Stretch = target.notes[key]
    return stretch


def _ascending(network: Network, query: sepbench.Query, prove: Prover) -> sepbench.Evidence:
    """Try each point's open radii from the least, until one fails."""
    radius, candidates = torch.zeros_like(query.lower), torch.full_like(query.x, math.nan)
    left, size = torch.full_like(radius, query.budget), block(radius.device) // (network.widest * network.graph.outputs)
    for goal in query.goals:
        chosen = (query.open(goal) & (left > 0)).nonzero()[:, 0]
        for rows in chosen.split(max(1, size)) if len(chosen) else ():
            outcomes = finish(prove(query[rows], goal[rows], rest := left[rows]), sepbench.checkpoint)
            safe = torch.tensor([isinstance(each, Proved) for each in outcomes], device=rows.device)
            radius[rows[safe]], left[rows] = goal[rows[safe]], rest * safe
            for row, outcome in zip(rows.tolist(), outcomes, strict=True):
                if isinstance(outcome, Refuted):
                    candidates[row] = outcome.counterexample
            query[rows].report(sepbench.Evidence(radius[rows]), finished=False)
    return sepbench.Evidence(radius, candidates=candidates)
