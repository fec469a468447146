"""ONNX's operators in torch. Attributes are keyword arguments, so one that is not understood is an error."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sepbench.adapters.readers.onnx import windows

Axes = Sequence[int] | None

DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
}


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    b = b if alpha == 1 else alpha * b
    return a @ b if c is None else torch.addmm(c if beta == 1 else beta * c, a, b)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def softmax(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).view_as(x)

    return softmax


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduction(x: Tensor, *, axes: Axes = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if noop_with_empty_axes and not axes:
            return x
        return function(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims))

    return reduction


def _reshape(
    x: Tensor, *, shape: Sequence[int], allowzero: int = 0, saved_batch: int | None = None, batch: int = 0
) -> Tensor:
    """A graph saved for one size of batch has that size written into its shapes, and is given the present one."""
    sides = [x.shape[axis] if side == 0 and not allowzero else side for axis, side in enumerate(shape)]
    if sides and sides[0] == saved_batch and x.shape[:1] == (batch,):
        sides[0] = batch
    return x.reshape(sides)


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, *, axes: Sequence[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return reduce(Tensor.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Axes = None, steps: Axes = None) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        places = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, places.start, len(places))
        else:
            x = x.index_select(axis, torch.tensor(places, dtype=torch.int64, device=x.device))
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.flatten() % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _split(x: Tensor, *, parts: int, axis: int = 0, split: Axes = None, num_outputs: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.split(list(split) if split else math.ceil(x.shape[axis] / parts), axis))


def _constant(**value: Any) -> Tensor:
    (only,) = value.values()
    return torch.as_tensor(only)


def _filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape.tolist()) if value is None else value.to(shape.device).reshape(()).repeat(shape.tolist())


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": partial(torch.linalg.vector_norm, ord=1),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
}
_ALIKE = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh Where"

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _ALIKE.split()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    # Arithmetic
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "Einsum": lambda *factors, equation: torch.einsum(equation, *factors),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    # Activations
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Mish": functional.mish,
    "PRelu": lambda x, slope: slope * x + (1 - slope) * x.relu(),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Softmax": _softmax(torch.softmax),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    # Normalisation
    "BatchNormalization": _batch_norm,
    "Dropout": lambda x, *_, **__: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(x, size, alpha, beta, bias),
    # Images
    "AveragePool": windows.average_pool,
    "Conv": windows.convolve,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: windows.max_pool(x, kernel_shape=x.shape[2:]),
    "MaxPool": windows.max_pool,
    "Pad": windows.pad,
    "Resize": windows.resize,
    # Shapes
    "Cast": lambda x, to, saturate=1: x.to(DTYPES[to]),
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Concat": lambda *pieces, axis: torch.cat(pieces, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Gather": _gather,
    "Identity": lambda x: x,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}

ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", *_REDUCTIONS), ("axes",)),
    "Clip": ("min", "max"),
    "Expand": ("shape",),
    "Pad": ("pads", "value", "axes"),
    "Reshape": ("shape",),
    "Resize": ("roi", "scales", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("split",),
    "Tile": ("repeats",),
}
"""The names of an operator's inputs after the first, where those are plain numbers."""
