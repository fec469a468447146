"""Runs a module on a tensor that has no values, and notes what is done to it. The trace holds for every input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sepbench_verifiers.graph.aten import activations, arithmetic, attention, layers, normalisation, pooling, recurrent
from sepbench_verifiers.graph.aten.operands import FLOATS, NoRule, Rule, Traced
from sepbench_verifiers.graph.builder import Builder
from sepbench_verifiers.graph.graph import Graph, Unsupported
from sepbench_verifiers.operators.base import FINE_UNIT, UNIT

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FAMILIES = (activations, arithmetic, attention, layers, normalisation, pooling, recurrent)
RULES: dict[str, Rule] = {name: rule for family in FAMILIES for name, rule in family.RULES.items()}
"""By the operator's name, or its name and overload. Any other is read as torch decomposes it, or refused."""

MOVES = frozenset(
    """alias detach clone view _unsafe_view _reshape_alias permute transpose t squeeze unsqueeze slice select expand
    split split_with_sizes unsafe_split unbind flip roll repeat index _unsafe_index index_select gather diagonal unfold
    pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d _upsample_nearest_exact2d""".split()  # noqa: SIM905
)
"""Operators that only move the entries of their first argument."""

FILLS = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
)
"""Operators that read only the shape and type of their first argument."""


class Listener(TorchDispatchMode):
    """Hears each of torch's core operators while it is open."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, which takes seconds."""
        return False


class _Follower(Listener):
    """Applies the rules. A subclass could too, but torch then spends a second importing its distributed tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(issubclass(kind, Traced) for kind in types):
            return func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        builder = next(each.builder for each in tensors if isinstance(each, Traced))
        unit = builder.unit
        try:
            with self:
                return _follow(builder, func, args, kwargs or {}, tensors)
        except (NoRule, TypeError) as use:
            # A `TypeError` comes of an argument that the rule does not take.
            detail = use if isinstance(use, NoRule) else "with these arguments"
            name = func.overloadpacket.__name__.strip("_")
            raise builder.refuse(f"unsupported operator: {name} {detail}".strip()) from None
        finally:
            builder.unit = unit


def _follow(builder: Builder, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    name, overload, first = func.overloadpacket.__name__, func._overloadname, args[0]
    traced = [tensor for tensor in tensors if isinstance(tensor, Traced)]
    in_place, name = name.endswith("_") and not name.endswith("__"), name.removesuffix("_")
    if func.namespace != "aten" or "out" in kwargs:
        raise NoRule
    if name == "_local_scalar_dense":
        traced[0]._leave()
    if any(type(tensor) not in (Tensor, nn.Parameter, Traced) for tensor in tensors):
        raise NoRule("with a subclass of tensor")
    if in_place and not isinstance(first, Traced):
        raise NoRule("into a tensor that the model made")

    def wrapped(result: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda t: t if isinstance(t, Traced) else Traced(builder, t, dtype), result)

    if name in MOVES and overload not in ("dtype", "vec"):
        if len(traced) > 1 or traced[0] is not first:
            raise NoRule("at positions that depend on the input")
        return _moved(func, name, first, args[1:], kwargs) if not in_place else _turned(func, first, args[1:], kwargs)
    if name in FILLS:
        values = func(torch.zeros_like(first.ids, dtype=first.dtype), *args[1:], **kwargs)
        values = values.fill_(torch.nan) if "empty" in name and values.dtype in FLOATS else values
        return wrapped(builder.constant(values), values.dtype) if values.dtype in FLOATS else values
    if name == "isnan":
        # Nothing is proved where a node of the graph may be NaN. `trace` checks that these nodes are in it.
        builder.asked_for_nan.update(builder.owners(first.ids[builder.constants(first.ids).isnan()]).unique().tolist())
        return torch.zeros_like(first.ids, dtype=torch.bool)
    if name == "copy" and in_place:
        first.ids.copy_(arithmetic.converted(builder, args[1], first.dtype))
        return first
    rule = RULES.get(name) or RULES.get(f"{name}.{overload}")
    if rule is None:
        # Torch's own definition in terms of other operators, in C++: those in Python import SymPy.
        if not torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):
            raise NoRule
        return func._op_dk(COMPOSITE, *args, **kwargs)

    # As in torch, the type of a tensor without axes counts only if no floating-point operand has axes.
    shaped = [each for each in tensors if each.ndim and each.is_floating_point()] or tensors
    dtype = first.dtype if in_place else FLOATS[any(each.dtype == torch.float64 for each in shaped)]
    builder.unit = UNIT if dtype == torch.float32 else FINE_UNIT
    given, options = tree_map_only(Traced, _resolved, (args, kwargs))
    if any(isinstance(each, Traced) for each in tree_leaves((given, options))):
        result = wrapped(rule(builder, *given, **options), dtype)
    else:
        result = tree_map_only(Tensor, lambda t: Traced(builder, builder.constant(t), t.dtype), func(*given, **options))
    if in_place:
        first.ids.copy_(result.ids)
    return first if in_place else result


def _resolved(x: Traced) -> Tensor:
    """Its values, if it holds only constants, as `zeros_like` makes them."""
    values = x.builder.constants(x.ids)
    return x if values.isnan().any() else values.to(x.dtype)


def _moved(func: Any, name: str, x: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "upsample" in name:
        # Which entry is the nearest depends on the precision of the tensor. Ids are small, and exact in float32.
        return x.holding(func(x.ids.to(x.dtype), *args, **kwargs).double())
    # The ids may have other strides than the model's tensor, so a view that it allows may need a copy here.
    move = torch.reshape if name in ("view", "_unsafe_view") else func
    return tree_map_only(Tensor, x.holding, move(x.ids, *args, **kwargs))


def _turned(func: Any, x: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """For the operators that change a shape in place."""
    x.ids = func(x.ids.detach(), *args, **kwargs)
    with torch._C._DisableTorchDispatch():
        x.as_strided_(x.ids.shape, x.ids.stride(), x.ids.storage_offset())
    return x


def trace(module: Callable[[Tensor], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Graph:
    """The graph of `module` on a batch of one input of that `shape`. Raises `Unsupported` with the reason.

    Below autograd, torch hands over a layer such as an LSTM whole, before it picks a kernel for the device.
    """
    if dtype not in FLOATS:
        raise Unsupported(f"the model takes {dtype}, whose rounding proofs do not allow for")
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        torch._C._AutoDispatchBelowAutograd(),
    ):
        builder = Builder(shape, device)
        try:
            with _Follower():  # type: ignore[no-untyped-call]
                output = module(Traced(builder, builder.input, dtype))
        except Exception as error:
            cause = next(iter(str(error).splitlines()), "")[:100]
            raise builder.refuse(f"the model cannot be traced ({type(error).__name__}: {cause})") from None
        if builder.refusal:
            raise builder.refusal
        if not isinstance(output, Traced):
            raise Unsupported("the model's outputs are not computed from its input by torch")
        graph = Graph.ending_at(builder.node(output.ids), builder.nodes)
        if {builder.nodes[at].operator for at in builder.asked_for_nan} - {node.operator for node in graph.nodes}:
            raise Unsupported("the model may be steered by NaN in a value that it does not otherwise use")
        return graph
