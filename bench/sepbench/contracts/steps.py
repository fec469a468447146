"""A ball and a box together: the steepest step inside them, and the projection onto them."""

import math

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.geometry import shrink
from sepbench_verifiers.problems.norms import Norm


def room(x: Tensor, w: Tensor, box: Box | None) -> Tensor:
    """How far each feature of `x` can move in the direction of `w`, in the shape of `w`."""
    if box is None:
        return torch.full_like(w, math.inf)
    low, high = limits(x, box)
    return torch.where(w > 0, high - x, x - low).to(w.dtype)


def steepest(x: Tensor, w: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """The δ that maximises w·δ over ‖δ‖p ≤ ε with x + δ in the box, for `w` (..., n, d) and `eps` (..., n)."""
    return Norm(norm).steepest(w, None if box is None else room(x, w, box), eps)


def steepest_within(w: Tensor, room: Tensor, eps: float | Tensor, norm: float) -> Tensor:
    """As `steepest`, where each feature may move by at most its `room` ≥ 0 in the direction of `w`."""
    return Norm(norm).steepest(w, room, eps)


def project(x: Tensor, z: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """The point of the ball and the box around `x` that is nearest in ℓ2 to `z` (..., n, d), in the dtype of `x`."""
    origin = x.double()
    low, high = limits(origin, box)
    move = Norm(norm).project(z.double() - origin, low - origin, high - origin, eps)
    return shrink(x, origin + move, eps, norm, box)
