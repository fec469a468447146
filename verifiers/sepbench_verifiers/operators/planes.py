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


def fan(slopes: tuple[Tensor, ...], intercepts: Tensor) -> Tensor:
    """For `Planes`, from tensors (planes, n, size)."""
    return torch.stack([each.mT for each in (*slopes, intercepts)], 1)


@dataclass(frozen=True)
class Planes:
    """Each output is at least any plane of `below`, and at most any of `above`. So it is for any mixture of them.

    Both are (planes, inputs + 1, size, n), with the intercept last. Each entry has one parameter, which goes through
    the planes in order, on whichever side a bound needs. `start` (size, n) is None if each side has one plane.
    """

    below: Tensor
    above: Tensor
    start: Tensor | None

    @classmethod
    def of(cls, below: Tensor, above: Tensor, start: Tensor | float = 0.5) -> "Planes":
        """A side may have one plane for all parameters. `start` is (n, size)."""
        below, above = torch.broadcast_tensors(below, above)
        return cls(below, above, (torch.zeros_like(below[0, 0].T) + start).T if len(below) > 1 else None)

    def at(self, parameters: Tensor | None = None, dtype: torch.dtype = torch.float64) -> tuple[Plane, Plane]:
        """The plane below and the plane above."""
        if parameters is None:
            below, above = (side.to(dtype) for side in self._default)
        else:
            below, above = (self._mixed(parameters.to(dtype), side) for side in (False, True))
        return Plane(tuple(below[:-1]), below[-1]), Plane(tuple(above[:-1]), above[-1])

    def gap(self, *inputs: Tensor) -> Tensor:
        """(n, size): how far the default plane above is from the one below, at the `inputs`."""
        below, above = self._default
        *slopes, intercept = (above - below)[..., 0].mT
        gap: Tensor = sum((slope * z for slope, z in zip(slopes, inputs, strict=True)), intercept)
        return gap

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        if parameters is not None:
            *pulled, constant = self._mixed(parameters.to(columns.dtype), columns < 0) * columns
            return tuple(pulled), constant.sum(0)
        below, above = self.at(None, columns.dtype)
        positive, negative = columns.clamp(min=0), columns.clamp(max=0)
        slopes = zip(below.slopes, above.slopes, strict=True)
        parts = tuple((positive * under).addcmul_(negative, over) for under, over in slopes)
        return parts, dot(positive, below.intercept) + dot(negative, above.intercept)

    @cached_property
    def _default(self) -> tuple[Tensor, ...]:
        if self.start is None:
            return self.below[0, ..., None], self.above[0, ..., None]
        if len(self.below) == 2:
            return tuple(side[0].lerp(side[1], self.start)[..., None] for side in (self.below, self.above))
        return tuple(self._mixed(self.start[..., None], side) for side in (False, True))

    @cached_property
    def _tables(self) -> dict[torch.dtype, Tensor]:
        """(2, inputs + 1, size, n, 2·steps): the first plane and the last of each step, below and then above."""
        ends = [torch.cat([side[part] for side in (self.below, self.above)]) for part in (slice(-1), slice(1, None))]
        table = torch.stack(ends).movedim(1, -1)
        return {dtype: table.to(dtype) for dtype in (torch.float32, torch.float64)}

    def _mixed(self, parameters: Tensor, above: Tensor | bool) -> Tensor:
        steps = len(self.below) - 1
        share = parameters * steps if steps > 1 else parameters
        step = share.detach().floor().clamp_(max=steps - 1)
        table, index = self._tables[parameters.dtype], (step + above * steps).long()
        first, last = table.gather(4, index.expand(*table.shape[:2], -1, -1, -1))
        return torch.lerp(first, last, share - step)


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
    terms = columns * values
    # A sum is several times quicker when its result is laid out as its terms are.
    return terms.mT.sum(0).T if terms.stride(1) < terms.stride(2) else terms.sum(0)
