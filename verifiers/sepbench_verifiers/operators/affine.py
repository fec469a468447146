"""Sums of linear maps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import FINE_UNIT, UNDERFLOW, UNIT, Operator, Range, gamma
from sepbench_verifiers.operators.maps import Blocks, Conv, Dense, Linear, Scale, picked


@dataclass(frozen=True, eq=False)
class Affine(Operator):
    """`bias` + Σ Mᵢ·inputᵢ, over the `maps`. Without maps it is a constant.

    The model is off by at most `relative`·Σ |Mᵢ|·|inputᵢ| + `absolute`. `relative` is 0 only where each output is a
    copy of one number, or of its negative. A method takes rows through the maps itself, and charges the `rounding`.
    """

    maps: tuple[Linear, ...]
    bias: Tensor
    relative: float
    absolute: Tensor
    per_product: float = 0.0
    """The part of `relative` that each product of a lone dense map accounts for. Adding a zero rounds nothing."""

    @property
    def inputs(self) -> tuple[int, ...]:
        return tuple(each.inputs for each in self.maps)

    @property
    def outputs(self) -> int:
        return len(self.bias)

    @property
    def affine(self) -> "Affine":
        return self

    def to(self, dtype: torch.dtype) -> "Affine":
        maps = tuple(each.to(dtype) for each in self.maps)
        return replace(self, maps=maps, bias=self.bias.to(dtype), absolute=self.absolute.to(dtype))

    def __call__(self, *inputs: Tensor) -> Tensor:
        return sum((_applied(each, x) for each, x in zip(self.maps, inputs, strict=True)), self.bias)

    def rounding(self, *ranges: Range) -> Tensor:
        if not self.relative:
            return self.absolute
        parts = (_applied(linear.magnitude, each.magnitude) for linear, each in zip(self.maps, ranges, strict=True))
        return self._relative(ranges) * sum(parts) + self.absolute

    def interval(self, *ranges: Range) -> Range:
        if not self.relative:
            # A middle and a half-width would lose the small end of a huge range, with no rounding to make up for it.
            terms = list(zip(self.maps, ranges, strict=True))
            low = sum((_applied(m.positive, r.low) - _applied(m.negative, r.high) for m, r in terms), self.bias)
            high = sum((_applied(m.positive, r.high) - _applied(m.negative, r.low) for m, r in terms), self.bias)
            return Range(low, high).widened(self.absolute)
        # Each end moves by its own share, so that a sum of squares stays positive.
        relative = self._relative(ranges)
        wider = [Range(low - relative * low.abs(), high + relative * high.abs()) for low, high in ranges]
        middle = self(*(each.middle for each in wider))
        halves = (each.width / 2 + FINE_UNIT * each.magnitude for each in wider)
        half = sum((_applied(m.magnitude, each) for m, each in zip(self.maps, halves, strict=True)), self.absolute)
        return Range(middle, middle).widened(half)

    def enclosure(self, *ranges: Range) -> tuple[Range, Tensor]:
        """The interval, and the rounding."""
        return self.interval(*ranges), self.rounding(*ranges)

    def _relative(self, ranges: tuple[Range, ...]) -> Tensor | float:
        if not self.per_product or len(ranges) != 1:
            return self.relative
        live = ranges[0].magnitude.count_nonzero(-1)[..., None].to(self.bias.dtype)
        return self.relative - self.per_product * (self.maps[0].fan_in - live).clamp(min=0)

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        weight = torch.linspace(-2, 3, 36, dtype=torch.float64).flip(0).cos() * 3
        bias, index = weight[:6] * 1e3, torch.tensor([5, 0, 0, 3, 2, 2])
        yield summed((Dense(weight.view(6, 6)), Scale(weight[:6])), bias)
        yield summed((Dense(weight.view(6, 6)),), 0 * bias)
        yield summed((Blocks(weight[:12].view(3, 4), 2),), bias)
        yield summed((Conv(weight[:16].view(2, 2, 2, 2), (2, 1, 3), (2, 2), (1, 0), (2, 1)),), bias[:2])
        yield rewritten(picked(index, 6, (1.0, -1.0)))
        yield moved(picked(index, 6, (-1.0,)))


def summed(
    maps: tuple[Linear, ...], bias: Tensor, unit: float = UNIT, parts: Tensor | None = None, count: int = 0
) -> Affine:
    """A sum of products, taken in any order, with four more roundings for the bias and for the constants.

    Where the bias is itself computed from several numbers, `parts` is the sum of their magnitudes, and `count` is how
    many there are.
    """
    error = gamma(sum(each.fan_in for each in maps) + count + 4, unit)
    absolute = error * (bias.abs() if parts is None else parts) + UNDERFLOW
    return Affine(maps, bias, error, absolute, unit * (len(maps) == 1 and isinstance(maps[0], Dense)))


def rewritten(*maps: Linear, bias: Tensor | None = None) -> Affine:
    """A sum that we put in for an exact step of the model, such as a maximum. It allows for float64's rounding."""
    bias = maps[0].weight.new_zeros(maps[0].outputs) if bias is None else bias
    return Affine(maps, bias, FINE_UNIT, FINE_UNIT * bias.abs())


def moved(*maps: Linear, bias: Tensor | None = None) -> Affine:
    """Each output is one entry of an input, its negative, or a constant. The error is for our sums of the constants."""
    bias = maps[0].weight.new_zeros(maps[0].outputs) if bias is None else bias
    return Affine(maps, bias, 0.0, FINE_UNIT * bias.abs().nan_to_num(0, 0))


def _applied(linear: Linear, x: Tensor) -> Tensor:
    return linear(x.reshape(-1, linear.inputs)).reshape(*x.shape[:-1], linear.outputs)
