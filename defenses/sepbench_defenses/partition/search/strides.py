"""The cubes within reach of a point, as whole numbers of steps from its own, where they are too many to list.

Steps along different axes share one budget and nothing else, so the best cube for a linear gain is a knapsack problem.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench_defenses.partition.arrays import Ints
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.search.inquiry import Reach
from sepbench_verifiers.problems.norms import Norm

_HALVINGS = 7
_LOWEST, _HIGHEST = -6.0, 10.0
"""The price of the budget is sought between these powers of 2, times what it would be if steps could be split."""
_TOP_UPS = 3
_TINY = 1e-100


@dataclass(frozen=True)
class Way:
    """One direction along each axis. k steps cost (`size`·max(k − `free`, 0))^p. Tensors are (..., d), float64."""

    free: Tensor
    """The share of the first step that lies behind the point already."""
    most: Tensor
    size: Tensor


@dataclass(frozen=True)
class Strides:
    """For each of n points, the integer vectors whose steps `down` and `up` (n, d) cost at most `budget` together."""

    keys: Tensor
    """(n, d) of the points' own cubes."""
    down: Way
    up: Way
    budget: Tensor
    """(n,)."""
    norm: Norm

    @classmethod
    def of(cls, reach: Reach, rows: Ints, cubes: Cubes, margin: float) -> "Strides":
        """With `margin` ≥ 0, they hold every cube within so much of an allowed input in each feature.

        With a negative one, each can be entered that deep.
        """
        position = torch.from_numpy(cubes.position(reach.z[rows]))
        keys, weights = position.floor(), torch.from_numpy(reach.weights[rows])
        down, up = (
            Way(
                free, ((torch.from_numpy(room) + margin) / cubes.side + free).floor().clamp(min=0), weights * cubes.side
            )
            for free, room in (
                (1 - (position - keys), -reach.limits[0][rows]),
                (position - keys, reach.limits[1][rows]),
            )
        )
        radius = reach.eps + margin * reach.norm.length(weights * (down.most + up.most > 0))
        return cls(keys.long(), down, up, radius.clamp(min=0) ** reach.norm.power, reach.norm)

    def __getitem__(self, rows: Tensor | slice) -> "Strides":
        down, up = (Way(way.free[rows], way.most[rows], way.size[rows]) for way in (self.down, self.up))
        return replace(self, keys=self.keys[rows], down=down, up=up, budget=self.budget[rows])

    def cost(self, way: Way, steps: Tensor | float) -> Tensor:
        return ((steps - way.free).clamp_(min=0) * way.size) ** self.norm.power

    def highest(self, gains: Tensor) -> Tensor:
        """(n, k) upper bounds on `gains`·steps, for `gains` (n, k, d): the Lagrangian, which holds at any price."""
        way, slope = self._along(gains), gains.abs()
        if self.norm.is_box:
            return (slope * way.most).sum(2) * (1 + 1e-9)
        price = self._price(way, slope)
        steps = self._bought(way, slope / way.size**self.norm.power / price)
        worth = (slope * steps).sum(2) + price[..., 0] * self.budget[:, None]
        return worth * (1 + 1e-9) - price[..., 0] * self.cost(way, steps).sum(2)

    def best(self, gains: Tensor) -> Tensor:
        """(n, k, d) steps that nearly attain `highest`."""
        way, slope = self._along(gains), gains.abs()
        if self.norm.is_box:
            return gains.sign() * way.most
        steps = self._bought(way, slope / way.size**self.norm.power / self._price(way, slope))
        for _ in range(_TOP_UPS):  # What is left goes to the axis that gains most by it.
            costs = self.cost(way, steps)
            left = (self.budget[:, None, None] - costs.sum(2, keepdim=True)).clamp(min=0)
            further = ((costs + left) ** (1 / self.norm.power) / way.size + way.free).floor()
            further = further.clamp(steps, way.most)
            axis = (slope * (further - steps)).argmax(2, keepdim=True)
            steps = steps.scatter(2, axis, further.gather(2, axis))
        return gains.sign() * steps

    def highest_by_one(self, down: Tensor, up: Tensor) -> Tensor:
        """(n, k) upper bounds on the total gain, where leaving the own cube along an axis gains `down` or `up`."""
        ways = (self.down, self.up)
        gains = [(gain * (way.most > 0)[:, None]).clamp_(min=0) for gain, way in zip((down, up), ways, strict=True)]
        if self.norm.is_box:
            return torch.maximum(*gains).sum(2)
        costs = [self.cost(way, 1.0)[:, None] for way in ways]
        # The price at which the budget runs out for the first of the k serves them all.
        ratio, order = (torch.cat([gain[:, :1] for gain in gains], 2) / torch.cat(costs, 2).clamp(min=_TINY)).sort(
            descending=True
        )
        beyond = torch.cat(costs, 2).gather(2, order).cumsum(2) > self.budget[:, None, None]
        price = (ratio * beyond).amax(2, keepdim=True)
        net = torch.maximum(*(gain.sub_(price * cost) for gain, cost in zip(gains, costs, strict=True)))
        return net.clamp_(min=0).sum(2) + price[..., 0] * self.budget[:, None]

    def _along(self, gains: Tensor) -> Way:
        rising, down, up = gains > 0, self.down, self.up
        free, most = (a[:, None].where(rising, b[:, None]) for a, b in ((up.free, down.free), (up.most, down.most)))
        return Way(free, most, up.size[:, None])

    def _bought(self, way: Way, worth: Tensor) -> Tensor:
        """The k that maximises `worth`·k − max(k − free, 0)^p. No step costs less than the one before it."""
        assert self.norm.power in (1, 2)
        if self.norm.power == 1:
            steps = way.most.where(worth > 1, way.most.clamp(max=1))
        else:
            steps = torch.add(way.free + 0.5, worth, alpha=0.5).floor_().minimum(way.most)
        return steps.mul_(worth > (1 - way.free) ** self.norm.power)

    def _price(self, way: Way, slope: Tensor) -> Tensor:
        """(n, k, 1), positive: about the least price at which the steps that pay fit the budget."""
        budget, power = self.budget[:, None, None], self.norm.power
        even = self.norm.dual.length(slope / way.size * (way.most > 0))[..., None]
        even = (even / power / budget.clamp(min=_TINY) ** (1 - 1 / power)).clamp(min=_TINY)
        # Any price will do, so single precision may choose it.
        worth, rough = (
            (slope / way.size**power / even).float(),
            Way(way.free.float(), way.most.float(), way.size.float()),
        )
        high, width = torch.full_like(even, _HIGHEST, dtype=torch.float32), _HIGHEST - _LOWEST
        for _ in range(_HALVINGS):
            width /= 2
            fits = self.cost(rough, self._bought(rough, worth / (high - width).exp2())).sum(2, keepdim=True) <= budget
            high -= width * fits
        return even * high.exp2()
