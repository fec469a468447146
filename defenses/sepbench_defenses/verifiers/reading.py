"""The network behind a target, read once for all the methods that need it, and a query in the library's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.verifiers.estimators import check_perceptron, perceptron_graph
from sepbench_verifiers.graph.capture import read
from sepbench_verifiers.graph.graph import Graph, Unsupported
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.problems.problems import Oracle, Problems

FULL_SIZE = 1.4e5
"""The `least_work` of a network of about 150,000 weights."""
LEAST_SHARE = 0.25
LEAST_CURVED_SHARE = 0.5
"""Bounds on other operators than ReLUs cost more, and a longer search does gain."""
HAIR = 2e-4
"""The radii of a query are this share above the ε at which an error counts."""


@dataclass(eq=False)
class _Known:
    """`checked` holds the points, with the order of their radius, at which the graph was held against the module."""

    graph: Graph
    network: Network
    check: Callable[[Tensor], None]
    checked: set[int] = field(default_factory=set)


def graph_of(target: sepbench.Target, query: sepbench.Query) -> Graph:
    """The graph of the target's model. Raises `NotApplicable` with the reason if it has none."""
    return _known(target, query).graph


def network_of(target: sepbench.Target, query: sepbench.Query) -> Network:
    """That graph, made ready for bounds."""
    return _known(target, query).network


def problems_of(network: Network, query: sepbench.Query, eps: float | Tensor) -> Problems:
    """Whether each point has an error within `eps`, a number or (n,)."""
    regions, classes = query.regions(eps), network.graph.outputs
    if query.target is None:
        return Problems.robustness(regions, query.y, classes)
    return Problems(regions, Conditions.highest(torch.full_like(query.y, query.target), classes))


def oracle_of(target: sepbench.Target, query: sepbench.Query, eps: Tensor) -> Oracle:
    """The model itself, for the `problems_of` the same arguments."""

    def oracle(problem: Tensor, inputs: Tensor) -> Tensor:
        asked = query[problem]
        probes = asked.moves.shrink(inputs, eps[problem] / (1 + HAIR) * (1 + 1e-12))
        wrong = target.fooled(probes, asked.y)
        _check(target, probes[wrong])
        return probes.double().where(wrong[:, None], math.nan)

    return oracle


def in_proportion(network: Network, query: sepbench.Query) -> sepbench.Query:
    """A small network gets less work: its whole evaluation takes seconds, and a search gains little by going on."""
    least = LEAST_SHARE if network.is_piecewise_linear else LEAST_CURVED_SHARE
    return replace(query, budget=query.budget * min(1.0, max(least, network.least_work / FULL_SIZE)))


def check_size(network: Network, budget: float) -> None:
    if network.least_work > budget:
        raise sepbench.NotApplicable("the network is too large for this effort")


def _known(target: sepbench.Target, query: sepbench.Query) -> _Known:
    """Checked at the query's points, and at a random input near each."""
    if __name__ not in target.notes:
        try:
            target.notes[__name__] = _read(target, query)
        except Unsupported as refusal:
            target.notes[__name__] = str(refusal)
    if isinstance(known := target.notes[__name__], str):
        raise sepbench.NotApplicable(known)
    assert isinstance(known, _Known)
    reach = query.goals[-1]
    keys = [
        hash((x.tobytes(), math.frexp(r)[1] // 2)) for x, r in zip(query.x.cpu().numpy(), reach.tolist(), strict=True)
    ]
    if rows := [row for row, key in enumerate(keys) if key not in known.checked]:
        new, radius = query[query.y.new_tensor(rows)], reach[rows]
        regions, generator = new.regions(radius), torch.Generator().manual_seed(0)
        shares = torch.rand(regions.x.shape, generator=generator).to(regions.x)
        _check(target, torch.cat([new.x, new.moves.shrink(regions.x + regions.low.lerp(regions.high, shares), radius)]))
        known.checked.update(keys)
    return known


def _read(target: sepbench.Target, query: sepbench.Query) -> _Known:
    source = None if target.model is None else target.model.source
    if not isinstance(source, nn.Module):
        graph = perceptron_graph(target, query)
        return _Known(graph, Network.of(graph), partial(check_perceptron, graph, target))
    reading = read(source, query.x, batches=(1, 2, _batch(target, query.x)))
    return _Known(
        reading.graph, Network.of(reading.graph), lambda x: reading.check(x, [min(len(x), _batch(target, x))])
    )


def _check(target: sepbench.Target, x: Tensor) -> None:
    """A graph that once disagrees with its model proves nothing more."""
    if len(x):
        try:
            target.notes[__name__].check(x)
        except Unsupported as refusal:
            target.notes[__name__] = str(refusal)
            raise sepbench.NotApplicable(str(refusal)) from None


def _batch(target: sepbench.Target, x: Tensor) -> int:
    assert target.model is not None
    return target.model.batch(x)
