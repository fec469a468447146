"""A ball and a box together: the steepest step inside them, and the projection onto them."""

import math

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.geometry import length

_NEWTON_STEPS = 60


def room(x: Tensor, w: Tensor, box: Box | None) -> Tensor:
    """How far each feature of `x` can move in the direction of `w`, in the shape of `w`."""
    if box is None:
        return torch.full_like(w, math.inf)
    low, high = limits(x, box)
    return torch.where(w > 0, high - x, x - low).to(w.dtype)


def steepest(x: Tensor, w: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """The δ that maximises w·δ over ‖δ‖p ≤ ε with x + δ in the box, for `w` (..., n, d) and `eps` (..., n)."""
    if norm == 2 and box is None:
        size = _scaled(w)
        return w.sign() * size * _column(eps, w) / length(size, 2)[..., None].clamp(min=1)
    return steepest_within(w, room(x, w, box), eps, norm)


def steepest_within(w: Tensor, room: Tensor, eps: float | Tensor, norm: float) -> Tensor:
    """As `steepest`, where each feature may move by at most its `room` ≥ 0 in the direction of `w`."""
    radius = _column(eps, w)
    limit = torch.minimum(room, radius).expand_as(w)
    if norm == math.inf:
        return w.sign() * limit
    size = _scaled(w)
    if norm == 1:
        order = size.argsort(dim=-1, descending=True, stable=True)
        ranked = limit.gather(-1, order)
        taken = torch.minimum(ranked, radius - (ranked.cumsum(-1) - ranked)).clamp(min=0)
        return w.sign() * torch.empty_like(taken).scatter_(-1, order, taken)
    # δ = min(t·|w|, limit). Supposing that the first j features to saturate have done so overstates the length
    # unless j is right, so the true t is the largest of these guesses.
    order = (limit / size.clamp(min=torch.finfo(w.dtype).tiny)).argsort(-1)
    spent, free = limit.gather(-1, order).square(), size.gather(-1, order).square()
    left = (radius.square() - (spent.cumsum(-1) - spent)).clamp(min=0)
    t = (left.sqrt() / free.flip(-1).cumsum(-1).flip(-1).clamp(min=1e-20).sqrt()).amax(-1, keepdim=True)
    return w.sign() * torch.minimum(t * size, limit)


def project(delta: Tensor, below: Tensor, above: Tensor, eps: float | Tensor, norm: float) -> Tensor:
    """The move nearest in ℓ2 to `delta` (..., d) with ‖δ‖p ≤ ε (...) and `below` ≤ δ ≤ `above`, up to rounding.

    For points `x`, `below` ≤ 0 and `above` ≥ 0 are their `limits` less `x`. Projecting onto the ball and then
    clipping to the box would leave part of ε unspent (Croce and Hein 2021).
    """
    radius, clipped = _column(eps, delta), delta.clamp(below, above)
    if norm == math.inf:
        return clipped.clamp_(-radius, radius)
    tolerance = 64 * torch.finfo(delta.dtype).eps
    size, cap = delta.abs(), clipped.abs_()
    moved = (_thresholded if norm == 1 else _contracted)(size, cap, radius, tolerance)
    excess = length(moved, norm)[..., None] / radius
    return moved.div_(excess.nan_to_num_(1.0, math.inf).clamp_(min=1)).copysign_(delta)


def _contracted(size: Tensor, cap: Tensor, radius: Tensor, tolerance: float) -> Tensor:
    """min(t·size, cap) of ℓ2 length `radius`, for t ≤ 1. Its square is concave in t², so Newton's method finds t."""
    tiny, squares = torch.finfo(size.dtype).tiny, size.square()
    t = (radius / squares.sum(-1, keepdim=True).sqrt().clamp(min=tiny)).clamp(max=1)
    for _ in range(_NEWTON_STEPS):
        moved = torch.minimum(t * size, cap)
        short = radius.square() - length(moved, 2)[..., None].square()
        going = (short > tolerance * radius.square()) & (t < 1)
        if not going.any():
            break
        slope = (cap - moved).sign_().mul_(squares).sum(-1, keepdim=True)
        t = (t.square() + short * going / slope.clamp(min=tiny)).sqrt().clamp(max=1)
    return moved


def _thresholded(size: Tensor, cap: Tensor, radius: Tensor, tolerance: float) -> Tensor:
    """`size` − θ between 0 and `cap`, of sum `radius`, for θ ≥ 0: Newton's method, kept in a bracket by bisection."""
    high = size.amax(-1, keepdim=True)
    low, theta, enough = torch.zeros_like(high), torch.zeros_like(high), tolerance * (radius + high)
    for _ in range(_NEWTON_STEPS):
        moved = torch.minimum((size - theta).clamp_(min=0), cap)
        excess = moved.sum(-1, keepdim=True) - radius
        low, high = theta.where(excess > 0, low), high.where(excess > 0, theta)
        going = (excess.abs() > enough) & (high - low > tolerance / 16 * high)
        if not going.any():
            break
        guess = theta + excess / torch.minimum(cap - moved, moved).sign_().sum(-1, keepdim=True)
        theta = guess.where((low < guess) & (guess < high), (low + high) / 2).where(going, theta)
    return moved


def _column(eps: float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(eps, dtype=like.dtype, device=like.device)[..., None]


def _scaled(w: Tensor) -> Tensor:
    return w.abs() / w.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(w.dtype).tiny)
