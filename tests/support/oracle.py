"""Exact answers for small piecewise-linear networks, from a mixed-integer program of its own.

It sees a graph only through what each node computes: affine nodes are probed for their matrices, and every ReLU,
maximum and minimum is written as a choice among its arguments.
"""

import math

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp

from sepbench_verifiers.operators.hinges import Leaky
from sepbench_verifiers.operators.maxima import MaxMin, MaxPool

WIDTH = 400


class Program:
    """An expression is a vector: its coefficients on the variables, and last a constant."""

    def __init__(self):
        self.low, self.high, self.integer, self.rows = [], [], [], []
        self.one = np.eye(WIDTH + 1)[-1]

    def variable(self, low, high, integer=False):
        self.low.append(low), self.high.append(high), self.integer.append(integer)
        return np.eye(1, WIDTH + 1, len(self.low) - 1)[0]

    def range(self, expression):
        ends = expression[: len(self.low)] * np.array([self.low, self.high])
        return ends.min(0).sum() + expression[-1], ends.max(0).sum() + expression[-1]

    def maximum(self, options):
        floor = max(self.range(option)[0] for option in options)
        options = [option for option in options if self.range(option)[1] >= floor]
        if len(options) == 1:
            return options[0]
        ceiling = max(self.range(option)[1] for option in options)
        result, picks = self.variable(floor, ceiling), [self.variable(0, 1, True) for _ in options]
        self.rows.append(sum(picks) - self.one)
        for option, pick in zip(options, picks, strict=True):
            self.rows += [result - option, option - result + (ceiling - self.range(option)[0]) * (self.one - pick)]
        return result

    def minimise(self, expression):
        """Subject to every row being at least 0."""
        rows, count = np.array([self.one, *self.rows]), len(self.low)
        found = milp(
            expression[:count],
            integrality=self.integer,
            bounds=Bounds(self.low, self.high),
            constraints=LinearConstraint(rows[:, :count], -rows[:, -1]),
            options={"mip_rel_gap": 1e-6},
        )
        assert found.status in (0, 2), found.message
        return math.inf if found.status else found.fun + expression[-1]


def scores(program, graph, inputs):
    values = [np.array(inputs)]
    for node in graph.nodes[1:]:
        sources = [values[source] for source in node.sources]
        operator = node.operator
        if affine := operator.affine:
            matrices = [each(torch.eye(each.inputs, dtype=torch.float64)).numpy().T for each in affine.maps]
            values.append(np.outer(affine.bias, program.one) + sum(map(np.matmul, matrices, sources)))
        elif isinstance(operator, MaxMin):
            pairs = sources[0][operator.windows.numpy()]
            larger = np.array([program.maximum(list(pair)) for pair in pairs])
            values.append(np.concatenate([larger, pairs.sum(1) - larger]))
        elif isinstance(operator, MaxPool):
            values.append(np.array([program.maximum(list(sources[0][w.unique().numpy()])) for w in operator.windows]))
        else:
            assert operator.hinge or isinstance(operator, Leaky)
            slopes = np.zeros(node.size) if operator.hinge else operator.slope.numpy()
            bent = np.array([program.maximum([z, 0 * z]) for z in sources[0]])
            values.append(bent + slopes[:, None] * (sources[0] - bent))
    return values[-1]


def least_margin(graph, x, y, eps, norm, low, high):
    """The least by which the score of `y` exceeds the others, within `eps` of `x` in ℓ1 or ℓ∞, and in the limits."""
    program, x = Program(), x.double().numpy()
    steps = [
        program.variable(max(a, -eps), min(b, eps)) for a, b in zip(low.numpy() - x, high.numpy() - x, strict=True)
    ]
    if norm == 1:
        sizes = [program.variable(0, eps) for _ in steps]
        program.rows += [eps * program.one - sum(sizes), *np.add(sizes, steps), *np.subtract(sizes, steps)]
    final = scores(program, graph, steps + np.outer(x, program.one))
    return min(program.minimise(final[y] - final[rival]) for rival in range(len(final)) if rival != y)
