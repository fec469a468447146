"""Pooling, and the other maxima and minima of several entries."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.aten.arithmetic import negated
from sepbench_verifiers.graph.aten.layers import pair
from sepbench_verifiers.graph.aten.operands import NoRule, Rule, Traced, reduction, with_unknown
from sepbench_verifiers.graph.builder import Builder
from sepbench_verifiers.operators.base import LARGEST
from sepbench_verifiers.operators.maxima import MaxPool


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
    sides = zip(out.shape[-2:], pair(kernel), pair(stride or kernel), pair(padding), pair(dilation), strict=True)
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


def _filled(windows: Tensor) -> Tensor:
    """With some entry of its own window in place of each −1."""
    return windows.where(windows != -1, windows.amax(-1, keepdim=True))


def _averaged(graph: Builder, windows: Tensor, total: Tensor | float = 1.0) -> Tensor:
    """The entries of each window with equal weights, which add up to `total`."""
    inside = (windows != -1).double()
    return graph.combination(_filled(windows), inside * (total / inside.sum(-1))[..., None])


def _average_pool(
    graph: Builder,
    x: Traced,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    options = (ceil_mode, count_include_pad, divisor_override)
    total = torch.ops.aten.avg_pool2d(torch.ones_like(x.ids), kernel, stride, padding, *options)
    return _averaged(graph, _sliding(x.ids, total, kernel, stride, padding, (1,)), total)


def _unmasked(graph: Builder, windows: Tensor, sign: int) -> Tensor:
    """Without the constants that lose to every computed value."""
    windows = _filled(windows.masked_fill(sign * graph.constants(windows.clamp(min=0)) <= -LARGEST, -1))
    if (windows == -1).any():
        raise NoRule("with a window of padding alone")
    return windows


def _largest(graph: Builder, windows: Tensor) -> Tensor:
    windows = _unmasked(graph, windows, 1)
    if (windows == windows[..., :1]).all():
        return windows[..., 0].clone()
    if windows.shape[-1] == 2:
        return graph.ordered(*windows.unbind(-1))[0]
    graph.reserve(0, windows.numel())
    source, positions = graph.gathered(windows.reshape(-1, windows.shape[-1]))
    return graph.add(MaxPool(graph.nodes[source].size, positions), source).view(windows.shape[:-1])


def _smallest(graph: Builder, x: Traced) -> Tensor:
    windows = _unmasked(graph, x.ids, -1)
    if windows.shape[-1] == 2:
        return graph.ordered(*windows.unbind(-1))[1]
    return negated(graph, x.holding(_largest(graph, negated(graph, x.holding(windows)))))


def _max_pool(
    graph: Builder,
    x: Traced,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    out = torch.max_pool2d(x.ids, kernel, [*stride], [*padding], [*dilation], ceil_mode)
    return _largest(graph, _sliding(x.ids, out, kernel, stride, padding, dilation))


def _sort(graph: Builder, x: Traced, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Tensor:
    if x.shape[dim] != 2:
        raise NoRule("of more than two numbers")
    both = graph.ordered(*x.ids.unbind(dim))
    return (both if descending else both.flip(0)).movedim(0, dim).contiguous()


_amax, _amin = reduction(lambda graph, x: _largest(graph, x.ids)), reduction(_smallest)

RULES: dict[str, Rule] = {
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": lambda graph, x, size: _averaged(graph, _adaptive(x.ids, size)),
    "max_pool2d": _max_pool,
    "max_pool2d_with_indices": with_unknown(_max_pool),
    "adaptive_max_pool2d": with_unknown(lambda graph, x, size: _largest(graph, _adaptive(x.ids, size))),
    "amax": _amax,
    "amin": _amin,
    "max.default": _amax,
    "min.default": _amin,
    "max.dim": with_unknown(_amax),
    "min.dim": with_unknown(_amin),
    "sort": with_unknown(_sort),
}
