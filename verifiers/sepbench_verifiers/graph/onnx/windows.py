"""ONNX's convolutions and pools. Its padding may differ between the two ends of an axis, and torch's may not."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.onnx.refusal import only
from sepbench_verifiers.graph.onnx.shapes import Axes, picked


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis."""

    side: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    def places(self, ceil_mode: int) -> NDArray[np.int64]:
        """(windows, kernel): the entries of each window. One that starts in the padding at the end does not count."""
        steps = (self.side + self.before + self.after - (self.kernel - 1) * self.dilation - 1) / self.stride
        starts = np.arange((math.ceil if ceil_mode else math.floor)(steps) + 1) * self.stride - self.before
        if ceil_mode and starts[-1] >= self.side:
            starts = starts[:-1]
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    @property
    def is_plain(self) -> bool:
        """Whether torch's own pools can slide so."""
        return self.before == self.after and 2 * self.before <= self.kernel and self.dilation == 1


def along(x: Tensor, axis: int, matrix: NDArray[Any]) -> Tensor:
    """`matrix` (new side, old side) applied along `axis`."""
    return (x.movedim(axis, -1) @ torch.as_tensor(matrix.T, dtype=x.dtype, device=x.device)).movedim(-1, axis)


def windows_of(
    x: Tensor, kernel: Axes, strides: Axes = (), dilations: Axes = (), pads: Axes = (), auto_pad: str = "NOTSET"
) -> list[Window]:
    only("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank, windows = len(kernel), []
    ones, pads = [1] * rank, pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    axes = zip(x.shape[2:], kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:], strict=True)
    for side, size, stride, dilation, before, after in axes:
        if auto_pad.startswith("SAME"):
            total = max(0, (math.ceil(side / stride) - 1) * stride + (size - 1) * dilation + 1 - side)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        windows.append(Window(side, size, stride, dilation, before, after))
    return windows


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Axes = (),
    strides: Axes = (),
    dilations: Axes = (),
    pads: Axes = (),
    auto_pad: str = "NOTSET",
) -> Any:
    only("kernel_shape", list(kernel_shape), [], list(weight.shape[2:]))
    windows = windows_of(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = [each.before for each in windows]
    if any(each.before != each.after for each in windows):
        x = functional.pad(x, [amount for each in reversed(windows) for amount in (each.before, each.after)])
        padding = [0] * len(windows)
    return _of_rank("conv", x)(x, weight, bias, strides or 1, padding, dilations or 1, group)


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Axes = (),
    strides: Axes = (),
    dilations: Axes = (),
    pads: Axes = (),
    output_padding: Axes = (),
    auto_pad: str = "NOTSET",
) -> Any:
    only("auto_pad", auto_pad, "NOTSET")
    only("kernel_shape", list(kernel_shape), [], list(weight.shape[2:]))
    rank = x.ndim - 2
    pads, extra = pads or [0] * 2 * rank, output_padding or [0] * rank
    whole = _of_rank("conv_transpose", x)(x, weight, None, strides or 1, 0, 0, group, dilations or 1)
    ends = [amount for axis in reversed(range(rank)) for amount in (-pads[axis], extra[axis] - pads[rank + axis])]
    cut = functional.pad(whole, ends)
    return cut if bias is None else cut + bias.view(-1, *[1] * rank)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Axes,
    strides: Axes = (),
    dilations: Axes = (),
    pads: Axes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Any:
    """`storage_order` matters only to the second output, which is refused."""
    windows = windows_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not ceil_mode and all(each.is_plain for each in windows):
        return _of_rank("max_pool", x)(x, kernel_shape, strides or 1, [each.before for each in windows])
    for axis, window in enumerate(windows, 2):
        places = window.places(ceil_mode)
        inside = (places >= 0) & (places < window.side)
        only("a window of padding alone", not inside.any(1).all(), False)
        # Padding repeats an entry of its own window. A huge negative number would swamp the bounds on rounding.
        first = np.take_along_axis(places, inside.argmax(1)[:, None], 1)
        x = picked(x, axis, np.where(inside, places, first)).amax(axis + 1)
    return x


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: Axes,
    strides: Axes = (),
    dilations: Axes = (),
    pads: Axes = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    windows = windows_of(x, kernel_shape, strides, dilations, pads, auto_pad)
    if not ceil_mode and all(each.is_plain for each in windows):
        padding = [each.before for each in windows]
        return _of_rank("avg_pool", x)(x, kernel_shape, strides or 1, padding, False, bool(count_include_pad))
    # The standard's own test and onnxruntime differ on this.
    only(
        "dilations with ceil_mode and count_include_pad",
        ceil_mode * count_include_pad * max([1, *dilations]) > 1,
        False,
    )
    for axis, window in enumerate(windows, 2):
        places = window.places(ceil_mode)
        taken = (places[:, :, None] == np.arange(window.side)).sum(1)
        counted = (places < window.side + window.after) if count_include_pad else taken
        only("a window of padding alone", not counted.any(1).all(), False)
        x = along(x, axis, taken / counted.sum(1, keepdims=True))
    return x


def _of_rank(name: str, x: Tensor) -> Any:
    only("the number of spatial axes", x.ndim - 2, 1, 2, 3)
    return getattr(functional, f"{name}{x.ndim - 2}d")


WINDOWS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.ndim)), keepdim=True),
    "MaxPool": _max_pool,
}
