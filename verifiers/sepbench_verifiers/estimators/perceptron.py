"""Scikit-learn's `MLPClassifier` as a graph, for the methods that prove things about networks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.estimators.pipeline import Fitted, kind, refuse
from sepbench_verifiers.graph.graph import Node
from sepbench_verifiers.operators import functions
from sepbench_verifiers.operators.affine import moved, summed
from sepbench_verifiers.operators.base import Operator
from sepbench_verifiers.operators.curves import Curve
from sepbench_verifiers.operators.hinges import Relu
from sepbench_verifiers.operators.maps import Dense

ACTIVATIONS: dict[str, Callable[[int, float], Operator]] = {
    "relu": lambda size, _: Relu(size),
    "logistic": lambda size, unit: Curve(size, functions.sigmoid(), unit),
    "tanh": lambda size, unit: Curve(size, functions.tanh(), unit),
}


def is_perceptron(final: Any) -> bool:
    return kind(final) == "MLPClassifier"


def extended(nodes: list[Node], fitted: Fitted, device: torch.device) -> list[Node]:
    """`nodes`, whose last is the estimator's input, and then those that give its classes' scores. All columns move."""
    final, slopes, unit, nodes = fitted.final, fitted.slopes, fitted.unit, list(nodes)

    def tensor(values: Any) -> Tensor:
        return torch.tensor(np.asarray(values, dtype=np.float64), device=device)

    def add(operator: Operator) -> None:
        nodes.append(Node(operator, (len(nodes) - 1,)))

    if fitted.steps:
        weight = slopes.weight.toarray()
        refuse((slopes.size.toarray() > 1.001 * np.abs(weight)).any(), "the pipeline mixes features twice")
        add(summed((Dense(tensor(weight)),), tensor(slopes.bias), unit, tensor(slopes.least), slopes.roundings))
    for depth, (weight, bias) in enumerate(zip(final.coefs_, final.intercepts_, strict=True), 1):
        if depth > 1 and final.activation != "identity":
            add(ACTIVATIONS[final.activation](nodes[-1].size, unit))
        # The 1 is for the last softmax, which merges near ties.
        add(summed((Dense(tensor(weight.T)),), tensor(bias), unit, tensor(np.abs(bias) + (depth == len(final.coefs_)))))
    if nodes[-1].size == 1:
        add(moved(Dense(tensor([[0], [1]]))))
    return nodes
