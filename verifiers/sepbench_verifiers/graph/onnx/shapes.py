"""ONNX's operators that make tensors, or move their entries about."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.onnx.refusal import only

Axes: TypeAlias = Sequence[int]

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


def picked(x: Tensor, axis: int, places: Any) -> Tensor:
    """The entries of `x` at `places`, an array of any shape, which takes the place of `axis`."""
    return _gather(x, torch.as_tensor(np.asarray(places), dtype=torch.int64, device=x.device), axis=axis)


def _reshape(x: Tensor, *, shape: Axes, allowzero: int = 0, saved_batch: int | None = None, batch: int = 0) -> Tensor:
    """A graph saved for one size of batch has that size written into its shapes, and is given the present one."""
    sides = [x.shape[axis] if side == 0 and not allowzero else side for axis, side in enumerate(shape)]
    if sides and sides[0] == saved_batch and x.shape[:1] == (batch,):
        sides[0] = batch
    return x.reshape(sides)


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _unsqueeze(x: Tensor, *, axes: Axes | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return reduce(Tensor.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(x: Tensor, *, starts: Axes, ends: Axes, axes: Axes = (), steps: Axes = ()) -> Tensor:
    count = len(starts)
    for axis, start, end, step in zip(axes or range(count), starts, ends, steps or [1] * count, strict=True):
        places = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.narrow(axis, places.start, len(places)) if step == 1 else picked(x, axis, places)
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    entries = x.index_select(axis, indices.flatten() % x.shape[axis])
    return entries.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    only("batch_dims", batch_dims, 0)
    return x[indices.unbind(-1)]


def _split(x: Tensor, *, parts: int, axis: int = 0, split: Axes = (), num_outputs: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.split(list(split) or math.ceil(x.shape[axis] / (num_outputs or parts)), axis))


def _pad(x: Tensor, *, pads: Axes, value: Any = 0.0, axes: Axes = (), mode: str = "constant") -> Tensor:
    only("mode", mode, "constant", "edge", "reflect", "wrap")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    ends = {axis: (pads[place], pads[place + len(axes)]) for place, axis in enumerate(axes)}
    if mode == "constant":
        amounts = [amount for axis in reversed(range(x.ndim)) for amount in ends.get(axis, (0, 0))]
        return functional.pad(x, amounts, value=value[0] if isinstance(value, list) else value)
    for axis, (before, after) in ends.items():
        if before or after:
            kept = np.arange(max(0, -before), x.shape[axis] - max(0, -after))
            x = picked(x, axis, np.pad(kept, (max(0, before), max(0, after)), mode))  # type: ignore[call-overload]
    return x


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    only("mode", mode, "DCR", "CRD")
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` matter only to 8-bit floats, which are refused."""
    only("to", to, *DTYPES)
    return x.to(DTYPES[to])


def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    (given,) = (each for each in (value, value_float, value_floats, value_int, value_ints) if each is not None)
    return torch.as_tensor(given, dtype=None if value_ints is None else torch.int64)


def _filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape.tolist()) if value is None else value.to(shape.device).reshape(()).repeat(shape.tolist())


SHAPES: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": x.to(like.dtype),
    "Concat": lambda *pieces, axis: torch.cat(pieces, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, *, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Reshape": _reshape,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, *, axes=(): x.squeeze(axes) if axes else x.squeeze(),
    "Tile": lambda x, *, repeats: x.repeat(repeats),
    "Transpose": lambda x, *, perm=(): x.permute(perm or list(reversed(range(x.ndim)))),
    "Trilu": lambda x, *, k=0, upper=1: x.triu(k) if upper else x.tril(k),
    "Unsqueeze": _unsqueeze,
}

REDUCTIONS = ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare")
ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Squeeze", "Unsqueeze", *(f"Reduce{name}" for name in REDUCTIONS)), ("axes",)),
    "Clip": ("min", "max"),
    "Dropout": ("ratio", "training_mode"),
    "Expand": ("shape",),
    "Pad": ("pads", "value", "axes"),
    "Reshape": ("shape",),
    "Resize": ("roi", "scales", "sizes"),
    "Slice": ("starts", "ends", "axes", "steps"),
    "Split": ("split",),
    "Tile": ("repeats",),
    "Trilu": ("k",),
    "Upsample": ("scales",),
}
"""The names of an operator's inputs after the first, where those are plain numbers."""
