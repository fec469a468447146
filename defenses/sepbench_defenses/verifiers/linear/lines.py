"""The two lines between which an activation lies while its input is in a known range."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_defenses.verifiers.graph.nodes import CURVE_ERROR

TANGENT_ROUNDS = 4


@dataclass(frozen=True)
class Lines:
    """`below`·z + `drop` ≤ output ≤ `above`·z + `lift`. A `drop` of None is 0."""

    below: Tensor
    drop: Tensor | None
    above: Tensor
    lift: Tensor


def chord(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and intercept of the least line above a ReLU on [`low`, `high`]."""
    left, right = (-low).clamp(min=0), high.clamp(min=0)
    slope = right / (left + right).clamp(min=torch.finfo(low.dtype).tiny)
    return slope, slope * left


def relu_lines(low: Tensor, high: Tensor) -> Lines:
    """The lower line is the one that leaves the least area (Zhang et al. 2018)."""
    above, lift = chord(low, high)
    return Lines(above.round(), None, above, lift)


def tanh_lines(low: Tensor, high: Tensor) -> Lines:
    """They allow for the rounding of tanh itself."""
    below, drop = _above_tanh(-high, -low)
    above, lift = _above_tanh(low, high)
    return Lines(below, -drop - CURVE_ERROR, above, lift + CURVE_ERROR)


def _above_tanh(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The slope is that of the concave envelope at the middle. The intercept is exact whatever the slope."""

    def touching(slope: Tensor) -> Tensor:
        return slope.clamp(1e-300, 1).rsqrt().acosh().clamp(low, high)

    middle, end = (low + high) / 2, high
    for _ in range(TANGENT_ROUNDS):
        slope = ((end.tanh() - low.tanh()) / (end - low).clamp(min=1e-300)).clamp(0, 1)
        end = touching(slope).where(high > 0, high)
    slope = slope.where((middle < end) & (low < 0), 1 - middle.tanh().square())
    peaks = torch.stack([low, high, touching(slope)])
    return slope, (peaks.tanh() - slope * peaks).amax(0)
