"""Sums and products, entry by entry, and the steps that place constants among computed values."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sepbench_verifiers.graph.aten.operands import (
    FLOATS,
    NoRule,
    Operand,
    Rule,
    Traced,
    constant,
    ids_of,
    reduction,
    stored,
)
from sepbench_verifiers.graph.builder import MASKED, Builder
from sepbench_verifiers.operators.affine import moved
from sepbench_verifiers.operators.base import UNIT
from sepbench_verifiers.operators.products import MatrixProduct, Product


def total(graph: Builder, *parts: tuple[Operand, Operand], count: int = 0) -> Tensor:
    """Σ operand·factor, entry by entry, with `count` roundings besides its own."""
    shape = torch.broadcast_tensors(*(_shaped(each) for part in parts for each in part))[0].shape
    graph.reserve(math.prod(shape))
    terms = [graph.scaled(each.ids.expand(shape), constant(by)) for each, by in parts if isinstance(each, Traced)]
    fixed = [
        graph.flat(constant(each).expand(shape)) * graph.flat(constant(by).expand(shape))
        for each, by in parts
        if not isinstance(each, Traced)
    ]
    return graph.sum(terms, torch.stack(fixed or [graph.flat(torch.zeros(shape))]), len(fixed) + count).view(shape)


def _shaped(operand: Operand) -> Tensor:
    return torch.empty(()).expand(operand.shape if isinstance(operand, Tensor) else ())


def add(graph: Builder, left: Operand, right: Operand, alpha: float = 1, count: int = 0) -> Tensor:
    """A mask that is added stays a constant, which a softmax or a maximum can leave out."""
    left, right = (right, left) if alpha == 1 and isinstance(right, Traced) else (left, right)
    if isinstance(right, Traced) or alpha != 1 or not (masked := (fixed := constant(right)) <= MASKED).any():
        return _keeping_masks(graph, left, 1.0, right, alpha, count)
    rest = _keeping_masks(graph, left, 1.0, fixed.masked_fill(masked, 0), 1.0, count)
    return rest.where(~masked.to(rest.device), graph.constant(fixed))


def _keeping_masks(graph: Builder, x: Operand, factor: Operand, other: Operand, alpha: float, count: int) -> Tensor:
    """`x`·`factor` + `other`·`alpha`. An entry of `x` that is −∞ stays so."""
    if not isinstance(x, Traced) or not (masked := graph.constants(x.ids) == -math.inf).any():
        return total(graph, (x, factor), (other, alpha), count=count)
    if not (constant(factor) > 0).all():
        raise NoRule("that turns an infinite mask round")
    rest = x.holding(x.ids.where(~masked, graph.constant(torch.zeros(()))))
    return total(graph, (rest, factor), (other, alpha), count=count).where(~masked, x.ids)


def negated(graph: Builder, x: Traced) -> Tensor:
    source, flipped = graph.scaled(x.ids, -1.0)
    return graph.add(moved(flipped), source).view(x.shape)


def _multiply(graph: Builder, left: Operand, right: Operand) -> Tensor:
    left, right = (left, right) if isinstance(left, Traced) else (right, left)
    assert isinstance(left, Traced)
    if not isinstance(right, Traced):
        return _keeping_masks(graph, left, right, 0.0, 1.0, 0)
    a, b = torch.broadcast_tensors(left.ids, right.ids)
    if torch.equal(a, b):
        return left.expand(a.shape) ** 2
    # A factor that is repeated along some axes is bounded, and split, once: the product is an outer one.
    same = [[bool((ids == ids.narrow(axis, 0, 1)).all()) for axis in range(a.ndim)] for ids in (a, b)]
    kinds = [0 if first == second else 1 if second else 2 for first, second in zip(*same, strict=True)]
    if not any(kinds):
        return graph.apply(Product(a.numel(), graph.unit), a, b).view(a.shape)
    order = sorted(range(a.ndim), key=kinds.__getitem__)
    count, rows, columns = (math.prod(n for n, k in zip(a.shape, kinds, strict=True) if k == kind) for kind in range(3))
    first, second = (ids.permute(order).reshape(count, rows, columns) for ids in (a, b))
    result = graph.apply(MatrixProduct(count, rows, 1, columns, graph.unit), first[:, :, 0], second[:, 0])
    return result.view([a.shape[axis] for axis in order]).movedim(list(range(a.ndim)), order).contiguous()


def _divide(graph: Builder, left: Operand, right: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        raise NoRule("with rounding")
    return left * right.reciprocal() if isinstance(right, Traced) else _multiply(graph, left, 1 / constant(right))


def _summed(graph: Builder, x: Traced, mean: bool = False) -> Tensor:
    return graph.combination(x.ids, x.ids.new_full((), 1 / x.shape[-1] if mean else 1))


def _cumulative(graph: Builder, x: Traced, dim: int, dtype: object = None) -> Tensor:
    if dtype not in (None, x.dtype):
        raise NoRule(f"in {dtype}")
    ids = x.ids.movedim(dim, -1)
    graph.reserve(0, ids.numel() * ids.shape[-1])
    return graph.combination(ids[..., None, :], ids.new_ones(ids.shape[-1:] * 2).tril()).movedim(-1, dim).contiguous()


def converted(graph: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The ids of a copy of `x` in `dtype`."""
    if dtype not in FLOATS:
        raise NoRule(f"to {dtype}")
    if not isinstance(x, Traced):
        return graph.constant(x.to(dtype))
    graph.unit = UNIT
    return _multiply(graph, x, 1.0) if dtype.itemsize < x.dtype.itemsize else x.ids.clone()


def _copy(graph: Builder, x: Traced, dtype: torch.dtype | None = None, **placement: Any) -> Traced:
    if placement.get("layout") not in (None, torch.strided) or placement.get("device") not in (None, x.device):
        raise NoRule("to another device or layout")
    return Traced(graph, converted(graph, x, dtype or x.dtype), dtype or x.dtype)


def _where(graph: Builder, condition: Tensor, left: Operand, right: Operand) -> Tensor:
    if isinstance(condition, Traced):
        raise NoRule("on a condition that depends on the input")
    x = left if isinstance(left, Traced) else right
    assert isinstance(x, Traced)
    first, second = (
        each.ids if isinstance(each, Traced) else graph.constant(stored(x, each)) for each in (left, right)
    )
    return first.where(condition.bool(), second)


def _padded(graph: Builder, x: Traced, pad: list[int], value: float = 0) -> Tensor:
    return torch.constant_pad_nd(x.ids, pad, float(graph.constant(stored(x, value))))


def _joined(join: Rule, graph: Builder, parts: list[Tensor], dim: int = 0) -> Any:
    return join([ids_of(graph, part) for part in parts], dim)


def _scattered(name: str, graph: Builder, x: Tensor, source: Tensor, *place: int) -> Any:
    if source.dtype != x.dtype:
        raise NoRule("of two types")
    return getattr(torch.ops.aten, name)(ids_of(graph, x), ids_of(graph, source), *place)


def _put(graph: Builder, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    if accumulate or any(isinstance(each, Traced) for each in indices):
        raise NoRule("that accumulates, or at positions that depend on the input")
    return torch.ops.aten.index_put(ids_of(graph, x), indices, ids_of(graph, values))


RULES: dict[str, Rule] = {
    "add": add,
    "sub": lambda graph, left, right, alpha=1: _keeping_masks(graph, left, 1.0, right, -alpha, 0),
    "rsub": lambda graph, left, right, alpha=1: total(graph, (left, -alpha), (right, 1.0)),
    "neg": negated,
    "mul": _multiply,
    "div": _divide,
    "addcmul": lambda graph, x, first, second, value=1: x + value * first * second,
    "sum": reduction(_summed),
    "mean": reduction(partial(_summed, mean=True)),
    "cumsum": _cumulative,
    "_to_copy": _copy,
    "where": _where,
    "masked_fill": lambda graph, x, mask, value: _where(graph, mask, value, x),
    "fill": lambda graph, x, value: _where(graph, torch.ones_like(x.ids), value, x),
    "zero": lambda graph, x: graph.constant(torch.zeros(x.shape)),
    "constant_pad_nd": _padded,
    "cat": partial(_joined, torch.cat),
    "stack": partial(_joined, torch.stack),
    "slice_scatter": partial(_scattered, "slice_scatter"),
    "select_scatter": partial(_scattered, "select_scatter"),
    "index_put": _put,
}
