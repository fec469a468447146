"""A nearest-site rule that sees each feature clamped to a window. This project's own.

A feature outside the window must travel to its edge before the rule sees any change. That toll makes it useless to an
ℓ2 adversary who spreads small moves over many features, such as the background of an image.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench

ROUNDING = 1e-11
"""Of a product of two lengths. float64 loses far less, in a proof and where the rule answers."""


@dataclass(frozen=True)
class Window:
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, x: Tensor) -> Tensor:
        """What the rule sees. It lengthens no feature's move, and so no distance in any norm."""
        return x.clamp(self.low, self.high)

    def places(self, moves: sepbench.Moves) -> Tensor:
        """(4, n, d) float64: the points and then, through the window, the points and their limits."""
        x = moves.x.double()
        return torch.stack([x, *(self(each.double()).expand_as(x) for each in (x, *moves.limits))])

    @property
    def open(self) -> bool:
        return self == OPEN


OPEN = Window()


def best_moves(pull: Tensor, x: Tensor, seen: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The v that maximises 2·`pull`·v − ‖δ‖², where δ moves `x` and v is what the rule sees of that; and ‖δ‖².

    `seen`, `low` and `high` are `x` and its limits, through the window. Each feature either stays, or goes to the point
    between `low` and `high` that is nearest to `x` + `pull`: beyond them it would pay more for the same v.
    """
    ends = (x + pull).clamp_(low, high)
    moves = ends - seen
    costs = ends.sub_(x).square_()
    worth = (pull * moves).mul_(2).sub_(costs).sign_().clamp_(min=0)
    return moves.mul_(worth), torch.linalg.vecdot(costs, worth)
