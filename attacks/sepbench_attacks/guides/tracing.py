"""Runs a defense as it is written, and keeps a gradient where its code would lose one.

Values never change: only the backward pass does (BPDA, Athalye et al. 2018). A flat step such as rounding passes the
gradient straight through. Where a tensor leaves torch's graph (to integers, to NumPy, to a JPEG encoder) and something
like it comes back, the two are joined. `torch.no_grad` has no effect. Tensors that look like scores are noted.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sepbench_attacks.guides.backward import StraightThrough

_DIVISIONS = {"floor_divide", "floordiv", "div", "divide"}
_REMAINDERS = {"remainder", "fmod", "mod"}
_SQUASHES = {"softmax", "log_softmax", "sigmoid", "expit", "tanh", "exp"}
_DECISIONS = {"argmax": 1, "max": 1, "topk": 1, "sort": 1, "argsort": 1, "argmin": -1, "min": -1}
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}
_EXPORTS = {"numpy", "array", "tolist"}
_ALIKE = 0.5
"""The correlation from which a tensor that enters the graph counts as a changed copy of one that left it."""


class Trace(TorchFunctionMode):
    """What happens to the inputs `x` (n, d) in one call of a defense.

    Attributes:
        squashed: scores (m, classes) as they were before a softmax or the like.
        decided: scores of which the defense took the highest.
        based: scores that the base model returned.
        exported: scores that left torch.
        tests: for each comparison with one outcome a row, (n,) by how much it holds.
        mended: whether the gradient was carried over a flat step or a gap.
    """

    def __init__(self, x: Tensor, classes: int) -> None:
        super().__init__()
        with torch.enable_grad():  # Scores are known by their gradient, also to a caller that wants none.
            self.x = (x if x.requires_grad else x.detach().requires_grad_()).clone()
        self.classes, self.mended = classes, False
        self.squashed: list[Tensor] = []
        self.decided: list[Tensor] = []
        self.based: list[Tensor] = []
        self.exported: list[Tensor] = []
        self.tests: list[Tensor] = []
        self._left: Tensor | None = None
        self._row = 0

    def run(self, function: Callable[[Tensor], Any], base: object) -> Any:
        """Call `function` on a copy of the inputs. `base` is the source of the base model."""
        with torch.enable_grad(), self._watching(base):
            given = self.x.clone()
            with StraightThrough() as steps, self:
                result = function(given)
        self.mended |= steps.used
        for scores in () if self.squashed else steps.squashed:
            self._note(self.squashed, scores)
        return result

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full = kwargs or {}, getattr(func, "__name__", "")
        if full == "_set_grad_enabled":
            return None
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.__torch_function__(func, types, args, kwargs)
        if not args or not isinstance(args[0], Tensor) or (full == "__get__" and func.__self__.__name__ != "data"):
            return func(*args, **kwargs)
        name = full.strip("_")
        in_place = full.endswith("_") and (not full.startswith("__") or full.startswith(("__i", "__set")))
        if self._left is not None and not in_place and name not in _EXPORTS:
            args = self._rejoined(args)
        if name in _COMPARISONS:
            self._note_test(_COMPARISONS[name], *args[:2])
        if not _traced(args[0]):
            return func(*args, **kwargs)
        return self._apply(func, name.removeprefix("i") if full.startswith("__i") else name, in_place, args, kwargs)

    def _apply(self, func: Any, name: str, in_place: bool, args: Any, kwargs: Any) -> Any:
        first, rest = args[0], args[1:]
        if name in _SQUASHES:
            self._note(self.squashed, first)
        elif name in _DECISIONS and not (rest and isinstance(rest[0], Tensor)):
            self._note(self.decided, _DECISIONS[name] * first)
        elif name in _DIVISIONS and not in_place and ("floor" in name or kwargs.get("rounding_mode")):
            return self._through(func(first.detach(), *rest, **kwargs), first / rest[0])
        elif name in _REMAINDERS and not in_place:
            self.mended = True  # x − x % step is a way to round.
            return func(*args, **kwargs).detach()
        result = func(first.detach(), *rest, **kwargs) if name in _EXPORTS else func(*args, **kwargs)
        lost = isinstance(result, Tensor) and not result.requires_grad and result.numel() == first.numel()
        if name in _EXPORTS or (lost and not name.endswith("_like")):
            self._left = first
            self._note(self.exported, first)
        return result

    def _through(self, value: Tensor, smooth: Tensor) -> Tensor:
        """`value`, with the gradient of `smooth`."""
        self.mended = True
        return value.detach() + (smooth - smooth.detach()).to(value).view(value.shape)

    def _rejoined(self, args: Any) -> Any:
        """The arguments, the first of them joined to the graph if it resembles what left it, or else the inputs."""
        assert self._left is not None
        value = args[0]
        if _traced(value) or not value.is_floating_point() or value.requires_grad:
            return args
        # In `x + (step(x) - x).detach()` and `x * mask`, the gradient already has its way.
        if any(isinstance(other, Tensor) and _traced(other) and other.numel() == value.numel() for other in args[1:]):
            return args
        for origin in (self._left, self.x):
            if origin.numel() == value.numel() and (slope := _slope(origin.detach(), value)):
                return (self._through(value, slope * origin.reshape(value.shape)), *args[1:])
        return args

    def _note(self, notes: list[Tensor], scores: Tensor) -> None:
        if scores.ndim > 1 and scores.shape[-1] == self.classes:
            notes.append(scores.reshape(-1, self.classes).clone())
        elif self.classes == 2 and scores.numel() == len(self.x):
            notes.append(nn.functional.pad(scores.reshape(-1, 1), (1, 0)))

    def _note_test(self, sign: int, left: Tensor, right: object = 0) -> None:
        if left.numel() == len(self.x) and (_traced(left) or _traced(right)):
            lead = sign * operator.sub(left, right)
            if lead.numel() == len(self.x):
                self.tests.append(lead.flatten())

    @contextmanager
    def _watching(self, base: object) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(base, nn.Module) and not isinstance(base, torch.jit.ScriptModule):
                stack.enter_context(base.register_forward_pre_hook(self._entering))
                stack.enter_context(base.register_forward_hook(self._leaving))
            yield

    def _entering(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Whatever reaches the base model without a gradient stands for the inputs, a few rows at a time or all."""
        given, start = args[0], self._row % len(self.x)
        self._row += len(given)
        origin = self.x[start : start + len(given)]
        return args if _traced(given) or given.shape != origin.shape else (self._through(given, origin), *args[1:])

    def _leaving(self, _: nn.Module, args: object, scores: object) -> None:
        if isinstance(scores, Tensor) and _traced(scores):
            self._note(self.based, scores)


def _traced(value: object) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None


def _slope(origin: Tensor, value: Tensor) -> float:
    """The slope of the line that best gives `value` from `origin`, or 0 if the two are not alike."""
    a, b = (each.flatten().double() for each in (origin, value.to(origin.device)))
    if torch.equal(a, b):
        return 1.0
    a, b = a - a.mean(), b - b.mean()
    together, spread = float(a @ b), float(a @ a)
    return together / spread if together**2 > _ALIKE**2 * spread * float(b @ b) else 0.0
