"""ONNX's operators on images. Its padding may differ between the two ends of an axis, and torch's may not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Sides = Sequence[int]


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    """Before each axis, and then after each."""

    @classmethod
    def of(
        cls,
        x: Tensor,
        kernel_shape: Sides,
        strides: Sides = (),
        dilations: Sides = (),
        pads: Sides = (),
        auto_pad: str = "NOTSET",
    ) -> "Window":
        ones = [1] * len(kernel_shape)
        strides, dilations = strides or ones, dilations or ones
        if auto_pad.startswith("SAME"):
            totals = [
                max(0, (math.ceil(side / stride) - 1) * stride + (kernel - 1) * dilation + 1 - side)
                for side, kernel, stride, dilation in zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
            ]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            pads = less + more if auto_pad == "SAME_UPPER" else more + less
        return cls(list(kernel_shape), list(strides), list(dilations), list(pads or [0] * 2 * len(ones)))

    def padded(self, x: Tensor, value: float, *, within_half: bool = False) -> tuple[Tensor, list[int]]:
        """`x` with the padding that torch cannot do itself, and the padding that it can."""
        before, after = self.pads[: len(self.kernel)], self.pads[len(self.kernel) :]
        small = all(2 * each <= kernel for each, kernel in zip(before, self.kernel, strict=True))
        if before == after and (small or not within_half):
            return x, before
        return pad(x, pads=self.pads, value=value, axes=range(2, x.ndim)), [0] * len(before)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **options: Any) -> Tensor:
    options["kernel_shape"] = weight.shape[2:]
    window = Window.of(x, **options)
    x, padding = window.padded(x, 0.0)
    return _of_rank("conv", x)(x, weight, bias, window.strides, padding, window.dilations, group)  # type: ignore[no-any-return]


def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **options: Any) -> Tensor:
    window = Window.of(x, **options)
    x, padding = window.padded(x, torch.finfo(x.dtype).min, within_half=True)
    return _of_rank("max_pool", x)(x, window.kernel, window.strides, padding, window.dilations, bool(ceil_mode))  # type: ignore[no-any-return]


def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> Tensor:
    window = Window.of(x, **options)

    def pooled(image: Tensor) -> Tensor:
        image, padding = window.padded(image, 0.0, within_half=True)
        return _of_rank("avg_pool", x)(image, window.kernel, window.strides, padding, bool(ceil_mode))  # type: ignore[no-any-return]

    if count_include_pad or not any(window.pads):
        return pooled(x)
    return pooled(x) * (1 / pooled(torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)))


def pad(x: Tensor, *, pads: Sides, value: Any = 0.0, axes: Sides | None = None, mode: str = "constant") -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    ends = {axis: (pads[place], pads[place + len(axes)]) for place, axis in enumerate(axes)}
    first = 0 if mode == "constant" else 2
    amounts = [amount for axis in reversed(range(first, x.ndim)) for amount in ends.get(axis, (0, 0))]
    if mode == "constant":
        return functional.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    return functional.pad(x, amounts, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def resize(
    x: Tensor,
    *,
    scales: Sequence[float] = (),
    sizes: Sides = (),
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    **_: Any,
) -> Tensor:
    """Only the conventions that torch has too. The check against onnxruntime turns away the others."""
    sides = list(sizes or [int(side * scale) for side, scale in zip(x.shape, scales, strict=True)])[2:]
    if mode == "nearest":
        exact = coordinate_transformation_mode != "asymmetric"
        return functional.interpolate(x, sides, mode="nearest-exact" if exact else "nearest")  # type: ignore[no-any-return,unused-ignore]
    corners = coordinate_transformation_mode == "align_corners"
    return functional.interpolate(x, sides, mode=f"bi{mode}", align_corners=corners, antialias=bool(antialias))  # type: ignore[no-any-return,unused-ignore]


def _of_rank(name: str, x: Tensor) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")
