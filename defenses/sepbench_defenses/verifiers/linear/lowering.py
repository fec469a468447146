"""Rewrites a graph with two activations only, ReLU and tanh, so that bounds need a rule for no other."""

from dataclasses import replace

import torch
from torch import Tensor

from sepbench_defenses.verifiers.graph.maps import Gather, Linear, Scale
from sepbench_defenses.verifiers.graph.nodes import (
    CURVE_ERROR,
    UNDERFLOW,
    UNIT,
    Activation,
    Affine,
    Graph,
    Input,
    MaxMin,
    MaxPool,
    Node,
    exact,
)


def lowered(graph: Graph, device: torch.device) -> Graph:
    """The same function and allowances, from `Affine` nodes, ReLUs that do not leak, and tanh. The last is affine."""
    nodes: list[Node] = []
    place: list[int] = []

    def add(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def relu(source: int) -> int:
        return add(Activation(source, nodes[source].size, "relu"))

    def moved(*terms: tuple[int, Linear]) -> Affine:
        return exact(terms, terms[0][1].weight.new_zeros(terms[0][1].outputs))

    def picked(source: int, index: Tensor, weight: tuple[float, ...] = (1.0,)) -> tuple[int, Linear]:
        index = index.reshape(-1, len(weight))
        weights = torch.tensor(weight, dtype=torch.float64, device=index.device).expand(index.shape)
        return source, Gather(weights, index, nodes[source].size)

    def excess(source: int, pairs: Tensor) -> int:
        """relu(a − b), with which max(a, b) = b + excess and min(a, b) = a − excess."""
        return relu(add(moved(picked(source, pairs, (1.0, -1.0)))))

    def largest(source: int, windows: Tensor) -> int:
        while windows.shape[1] > 1:
            pairs = torch.cat([windows, windows[:, -1:]], 1)[:, : (windows.shape[1] + 1) // 2 * 2].reshape(-1, 2)
            gain = Scale(torch.ones(len(pairs), dtype=torch.float64, device=pairs.device))
            source = add(moved(picked(source, pairs[:, 1]), (excess(source, pairs), gain)))
            windows = torch.arange(len(pairs), device=pairs.device).view(len(windows), -1)
        return add(moved(picked(source, windows)))

    one = torch.ones((), dtype=torch.float64, device=device)
    for node in graph.nodes:
        if isinstance(node, Input):
            place.append(add(node))
            continue
        if isinstance(node, Affine):
            place.append(add(replace(node, terms=tuple((place[source], each) for source, each in node.terms))))
            continue
        source, ones = place[node.source], one.expand(node.size)
        if isinstance(node, MaxPool):
            # The ReLU of a maximum is the maximum of the ReLUs, and needs fewer relaxations.
            inner = nodes[source]
            after = isinstance(inner, Activation) and inner.kind == "relu"
            place.append(relu(largest(inner.sources[0], node.windows)) if after else largest(source, node.windows))
        elif isinstance(node, MaxMin):
            both = torch.arange(len(node.pairs), device=one.device).repeat(2)[:, None]
            signs = torch.stack([one, -one]).repeat_interleave(len(node.pairs))
            gain = Gather(signs[:, None], both, len(node.pairs))
            place.append(add(moved(picked(source, node.pairs.flip(1).T), (excess(source, node.pairs), gain))))
        elif node.kind == "sigmoid":
            curve = add(Activation(add(moved((source, Scale(ones / 2)))), node.size, "tanh"))
            place.append(add(Affine(((curve, Scale(ones / 2)),), ones / 2, 0.0, ones * CURVE_ERROR / 2)))
        elif node.slope is not None:
            terms = ((source, Scale(node.slope)), (relu(source), Scale(1 - node.slope)))
            place.append(add(Affine(terms, ones * 0, 4 * UNIT, ones * UNDERFLOW)))
        else:
            place.append(add(replace(node, source=source)))
    last = place[-1]
    if not isinstance(nodes[last], Affine):
        last = add(moved((last, Scale(one.expand(graph.classes)))))
    return Graph.ending_at(last, nodes)
