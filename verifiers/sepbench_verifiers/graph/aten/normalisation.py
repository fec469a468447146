"""Norms, variances and the layers that divide by them."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sepbench_verifiers.graph.aten.arithmetic import total
from sepbench_verifiers.graph.aten.operands import NoRule, Rule, Traced, constant, reduction, with_unknown
from sepbench_verifiers.graph.builder import Builder
from sepbench_verifiers.operators.base import gamma
from sepbench_verifiers.operators.cancellation import Cancellation


def _moments(graph: Builder, x: Traced) -> tuple[Tensor, Tensor]:
    """Along the last axis: `x` less its mean, and its variance.

    A library may take the variance by Welford's method or as E[x²] − E[x]², and may scale x and its mean apart. All
    are within a few roundings for each entry of the variance plus the squared mean (Chan et al. 1983).
    """
    count, unit = x.shape[-1], graph.unit
    share = x.ids.new_full((), 1 / count)
    mean = x.holding(graph.combination(x.ids, share, count)[..., None])
    centred = x.holding(total(graph, (x, 1.0), (mean, -1.0)))
    squares = centred**2
    assert isinstance(squares, Traced)
    steps = 12 * (count + 4)
    lost = graph.apply(Cancellation(mean.numel(), gamma(steps, unit)), mean.ids).view(mean.shape)
    weights = torch.cat([share.expand(count), share.new_ones(1)])
    return centred, x.holding(graph.combination(torch.cat([squares.ids, lost], -1), weights, steps)[..., None])


def _standardised(graph: Builder, x: Traced, groups: int, eps: float) -> Tensor:
    centred, variance = _moments(graph, x.holding(x.ids.reshape(groups, -1)))
    return (centred * (variance + eps).rsqrt()).reshape(x.shape)


def _rescaled(graph: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if isinstance(weight, Traced):
        x, weight = x * weight.reshape(shape), None
    factor, shift = (default if each is None else each.reshape(shape) for each, default in ((weight, 1.0), (bias, 0.0)))
    return total(graph, (x, factor), (shift, 1.0))


def _channels(x: Tensor) -> tuple[int, ...]:
    return -1, *[1] * (x.ndim - 2)


def _layer_norm(
    graph: Builder, x: Traced, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return _rescaled(graph, _standardised(graph, x, x.numel() // math.prod(shape), eps), weight, bias, shape)


def _group_norm(
    graph: Builder,
    x: Traced,
    weight: Tensor | None,
    bias: Tensor | None,
    count: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Tensor:
    return _rescaled(graph, _standardised(graph, x, count * groups, eps), weight, bias, _channels(x))


def _instance_norm(
    graph: Builder,
    x: Traced,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return _batch_norm(graph, x, weight, bias, mean, variance, False, momentum, eps)
    return _rescaled(graph, _standardised(graph, x, math.prod(x.shape[:2]), eps), weight, bias, _channels(x))


def _rms_norm(
    graph: Builder, x: Traced, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    power = x.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scaled = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _rescaled(graph, scaled, weight, None, shape)


def _batch_norm(
    graph: Builder,
    x: Traced,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Tensor:
    if training:
        raise NoRule("with the statistics of the batch")
    shape = _channels(x)
    factor = (constant(1.0 if weight is None else weight) / (constant(variance) + eps).sqrt()).view(shape)
    shift = 0.0 if bias is None else constant(bias).view(shape)
    return total(graph, (x, factor), (constant(mean).view(shape), -factor), (shift, 1.0), count=4)


def _variance(
    graph: Builder, x: Traced, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    def along(graph: Builder, x: Traced) -> Tensor:
        count = x.shape[-1]
        return _moments(graph, x)[1][..., 0] * (count / (count - (1 if correction is None else correction)))

    result: Tensor = reduction(along)(graph, x, dim, keepdim)
    return result


def _variance_and_mean(
    graph: Builder, x: Traced, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _variance(graph, x, dim, correction, keepdim), x.mean(dim, keepdim)


def _length(order: float, graph: Builder, x: Traced) -> Tensor:
    if order not in (1, 2, math.inf):
        raise NoRule(f"of order {order}")
    return x.square().sum(-1).sqrt() if order == 2 else x.abs().sum(-1) if order == 1 else x.abs().amax(-1)


def _norm(graph: Builder, x: Traced, order: float | None = 2, *args: object, **options: object) -> object:
    return reduction(partial(_length, 2 if order is None else order))(graph, x, *args, **options)


RULES: dict[str, Rule] = {
    "native_layer_norm": with_unknown(_layer_norm, 2),
    "native_group_norm": with_unknown(_group_norm, 2),
    "instance_norm": _instance_norm,
    "rms_norm": _rms_norm,
    "_fused_rms_norm": with_unknown(_rms_norm),
    "batch_norm": _batch_norm,
    "native_batch_norm": with_unknown(_batch_norm, 2),
    "_native_batch_norm_legit.default": with_unknown(_batch_norm, 2),
    "_native_batch_norm_legit_no_training": with_unknown(
        lambda graph, x, weight, bias, mean, variance, momentum, eps: _batch_norm(
            graph, x, weight, bias, mean, variance, False, momentum, eps
        ),
        2,
    ),
    "var.correction": _variance,
    "std.correction": lambda graph, *args, **options: _variance(graph, *args, **options).sqrt(),
    "var_mean.correction": _variance_and_mean,
    "linalg_vector_norm": _norm,
    "norm": _norm,
}
