"""What each of torch's core operators adds to a graph.

A rule takes the builder and the operator's own arguments, and returns ids. An argument that depends on the input
arrives as `Ids`; any other tensor is a constant.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_defenses.verifiers.graph.builder import Builder
from sepbench_defenses.verifiers.graph.maps import Conv, Dense, Linear
from sepbench_defenses.verifiers.graph.nodes import Activation, Affine, MaxPool, summed


@dataclass(frozen=True)
class Ids:
    ids: Tensor
    dtype: torch.dtype


Operand: TypeAlias = Ids | Tensor | float
Rule: TypeAlias = Callable[..., Tensor | tuple[Tensor, ...]]


class Unsupported(Exception):
    """A use of a known operator that has no rule. The message completes the operator's name."""


def ids_of(graph: Builder, operand: Ids | Tensor) -> Tensor:
    return operand.ids if isinstance(operand, Ids) else graph.constant(operand)


def _constant(operand: Operand) -> Tensor:
    if isinstance(operand, Ids):
        raise Unsupported("of two tensors that both depend on the input")
    return operand.detach().double() if isinstance(operand, Tensor) else torch.tensor(operand, dtype=torch.float64)


def _sum(graph: Builder, *parts: tuple[Operand, Tensor | float], rounds: bool = True) -> Tensor:
    """Σ operand·factor, entry by entry."""
    shapes = [each.ids.shape if isinstance(each, Ids) else _constant(each).shape for part in parts for each in part]
    shape = torch.broadcast_shapes(*shapes)
    graph.reserve(math.prod(shape))
    terms = tuple(graph.scaled(each.ids.expand(shape), factor) for each, factor in parts if isinstance(each, Ids))
    fixed = [graph.flat((_constant(each) * by).expand(shape)) for each, by in parts if not isinstance(each, Ids)]
    bias = torch.stack([graph.flat(torch.zeros(shape)), *fixed])
    if rounds:
        return graph.add(summed(terms, bias.sum(0), bias.abs().sum(0), len(fixed)), shape)
    # The model adds nothing here, but our own float64 loses digits beside a huge constant.
    return graph.add(Affine(terms, bias.sum(0), 0.0, 2.0**-50 * bias.abs().sum(0)), shape)


def _multiply(graph: Builder, left: Operand, right: Operand) -> Tensor:
    left, right = (left, right) if isinstance(left, Ids) else (right, left)
    return _sum(graph, (left, _constant(right)))


def _divide(graph: Builder, left: Operand, right: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode or isinstance(right, Ids):
        raise Unsupported("with rounding" if rounding_mode else "by a tensor that depends on the input")
    return _sum(graph, (left, 1 / _constant(right)))


def _batch_norm(
    graph: Builder,
    x: Ids,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if training:
        raise Unsupported("with the statistics of the batch")
    shape = (-1, *[1] * (x.ids.ndim - 2))
    factor = (_constant(1.0 if weight is None else weight) / (_constant(variance) + eps).sqrt()).view(shape)
    shift = 0.0 if bias is None else _constant(bias).view(shape)
    # Counting the two constants also covers the roundings that go into the factor.
    result = _sum(graph, (x, factor), (_constant(mean).view(shape), -factor), (shift, 1.0), (0.0, 1.0))
    return result, _unknown(result[:0]), _unknown(result[:0])


def _mapped(graph: Builder, ids: Tensor, linear: Linear, bias: Tensor, shape: Sequence[int]) -> Tensor:
    graph.reserve(linear.outputs, linear.weight.numel())
    return graph.add(summed(((graph.node(ids), linear),), graph.flat(bias.expand(*shape))), shape)


def _weight(graph: Builder, operand: Operand) -> Tensor:
    return graph.flat(weight := _constant(operand)).view(weight.shape)


def _product(graph: Builder, bias: Operand, left: Operand, right: Operand, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta`·`bias` + `alpha`·`left` @ `right`, for matrices."""
    if isinstance(left, Ids):
        ids, weight, added = left.ids, _weight(graph, right).T.contiguous() * alpha, _constant(bias) * beta
    elif isinstance(right, Ids):
        flipped = torch.atleast_2d(_constant(bias)).T
        return _product(graph, flipped, Ids(right.ids.T, right.dtype), _constant(left).T, beta, alpha).T.contiguous()
    else:
        raise Unsupported("whose bias alone depends on the input")
    if len(ids) == 1:
        return _mapped(graph, ids, Dense(weight), added, (1, len(weight)))
    # One matrix on many rows is a convolution whose kernel is a row wide.
    rows = Conv(weight[:, None, None], (1, len(ids), ids.shape[1]))
    return _mapped(graph, ids, rows, torch.atleast_2d(added).T, (len(weight), len(ids))).T.contiguous()


def _batch_product(graph: Builder, left: Operand, right: Operand) -> Tensor:
    def parts(operand: Operand) -> list[Operand]:
        return [Ids(ids, operand.dtype) for ids in operand.ids] if isinstance(operand, Ids) else [*_constant(operand)]

    return torch.stack([_product(graph, 0.0, *pair) for pair in zip(parts(left), parts(right), strict=True)])


def _matrix_vector(graph: Builder, left: Operand, right: Operand) -> Tensor:
    column = Ids(right.ids[:, None], right.dtype) if isinstance(right, Ids) else _constant(right)[:, None]
    return _product(graph, 0.0, left, column)[:, 0]


def _convolution(
    graph: Builder,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *hints: bool,
) -> Tensor:
    kernel = _weight(graph, weight)
    if transposed or kernel.ndim > 4 or not isinstance(x, Ids) or len(x.ids) != 1:
        raise Unsupported("that is transposed, three-dimensional, or over several images")
    added = _constant(0.0 if bias is None else bias).view(-1, 1, 1)
    if kernel.ndim == 3:
        # A signal is an image one row high.
        options = ([1, stride[0]], [0, padding[0]], [1, dilation[0]], False, output_padding, groups)
        return _convolution(graph, Ids(x.ids[:, :, None], x.dtype), kernel[:, :, None], bias, *options)[:, :, 0]
    channels, height, width = x.ids.shape[1:]
    conv = Conv(kernel, (channels, height, width), _pair(stride), _pair(padding), _pair(dilation), groups)
    return _mapped(graph, x.ids, conv, added, (1, *conv.output_shape))


def _pair(values: Sequence[int]) -> tuple[int, int]:
    return values[0], values[-1]


def _windows(ids: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(..., height, width, k): the ids at the `rows` (height, a) and `columns` (width, b); −1 outside the image."""
    rows, columns = (
        at.clamp(-1, side).to(ids.device) + 1 for at, side in zip((rows, columns), ids.shape[-2:], strict=True)
    )
    framed = functional.pad(ids, (1, 1, 1, 1), value=-1)
    return framed[..., rows[:, None, :, None], columns[None, :, None, :]].flatten(-2)


def _sliding(
    ids: Tensor, out: Tensor, kernel: list[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    sides = zip(out.shape[-2:], _pair(kernel), _pair(stride or kernel), _pair(padding), _pair(dilation), strict=True)
    return _windows(
        ids, *(torch.arange(n)[:, None] * step - pad + gap * torch.arange(k) for n, k, step, pad, gap in sides)
    )


def _adaptive(ids: Tensor, size: list[int]) -> Tensor:
    taps = []
    for count, side in zip(size, ids.shape[-2:], strict=True):
        start, end = torch.arange(count) * side // count, (torch.arange(1, count + 1) * side + count - 1) // count
        at = start[:, None] + torch.arange(int((end - start).max()))
        taps.append(at.where(at < end[:, None], -1))
    return _windows(ids, *taps)


def _averaged(graph: Builder, windows: Tensor, total: Tensor | float = 1.0) -> Tensor:
    """The entries of each window with equal weights, which add up to `total`."""
    inside = (windows != -1).double()
    weight = inside * (total / inside.sum(-1))[..., None]
    filled, size = windows.where(windows != -1, windows.amax(-1, keepdim=True)), windows.shape[-1]
    return graph.add(graph.combination(filled.reshape(-1, size), weight.reshape(-1, size)), windows.shape[:-1])


def _average_pool(
    graph: Builder, x: Ids, kernel: list[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,), *rest: Any
) -> Tensor:
    total = torch.ops.aten.avg_pool2d(torch.ones_like(x.ids), kernel, stride, padding, *rest)
    return _averaged(graph, _sliding(x.ids, total, kernel, stride, padding, (1,)), total)


def _largest(graph: Builder, windows: Tensor) -> Tensor:
    windows = windows.masked_fill(graph.is_padding(windows.clamp(min=0)), -1)
    filled = windows.where(windows != -1, windows.amax(-1, keepdim=True))
    if (filled == -1).any():
        raise Unsupported("with a window of padding alone")
    if windows.shape[-1] == 2:
        return graph.ordered(*filled.unbind(-1))[0]
    graph.reserve(0, filled.numel())
    return graph.add(MaxPool(*graph.gathered(filled.reshape(-1, windows.shape[-1]))), windows.shape[:-1])


def _smallest(graph: Builder, windows: Tensor) -> Tensor:
    if windows.shape[-1] == 2:
        return graph.ordered(*windows.unbind(-1))[1]
    return _negated(graph, _largest(graph, _negated(graph, windows)))


def _negated(graph: Builder, ids: Tensor) -> Tensor:
    return _sum(graph, (Ids(ids, torch.float64), -1.0), rounds=False)


def _max_pool(
    graph: Builder,
    x: Ids,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    out = torch.max_pool2d(x.ids, kernel, [*stride], [*padding], [*dilation], ceil_mode)
    return _largest(graph, _sliding(x.ids, out, kernel, stride, padding, dilation))


def _reduction(reduce: Callable[[Builder, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The rule that applies `reduce` to the windows that some axes span."""

    def rule(
        graph: Builder, x: Ids, dim: int | list[int] | None = None, keepdim: bool = False, dtype: object = None
    ) -> Tensor:
        if dtype not in (None, x.dtype):
            raise Unsupported(f"in {dtype}")
        axes = sorted(axis % x.ids.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(x.ids.ndim)))
        result = reduce(graph, x.ids.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes)))
        return result.view([1 if at in axes else n for at, n in enumerate(x.ids.shape)]) if keepdim else result

    return rule


def _unknown(like: Tensor) -> Tensor:
    """For a result that has no node, such as the position of a maximum. Any use of it is refused."""
    return torch.full_like(like, math.nan)


def _with_positions(rule: Callable[..., Tensor]) -> Rule:
    def paired(*args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return (result := rule(*args, **options)), _unknown(result)

    return paired


def _sort(graph: Builder, x: Ids, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Tensor:
    if x.ids.shape[dim] != 2:
        raise Unsupported("of more than two numbers")
    both = graph.ordered(*x.ids.unbind(dim))
    return (both if descending else both.flip(0)).movedim(0, dim).contiguous()


def _activation(
    kind: Literal["relu", "sigmoid", "tanh"], graph: Builder, x: Ids, slope: Operand | None = None
) -> Tensor:
    slopes = None if slope is None else graph.flat(_constant(slope).expand(x.ids.shape))
    return graph.add(Activation(graph.node(x.ids), x.ids.numel(), kind, slopes), x.ids.shape)


_relu = partial(_activation, "relu")


def _extreme(sign: float, graph: Builder, left: Operand, right: Operand) -> Tensor:
    """The larger of two operands, or with a `sign` of −1 the smaller."""
    left, right = (left, right) if isinstance(left, Ids) else (right, left)
    assert isinstance(left, Ids)
    if isinstance(right, Ids):
        return graph.ordered(left.ids, right.ids)[int(sign < 0)]
    limit = right if isinstance(right, Tensor) and right.ndim else _constant(right).to(left.dtype)
    if not limit.ndim and sign * limit == -math.inf:
        return left.ids.clone()
    if not limit.ndim and sign > 0 and limit == 0:
        return _relu(graph, left)
    excess = _relu(graph, Ids(_sum(graph, (left, sign), (limit, -sign), rounds=False), left.dtype))
    return _sum(graph, (Ids(excess, left.dtype), sign), (limit, 1.0), rounds=False)


def _clamp(graph: Builder, x: Ids, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else Ids(_extreme(1, graph, x, min), x.dtype)
    return x.ids if max is None else _extreme(-1, graph, x, max)


def _softmax(finish: Callable[..., Tensor], graph: Builder, x: Ids, dim: int, half_to_float: bool) -> Tensor:
    if x.ids.shape[dim] != x.ids.numel():
        raise Unsupported("before the last layer")
    return graph.softmax(x.ids, partial(finish, dim=1))


def _log(graph: Builder, x: Ids) -> Tensor:
    node = graph.whole(x.ids)
    if node not in graph.finish or getattr(graph.finish[node], "func", None) is not torch.softmax:
        raise Unsupported
    (source,) = graph.nodes[node].sources
    scores = x.ids - graph.starts[node] + graph.starts[source]
    return graph.softmax(scores, lambda scores: scores.float().softmax(1).log())


def _padded(graph: Builder, x: Ids, pad: list[int], value: float = 0) -> Tensor:
    return torch.constant_pad_nd(x.ids, pad, float(graph.constant(torch.tensor(value, dtype=x.dtype))))


def _joined(join: Callable[..., Tensor], graph: Builder, parts: list[Ids | Tensor], dim: int = 0) -> Tensor:
    return join([ids_of(graph, part) for part in parts], dim)


def _where(graph: Builder, condition: Operand, left: Ids | Tensor, right: Ids | Tensor) -> Tensor:
    return torch.where(_constant(condition).bool(), ids_of(graph, left), ids_of(graph, right))


def converted(graph: Builder, x: Ids | Tensor, dtype: torch.dtype) -> Tensor:
    """The ids of a copy of `x` in `dtype`."""
    if dtype not in (torch.float32, torch.float64):
        raise Unsupported(f"to {dtype}")
    if not isinstance(x, Ids):
        return graph.constant(x.to(dtype))
    return _sum(graph, (x, 1.0)) if dtype.itemsize < x.dtype.itemsize else x.ids.clone()


RULES: dict[str, Rule] = {
    "add": lambda graph, left, right, alpha=1: _sum(graph, (left, 1.0), (right, alpha)),
    "sub": lambda graph, left, right, alpha=1: _sum(graph, (left, 1.0), (right, -alpha)),
    "rsub": lambda graph, left, right, alpha=1: _sum(graph, (left, -alpha), (right, 1.0)),
    "neg": lambda graph, x: _negated(graph, x.ids),
    "mul": _multiply,
    "div": _divide,
    "addmm": _product,
    "mm": lambda graph, left, right: _product(graph, 0.0, left, right),
    "bmm": _batch_product,
    "mv": _matrix_vector,
    "convolution": _convolution,
    "_convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda graph, x, weight, bias, mean, variance, momentum, eps: _batch_norm(
        graph, x, weight, bias, mean, variance, False, momentum, eps
    ),
    "cudnn_batch_norm": lambda graph, *args: (*(results := _batch_norm(graph, *args)), results[-1]),
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": lambda graph, x, size: _averaged(graph, _adaptive(x.ids, size)),
    "mean": _reduction(_averaged),
    "sum": _reduction(lambda graph, windows: _averaged(graph, windows, windows.shape[-1])),
    "max_pool2d": _max_pool,
    "max_pool2d_with_indices": _with_positions(_max_pool),
    "adaptive_max_pool2d": _with_positions(lambda graph, x, size: _largest(graph, _adaptive(x.ids, size))),
    "amax": _reduction(_largest),
    "amin": _reduction(_smallest),
    "max.dim": _with_positions(_reduction(_largest)),
    "min.dim": _with_positions(_reduction(_smallest)),
    "sort": _with_positions(_sort),
    "maximum": partial(_extreme, 1),
    "minimum": partial(_extreme, -1),
    "clamp_min": partial(_extreme, 1),
    "clamp_max": partial(_extreme, -1),
    "clamp": _clamp,
    "hardtanh": lambda graph, x, low=-1, high=1: _clamp(graph, x, low, high),
    "relu": _relu,
    "leaky_relu": lambda graph, x, slope=0.01: _relu(graph, x, slope),
    "_prelu_kernel": _relu,
    "abs": lambda graph, x: _relu(graph, x, -1.0),
    "sigmoid": partial(_activation, "sigmoid"),
    "tanh": partial(_activation, "tanh"),
    "_softmax": partial(_softmax, torch.softmax),
    "_log_softmax": partial(_softmax, torch.log_softmax),
    "log": _log,
    "constant_pad_nd": _padded,
    "cat": partial(_joined, torch.cat),
    "stack": partial(_joined, torch.stack),
    "where": _where,
}
"""By the operator's name, or its name and overload."""

MOVES = frozenset(
    """alias detach clone view _unsafe_view _reshape_alias permute transpose t squeeze unsqueeze slice select expand
    split split_with_sizes unbind flip roll repeat index index_select gather diagonal unfold pixel_shuffle
    pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    upsample_nearest1d upsample_nearest2d""".split()  # noqa: SIM905
)
"""Operators that only move the entries of their first argument."""

FILLS = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
)
"""Operators that read only the shape and type of their first argument."""
