"""The ℓ2 methods as stages: which points and radii each is spent on."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.euclidean.balls import LOOK, ball_margins, step_work
from sepbench_defenses.verifiers.euclidean.norms import norm_work
from sepbench_defenses.verifiers.euclidean.semidefinite import SemidefiniteProof, affordable
from sepbench_defenses.verifiers.euclidean.stretch import Stretch
from sepbench_defenses.verifiers.graph.nodes import Affine, Graph
from sepbench_defenses.verifiers.linear.margins import first_least, open_margins
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.propagation import BLOCK, propagate
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.reading import graph_of, network_of

SHARED = 100
"""The norms of the layers are found once, and may cost as much as this many points."""

Prover = Callable[[Regions, Tensor], tuple[Tensor, Tensor, Tensor]]
"""From regions and the work left for each, to which are safe, the work then left, and a step or NaN."""

_stretches: WeakKeyDictionary[sepbench.Target, dict[tuple[Graph, float], Stretch]] = WeakKeyDictionary()


def lipschitz(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Each margin over the product of the layers' norms. It costs a few forward passes, and serves every norm."""
    graph = graph_of(target, query)
    stretch = _stretch(target, graph, query)
    rows = max(1, 16 * BLOCK // sum(node.size for node in graph.nodes))
    parts = zip(query.x.split(rows), query.y.split(rows), strict=True)
    return sepbench.Evidence(torch.cat([stretch.safe_radii(x, y, query.reach) for x, y in parts]))


def ball_bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Linear bounds with ℓ2 balls carried through the layers, in ℓ2 and ℓ1."""
    network = _relu_network(target, query, (1, 2))
    if 2 * LOOK * step_work(network) > query.budget:
        raise sepbench.NotApplicable("the network is too large for this effort")
    stretch = _stretch(target, network.graph, query)

    def prove(regions: Regions, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bounds = propagate(network, regions, query.budget / 4)
        pairs = open_margins(bounds)
        counts = pairs.owner.bincount(minlength=len(regions))
        steps = (left - bounds.work) / (step_work(network) * counts.clamp(min=1))
        left, safe = left - bounds.work, torch.ones_like(bounds.valid)
        # Most points that fail do so against their worst rival, so it goes first.
        worst = torch.zeros_like(pairs.owner, dtype=torch.bool)
        worst[first_least(pairs.least, pairs.owner, len(regions))] = True
        for turn in (worst, ~worst):
            chosen = turn & safe[pairs.owner]
            if len(owner := pairs.owner[chosen]):
                least, taken = ball_margins(stretch, bounds, owner, pairs.rival[chosen], steps, all_or_none=True)
                left.index_add_(0, owner, taken * -step_work(network))
                safe[owner[least <= 0]] = False
        return safe, left, torch.full_like(regions.x, math.nan)

    return sepbench.Evidence(_ascending(network, query, prove).radius)


def semidefinite_bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """The semidefinite relaxation, in ℓ2, for the rivals that ball bounds leave open."""
    network = _relu_network(target, query, (2,))
    query = network.in_proportion(query)
    if not affordable(network.neurons // 8, network.graph.dimension, 1, query.budget):
        raise sepbench.NotApplicable("the network is too large for this effort")
    stretch = _stretch(target, network.graph, query)

    def prove(regions: Regions, left: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        bounds = propagate(network, regions, query.budget / 4)
        pairs = open_margins(bounds)
        steps = left / (4 * step_work(network) * network.graph.classes)
        least, taken = ball_margins(stretch, bounds, pairs.owner, pairs.rival, steps, all_or_none=False)
        left = (left - 2 * bounds.work).index_add(0, pairs.owner, taken * -step_work(network))
        safe, step = torch.ones_like(bounds.valid), torch.full_like(regions.x, math.nan)
        hardest = least.argsort(stable=True)[: int((least <= 0).sum())]
        for row in pairs.owner[hardest].unique().tolist():
            own = hardest[pairs.owner[hardest] == row]
            attempt = SemidefiniteProof(propagate(network, regions[row : row + 1], query.budget / 4), float(left[row]))
            safe[row] = attempt.proves(pairs.rival[own], pairs.normal[own])
            left[row] = attempt.left
            if attempt.step is not None and attempt.margin <= 0:
                step[row] = attempt.step
        return safe, left, step

    return _ascending(network, query, prove)


def _relu_network(target: sepbench.Target, query: sepbench.Query, norms: tuple[int, ...]) -> Network:
    if query.norm not in norms:
        raise sepbench.NotApplicable(f"it serves {' and '.join(f'ℓ{norm}' for norm in norms)} only")
    network = network_of(target, query)
    if not (network.activations and network.is_piecewise_linear):
        raise sepbench.NotApplicable("it serves networks of ReLUs and other piecewise linear activations only")
    return network


def _stretch(target: sepbench.Target, graph: Graph, query: sepbench.Query) -> Stretch:
    known = _stretches.setdefault(target, {})
    if (graph, query.norm) not in known:
        maps = (each for node in graph.nodes if isinstance(node, Affine) for _, each in node.terms)
        if sum(map(norm_work, maps)) > SHARED * query.budget:
            raise sepbench.NotApplicable("the network is too large for this effort")
        known[graph, query.norm] = Stretch(graph, query.norm)
    return known[graph, query.norm]


def _ascending(network: Network, query: sepbench.Query, prove: Prover) -> sepbench.Evidence:
    """Try each point's open radii from the least, until one fails."""
    radius, candidates = torch.zeros_like(query.lower), torch.full_like(query.x, math.nan)
    left, size = torch.full_like(radius, query.budget), max(1, BLOCK // (network.widest * network.graph.classes))
    for eps in query.radii:
        chosen = (query.open(eps) & (left > 0)).nonzero()[:, 0]
        for rows in chosen.split(size) if len(chosen) else ():
            regions = Regions.around(query.x[rows], query.y[rows], eps, query.norm, query.box)
            safe, rest, step = prove(regions, left[rows])
            radius[rows[safe]], left[rows] = eps, rest * safe
            candidates[rows] = (regions.x + step).float()
    return sepbench.Evidence(radius, candidates=candidates)
