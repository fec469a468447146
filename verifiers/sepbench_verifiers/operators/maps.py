"""The linear maps of a network, between flat float64 vectors. A convolution is never written out as a matrix."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

Support: TypeAlias = Tensor | None
"""Ascending positions in a vector, outside which some coefficients are 0. None stands for every position."""
Shape: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True, eq=False)
class Patches:
    """g rectangles of the same `sides`, through all the channels of an image of `shape`.

    Their `corners` are (2, g), and they may reach past the image's edge, where coefficients are 0.
    """

    shape: Shape
    sides: tuple[int, int]
    corners: Tensor

    @property
    def size(self) -> int:
        return self.shape[0] * math.prod(self.sides)

    @cached_property
    def inside(self) -> Tensor:
        """(pixels, g): whether each lies in the image."""
        (row, column), (_, height, width) = self._lines, self.shape
        return (((row >= 0) & (row < height))[:, None] & (column >= 0) & (column < width)).flatten(0, 1)

    @cached_property
    def positions(self) -> Tensor:
        """(size, g): the place of each entry in the flat image. It is negative past the edge."""
        (row, column), (channels, height, width) = self._lines, self.shape
        pixel = (row[:, None] * width + column).flatten(0, 1).where(self.inside, -channels * height * width)
        return (torch.arange(channels).to(pixel)[:, None, None] * (height * width) + pixel).flatten(0, 1)

    @cached_property
    def _lines(self) -> list[Tensor]:
        return [torch.arange(side).to(at)[:, None] + at for side, at in zip(self.sides, self.corners, strict=True)]


@dataclass(frozen=True, eq=False)
class Linear(ABC):
    """A matrix M of shape (`outputs`, `inputs`), each entry of which is one of `weight`, or 0."""

    weight: Tensor

    @property
    @abstractmethod
    def inputs(self) -> int: ...

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def fan_in(self) -> int:
        """The most products that one output sums."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """M·x for each row of `x` (n, inputs)."""

    @abstractmethod
    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        """Mᵀ·c for each column c of `columns` (positions of `support`, k), and the support of the result."""

    def reach(self, support: Support) -> Support:
        """The support that `pull` gives for `support`."""
        if support is None:
            return None
        return self.pull(self.weight.new_zeros(len(support), 1), support)[1]

    @property
    def output_shape(self) -> Shape | None:
        """Channels, height and width, if the map itself makes an image."""
        return None

    def behind(self, patches: Patches) -> Patches | None:
        """The patches of the input that `patches` of the output depend on, if the map has such and can pull them."""
        return None

    def pull_patches(self, columns: Tensor, patches: Patches) -> Tensor:
        """Mᵀ·c on the patches `behind`, for `columns` (entries, k, g)."""
        raise NotImplementedError

    def transpose(self, rows: Tensor) -> Tensor:
        """r·M for each row r of `rows` (n, outputs)."""
        return spread(*self.pull(rows.T.contiguous(), None), self.inputs).T

    def to(self, dtype: torch.dtype) -> Self:
        """A copy that works on tensors of another type."""
        return replace(self, weight=self.weight.to(dtype))

    @cached_property
    def magnitude(self) -> Self:
        """|M|, entry by entry."""
        return replace(self, weight=self.weight.abs())

    @cached_property
    def positive(self) -> Self:
        """max(M, 0), entry by entry."""
        return replace(self, weight=self.weight.clamp(min=0))

    @cached_property
    def negative(self) -> Self:
        """max(−M, 0), entry by entry."""
        return replace(self, weight=(-self.weight).clamp(min=0))

    @property
    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The row, the column and the value of each entry that is not 0. Those in the same place add up."""
        columns, values = self.rows()
        rows, slots = values.nonzero().T
        return rows, columns[rows, slots], values[rows, slots]

    @abstractmethod
    def rows(self) -> tuple[Tensor, Tensor]:
        """The columns and the values (outputs, k) of the products that each output sums."""

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.weight.device)


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """M is `weight`."""

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @cached_property
    def fan_in(self) -> int:
        return int(self.weight.count_nonzero(1).max())

    def __call__(self, x: Tensor) -> Tensor:
        return x @ self.weight.T

    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        return within(self.weight, support).T @ columns, None

    def rows(self) -> tuple[Tensor, Tensor]:
        return self._arange(self.inputs).expand_as(self.weight), self.weight


@dataclass(frozen=True, eq=False)
class Blocks(Linear):
    """M has `count` copies of the matrix `weight` on its diagonal: one layer, applied to each token."""

    count: int

    @property
    def inputs(self) -> int:
        return self.count * self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.count * self.weight.shape[0]

    @cached_property
    def fan_in(self) -> int:
        return int(self.weight.count_nonzero(1).max())

    def __call__(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, self.weight.shape[1]) @ self.weight.T).view(len(x), self.outputs)

    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        """Only the tokens that `support` touches are worked on."""
        (height, width), reached, count = self.weight.shape, None, self.count
        if support is not None:
            tokens, place = (support // height).unique(return_inverse=True)
            count, reached = len(tokens), (tokens[:, None] * width + self._arange(width)).flatten()
            columns = spread(columns, place * height + support % height, count * height)
        pulled = self.weight.T @ columns.reshape(count, height, columns.shape[1])
        return pulled.flatten(0, 1), None if count == self.count else reached

    def transpose(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.weight)) @ self.weight).view(len(rows), self.inputs)

    def rows(self) -> tuple[Tensor, Tensor]:
        columns = self._arange(self.inputs).view(self.count, -1).repeat_interleave(len(self.weight), 0)
        return columns, self.weight.repeat(self.count, 1)


@dataclass(frozen=True, eq=False)
class Scale(Linear):
    """M is diagonal: `weight` is (size,)."""

    @property
    def inputs(self) -> int:
        return len(self.weight)

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def fan_in(self) -> int:
        return 1

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.weight

    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        return columns * within(self.weight, support)[:, None], support

    def behind(self, patches: Patches) -> Patches:
        return patches

    def pull_patches(self, columns: Tensor, patches: Patches) -> Tensor:
        return columns * self.weight[patches.positions][:, None]

    def transpose(self, rows: Tensor) -> Tensor:
        return rows * self.weight

    def rows(self) -> tuple[Tensor, Tensor]:
        return self._arange(self.inputs)[:, None], self.weight[:, None]


@dataclass(frozen=True, eq=False)
class Gather(Linear):
    """Output j is Σₖ `weight[j, k]`·x[`index[j, k]`]: a permutation, a slice, padding, a sum or average pooling."""

    index: Tensor
    size: int
    """Of the input."""

    @property
    def inputs(self) -> int:
        return self.size

    @property
    def outputs(self) -> int:
        return len(self.index)

    @property
    def fan_in(self) -> int:
        return self.index.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        return (x[:, self.index] * self.weight).sum(2)

    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        index, weight = within(self.index, support), within(self.weight, support)
        reached = None
        if support is not None:
            reached, index = index.unique(return_inverse=True)
        pulled = columns.new_zeros(self.size if reached is None else len(reached), columns.shape[1])
        return pulled.index_add_(0, index.flatten(), (weight[:, :, None] * columns[:, None]).flatten(0, 1)), reached

    def rows(self) -> tuple[Tensor, Tensor]:
        return self.index, self.weight


@dataclass(frozen=True, eq=False)
class Conv(Linear):
    """`conv2d` with zero padding and no bias, on images of `shape` (channels, height, width)."""

    shape: Shape
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @cached_property
    def span(self) -> tuple[int, int]:
        """The height and width that the kernel covers."""
        height, width = (gap * (size - 1) + 1 for gap, size in zip(self.dilation, self.weight.shape[2:], strict=True))
        return height, width

    @cached_property
    def output_shape(self) -> Shape:
        sides = zip(self.shape[1:], self.padding, self.span, self.stride, strict=True)
        height, width = ((side + 2 * pad - span) // step + 1 for side, pad, span, step in sides)
        return len(self.weight), height, width

    @property
    def inputs(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @cached_property
    def fan_in(self) -> int:
        return int(self.weight.flatten(1).count_nonzero(1).max())

    def __call__(self, x: Tensor) -> Tensor:
        options = (self.stride, self.padding, self.dilation, self.groups)
        return torch.conv2d(x.reshape(-1, *self.shape), self.weight, None, *options).flatten(1)

    def pull(self, columns: Tensor, support: Support) -> tuple[Tensor, Support]:
        """Only the rectangle of the image that holds `support` is worked on."""
        if columns.requires_grad and torch.is_grad_enabled():
            return _Pulled.apply(spread(columns, support, self.outputs), self), None  # type: ignore[no-untyped-call]
        columns, corner, sides = self._cropped(columns, support)
        pulled = self._overlaid(columns, sides)
        starts = [at * step - pad for at, step, pad in zip(corner, self.stride, self.padding, strict=True)]
        inside = [slice(max(0, at), max(0, at + side)) for at, side in zip(starts, pulled.shape[1:3], strict=True)]
        reached = self._positions[:, inside[0], inside[1]]
        top, left = (max(0, -at) for at in starts)
        pulled = pulled[:, top : top + reached.shape[1], left : left + reached.shape[2]].flatten(0, 2)
        return pulled, None if reached.numel() == self.inputs else reached.flatten()

    def behind(self, patches: Patches) -> Patches | None:
        return self._behind(patches) if patches.shape == self.output_shape else None

    def pull_patches(self, columns: Tensor, patches: Patches) -> Tensor:
        pulled = self._overlaid(columns.flatten(1), patches.sides).view(self.shape[0], -1, *columns.shape[1:])
        return pulled.mul_(self._behind(patches).inside[:, None].to(columns)).flatten(0, 1)

    def rows(self) -> tuple[Tensor, Tensor]:
        # Unfolding the positions, counted from 1, leaves 0 in the padding.
        image = self._positions[None].double() + 1
        patches = functional.unfold(image, self.weight.shape[2:], self.dilation, self.padding, self.stride)[0].long()
        columns = patches.view(self.groups, -1, patches.shape[1]).mT.repeat_interleave(
            len(self.weight) // self.groups, 0
        )
        return (columns - 1).flatten(0, 1), (self.weight.flatten(1)[:, None] * (columns > 0)).flatten(0, 1)

    @cached_property
    def _taps(self) -> Tensor:
        """(groups, a group's input channels × kernel positions, a group's output channels)."""
        return torch.unflatten(self.weight, 0, (self.groups, -1)).flatten(2).mT.contiguous()

    @cached_property
    def _positions(self) -> Tensor:
        return torch.arange(self.inputs, device=self.weight.device).view(self.shape)

    def _behind(self, patches: Patches) -> Patches:
        stride, padding = patches.corners.new_tensor([self.stride, self.padding])[..., None]
        return Patches(self.shape, self._covered(patches.sides), patches.corners * stride - padding)

    def _covered(self, sides: tuple[int, int]) -> tuple[int, int]:
        """The sides of the rectangle of the padded input that a rectangle of the output reads."""
        return (sides[0] - 1) * self.stride[0] + self.span[0], (sides[1] - 1) * self.stride[1] + self.span[1]

    def _overlaid(self, columns: Tensor, sides: tuple[int, int]) -> Tensor:
        """Mᵀ·c for columns on a rectangle of the output, as (channels, height, width, k) on the one that it covers."""
        (height, width), (down, right), count = sides, self.stride, columns.shape[1]
        parts = self._taps @ columns.reshape(self.groups, -1, height * width * count)
        parts = parts.view(self.groups, -1, *self.weight.shape[2:], height, width, count)
        if sides == (1, 1) and self.dilation == (1, 1):
            return parts.view(self.shape[0], *self.span, count)
        pulled = columns.new_zeros(*parts.shape[:2], *self._covered(sides), count)
        for row, line in enumerate(parts.unbind(2)):
            band = pulled[:, :, row * self.dilation[0] :: down][:, :, :height]
            for column, part in enumerate(line.unbind(2)):
                left = column * self.dilation[1]
                band[:, :, :, left : left + width * right : right].add_(part)
        return pulled.flatten(0, 1)

    def _cropped(self, columns: Tensor, support: Support) -> tuple[Tensor, tuple[int, int], tuple[int, int]]:
        """`columns` on the least rectangle that holds `support`; its corner; and its sides."""
        channels, height, width = self.output_shape
        if support is None:
            return columns, (0, 0), (height, width)
        channel, row, column = support // (height * width), support // width % height, support % width
        (top, bottom), (left, right) = (map(int, at.aminmax()) if len(at) else (0, 0) for at in (row, column))
        height, width = bottom - top + 1, right - left + 1
        places = (channel * height + row - top) * width + column - left
        return spread(columns, places, channels * height * width), (top, left), (height, width)


class _Pulled(torch.autograd.Function):
    """The gradient of a pull is the map itself. Autograd would copy the whole image for each position in the kernel."""

    @staticmethod
    def forward(context: Any, columns: Tensor, linear: Linear) -> Tensor:
        context.linear = linear
        return spread(*linear.pull(columns, None), linear.inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.linear(gradient.T).T, None


def picked(index: Tensor, size: int, weight: tuple[float, ...] = (1.0,)) -> Gather:
    """The map from a vector of `size` to Σₖ `weight`[k]·(its entry `index`[j, k])."""
    index = index.reshape(-1, len(weight))
    return Gather(torch.tensor(weight, dtype=torch.float64, device=index.device).expand(index.shape), index, size)


def within(values: Tensor, support: Support) -> Tensor:
    """The rows of `values` at `support`."""
    return values if support is None else values.index_select(0, support)


def spread(columns: Tensor, support: Support, size: int) -> Tensor:
    """`columns` with the zeros outside `support` written out, (size, k)."""
    if support is None or len(support) == size:
        return columns
    return columns.new_zeros(size, columns.shape[1]).index_copy_(0, support, columns)
