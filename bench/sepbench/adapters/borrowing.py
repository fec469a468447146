"""Runs someone's torch modules in evaluation mode, and leaves them as they were."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

DEPTH = 4
"""Of closures, attributes and containers that are searched for modules."""
BREADTH = 64


def readied(module: nn.Module, device: torch.device, *, lent: bool) -> nn.Module:
    """`module` on `device`, in evaluation mode and with frozen weights. One that is only `lent` is not changed."""
    if lent:
        try:
            module = _copied(module)
        except Exception:
            return Borrowed(module)
    with suppress(NotImplementedError):  # An exported program's mode was fixed on export.
        module.eval()
    for weight in module.parameters():
        weight.requires_grad = False
    parts = {*module.to(device).modules(), *module.parameters()}
    return module if all(each in parts for each in _held(module, DEPTH, set())) else Borrowed(module)


class Borrowed(nn.Module):
    """A function as a layer. While it runs, the modules that it uses are in evaluation mode, with frozen weights.

    They are those that it is seen to hold, and any other as it is called. Their buffers are swapped for copies, in case
    the function itself turns training on.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.call = partial(function)  # Not as a submodule, which `to` and `eval` would reach.
        self.held = list(_held(function, DEPTH, set()))
        self.copies: dict[tuple[nn.Module, str], Tensor] = {}

    def forward(self, x: Any) -> Any:
        seen: set[nn.Module] = set()
        thread = threading.get_ident()

        def called(module: nn.Module, _: object) -> None:
            if module not in seen and threading.get_ident() == thread:
                self._hold(module, seen, undo)

        with ExitStack() as undo:
            for each in self.held:
                self._hold(each, seen, undo)
            undo.enter_context(register_module_forward_pre_hook(called))
            return self.call(x)

    def _hold(self, thing: nn.Module | Tensor, seen: set[nn.Module], undo: ExitStack) -> None:
        if isinstance(thing, Tensor):
            if thing.requires_grad and thing.is_leaf:
                undo.callback(thing.requires_grad_(False).requires_grad_, True)
        elif thing not in seen:
            seen.add(thing)
            undo.callback(_set_mode, thing, thing.training)
            _set_mode(thing, False)
            for name, buffer in list(thing._buffers.items()) if getattr(thing, "track_running_stats", False) else ():
                if buffer is not None:
                    undo.callback(thing._buffers.__setitem__, name, buffer)
                    thing._buffers[name] = self.copies.setdefault((thing, name), buffer.clone())
            for part in (*thing._parameters.values(), *thing._modules.values()):
                if part is not None:
                    self._hold(part, seen, undo)


def _set_mode(module: nn.Module, training: bool) -> None:
    if module.training != training:
        module.training = training


def _copied(module: nn.Module) -> nn.Module:
    # `weight_norm` and its kin keep a computed weight, which torch refuses to copy.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():
        return copy.deepcopy(module, computed)


def _held(thing: Any, depth: int, met: set[int]) -> Iterator[nn.Module | Tensor]:
    """The modules, and the tensors with gradients, that `thing` refers to."""
    if depth < 0 or id(thing) in met or isinstance(thing, type | ModuleType | str):
        return
    met.add(id(thing))
    if isinstance(thing, nn.Module) or (isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf):
        yield thing
    for part in _referents(thing):
        yield from _held(part, depth - 1, met)


def _referents(thing: Any) -> list[Any]:
    if isinstance(thing, nn.Module):
        return [value for part in thing.modules() for name, value in vars(part).items() if name not in _TORCHS_OWN]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if inspect.ismethod(thing):
        return [thing.__self__, thing.__func__]
    if inspect.isfunction(thing):
        named = [thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__]
        with suppress(ValueError):  # A cell may be empty.
            named += [cell.cell_contents for cell in thing.__closure__ or ()]
        return [*named, *(thing.__defaults__ or ())]
    parts = thing if isinstance(thing, Mapping | list | tuple) else getattr(thing, "__dict__", ())
    return list(parts.values() if isinstance(parts, Mapping) else parts[:BREADTH])[:BREADTH]


_TORCHS_OWN = frozenset(vars(nn.Module()))
