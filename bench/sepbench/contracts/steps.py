"""A ball and a box together: the steepest step inside them, and the projection onto them."""

import math

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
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


def project(delta: Tensor, below: Tensor, above: Tensor, eps: float | Tensor, norm: float) -> Tensor:
    """The move nearest in ℓ2 to `delta` (..., d) with ‖δ‖p ≤ ε (...) and `below` ≤ δ ≤ `above`, up to rounding.

    For points `x`, `below` ≤ 0 and `above` ≥ 0 are their `limits` less `x`.
    """
    return Norm(norm).project(delta, below, above, eps)
