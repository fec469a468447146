"""Runs a module on a tensor that has no values, and notes what is done to it.

Having no values, the tensor cannot steer an `if` or be handed to NumPy: the trace holds for every input.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import sepbench
from sepbench_defenses.verifiers.graph.builder import Builder
from sepbench_defenses.verifiers.graph.nodes import Graph
from sepbench_defenses.verifiers.graph.operators import FILLS, MOVES, RULES, Ids, Unsupported, converted

FLOATS = (torch.float32, torch.float64)


class Traced(Tensor):
    """A tensor that depends on the input. Views share their `ids`, so a change in place shows in all of them."""

    ids: Tensor
    builder: Builder

    def __new__(cls, builder: Builder, ids: Tensor, dtype: torch.dtype) -> Self:
        traced: Self = Tensor._make_wrapper_subclass(
            cls, ids.shape, ids.stride(), ids.storage_offset(), dtype=dtype, device=ids.device
        )
        traced.ids, traced.builder = ids, builder
        return traced

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        builder = next(leaf.builder for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Traced))
        try:
            return _follow(builder, func, args, kwargs)
        except Unsupported as use:
            raise builder.refuse(
                f"unsupported operator: {func.overloadpacket.__name__.strip('_')} {use}".strip()
            ) from None

    def _leave(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.builder.refuse("the model reads its tensors' values in Python or NumPy")

    numpy = tolist = item = data_ptr = untyped_storage = __array__ = __dlpack__ = __bool__ = _leave

    data = property(lambda self: self.detach(), _leave)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Traced{tuple(self.shape)}"


def _follow(builder: Builder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, overload, first = func.overloadpacket.__name__, func._overloadname, args[0]
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    traced = [tensor for tensor in tensors if isinstance(tensor, Traced)]
    if func.namespace != "aten" or "out" in kwargs:
        raise Unsupported
    if name == "_local_scalar_dense":
        traced[0]._leave()
    if any(type(tensor) not in (Tensor, nn.Parameter, Traced) for tensor in tensors):
        raise Unsupported("with a subclass of tensor")

    def wrapped(ids: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda each: Traced(builder, each, dtype), ids)

    if name in MOVES and overload != "dtype":
        if len(traced) > 1 or traced[0] is not first:
            raise Unsupported("at positions that depend on the input")
        return wrapped(func(first.ids, *args[1:], **kwargs), first.dtype)
    if name in FILLS:
        values = func(torch.zeros_like(first.ids, dtype=first.dtype), *args[1:], **kwargs)
        values = values.fill_(torch.nan) if "empty" in name and values.dtype in FLOATS else values
        return wrapped(builder.constant(values), values.dtype) if values.dtype in FLOATS else values

    given, options = tree_map_only(Traced, lambda each: Ids(each.ids, each.dtype), (args, kwargs))
    if name == "_to_copy":
        dtype = kwargs.get("dtype") or first.dtype
        return wrapped(converted(builder, given[0], dtype), dtype)
    in_place = name.endswith("_")
    if in_place and not isinstance(first, Traced):
        raise Unsupported("into a tensor that the model made")
    if name == "copy_":
        first.ids.copy_(converted(builder, given[1], first.dtype))
        return first
    rule = RULES.get(name.removesuffix("_")) or RULES.get(f"{name}.{overload}")
    if rule is None:
        if (result := func.decompose(*args, **kwargs)) is NotImplemented:
            raise Unsupported
        return result
    result = rule(builder, *given, **options)
    if in_place:
        first.ids.copy_(result)
        return first
    # A tensor without axes does not widen one that has some.
    shaped = [tensor for tensor in tensors if tensor.ndim and tensor.is_floating_point()] or tensors
    return wrapped(result, torch.float64 if any(each.dtype == torch.float64 for each in shaped) else torch.float32)


def trace(module: nn.Module, dimension: int, device: torch.device) -> tuple[Graph, Callable[[Tensor], Tensor]]:
    """The graph of `module` on one flat input, and the final softmax that was dropped from it, or the identity."""
    with torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        builder = Builder(dimension, device)
        try:
            output = module(Traced(builder, builder.input, torch.float32))
        except Exception as error:
            cause = next(iter(str(error).splitlines()), "")[:100]
            raise builder.refuse(f"the model cannot be traced ({type(error).__name__}: {cause})") from None
        if builder.refusal:
            raise builder.refusal
        if not isinstance(output, Traced) or output.ndim != 2 or len(output) != 1:
            raise sepbench.NotApplicable("the model's scores are not computed from its input by torch")
        return builder.graph(output.ids)
