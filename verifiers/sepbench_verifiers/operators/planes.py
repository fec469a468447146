"""Operators that work entry by entry, and the planes between which each of their outputs lies."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import Operator, Range


class Plane(NamedTuple):
    """Σ `slopes`ᵢ·inputᵢ + `intercept`, each (size, n, k or 1)."""

    slopes: tuple[Tensor, ...]
    intercept: Tensor


@dataclass(frozen=True)
class Fan:
    """A few planes on one side of each output. So is any mixture of them: a parameter in [0, 1] goes through them.

    `corners` is (planes, inputs + 1, size, n), with the intercept last. `start` (size, n) is None for a single plane.
    """

    corners: Tensor
    start: Tensor | None

    @classmethod
    def of(cls, slopes: tuple[Tensor, ...], intercepts: Tensor, start: Tensor | float = 0.5) -> "Fan":
        """From tensors (planes, n, size), and a `start` (n, size)."""
        corners = torch.stack([each.mT for each in (*slopes, intercepts)], 1)
        first = (torch.zeros_like(intercepts[0]) + start).T
        return cls(corners, first if len(corners) > 1 else None)

    def at(self, parameters: Tensor | None, dtype: torch.dtype) -> Plane:
        """`parameters` (size, n, k or 1)."""
        mixed = self._default.to(dtype) if parameters is None else self._mixed(parameters.to(dtype))
        return Plane(tuple(mixed[:-1]), mixed[-1])

    @cached_property
    def _default(self) -> Tensor:
        return self.corners[0, ..., None] if self.start is None else self._mixed(self.start[..., None])

    def _mixed(self, parameters: Tensor) -> Tensor:
        first, *others = self.corners.to(parameters.dtype)[..., None]
        for at, corner in enumerate(others):
            first = first.lerp(corner, parameters if len(others) == 1 else (parameters * len(others) - at).clamp(0, 1))
        return first


@dataclass(frozen=True)
class Planes:
    """Each output is at least any plane of `below`, and at most any of `above`.

    The parameters are those of `below`, if it has any, and then those of `above`: one for each entry.
    """

    below: Fan
    above: Fan

    @property
    def start(self) -> Tensor | None:
        starts = [fan.start for fan in (self.below, self.above) if fan.start is not None]
        return torch.cat(starts) if starts else None

    def at(self, parameters: Tensor | None = None, dtype: torch.dtype = torch.float64) -> tuple[Plane, Plane]:
        """The plane below and the plane above."""
        parts = [] if parameters is None else [*parameters.split(self.below.corners.shape[2])]
        below, above = (
            fan.at(parts.pop(0) if parts and fan.start is not None else None, dtype) for fan in (self.below, self.above)
        )
        return below, above

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        below, above = self.at(parameters, columns.dtype)
        positive, negative = columns.clamp(min=0), columns.clamp(max=0)
        slopes = zip(below.slopes, above.slopes, strict=True)
        pulled = tuple((positive * under).addcmul_(negative, over) for under, over in slopes)
        return pulled, dot(positive, below.intercept) + dot(negative, above.intercept)


class Entrywise(Operator):
    """The same function of each entry, or of each pair of entries."""

    size: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def outputs(self) -> int:
        return self.size

    @property
    def entrywise(self) -> bool:
        return True

    @abstractmethod
    def relax(self, *ranges: Range) -> Planes: ...


def dot(columns: Tensor, values: Tensor) -> Tensor:
    """(size, n, k) by (size, n, k or 1), to (n, k)."""
    if values.shape[1:] == (1, 1):
        return (values[:, 0, 0] @ columns.flatten(1)).view(columns.shape[1:])
    return (columns * values).sum(0)
