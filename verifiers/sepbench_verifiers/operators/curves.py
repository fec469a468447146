"""Any function of one variable, applied to each entry.

On a range where it is convex, it lies above its tangents and below its chord; where concave, the other way round. On
a range that holds a bend, the slopes are those of the hull of a few samples, and each line is moved until it touches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import FINE_UNIT, UNDERFLOW, UNIT, Operator, Range
from sepbench_verifiers.operators.functions import EXAMPLES, Function
from sepbench_verifiers.operators.peaks import curvatures, peak, tangents
from sepbench_verifiers.operators.planes import Entrywise, Planes, fan

LINES = 5
"""On each side. They touch the function from the start of the range to its end, and the middle one is the default."""
NARROW = 1e-9
"""On a range that is narrower, for its size, the slope of a chord is mostly rounding."""


@dataclass(frozen=True, eq=False)
class Curve(Entrywise):
    size: int
    function: Function
    unit: float = UNIT

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        return (cls(3, make()) for make in EXAMPLES)

    @property
    def lipschitz(self) -> float | None:
        return self.function.lipschitz

    @property
    def rounding_growth(self) -> float:
        return self.function.ulps * self.unit * ((self.function.lipschitz or 0) + self.function.growth)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function.formula(inputs[0])

    def rounding(self, *ranges: Range) -> Tensor:
        return self._error(self._image(*ranges).magnitude, *ranges)

    def interval(self, *ranges: Range) -> Range:
        low, high = self._image(*ranges)
        return Range(low - self._error(low.abs(), *ranges), high + self._error(high.abs(), *ranges))

    def relax(self, *ranges: Range) -> Planes:
        (z,) = ranges
        curvature = curvatures(self.function, z)
        sides = self._tangents_and_chord(z, curvature)
        if (bent := curvature.isnan()).any():
            for side, lines in zip(sides, self._hull(Range(z.low[bent], z.high[bent])), strict=True):
                side[:, :, bent] = lines
        with torch.no_grad():
            size = self._image(z).magnitude
            error = self._error(size, z) + FINE_UNIT * size
        fans = []
        for sign, (slopes, intercepts) in zip((-1, 1), sides, strict=True):
            slack = error + FINE_UNIT * (slopes.abs() * z.magnitude).detach()
            fans.append(fan((slopes,), intercepts + sign * slack))
        return Planes.of(*fans)

    def split(self, *ranges: Range) -> tuple[Tensor, ...]:
        """In the middle, or at a bend near it."""
        (z,) = ranges
        point, reach = z.middle, z.width / (2 if self.function.jumps else 4)
        for bend in self.function.bends:
            period = self.function.period
            near = bend + (period * ((z.middle - bend) / period).round() if period else torch.zeros_like(point))
            away = (near - z.middle).abs()
            point, reach = near.where(away < reach, point), reach.minimum(away)
        return (point.where((z.low < z.high) & (curvatures(self.function, z) != 0), math.nan),)

    def _image(self, z: Range) -> Range:
        """Of the formula."""
        level = z.low.new_zeros(1)
        low, high = -peak(self.function, -1, level, z), peak(self.function, 1, level, z)
        if self.function.domain is None:
            return Range(low, high)
        inside = self.function.domain(z)
        return Range(low.where(inside, math.nan), high.where(inside, math.nan))

    def _error(self, size: Tensor, z: Range) -> Tensor:
        f = self.function
        return f.ulps * self.unit * (size.clamp(min=f.floor) + f.growth * z.magnitude) + (f.error + UNDERFLOW)

    def _tangents_and_chord(self, z: Range, curvature: Tensor) -> list[Tensor]:
        """The slopes and intercepts (2, LINES, n, size) below and above, right for the ranges that hold no bend."""
        at = z.low.detach().lerp(z.high.detach(), torch.linspace(0.03, 0.97, LINES).to(z.low)[:, None, None])
        values, slopes = tangents(self.function, at)
        # A root has an infinite slope at 0. A tangent is taken there only on the range [0, 0], where any slope serves.
        slopes = slopes.nan_to_num(0, 0, 0)
        touching, (first, last) = torch.stack([slopes, values - slopes * at]), map(self, z)
        wide = _wide(z)
        slope = ((last - first) / z.width.where(wide, 1)).where(wide, slopes[LINES // 2])
        ends = Range(first - slope * z.low, last - slope * z.high)
        chord = torch.stack([slope, ends.middle + curvature.nan_to_num() * ends.width.abs() / 2])[:, None]
        return [chord.where(curvature < 0, touching), chord.where(curvature > 0, touching)]

    def _hull(self, z: Range) -> list[Tensor]:
        """The slopes and intercepts (2, LINES, m) below and above, for any m ranges."""
        count, wide = 2 * LINES, _wide(z)
        places = torch.arange(count).to(z.low)
        values = self(z.low.lerp(z.high, places[:, None] / (count - 1)))
        apart = (places - places[:, None]).clamp(min=1)[..., None] / (count - 1)
        secants = (values - values[:, None]) * wide / (apart * z.width.where(wide, 1))
        sides = []
        for sign in (-1, 1):
            edges = [(sign * secants[: at + 1, at + 1 :]).amax(1).amin(0) for at in range(0, count, 2)]
            slopes = torch.stack(edges)
            sides.append(sign * torch.stack([slopes, peak(self.function, sign, slopes, z)]))
        return sides


def _wide(z: Range) -> Tensor:
    return z.width > NARROW * (1 + z.magnitude)
