"""The steepest step inside a ball and a box together, which attacks take and verifiers bound."""

import math

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.geometry import length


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


def _column(eps: float | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(eps, dtype=like.dtype, device=like.device)[..., None]


def _scaled(w: Tensor) -> Tensor:
    return w.abs() / w.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(w.dtype).tiny)
