"""A ReLU network on one ball, as a semidefinite program (after Raghunathan et al. 2018).

A neuron whose input z lies in [l, u], with l < 0 < u, is a point of a triangle. Its barycentric coordinates
α = relu(z)/u, β = relu(−z)/−l and τ = 1 − α − β are affine in the step and in the α of each neuron. They are never
negative, so no product of two is; and αβ = 0. Other neurons are linear, and vanish.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.methods.backward import Part, filled, pick, pull
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.operators.maps import Support
from sepbench_verifiers.problems.regions import Regions

LOPSIDED = 0.02
"""Ranges are widened until each side of 0 holds this share, which keeps the coordinates well scaled."""


@dataclass(frozen=True)
class Lifting:
    """The rows are the inputs of the undecided neurons, then some linear functions of the outputs.

    With the step δ = ε·unit·w, each is `constant` + `by_step`·w + `by_neuron`·α, give or take `error`. The orthonormal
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
    def of(cls, bounds: Bounds, weights: Tensor, limits: Tensor) -> "Lifting":
        """`bounds` are those of one region. The functions are `weights`·outputs − `limits`."""
        from scipy.linalg import qr

        network, regions, (low, high) = bounds.network, bounds.regions, bounds.neurons()
        undecided = ((low < 0) & (high > 0))[0]
        bent = {at: undecided[span].nonzero()[:, 0] for at, span in network.spans.items()}
        starts = [(network.nodes[at].sources[0], torch.eye(len(each)).to(low), each) for at, each in bent.items()]
        rows = [
            _pulled(bounds, bent, *start) for start in (*starts, (network.last, weights.T, None)) if start[1].shape[1]
        ]
        constant, by_step, by_neuron, error = (torch.cat(part).cpu().numpy() for part in zip(*rows, strict=True))
        constant[-len(limits) :] -= limits.cpu().numpy()
        depth, height = (end[0, undecided].abs().cpu().numpy() for end in (low, high))
        depth, height = np.maximum(depth, LOPSIDED * height), np.maximum(height, LOPSIDED * depth)
        scale = step_unit(regions)[0].cpu().numpy()
        least, most = (end[0].cpu().numpy() / scale for end in (regions.low, regions.high))
        by_step = by_step * scale * (least < most)
        lengths = np.linalg.norm(by_step, axis=1)
        basis, triangle, _ = qr(by_step.T / lengths.clip(min=1e-300), mode="economic", pivoting=True)
        basis = basis[:, np.abs(triangle.diagonal()) > 1e-9]
        error = error + np.linalg.norm(by_step - by_step @ basis @ basis.T, axis=1) + 1e-12 * lengths
        return cls(constant, by_step, by_neuron * height, error, depth, height, basis, least, most)

    @property
    def neurons(self) -> int:
        return len(self.depth)


def step_unit(regions: Regions) -> Tensor:
    """(n, 1) or (n, d): how far each feature moves, if it takes the whole of ε."""
    return regions.eps[:, None] * (1 if regions.unit is None else regions.unit)


def _pulled(
    bounds: Bounds, bent: dict[int, Tensor], start: int, columns: Tensor, support: Support
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Some linear functions of a node, in terms of the step and of the outputs of the `bent` neurons."""
    count = columns.shape[1]
    by_neuron = {at: columns.new_zeros(len(each), count) for at, each in bent.items()}

    def cross(at: int, columns: Tensor, support: Support) -> tuple[list[Part], float]:
        ((low, _),) = bounds.inputs(at)
        by_neuron[at] = filled(columns, support, low.shape[1])[bent[at], 0]
        return [(columns * pick(low.T >= 0, support, None), support)], 0.0

    pulled = pull(bounds.network, {start: (columns[:, None], support)}, cross, bounds.rounding, None)
    normal = filled(pulled.normal, pulled.support, bounds.network.graph.dimension)[:, 0].T
    neurons = torch.cat([columns.new_zeros(0, count), *by_neuron.values()]).T
    return pulled.constant[0] + normal @ bounds.regions.x[0], normal, neurons, pulled.rounding[0]
