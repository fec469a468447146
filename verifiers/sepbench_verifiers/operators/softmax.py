"""Softmax, bounded as p = exp(u) with u = z − log Σ exp z (Wei et al. 2023).

The shares of a group add up to 1, so c·p = λ + (c − λ)·p for any λ. We take the λ at which the coefficients on u add up
to 0. The log-sum-exp then drops out of the bound, and matters only to the ranges of u.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.operators import functions
from sepbench_verifiers.operators.affine import rewritten
from sepbench_verifiers.operators.base import FINE_UNIT, UNDERFLOW, UNIT, Add, Operator, Range
from sepbench_verifiers.operators.curves import Curve
from sepbench_verifiers.operators.maps import Gather, Scale, picked
from sepbench_verifiers.operators.maxima import FAR
from sepbench_verifiers.operators.planes import Planes, dot


@dataclass(frozen=True, eq=False)
class Grouped(Operator):
    """An operator on groups of entries. `group` (size,) ascends from 0, and a mask may make the groups unequal."""

    group: Tensor
    unit: float = UNIT

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        yield cls(torch.tensor([0, 0, 0, 1, 2, 2]))

    @property
    def inputs(self) -> tuple[int, ...]:
        return (len(self.group),)

    @property
    def outputs(self) -> int:
        return len(self.group)

    @cached_property
    def sizes(self) -> Tensor:
        return self.group.bincount()

    def sums(self, values: Tensor, dim: int = 1) -> Tensor:
        shape = [len(self.sizes) if at == dim else side for at, side in enumerate(values.shape)]
        return values.new_zeros(shape).index_add(dim, self.group, values)

    def tops(self, z: Tensor) -> Tensor:
        """(n, size): the greatest entry in each entry's group. It only steadies exponentials, and has no gradient."""
        lowest = z.new_full((len(z), len(self.sizes)), -math.inf)
        return lowest.scatter_reduce(1, self.group.expand_as(z), z.detach(), "amax")[:, self.group]

    def logarithms(self, z: Tensor) -> Tensor:
        """Of the softmax."""
        z = z - self.tops(z)
        return z - self.sums(z.exp()).log()[:, self.group]

    def logarithm_range(self, z: Range) -> Range:
        """An entry's share is least when it is low and the others are high."""
        ends = []
        for sign, own, others in ((1, z.low, z.high), (-1, z.high, z.low)):
            top = self.tops(others)
            weights = (others - top).exp()
            rest = self.sums(weights)[:, self.group] * (1 + sign * FINE_UNIT) - weights
            odds = rest.clamp(min=1e-300).log() + (top - own)
            ends.append(functional.logsigmoid(-odds).where((rest > 0) & (self.sizes[self.group] > 1), 0))
        return Range(*ends)

    def error(self, logarithms: Tensor) -> Tensor:
        """Of a logarithm, in a library that subtracts the greatest entry and has a fast exponential."""
        return self.unit * (2 * int(self.sizes.max()) + 64 + 4 * logarithms.abs())


@dataclass(frozen=True, eq=False)
class LogSoftmax(Grouped):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.logarithms(inputs[0])

    def rounding(self, *ranges: Range) -> Tensor:
        """Some libraries add the greatest entry to the logarithm of the sum first."""
        (z,) = ranges
        return self.error(self.logarithm_range(z).low) + 2 * self.unit * Range(*map(self.tops, z)).magnitude

    def interval(self, *ranges: Range) -> Range:
        return self.logarithm_range(*ranges).widened(self.rounding(*ranges))

    def relax(self, *ranges: Range) -> "LogSumExpPlanes":
        (z,) = ranges
        # Gibbs' inequality: log Σ exp z ≥ Σ p·z − Σ p·log p, for any shares p.
        logarithms = self.logarithms(z.middle.detach())
        shares = logarithms.exp()
        # log D ≤ log D₀ + D/D₀ − 1, and each exponential in the sum D is below its chord.
        top, width = self.tops(z.high), z.width.clamp(min=1e-12)
        first, last = (z.low - top).exp(), (z.high - top).exp()
        total = self.sums((first + last) / 2)[:, self.group]
        slopes = -last * (-width).expm1() / width / total
        lift = self.sums(last / total - slopes * z.high + (total.log() + top - 1) / self.sizes[self.group])
        error = self.rounding(z) + FINE_UNIT * self.sums((shares + slopes) * z.magnitude)[:, self.group]
        parts = (shares, -self.sums(shares * logarithms), slopes, lift, error.detach())
        below, drop, above, lift, error = (each.T[..., None] for each in parts)
        return LogSumExpPlanes(self, below, drop, above, lift, error)


@dataclass(frozen=True)
class LogSumExpPlanes:
    """In each group, `below`·z + `drop` ≤ log Σ exp z ≤ `above`·z + `lift`."""

    operator: Grouped
    below: Tensor
    drop: Tensor
    above: Tensor
    lift: Tensor
    error: Tensor
    start: None = None

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        below, drop, above, lift, error = (
            each.to(columns.dtype) for each in (self.below, self.drop, self.above, self.lift, self.error)
        )
        total, group = -self.operator.sums(columns, 0), self.operator.group
        positive, negative = total.clamp(min=0), total.clamp(max=0)
        pulled = columns.addcmul(positive[group], below).addcmul_(negative[group], above)
        return (pulled,), dot(positive, drop) + dot(negative, lift) - dot(columns.abs(), error)


@dataclass(frozen=True, eq=False)
class Softmax(Grouped):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.logarithms(inputs[0]).exp()

    def rounding(self, *ranges: Range) -> Tensor:
        return Shares(self.group, self.unit).rounding(self.logarithm_range(*ranges))

    def interval(self, *ranges: Range) -> Range:
        return Shares(self.group, self.unit).interval(self.logarithm_range(*ranges))

    def lower(self, add: Add, *sources: int, reference: tuple[Tensor, ...]) -> int:
        """What all the entries of a group have in common changes nothing, so their mean is taken out first.

        The mean leaves out the entries that a mask has made hugely negative.
        """
        typical, ones = reference[0][None], torch.ones_like(reference[0])
        counted = ~(typical < self.tops(typical) - FAR)
        weight = (counted / self.sums(counted.double())[:, self.group])[0]
        slots = torch.arange(int(self.sizes.max()), device=ones.device)
        members = ((self.sizes.cumsum(0) - self.sizes)[:, None] + slots).clamp(max=self.outputs - 1)
        mean = add(rewritten(Gather(weight[members] * (slots < self.sizes[:, None]), members, self.outputs)), *sources)
        centred = add(rewritten(Scale(ones), picked(self.group, len(self.sizes), (-1.0,))), *sources, mean)
        return add(Shares(self.group, self.unit), add(LogSoftmax(self.group, FINE_UNIT), centred))


@dataclass(frozen=True, eq=False)
class Shares(Grouped):
    """The exponentials of a `LogSoftmax`, with the rounding of a whole softmax."""

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        """It is tested as a part of `Softmax`, which alone gives it such inputs."""
        return iter(())

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].exp()

    def rounding(self, *ranges: Range) -> Tensor:
        """The error grows with |u| more slowly than the share falls, so it is greatest at the upper end."""
        return self._error(ranges[0].high.clamp(max=0))

    def interval(self, *ranges: Range) -> Range:
        low, high = (end.clamp(max=0) for end in ranges[0])
        return Range((low.exp() - self._error(low)).clamp(min=0), high.exp() + self._error(high))

    def relax(self, *ranges: Range) -> "SharePlanes":
        u = Range(*(end.clamp(max=0) for end in ranges[0]))
        planes = Curve(self.outputs, functions.exp(), FINE_UNIT).relax(u)
        slopes = planes.at()[1].slopes[0].detach().clamp(min=1e-300)
        weights = slopes / self.sums(slopes, 0)[self.group]
        return SharePlanes(self, planes, weights, self.rounding(u).detach().T[..., None])

    def _error(self, u: Tensor) -> Tensor:
        return u.exp() * self.error(u) + UNDERFLOW


@dataclass(frozen=True)
class SharePlanes:
    """The `planes` of the exponentials, for c − λ, where λ is the mean of c by `weights`.

    The parameters are those of the planes, and then one for each group, which moves λ.
    """

    operator: Grouped
    planes: Planes
    weights: Tensor
    error: Tensor

    @property
    def start(self) -> Tensor:
        return self.error.new_full((self.operator.outputs + len(self.operator.sizes), self.error.shape[1]), 0.5)

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        sums, group, weights = self.operator.sums, self.operator.group, self.weights.to(columns.dtype)
        level = sums(weights * columns, 0)
        if parameters is not None:
            parameters, shift = parameters.split([len(group), len(level)])
            level = level + (2 * shift.to(columns.dtype) - 1) * sums(weights * (columns - level[group]).abs(), 0)
        pulled, constant = self.planes.pull(columns - level[group], parameters)
        return pulled, constant + level.sum(0) - dot(columns.abs(), self.error.to(columns.dtype))
