"""Joins an affine node to the one before it, where one of the two only scales or moves entries.

A bound pays for each node that it passes, and most nodes of a transformer are transposes, biases and scalings. Each
entry of a joined map is a single product, so |M₂·M₁| = |M₂|·|M₁|, and the roundings of the two nodes simply add up.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.base import LARGEST, Operator, Range
from sepbench_verifiers.operators.maps import Blocks, Conv, Dense, Gather, Linear, Scale

Step = tuple[Operator, tuple[int, ...]]
"""A node's operator and its sources."""


def fused(steps: Sequence[Step]) -> list[Step]:
    """The same nodes in the same places. Those that were joined to all their readers are no longer read."""
    readers, result = Counter(source for _, sources in steps for source in sources), list(steps)
    for at, (_, sources) in enumerate(steps):
        for place in reversed(range(len(sources))):
            (outer, around), (inner, before) = result[at], result[sources[place]]
            if not (outer.affine and inner.affine):
                continue
            cheap = not inner.affine.relative or sum(each.fan_in for each in inner.affine.maps) <= 1
            if (readers[sources[place]] == 1 or cheap) and (joined := _joined(outer.affine, place, inner.affine)):
                result[at] = joined, (*around[:place], *before, *around[place + 1 :])
                readers.update(before if readers[sources[place]] > 1 else ())
    return result


def _joined(outer: Affine, place: int, inner: Affine) -> Affine | None:
    """`outer`, with `inner` in place of one of its inputs."""
    second, grown = outer.maps[place], 1 + outer.relative
    maps = [both for first in inner.maps if (both := _composed(second, first)) is not None]
    if len(maps) < len(inner.maps) or (len(maps) > 2 and second.fan_in > 1) or _may_overflow(inner):
        return None
    carried = second.magnitude((grown * inner.absolute + outer.relative * inner.bias.abs())[None])[0]
    # A dense map rounds less where an input is 0. That carries over only if `inner` maps 0 to exactly 0.
    plain = not (inner.relative or inner.bias.any())
    return Affine(
        (*outer.maps[:place], *maps, *outer.maps[place + 1 :]),
        outer.bias + second(inner.bias[None])[0],
        outer.relative + grown * inner.relative,
        outer.absolute + carried,
        inner.per_product or outer.per_product * plain,
    )


def _may_overflow(node: Affine) -> bool:
    """In float32, on inputs within `LARGEST`. Such a node is kept, so that its own range is checked."""
    ends = (node.bias.new_full((size,), LARGEST) for size in node.inputs)
    return bool(node.relative) and not (node.interval(*(Range(-end, end) for end in ends)).magnitude < 3e38).all()


def _composed(second: Linear, first: Linear) -> Linear | None:
    """`second` after `first`, if that is a map of a kind that costs no more."""
    if isinstance(second, Scale | Gather) and isinstance(first, Scale | Gather):
        if min(second.fan_in, first.fan_in) > 1:
            return None
        (index, weight), (columns, values) = second.rows(), first.rows()
        index, weight = columns[index].flatten(1), (weight[..., None] * values[index]).flatten(1)
        diagonal = torch.arange(first.inputs, device=index.device)[:, None]
        return Scale(weight[:, 0]) if torch.equal(index, diagonal) else Gather(weight, index, first.inputs)
    if isinstance(first, Dense) and isinstance(second, Scale | Gather) and second.fan_in == 1:
        index, weight = second.rows()
        return Dense(weight * first.weight[index[:, 0]]) if second.outputs <= first.outputs else None
    if isinstance(second, Dense) and isinstance(first, Scale | Gather) and first.inputs <= first.outputs:
        rows, columns, values = first.entries
        if len(columns.unique()) < len(columns):
            return None
        matrix = second.weight.new_zeros(second.outputs, first.inputs)
        return Dense(matrix.index_copy_(1, columns, second.weight[:, rows] * values))
    if isinstance(second, Scale) and (factors := _by_channel(second, first, 0)) is not None:
        return replace(first, weight=first.weight * factors)
    if isinstance(first, Scale) and (factors := _by_channel(first, second, 1)) is not None:
        return replace(second, weight=second.weight * factors)
    return None


def _by_channel(scale: Scale, linear: Linear, axis: int) -> Tensor | None:
    """The factors along an `axis` of the weight, if `scale` is the same at every pixel or token."""
    channels = linear.weight.shape[axis]
    if isinstance(linear, Blocks):
        table = scale.weight.view(-1, channels).T
    elif isinstance(linear, Conv) and (axis == 0 or linear.groups == 1):
        table = scale.weight.view(channels, -1)
    else:
        return None
    shape = [-1 if at == axis else 1 for at in range(linear.weight.ndim)]
    return table[:, 0].reshape(shape) if (table == table[:, :1]).all() else None
