"""The move that gains most along a direction w: max w·δ over ‖δ‖p ≤ ε with x + δ in the box."""

import math

import torch
from torch import Tensor

from sepbench import Box, length


def room(x: Tensor, w: Tensor, box: Box | None) -> Tensor:
    """How far each feature of `x` can move in the direction of `w`, in the shape of `w`."""
    if box is None:
        return torch.full_like(w, math.inf)
    return torch.where(w > 0, box.high - x, x - box.low).to(w.dtype)


def steepest(x: Tensor, w: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """The exact maximiser δ, for `w` (..., n, d) and `eps` a number or (..., n)."""
    radius = torch.as_tensor(eps, dtype=w.dtype, device=w.device)[..., None]
    tiny = torch.finfo(w.dtype).tiny
    size = w.abs() / w.abs().amax(-1, keepdim=True).clamp(min=tiny)
    if norm == 2 and box is None:
        return w.sign() * size * radius / length(size, 2)[..., None].clamp(min=1)
    limit = torch.minimum(room(x, w, box), radius)
    if norm == math.inf:
        return w.sign() * limit
    if norm == 1:
        order = size.argsort(dim=-1, descending=True, stable=True)
        ranked = limit.gather(-1, order)
        taken = torch.minimum(ranked, radius - (ranked.cumsum(-1) - ranked)).clamp(min=0)
        return w.sign() * torch.empty_like(taken).scatter_(-1, order, taken)
    # δ = min(t·|w|, limit). Supposing that the first j features to saturate have done so overstates the length
    # unless j is right, so the true t is the largest of these guesses.
    order = (limit / size.clamp(min=tiny)).argsort(-1)
    spent, free = limit.gather(-1, order).square(), size.gather(-1, order).square()
    left = (radius.square() - (spent.cumsum(-1) - spent)).clamp(min=0)
    t = (left.sqrt() / free.flip(-1).cumsum(-1).flip(-1).clamp(min=1e-20).sqrt()).amax(-1, keepdim=True)
    return w.sign() * torch.minimum(t * size, limit)
