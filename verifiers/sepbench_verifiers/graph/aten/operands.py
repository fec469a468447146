"""The arguments of rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import torch
from torch import Tensor

from sepbench_verifiers.graph.builder import Builder

FLOATS = (torch.float32, torch.float64)


class Traced(Tensor):
    """A tensor that depends on the input. Having no values, it cannot steer an `if` or be handed to NumPy.

    Views share their `ids`, so a change in place shows in all of them.
    """

    ids: Tensor
    builder: Builder

    def __new__(cls, builder: Builder, ids: Tensor, dtype: torch.dtype) -> Self:
        traced: Self = Tensor._make_wrapper_subclass(
            cls, ids.shape, ids.stride(), ids.storage_offset(), dtype=dtype, device=ids.device
        )
        traced.ids, traced.builder = ids, builder
        return traced

    def holding(self, ids: Tensor) -> "Traced":
        """Another tensor of the same trace and type."""
        return Traced(self.builder, ids, self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("a traced tensor is used outside its trace, or in another thread")

    def _leave(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.builder.refuse("the model reads its tensors' values in Python or NumPy")

    numpy = tolist = item = data_ptr = untyped_storage = __array__ = __dlpack__ = __bool__ = _leave

    data = property(lambda self: self.detach(), _leave)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Traced{tuple(self.shape)}"


Operand: TypeAlias = Tensor | float
Rule: TypeAlias = Callable[..., Any]


class NoRule(Exception):
    """A use of a known operator that has no rule. The message completes the operator's name."""


def ids_of(graph: Builder, operand: Tensor) -> Tensor:
    return operand.ids if isinstance(operand, Traced) else graph.constant(operand)


def constant(operand: Operand) -> Tensor:
    """In float64."""
    if isinstance(operand, Traced):
        raise NoRule("with a weight that depends on the input")
    return operand.detach().double() if isinstance(operand, Tensor) else torch.tensor(operand, dtype=torch.float64)


def stored(x: Tensor, value: Operand) -> Tensor:
    """A constant as torch rounds it to compare it with `x`, or to store it there."""
    return constant(value) if isinstance(value, Tensor) and value.ndim else constant(value).to(x.dtype).double()


def unknown(like: Tensor) -> Tensor:
    """The ids of a result that has no node, such as the position of a maximum. Any use of it is refused."""
    return torch.full(like.shape, math.nan, dtype=torch.float64, device=like.device)


def with_unknown(rule: Rule, count: int = 1) -> Rule:
    """For an operator with `count` more results, which are for its gradient or are positions."""

    def extended(*args: Any, **options: Any) -> tuple[Tensor, ...]:
        return (result := rule(*args, **options)), *[unknown(result)] * count

    return extended


def reduction(reduce: Callable[[Builder, Traced], Tensor]) -> Rule:
    """The rule for some axes, from one that reduces the last."""

    def rule(
        graph: Builder, x: Traced, dim: int | Sequence[int] | None = None, keepdim: bool = False, dtype: object = None
    ) -> Tensor:
        if dtype not in (None, x.dtype):
            raise NoRule(f"in {dtype}")
        ids = torch.atleast_1d(x.ids)
        axes = sorted(axis % ids.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(ids.ndim)))
        result = reduce(graph, x.holding(ids.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))))
        return result.reshape([1 if at in axes else n for at, n in enumerate(x.shape)]) if keepdim else result

    return rule
