"""Maxima of entries. For linear bounds they are rewritten, by max(a, b) = a + relu(b − a).

Beside a huge entry, such as a mask's fill, that sum loses the digits of the small one, and carries a rounding to match.
So a is the entry that is greater at a typical input: the ReLU is then off, and nothing huge is added.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.operators.affine import moved, rewritten
from sepbench_verifiers.operators.base import Add, Operator, Range
from sepbench_verifiers.operators.hinges import Relu
from sepbench_verifiers.operators.maps import Gather, Scale, picked

FAR = 1e3
"""Entries that are nearer than this at the typical input keep their order."""


@dataclass(frozen=True, eq=False)
class Selection(Operator):
    """Each output is one of the entries in a row of `windows`, of an input of `size`, and grows with all of them."""

    size: int
    windows: Tensor

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def lipschitz(self) -> float:
        ordered = self.windows.sort(1).values
        distinct = ordered[torch.cat([ordered[:, :1] >= 0, ordered.diff(dim=1) > 0], 1)]
        return math.sqrt(int(distinct.bincount().max()))

    def rounding(self, *ranges: Range) -> Tensor:
        return ranges[0].low.new_zeros(*ranges[0].low.shape[:-1], self.outputs)

    def interval(self, *ranges: Range) -> Range:
        return Range(*map(self, ranges[0]))


@dataclass(frozen=True, eq=False)
class MaxMin(Selection):
    """For k `windows` (k, 2), the k larger and then the k smaller. An entry may be in several pairs."""

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(4, torch.tensor([[0, 1], [2, 3], [1, 2]]))

    @property
    def outputs(self) -> int:
        return self.windows.numel()

    @property
    def lipschitz(self) -> float:
        return math.sqrt(int(self.windows.flatten().bincount().max()))

    def __call__(self, *inputs: Tensor) -> Tensor:
        paired = inputs[0][..., self.windows]
        return torch.cat([paired.amax(-1), paired.amin(-1)], -1)

    def lower(self, add: Add, *sources: int, reference: tuple[Tensor, ...]) -> int:
        pairs, excess = _excess(add, sources[0], self.windows, reference[0])
        both = torch.arange(len(pairs), device=pairs.device).repeat(2)[:, None]
        signs = reference[0].new_tensor([1, -1]).repeat_interleave(len(pairs))[:, None]
        return add(rewritten(picked(pairs.T, self.size), Gather(signs, both, len(pairs))), *sources, excess)


@dataclass(frozen=True, eq=False)
class MaxPool(Selection):
    """Output j is the largest of the entries `windows[j]`. Windows may overlap, and may name an entry twice."""

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(5, torch.tensor([[0, 1, 2], [2, 3, 4], [4, 4, 0]]))

    @property
    def outputs(self) -> int:
        return len(self.windows)

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0][..., self.windows].amax(-1)

    def lower(self, add: Add, *sources: int, reference: tuple[Tensor, ...]) -> int:
        (source,), (typical,), windows = sources, reference, self.windows
        while windows.shape[1] > 1:
            even = torch.cat([windows, windows[:, -1:]], 1)[:, : (windows.shape[1] + 1) // 2 * 2]
            pairs, excess = _excess(add, source, even.reshape(-1, 2), typical)
            larger = rewritten(picked(pairs[:, 0], len(typical)), Scale(typical.new_ones(len(pairs))))
            source, typical = add(larger, source, excess), typical[pairs].amax(1)
            windows = torch.arange(len(pairs), device=pairs.device).view(len(windows), -1)
        return add(moved(picked(windows, len(typical))), source)


def _excess(add: Add, source: int, pairs: Tensor, typical: Tensor) -> tuple[Tensor, int]:
    """The `pairs` as (a, b), and a node for relu(b − a)."""
    pairs = pairs.where((typical[pairs].diff(dim=1) < -FAR), pairs.flip(1))
    return pairs, add(Relu(len(pairs)), add(rewritten(picked(pairs, len(typical), (-1.0, 1.0))), source))
