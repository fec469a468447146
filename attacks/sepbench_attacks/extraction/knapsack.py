"""The steepest move on a grid, in ℓ1 or ℓ2: which thresholds to cross within ε. A knapsack problem.

A feature gains nothing until it crosses a threshold, and then a whole step at once. Crossings are taken in order
of gain for cost; then every combination of the most doubtful ones is tried (the core of Balas and Zemel 1980).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench import Moves
from sepbench_attacks.extraction.grid import Grid
from sepbench_verifiers.problems.norms import L1, L2, Norm

_CORE = 10


@dataclass(frozen=True)
class _Items:
    """Per row and feature, in units of ε: up to `most` crossings, the first at `first`, each worth `gain`."""

    first: Tensor
    step: Tensor
    gain: Tensor
    most: Tensor
    norm: Norm

    def move(self, count: Tensor) -> Tensor:
        return (self.first + (count - 1) * self.step) * (count > 0)

    def cost(self, count: Tensor) -> Tensor:
        return self.move(count) ** self.norm

    def slack(self, count: Tensor) -> Tensor:
        return 1 - self.cost(count).sum(1, keepdim=True)

    def extra(self, count: Tensor) -> Tensor:
        """The cost of one more crossing; infinite where there is none."""
        return (self.cost(count + 1) - self.cost(count)).masked_fill(count >= self.most, math.inf)

    def bought(self, price: Tensor) -> Tensor:
        """How many crossings cost at most `price` (m, 1) per unit of gain."""
        worth = self.gain * price
        count = _WORTHWHILE[self.norm](self, worth)
        return torch.minimum(count.clamp(min=1), self.most) * (worth >= self.first**self.norm)


_WORTHWHILE: dict[Norm, Callable[[_Items, Tensor], Tensor]] = {
    L1: lambda items, worth: items.most * (worth >= items.step),
    L2: lambda items, worth: (((worth / items.step - 2 * items.first) / items.step + 3) / 2).floor(),
}
"""The number of the last crossing whose extra cost is at most its worth."""


def steepest_on_grid(moves: Moves, w: Tensor, eps: float, grid: Grid) -> Tensor:
    """δ (m, d) within `eps` that nearly maximises w·snap(x + δ), for `w` (m, d) in float64."""
    x, norm, (low, high) = moves.x.double(), moves.norm, moves.limits
    reach = torch.full_like(x, eps) if moves.unit is None else eps * moves.unit
    # A feature within the margin of a threshold may be on either side, so it crosses that one too, for next to nothing.
    first = (w.sign() * (grid.phase - x) + grid.margin) % grid.step
    most = ((torch.where(w > 0, high - x, x - low).minimum(reach) - first) / grid.step).floor().add(1).clamp(min=0) * (
        w != 0
    )
    gain = w.abs() * grid.step
    items = _Items(first / reach, grid.step / reach, gain / gain.amax(1, keepdim=True).clamp(min=1e-300), most, norm)

    level = x.new_full((len(x), 1), -16.0)
    for turn in range(1, 19):
        higher = level + 32 * 0.5**turn
        level = higher.where(items.slack(items.bought(higher.exp())) >= 0, level)
    count = items.bought(level.exp())
    if norm.power == 1:
        # All later crossings of a feature have one price, so the next feature in line is bought in part.
        line = (items.gain / items.extra(count)).argmax(1, keepdim=True)
        fits = ((items.cost(count) + items.slack(count) - items.first) / items.step).floor() + 1
        count.scatter_(1, line, torch.minimum(fits, most).maximum(count).gather(1, line))
    count = _best_of_core(items, count, level.exp())
    for _ in range(3):
        gain, feature = (items.gain * (items.extra(count) <= items.slack(count))).max(1, keepdim=True)
        count.scatter_add_(1, feature, (gain > 0).double())
    return w.sign() * items.move(count) * reach


def _best_of_core(items: _Items, count: Tensor, price: Tensor) -> Tensor:
    """Add or drop any subset of the crossings whose cost is nearest to their worth at `price`."""
    refund = (items.cost(count - 1) - items.cost(count)).masked_fill(count == 0, math.inf)
    cost, gain = torch.cat([items.extra(count), refund], 1), torch.cat([items.gain, -items.gain], 1)
    # Crossings of slight gain are cheap to misjudge and would fill the core, so doubt is weighed against gain.
    doubt = (cost - price * gain).abs() / gain.abs().clamp(min=1e-12).sqrt()
    core = doubt.argsort(dim=1, stable=True)[:, :_CORE]
    bits = torch.arange(core.shape[1], device=core.device)
    subsets = (torch.arange(2 ** len(bits), device=core.device)[:, None] >> bits & 1).double()
    costs = cost.gather(1, core).clamp(max=1e6) @ subsets.T
    best = (gain.gather(1, core) @ subsets.T).masked_fill(costs > items.slack(count), -math.inf).argmax(1)
    added, dropped = torch.zeros_like(cost).scatter_(1, core, subsets[best]).chunk(2, 1)
    return count + added - dropped
