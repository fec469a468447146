"""The network behind a target, read once for all the methods that need it."""

from weakref import WeakKeyDictionary

from torch import nn

import sepbench
from sepbench_defenses.verifiers.estimators.perceptron import perceptron_graph
from sepbench_defenses.verifiers.graph.capture import capture
from sepbench_defenses.verifiers.graph.nodes import Graph
from sepbench_defenses.verifiers.linear.network import Network

_known: WeakKeyDictionary[sepbench.Target, tuple[Graph, Network] | str] = WeakKeyDictionary()


def graph_of(target: sepbench.Target, query: sepbench.Query) -> Graph:
    """The graph of the target's model. Raises `NotApplicable` with the reason if it has none."""
    return _read(target, query)[0]


def network_of(target: sepbench.Target, query: sepbench.Query) -> Network:
    """That graph, made ready for bounds."""
    return _read(target, query)[1]


def _read(target: sepbench.Target, query: sepbench.Query) -> tuple[Graph, Network]:
    if target not in _known:
        source = None if target.model is None else target.model.source
        try:
            graph = capture(source, query.x) if isinstance(source, nn.Module) else perceptron_graph(target, query.x)
            _known[target] = graph, Network.of(graph, query.x.device)
        except sepbench.NotApplicable as refusal:
            _known[target] = str(refusal)
    if isinstance(known := _known[target], str):
        raise sepbench.NotApplicable(known)
    return known
