"""ReLU, and its leaky relatives."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.base import FINE_UNIT, UNDERFLOW, UNIT, Add, Operator, Range
from sepbench_verifiers.operators.maps import Scale
from sepbench_verifiers.operators.planes import Entrywise, Planes, fan


@dataclass(frozen=True, eq=False)
class Relu(Entrywise):
    """Its parameter is the slope of the lower line. The default leaves the least area (Zhang et al. 2018)."""

    size: int

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(4)

    @property
    def hinge(self) -> bool:
        return True

    @property
    def lipschitz(self) -> float:
        return 1.0

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].relu()

    def rounding(self, *ranges: Range) -> Tensor:
        return torch.zeros_like(ranges[0].low)

    def interval(self, *ranges: Range) -> Range:
        return Range(*map(self, ranges[0]))

    def relax(self, *ranges: Range) -> Planes:
        ((low, high),) = ranges
        slope, lift = chord(low, high)
        slopes = torch.stack([(low >= 0) & (high > 0), high > 0]).to(low.dtype)
        below = fan((slopes,), torch.zeros_like(slopes))
        return Planes.of(below, fan((slope[None],), lift[None]), slope.detach().round())

    def split(self, *ranges: Range) -> tuple[Tensor, ...]:
        ((low, high),) = ranges
        return (torch.zeros_like(low).where((low < 0) & (high > 0), torch.nan),)


@dataclass(frozen=True, eq=False)
class Leaky(Operator):
    """z above 0, and `slope` (size,) times z below it. With a slope of −1, the absolute value."""

    slope: Tensor
    unit: float = UNIT

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(torch.tensor([0.01, -1, 0.999, 30], dtype=torch.float64))

    @property
    def inputs(self) -> tuple[int, ...]:
        return (len(self.slope),)

    @property
    def outputs(self) -> int:
        return len(self.slope)

    @property
    def lipschitz(self) -> float:
        return max(1.0, float(self.slope.abs().max()))

    @property
    def rounding_growth(self) -> float:
        return 4 * self.unit * float(self.slope.abs().max())

    def __call__(self, *inputs: Tensor) -> Tensor:
        (z,) = inputs
        return z.where(z > 0, z * self.slope)

    def rounding(self, *ranges: Range) -> Tensor:
        return 4 * self.unit * self.slope.abs() * ranges[0].magnitude + UNDERFLOW

    def interval(self, *ranges: Range) -> Range:
        ((low, high),) = ranges
        values = self(torch.stack([low, high, torch.zeros_like(low).clamp(low, high)]))
        return Range(values.amin(0), values.amax(0)).widened(self.rounding(*ranges))

    def lower(self, add: Add, *sources: int, reference: tuple[Tensor, ...]) -> int:
        zero, maps = torch.zeros_like(self.slope), (Scale(self.slope), Scale(1 - self.slope))
        mixed = Affine(maps, zero, 4 * self.unit + FINE_UNIT, zero + UNDERFLOW)
        return add(mixed, *sources, add(Relu(self.outputs), *sources))


def chord(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The slope and intercept of the least line above a ReLU on [`low`, `high`]."""
    left, right = (-low).clamp(min=0), high.clamp(min=0)
    slope = right / (left + right).where(left + right > 0, 1)
    return slope, slope * left
