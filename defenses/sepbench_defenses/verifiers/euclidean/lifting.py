"""A ReLU network on one ball, as a semidefinite program (after Raghunathan et al. 2018).

A neuron whose input z lies in [l, u], with l < 0 < u, is a point of a triangle. Its barycentric coordinates
α = relu(z)/u, β = relu(−z)/−l and τ = 1 − α − β are affine in the step and in the α of each neuron. They are never
negative, so no product of two is; and αβ = 0. Other neurons are linear, and vanish.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepbench_defenses.verifiers.estimators.pipeline import Floats
from sepbench_defenses.verifiers.graph.maps import Support, spread, within
from sepbench_defenses.verifiers.linear.margins import differences
from sepbench_defenses.verifiers.linear.propagation import Bounds

LOPSIDED = 0.02
"""Ranges are widened until each side of 0 holds this share, which keeps the coordinates well scaled."""


@dataclass(frozen=True)
class Lifting:
    """The rows are the inputs of the undecided neurons, then the margins against some rivals.

    With the step δ = ε·w, each is `constant` + `by_step`·w + `by_neuron`·α, give or take `error`. The orthonormal
    `basis` (d, r) spans `by_step`, and w lies between `low` and `high`.
    """

    constant: Floats
    by_step: Floats
    by_neuron: Floats
    error: Floats
    depth: Floats
    height: Floats
    basis: Floats
    low: Floats
    high: Floats

    @classmethod
    def of(cls, bounds: Bounds, rivals: Tensor) -> "Lifting":
        """`bounds` are those of one region."""
        from scipy.linalg import qr

        network, regions = bounds.network, bounds.regions
        bent = {at: ((bounds.low[at] < 0) & (bounds.high[at] > 0))[:, 0].nonzero()[:, 0] for at in bounds.low}
        starts = [
            (network.activations[at].source, torch.eye(len(each)).to(regions.x), each) for at, each in bent.items()
        ]
        margins = differences(regions.y.expand(len(rivals)), rivals, network.graph.classes)
        rows = [
            _pulled(bounds, bent, *start)
            for start in (*starts, (len(network.nodes) - 1, margins, None))
            if start[1].shape[1]
        ]
        constant, by_step, by_neuron, error = (torch.cat(part).cpu().numpy() for part in zip(*rows, strict=True))
        depth, height = (
            torch.cat([regions.x[0, :0], *(ends[at][each, 0].abs() for at, each in bent.items())]).cpu().numpy()
            for ends in (bounds.low, bounds.high)
        )
        depth, height = np.maximum(depth, LOPSIDED * height), np.maximum(height, LOPSIDED * depth)
        low, high = (end[0].cpu().numpy() / regions.eps for end in (regions.low, regions.high))
        by_step = by_step * regions.eps * (low < high)
        lengths = np.linalg.norm(by_step, axis=1)
        basis, triangle, _ = qr(by_step.T / lengths.clip(min=1e-300), mode="economic", pivoting=True)
        basis = basis[:, np.abs(triangle.diagonal()) > 1e-9]
        error = error + np.linalg.norm(by_step - by_step @ basis @ basis.T, axis=1) + 1e-12 * lengths
        return cls(constant, by_step, by_neuron * height, error, depth, height, basis, low, high)

    @property
    def neurons(self) -> int:
        return len(self.depth)


def _pulled(
    bounds: Bounds, bent: dict[int, Tensor], start: int, columns: Tensor, support: Support
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Some linear functions of a node, in terms of the step and of the outputs of the `bent` neurons."""
    count = columns.shape[1]
    by_neuron = {at: columns.new_zeros(len(each), count) for at, each in bent.items()}

    def cross(at: int, columns: Tensor, support: Support) -> tuple[Tensor, float]:
        by_neuron[at] = spread(columns, support, len(bounds.low[at]))[bent[at]]
        return columns * within(bounds.low[at] >= 0, support), 0.0

    pulled = bounds.pull(start, columns, support, bounds.regions.y.new_zeros(count), cross)
    normal = spread(pulled.normal, pulled.support, bounds.network.graph.dimension).T
    neurons = torch.cat([columns.new_zeros(0, count), *by_neuron.values()]).T
    return pulled.constant + normal @ bounds.regions.x[0], normal, neurons, pulled.rounding
