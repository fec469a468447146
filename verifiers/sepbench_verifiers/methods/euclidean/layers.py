"""What a layer of activations pays in the dual of `balls`: exactly for ReLUs, and piece by piece for any other."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import Operator, Range
from sepbench_verifiers.operators.hinges import chord
from sepbench_verifiers.operators.planes import Planes

PIECES = 8


@dataclass(frozen=True)
class Hinges:
    """Each side of 0 is a convex parabola. `ends` and `centre` are (n, size)."""

    ends: Range
    centre: Tensor
    steepest = 1.0
    slopes = (0.0, 1.0)

    @property
    def chord(self) -> Tensor:
        return chord(*self.ends)[0]

    def least(
        self, owner: Tensor, c: Tensor, g: Tensor, kappa: Tensor, excess: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The sum of the neurons' least values in the regions `owner`, and the inputs and outputs that give them."""
        low, high, centre = (each[owner] for each in (*self.ends, self.centre))
        own, gain, output = kappa + excess, c - g, centre.relu()
        off = (g / own).add_(centre).clamp_(max=0).clamp_(low, high)
        on = ((centre - output).mul_(kappa).sub_(gain).div_(excess)).add_(centre).clamp_(min=0).clamp_(low, high)

        def value(z: Tensor) -> Tensor:
            h = z.relu()
            moved = (z - centre).square_().mul_(own / 2).addcmul_((h - output).square_(), kappa, value=-0.5)
            return moved.addcmul_(c, h).addcmul_(g, z, value=-1)

        at_off, at_on = value(off), value(on)
        z = off.where(at_off < at_on, on)
        return at_off.minimum(at_on).sum(1), z, z.relu()


@dataclass(frozen=True)
class Segments:
    """On each piece of its range, an output lies between two lines. What it pays is concave in the output, and so is
    least on one of them. The `ends`, the `slope` and the `intercept` of these segments are (segments, n, size).
    """

    ends: Range
    slope: Tensor
    intercept: Tensor
    centre: Tensor
    output: Tensor

    @cached_property
    def slopes(self) -> tuple[float, float]:
        return float(self.slope.nan_to_num(0, 0, 0).min()), float(self.slope.nan_to_num(0, 0, 0).max())

    @property
    def steepest(self) -> float:
        return max(map(abs, self.slopes))

    @property
    def chord(self) -> Tensor:
        return self.slope.mean(0)

    def least(
        self, owner: Tensor, c: Tensor, g: Tensor, kappa: Tensor, excess: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        low, high, slope, intercept = (each[:, owner] for each in (*self.ends, self.slope, self.intercept))
        centre, output, own = self.centre[owner], self.output[owner], kappa * self.steepest**2 + excess
        fall = g - slope * (c - kappa * (slope * centre + intercept - output))
        z = (centre + fall / (excess + kappa * (self.steepest**2 - slope * slope))).clamp_(low, high)
        h = intercept.addcmul_(slope, z)
        least, best = (c * h - g * z + own / 2 * (z - centre).square_() - kappa / 2 * (h - output).square_()).min(0)
        return least.sum(1), z.gather(0, best[None])[0], h.gather(0, best[None])[0]


def layer_of(operator: Operator, ends: Range, centre: Tensor) -> Hinges | Segments:
    """For an entrywise `operator` of one input, which lies within `ends` and is `centre` at x."""
    if operator.hinge:
        return Hinges(Range(ends.low.contiguous(), ends.high.contiguous()), centre)
    knots = ends.low.lerp(ends.high, torch.linspace(0, 1, PIECES + 1).to(centre)[:, None, None])
    planes = operator.relax(Range(knots[:-1].flatten(0, 1), knots[1:].flatten(0, 1)))
    assert isinstance(planes, Planes)
    lines = [(side.slopes[0], side.intercept) for side in planes.at()]
    slope, intercept = (torch.cat(part, 1)[..., 0].T.reshape(-1, *centre.shape) for part in zip(*lines, strict=True))
    return Segments(
        Range(knots[:-1].repeat(2, 1, 1), knots[1:].repeat(2, 1, 1)), slope, intercept, centre, operator(centre)
    )
