"""An ONNX network with every piecewise-linear operator written in ReLUs, in the way that the format lays down.

A proof names neurons by their place, so the prover and the checker must each arrive at the same ones.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.graph.onnx import OnnxModule
from sepbench_verifiers.graph.onnx.operators import OPERATORS, reduction
from sepbench_verifiers.graph.onnx.shapes import picked
from sepbench_verifiers.graph.onnx.windows import windows_of


def _larger(a: Any, b: Any) -> Any:
    return a + (b - a).relu()


def _smaller(a: Any, b: Any) -> Any:
    return a - (a - b).relu()


def _leaky(x: Tensor, slope: Any) -> Any:
    return slope * x + (1 - slope) * x.relu()


def _clip(x: Tensor, *, min: Any = None, max: Any = None) -> Tensor:
    for end, bounded in ((min, _larger), (max, _smaller)):
        x = x if end is None else bounded(x, x.new_tensor(end) if isinstance(end, list) else end)
    return x


def _largest(x: Tensor, dim: Sequence[int], keepdim: bool, sign: int = 1) -> Tensor:
    """By pairs of neighbours. An odd last entry waits for the next round."""
    axes = sorted({axis % x.ndim for axis in dim})
    shape = [1 if axis in axes else side for axis, side in enumerate(x.shape) if keepdim or axis not in axes]
    x = x.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
    while (side := x.shape[-1]) > 1:
        best = (_larger if sign > 0 else _smaller)(x[..., : side - 1 : 2], x[..., 1::2])
        x = torch.cat([best, x[..., -1:]], -1) if side % 2 else best
    return x.reshape(shape)


def _max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **sliding: Any
) -> Tensor:
    """Each window in row-major order. Padding repeats the window's first entry."""
    windows, rank = windows_of(x, kernel_shape, **sliding), len(kernel_shape)
    places, inside = np.zeros([1] * 2 * rank, int), np.ones([1] * 2 * rank, bool)
    for axis, window in enumerate(windows):
        own = np.expand_dims(window.places(ceil_mode), [each for each in range(2 * rank) if each % rank != axis])
        places, inside = places * window.side + own, inside & (own >= 0) & (own < window.side)
    places, inside = (each.reshape(*each.shape[:rank], -1) for each in (places, inside))
    places = np.where(inside, places, np.take_along_axis(places, inside.argmax(-1)[..., None], -1))
    return _largest(picked(x.flatten(2), 2, places), [-1], keepdim=False)


_HINGED: dict[str, Callable[..., Any]] = OPERATORS | {
    "Abs": lambda x: _leaky(x, -1),
    "Clip": _clip,
    "GlobalMaxPool": lambda x: _largest(x, range(2, x.ndim), keepdim=True),
    "LeakyRelu": lambda x, *, alpha=0.01: _leaky(x, alpha),
    "Max": lambda *terms: reduce(_larger, terms),
    "MaxPool": _max_pool,
    "Min": lambda *terms: reduce(_smaller, terms),
    "PRelu": lambda x, slope, *, opset: _leaky(x, slope),
    "ReduceMax": reduction(_largest),
    "ReduceMin": reduction(partial(_largest, sign=-1)),
}


class Hinged(OnnxModule):
    rules = _HINGED
