"""Matrix products, convolutions and resampling."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.aten.arithmetic import add
from sepbench_verifiers.graph.aten.operands import NoRule, Operand, Rule, Traced, constant
from sepbench_verifiers.graph.builder import MASKED, Builder
from sepbench_verifiers.operators.maps import Blocks, Conv, Dense, Linear
from sepbench_verifiers.operators.products import MatrixProduct


def _mapped(graph: Builder, ids: Tensor, linear: Linear, bias: Tensor, shape: Sequence[int]) -> Tensor:
    graph.reserve(linear.outputs, linear.weight.numel())
    return graph.sum([(graph.node(ids), linear)], graph.flat(bias.expand(*shape))[None]).view(*shape)


def _weight(graph: Builder, operand: Operand) -> Tensor:
    return graph.flat(weight := constant(operand)).view(weight.shape)


def _linear(graph: Builder, x: Tensor, weight: Tensor, bias: Operand | None = None) -> Tensor:
    """One matrix on every row."""
    if isinstance(weight, Traced) or isinstance(bias, Traced) or not isinstance(x, Traced) or weight.ndim != 2:
        product = x @ weight.t()
        return product if bias is None else _added(graph, bias, product, x.shape[-1])
    matrix, count = _weight(graph, weight), x.numel() // x.shape[-1]
    linear = Dense(matrix) if count == 1 else Blocks(matrix, count)
    return _mapped(graph, x.ids, linear, constant(0.0 if bias is None else bias), (*x.shape[:-1], len(matrix)))


def _batch_product(graph: Builder, left: Tensor, right: Tensor) -> Tensor:
    (count, rows, inner), columns = left.shape, right.shape[2]
    if isinstance(left, Traced) and isinstance(right, Traced):
        graph.reserve(0, count * rows * inner * columns)
        product = MatrixProduct(count, rows, inner, columns, graph.unit)
        return graph.apply(product, left.ids, right.ids).view(count, rows, columns)
    if not isinstance(left, Traced):
        return _batch_product(graph, right.mT, left.mT).mT.contiguous()
    if (right == right[:1]).all():
        return _linear(graph, left, right[0].T)
    return graph.combination(left.ids[:, :, None], constant(right).mT[:, None])


def _added(graph: Builder, bias: Operand, product: Tensor, inner: int) -> Tensor:
    """The bias may be added at any step of the product's sum, and then rounds with it."""
    return add(graph, product, bias, count=inner)


def _affine(graph: Builder, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta`·`bias` + `alpha`·`left` @ `right`."""
    plain = isinstance(left, Traced) and not isinstance(right, Traced) and not isinstance(bias, Traced)
    if plain and right.ndim == 2 and not (bias <= MASKED).any():
        return _linear(graph, left, constant(right).T * alpha, constant(bias) * beta if beta else None)
    product = left @ right if alpha == 1 else left @ right * alpha
    return _added(graph, bias if beta == 1 else bias * beta, product, left.shape[-1]) if beta else product


def _convolution(
    graph: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    kernel, added = _weight(graph, weight), constant(0.0 if bias is None else bias).view(-1, 1, 1)
    assert isinstance(x, Traced)
    if kernel.ndim > 4:
        raise NoRule("in three dimensions")
    if kernel.ndim == 3:
        # A signal is an image one row high.
        options = ([1, stride[0]], [0, padding[0]], [1, dilation[0]], transposed, [0, output_padding[0]], groups)
        return _convolution(graph, x[:, :, None], kernel[:, :, None], bias, *options)[:, :, 0]
    ids, steps, frame, gaps = x.ids, pair(stride), pair(padding), pair(dilation)
    if transposed:
        # It is a plain convolution, by the kernel turned round, of the image with zeros between its pixels.
        zero = float(graph.constant(torch.zeros(())))
        graph.reserve(ids.numel() * math.prod(steps))
        sides = [(side - 1) * step + 1 for side, step in zip(ids.shape[2:], steps, strict=True)]
        spread = ids.new_full((*ids.shape[:2], *sides), zero)
        spread[:, :, :: steps[0], :: steps[1]] = ids
        top, left = (gap * (size - 1) - pad for gap, size, pad in zip(gaps, kernel.shape[2:], frame, strict=True))
        down, right = pair(output_padding)
        ids = functional.pad(spread, (left, left + right, top, top + down), value=zero)
        kernel = torch.unflatten(kernel, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        steps, frame = (1, 1), (0, 0)
    conv = Conv(kernel, (ids.shape[1], ids.shape[2], ids.shape[3]), steps, frame, gaps, groups)
    return torch.stack([_mapped(graph, image, conv, added, conv.output_shape) for image in ids])


def pair(values: Sequence[int]) -> tuple[int, int]:
    return values[0], values[-1]


def _resampled(name: str, graph: Builder, x: Traced, size: list[int], *args: Any, **options: Any) -> Tensor:
    """An interpolation, one axis at a time. Its weights are read off from what it does to the unit vectors."""
    ids, resample = x.ids, getattr(torch.ops.aten, name).default
    for axis in range(2, x.ndim):
        side = x.shape[axis]
        graph.reserve(0, side * math.prod(size))
        shape = [side if at in (0, axis) else 1 for at in range(x.ndim)]
        units = torch.eye(side, dtype=x.dtype, device=x.device).view(shape).expand(side, 1, *x.shape[2:])
        weights = resample(units.contiguous(), size, *args, **options).movedim(axis, 1).flatten(2)[:, :, 0].T
        taps = weights.abs().topk(int(weights.count_nonzero(1).max())).indices
        # The kernel works out the weights anew, from positions that it rounds.
        ids = graph.combination(ids.movedim(axis, -1)[..., taps], weights.gather(1, taps), 16).movedim(-1, axis)
    return ids.contiguous()


RESAMPLINGS = "upsample_linear1d upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"

RULES: dict[str, Rule] = {
    "linear": _linear,
    "addmm": _affine,
    "addmv": _affine,
    "baddbmm": _affine,
    "bmm": _batch_product,
    "mm": lambda graph, left, right: _batch_product(graph, left[None], right[None])[0],
    "mv": lambda graph, left, right: (left @ right[:, None])[:, 0],
    "dot": lambda graph, left, right: (left[None] @ right)[0],
    "convolution": _convolution,
    # Its last arguments only choose among cuDNN's kernels.
    "_convolution": lambda graph, *args: _convolution(graph, *args[:9]),
    **{f"{name}.default": partial(_resampled, name) for name in RESAMPLINGS.split()},
}
