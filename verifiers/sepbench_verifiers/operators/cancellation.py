"""The error of a variance that a library works out as E[x²] − E[x]²."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import Operator, Range
from sepbench_verifiers.operators.planes import Entrywise, Planes, fan


@dataclass(frozen=True, eq=False)
class Cancellation(Entrywise):
    """z² − z². Its formula is 0, and the model may be off by `relative`·z²."""

    size: int
    relative: float

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(2, 1e-5)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return 0 * inputs[0]

    def rounding(self, *ranges: Range) -> Tensor:
        return self.relative * ranges[0].magnitude.square()

    def interval(self, *ranges: Range) -> Range:
        error = self.rounding(*ranges)
        return Range(-error, error)

    def relax(self, *ranges: Range) -> Planes:
        return Planes.of(*(fan((torch.zeros_like(end[None]),), end[None]) for end in self.interval(*ranges)))
