"""Products of two computed values, entry by entry and as matrices (McCormick 1976; Shi et al. 2020).

With δ for the distance from the middle of a range and r for its half-width, (δa ∓ ra)·(δb ∓ rb) has a known sign. So

    c·δa·δb ≥ −|c|·ra·rb + θ·(|c|·rb·δa + c·ra·δb)        for any c, and any θ in [−1, 1].
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import UNDERFLOW, UNIT, Operator, Range, gamma
from sepbench_verifiers.operators.planes import Entrywise, Planes, dot, fan


@dataclass(frozen=True, eq=False)
class Product(Entrywise):
    size: int
    unit: float = UNIT

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(3)

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.size, self.size

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0] * inputs[1]

    def rounding(self, *ranges: Range) -> Tensor:
        return 2 * self.unit * ranges[0].magnitude * ranges[1].magnitude + UNDERFLOW

    def interval(self, *ranges: Range) -> Range:
        return _corners(ranges[0], ranges[1], 2 * self.unit)

    def relax(self, *ranges: Range) -> Planes:
        a, b, error = torch.stack(ranges[0]), torch.stack(ranges[1]), self.rounding(*ranges).detach()
        return Planes.of(fan((b, a), -a * b - error), fan((b.flip(0), a), -a * b.flip(0) + error))


@dataclass(frozen=True, eq=False)
class MatrixProduct(Operator):
    """`count` products of a matrix (`rows`, `inner`) and a matrix (`inner`, `columns`)."""

    count: int
    rows: int
    inner: int
    columns: int
    unit: float = UNIT

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield from (cls(2, 2, 3, 2), cls(2, 3, 1, 1))

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.count * self.rows * self.inner, self.count * self.inner * self.columns

    @property
    def outputs(self) -> int:
        return self.count * self.rows * self.columns

    def __call__(self, *inputs: Tensor) -> Tensor:
        return (self.left(inputs[0]) @ self.right(inputs[1])).flatten(1)

    def left(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.count, self.rows, self.inner)

    def right(self, values: Tensor) -> Tensor:
        return values.reshape(-1, self.count, self.inner, self.columns)

    def rounding(self, *ranges: Range) -> Tensor:
        return self._relative * self(ranges[0].magnitude, ranges[1].magnitude) + UNDERFLOW

    def interval(self, *ranges: Range) -> Range:
        a, b = ranges
        if self.inner == 1:
            low, high = _corners(Range(*map(self.left, a)), Range(*map(self.right, b)), self._relative)
            return Range(low.flatten(1), high.flatten(1))
        middle = self(a.middle, b.middle)
        half = self(a.magnitude, b.width / 2) + self(a.width / 2, b.middle.abs())
        return Range(middle, middle).widened(half + self.rounding(a, b))

    def relax(self, *ranges: Range) -> "Saddles":
        a, b = ranges
        gap = self(a.width / 2, b.width / 2) + self.rounding(a, b).detach()
        left, right = torch.stack([a.middle, a.width / 2]), torch.stack([b.middle, b.width / 2])
        shaped = (self.left(left).unflatten(0, (2, -1)), self.right(right).unflatten(0, (2, -1)))
        return Saddles(*shaped, self(a.middle, b.middle).T[..., None], gap.T[..., None])

    @property
    def _relative(self) -> float:
        """A fused attention also rescales its partial sums, once for each block of keys."""
        return gamma(2 * self.inner + 4, self.unit)


@dataclass(frozen=True)
class Saddles:
    """`left` (2, n, count, rows, inner) and `right` (2, n, count, inner, columns) hold the middles and half-widths.

    There is a parameter, (θ + 1)/2, for each product of two numbers. At θ = 0 the pull is two matrix products.
    """

    left: Tensor
    right: Tensor
    middle: Tensor
    gap: Tensor

    @property
    def start(self) -> Tensor:
        return self.gap.new_full((len(self.gap) * self.left.shape[-1], self.gap.shape[1]), 0.5)

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        (a, ra), (b, rb), size = self.left.to(columns.dtype), self.right.to(columns.dtype), columns.abs()
        constant = -dot(columns, self.middle.to(columns.dtype)) - dot(size, self.gap.to(columns.dtype))
        shape = (a.shape[1], a.shape[2], b.shape[3])
        c = columns.unflatten(0, shape)
        first, second = torch.einsum("hijnk,nhdj->hidnk", c, b), torch.einsum("hijnk,nhid->hdjnk", c, a)
        if parameters is not None:
            theta = (2 * parameters.to(columns.dtype) - 1).unflatten(0, (*shape, -1))
            more = (theta * size.unflatten(0, (*shape, 1)) * rb.permute(1, 3, 2, 0)[:, None, ..., None]).sum(2)
            other = (theta * c[:, :, :, None] * ra.permute(1, 2, 3, 0)[:, :, None, ..., None]).sum(1).transpose(1, 2)
            for slopes, middle in ((more, a), (other, b)):
                constant = constant - dot(slopes.flatten(0, 2), middle.flatten(1).T[..., None])
            first, second = first + more, second + other
        return (first.flatten(0, 2), second.flatten(0, 2)), constant


def _corners(a: Range, b: Range, relative: float) -> Range:
    products = torch.stack([first * second for first in a for second in b])
    low, high = products.amin(0), products.amax(0)
    return Range(low - relative * low.abs(), high + relative * high.abs()).widened(UNDERFLOW)
