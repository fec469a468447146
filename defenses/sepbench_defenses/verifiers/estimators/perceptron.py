"""Scikit-learn's `MLPClassifier` as a graph, for the verifiers of networks."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import ROUNDING, fitted_of, kind
from sepbench_defenses.verifiers.graph.maps import Dense, Gather
from sepbench_defenses.verifiers.graph.nodes import Activation, Affine, Graph, Input, Node, exact

ACTIVATIONS: dict[str, Literal["relu", "sigmoid", "tanh"]] = {"relu": "relu", "logistic": "sigmoid", "tanh": "tanh"}


def perceptron_graph(target: sepbench.Target, x: Tensor) -> Graph:
    """The graph of the target's estimator, checked at the inputs `x`. Raises `NotApplicable` if it has none."""
    fitted = fitted_of(target, lambda final: kind(final) == "MLPClassifier", "a network")
    final, labels = fitted.final, fitted.labels
    nodes: list[Node] = [Input(x.shape[1])]

    def tensor(values: Any) -> Tensor:
        return torch.tensor(np.asarray(values, dtype=np.float64), device=x.device)

    def layer(weight: Any, bias: Any) -> None:
        # The estimator computes in float64. The constant is for its last softmax, which merges near ties.
        error = ROUNDING * (tensor(bias).abs() + 1)
        nodes.append(Affine(((len(nodes) - 1, Dense(tensor(weight))),), tensor(bias), ROUNDING, error))

    def pick(index: Any, weight: Any, bias: Any) -> None:
        chosen = Gather(tensor(weight)[:, None], tensor(index).long()[:, None], nodes[-1].size)
        nodes.append(exact(((len(nodes) - 1, chosen),), tensor(bias)))

    pick(fitted.columns, np.ones(len(fitted.columns)), np.zeros(len(fitted.columns)))
    for stage in fitted.stages:
        layer(stage.weight.toarray(), stage.bias)
    for depth, (weight, bias) in enumerate(zip(final.coefs_, final.intercepts_, strict=True)):
        if depth and final.activation != "identity":
            nodes.append(Activation(len(nodes) - 1, nodes[-1].size, ACTIVATIONS[final.activation]))
        layer(weight.T, bias)
    if nodes[-1].size == 1:
        pick([0, 0], [0, 1], [0, 0])
    assert target.model is not None
    # A class that the estimator lacks scores 1 less than its first.
    present = np.arange(target.model.classes)[:, None] == labels
    pick(present.argmax(1), np.ones(len(present)), present.any(1) - 1.0)
    graph = Graph(tuple(nodes))
    scores = graph(x)
    if not (scores.gather(1, target.model(x)[:, None])[:, 0] >= scores.amax(1) - 1e-9).all():
        raise sepbench.NotApplicable("the estimator's answers are not those of its weights")
    return graph
