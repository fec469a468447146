"""The sets that bounds hold on, each a ball and a box together, and the least value of a linear function on one."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import sepbench

ROUNDS = 3
"""Of the search for an ℓ2 ball's multiplier."""


@dataclass(frozen=True)
class Regions:
    """Row i is the set of `x[i]` + δ with ‖δ‖ ≤ `eps` and `low[i]` ≤ δ ≤ `high[i]`, to be labelled `y[i]`. Float64."""

    x: Tensor
    y: Tensor
    low: Tensor
    high: Tensor
    eps: float
    norm: float

    @classmethod
    def around(cls, x: Tensor, y: Tensor, eps: float, norm: float, box: sepbench.Box | None) -> "Regions":
        x = x.double()
        low, high = sepbench.limits(x, box)
        return cls(x, y, (low - x).clamp(-eps, 0), (high - x).clamp(0, eps), eps, norm)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> "Regions":
        return replace(self, x=self.x[rows], y=self.y[rows], low=self.low[rows], high=self.high[rows])


def lowest(normal: Tensor, low: Tensor, high: Tensor, eps: float, norm: float) -> tuple[Tensor, Tensor]:
    """A lower bound (k,) on `normal`·δ over ‖δ‖ ≤ `eps` and `low` ≤ δ ≤ `high`, and a δ that nearly attains it.

    Each of the k problems is a column: `normal` is (d, k), and the limits are (d, k) or (d, 1). In ℓ1 and ℓ2 the bound
    is that of the ball's Lagrangian over the box, which holds for any multiplier.
    """
    if norm == math.inf:
        step = torch.addcmul((low + high) / 2, normal.sign(), (low - high) / 2)
        return (normal * step).sum(0), step
    return (_on_l2_ball if norm == 2 else _on_l1_ball)(normal, low, high, eps)


def _on_l2_ball(normal: Tensor, low: Tensor, high: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The minimiser is −t·`normal`, clipped. Each round gives the free coordinates what the clipped ones leave."""
    tiny = torch.finfo(normal.dtype).tiny ** 0.25
    squares = normal.square()
    t = first = eps / squares.sum(0).sqrt().clamp(min=tiny)
    for _ in range(ROUNDS):
        wanted = normal * -t
        step = wanted.clamp(low, high)
        clipped = wanted.sub_(step).sign_().abs_()
        spent = step.square_().mul_(clipped).sum(0)
        free = torch.addcmul(squares, squares, clipped, value=-1).sum(0)
        t = ((eps**2 - spent).clamp(min=0) / free.clamp(min=tiny**2)).sqrt().clamp(first / 1e3, first * 1e6)
    step = (normal * -t).clamp(low, high)
    return (normal * step).sum(0) + (step.square().sum(0) - eps**2) / (2 * t), step


def _on_l1_ball(normal: Tensor, low: Tensor, high: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The steepest coordinates move first. The multiplier is the slope at which the budget runs out."""
    start = torch.zeros_like(low).clamp(low, high)
    budget, way = (eps - start.abs().sum(0)).clamp(min=0), -normal.sign()
    room = (way.clamp(min=0) * (high - start)).addcmul_(way.clamp(max=0), low - start)
    slope = normal.abs().mul_(room.sign())
    usual = float((high - low).amax(0).mean())
    steep, order = slope.topk(min(len(slope), 16 + math.ceil(4 * eps / max(usual, eps / 1e6))), 0)
    ranked = room.gather(0, order)
    before = ranked.cumsum(0) - ranked
    price = (steep * (before + ranked >= budget)).amax(0)
    if len(steep) < len(slope):
        price = price.maximum(steep[-1])
    step = torch.zeros_like(normal).scatter_(0, order, (budget - before).clamp(min=0).minimum(ranked))
    bound = (normal * start).sum(0) - slope.sub_(price).clamp_(min=0).mul_(room).sum(0) - price * budget
    return bound, step.mul_(way).add_(start)
