"""Gives chosen operations another backward pass, and leaves their values alone. TorchScript is no obstacle."""

from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_FLAT = {"round", "floor", "ceil", "trunc", "sign", "sgn"}
_SQUASHES = {"_softmax", "_log_softmax", "sigmoid"}
Self = TypeVar("Self", bound="_Rewiring")


class _Rewiring(TorchDispatchMode):
    """While it is active, an operation for which `slope` gives a factor multiplies the gradient by that factor.

    `used` says whether there was one.
    """

    used = False
    _waiting: tuple[Tensor, Tensor | float] | None = None

    def slope(self, name: str, given: Tensor, *rest: Any) -> Tensor | float | None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __enter__(self: Self) -> Self:
        self._stack = ExitStack()
        # A fused graph hides its operations.
        self._stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._stack.close()
        self._attach()

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self._attach()
        traced = args and isinstance(args[0], Tensor) and args[0].requires_grad
        factor = self.slope(func.overloadpacket.__name__, *args) if traced else None
        result = func(*args, **(kwargs or {}))
        if factor is not None:
            self._waiting = result, factor
        return result

    def _attach(self) -> None:
        """Autograd gives a result its node only after the operation has returned."""
        if self._waiting is not None:
            (result, factor), self._waiting = self._waiting, None
            if (node := result.grad_fn) is not None and not result._is_view():
                self.used = True
                node.register_hook(lambda _, after: None if after[0] is None else (after[0] * factor,))


class StraightThrough(_Rewiring):
    """Rounding passes the gradient on as it is (Bengio et al. 2013). `squashed` keeps what goes into each softmax."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.squashed: list[Tensor] = []

    def slope(self, name: str, given: Tensor, *rest: Any) -> float | None:
        if name in _SQUASHES:
            self.squashed.append(given)
        return 1.0 if name.removesuffix("_") in _FLAT else None


class Softened(_Rewiring):
    """A ReLU gets the slope of a softplus, `softness` times as wide as the root mean square of the layer's input.

    Robust training teaches a network to threshold its input, which leaves most units off and their gradient zero.
    This gradient also sees the units that a larger move would switch on. Units that saturate are widened
    likewise. A softness of 0 changes nothing.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.softness = softness

    def slope(self, name: str, given: Tensor, *rest: Any) -> Tensor | None:
        name = name.removesuffix("_")
        if name not in ("relu", "hardtanh", "tanh", "sigmoid") or given.ndim < 2:
            return None
        if not self.softness:
            self.used = True
            return None
        length = torch.linalg.vector_norm(given, dim=tuple(range(1, given.ndim)), keepdim=True)
        width: Tensor = (length * (self.softness / given[0].numel() ** 0.5)).clamp_(min=1e-20)
        if name == "relu":
            return (given / width).sigmoid_()
        if name == "hardtanh":
            low, high = (float(rest[at]) if at < len(rest) else usual for at, usual in enumerate((-1.0, 1.0)))
            return ((given - low) / width).sigmoid_() * ((high - given) / width).sigmoid_()
        steepness = 1.0 if name == "tanh" else 0.5
        return (1 - (given * (1 / width).clamp_(max=steepness)).tanh_().square_()) * steepness**2
