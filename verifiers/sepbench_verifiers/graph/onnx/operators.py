"""ONNX's operators in torch. Inputs are positional, and attributes keyword-only: one that is not listed is refused."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.onnx.recurrent import RECURRENT
from sepbench_verifiers.graph.onnx.refusal import only
from sepbench_verifiers.graph.onnx.resize import resize
from sepbench_verifiers.graph.onnx.shapes import SHAPES, Axes
from sepbench_verifiers.graph.onnx.windows import WINDOWS


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    """Where `broadcast` is 0, as old opsets allow, the shapes are equal already."""
    a, b = a.T if transA else a, b.T if transB else b
    b = b if alpha == 1 else alpha * b
    return a @ b if c is None else torch.addmm(c if beta == 1 else beta * c, a, b)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _clip(x: Tensor, *, min: Any = None, max: Any = None) -> Tensor:
    low, high = (end[0] if isinstance(end, list) else end for end in (min, max))
    return x if low is None and high is None else x.clamp(low, high)


def _prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    only("a slope for each channel before opset 7", opset < 7 and slope.numel() > 1, False)
    return functional.prelu(x.reshape(1, -1), slope.expand(x.shape).reshape(-1)).view(x.shape)


def _widened(x: Tensor) -> Tensor:
    """Sums of exponentials are lost in half precision."""
    return x.float() if x.dtype == torch.float16 else x


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def softmax(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(_widened(x), -1 if axis is None else axis).to(x.dtype)
        return function(_widened(x).flatten(1 if axis is None else axis), -1).view_as(x).to(x.dtype)

    return softmax


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *cache: Tensor | None,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    """`qk_matmul_output_mode` matters only to the fourth output, which is refused."""
    only("softcap", softcap, 0)
    only("a cache of keys", any(each is not None for each in cache), False)
    only("is_causal beside a mask", bool(is_causal) and mask is not None, False)
    only("a mask for fewer keys", mask is not None and mask.shape[-1] != k.shape[-2], False)
    if packed := q.ndim == 3:
        heads = (q_num_heads, kv_num_heads, kv_num_heads)
        q, k, v = (each.unflatten(2, (n, -1)).transpose(1, 2) for each, n in zip((q, k, v), heads, strict=True))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(is_causal), scale=scale)
    return mixed.transpose(1, 2).flatten(2) if packed else mixed


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    opset: int,
    parts: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
) -> Tensor:
    """`momentum` matters only in training, which is refused."""
    only("training", bool(training_mode or parts > 1 or (opset < 7 and not is_test)), False)
    only("spatial", spatial, 1)
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    only("stash_type", stash_type, 1)
    scaled = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    only("stash_type", stash_type, 1)
    return functional.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, there is a scale and a bias for each group, not each channel."""
    only("stash_type", stash_type, 1)
    scale, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


def _local_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    only("an even size", size % 2 == 0, False)
    return functional.local_response_norm(x, size, alpha, beta, bias)


def _dropout(
    x: Tensor, *, opset: int, ratio: float = 0.5, training_mode: bool = False, seed: int = 0, is_test: int = 0
) -> Tensor:
    only("training", bool(ratio and (training_mode or (opset < 7 and not is_test))), False)
    return x


def reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, *, axes: Axes = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return function(x[None], dim=(0,), keepdim=False).to(x.dtype)
        return function(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims)).to(x.dtype)

    return reduced


_ALIKE = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh Where"

OPERATORS: dict[str, Callable[..., Any]] = {
    **SHAPES,
    **WINDOWS,
    **RECURRENT,
    **{name: getattr(torch, name.lower()) for name in _ALIKE.split()},
    "Resize": resize,
    "Upsample": lambda x, *, scales, mode="nearest": resize(x, opset=9, scales=scales, mode=mode),
    # Arithmetic
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Sum": lambda *terms: reduce(operator.add, terms),
    "Mean": lambda *terms: reduce(operator.add, terms) / len(terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "Einsum": lambda *factors, equation: torch.einsum(equation, *factors),
    "Attention": _attention,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "IsNaN": torch.isnan,
    # Reductions
    "ReduceL1": reduction(lambda x, **how: x.abs().sum(**how)),
    "ReduceL2": reduction(torch.linalg.vector_norm),
    "ReduceLogSumExp": reduction(lambda x, **how: _widened(x).logsumexp(**how)),
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceMin": reduction(torch.amin),
    "ReduceSum": reduction(torch.sum),
    "ReduceSumSquare": reduction(lambda x, **how: x.square().sum(**how)),
    # Activations
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": lambda x: functional.hardswish(x),
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Mish": lambda x: functional.mish(x),
    "PRelu": _prelu,
    "Selu": lambda x, *, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Softmax": _softmax(torch.softmax),
    "Softplus": functional.softplus,
    "Softsign": lambda x: functional.softsign(x),
    "Swish": lambda x, *, alpha=1.0: functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid(),
    # Normalisation
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon=1e-5: functional.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    "LayerNormalization": _layer_norm,
    "LRN": _local_norm,
    "RMSNormalization": _rms_norm,
}
