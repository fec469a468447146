"""Weights as training scripts save them. No code in the file is ever run."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from sepbench.adapters.probe import refusing
from sepbench.contracts.errors import InputError

State = dict[str, Tensor]
USUAL = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
"""Where a checkpoint that holds several sets of weights, an average's too, keeps those of the model itself."""
CONSTANTS = ("mean", "std", "mu", "sigma")
WRAPPERS = re.compile(r"(^|(?<=\.))(module|_orig_mod)\.")
"""What DataParallel and torch.compile put into names."""


def load_weights(module: nn.Module, path: Path) -> None:
    """Every tensor of the module must be in the file, and no other of the same model."""
    wanted = module.state_dict()
    found = {route: state for route, saved in _states(read_checkpoint(path), ()) for state in [_renamed(saved, wanted)]}
    if not found:
        raise InputError(f"{path.name} holds no weights.")
    fitting = [route for route, state in found.items() if not _misfit(state, module)]
    if not fitting:
        nearest = max(found.values(), key=lambda state: len(state.keys() & wanted.keys()))
        raise InputError(f"{path.name} does not fit this module: {_misfit(nearest, module)}.")
    usual = [route for route in fitting if all(step in USUAL for step in route)]
    if len(fitting) > 1 and not usual:
        places = ", ".join("/".join(map(str, route)) for route in fitting[:6])
        raise InputError(f"{path.name} holds several sets of weights ({places}). Save the one to score by itself.")
    state = found[(usual or fitting)[0]]
    with refusing(f"{path.name} does not fit this module."):
        module.load_state_dict(state, strict=False)


def read_checkpoint(path: Path) -> Any:
    """What `torch.save` or safetensors wrote, on the CPU."""
    with refusing(f"{path.name} is not a file of weights from torch.save or safetensors."):
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return safetensors.torch.load_file(path)
        try:
            with torch.serialization.safe_globals(_harmless()):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (named := re.search(r"GLOBAL (\S+)", str(error))):
                raise InputError(f"{path.name} is not a file of weights from torch.save or safetensors.") from None
            raise InputError(
                f"{path.name} holds a pickled {named[1]}, and loading that could run any code. Save the weights alone, "
                "with torch.save(model.state_dict(), FILE), and give them as net.py:weights=FILE."
            ) from None


def _harmless() -> list[Any]:
    """Plain data that is often saved beside the weights: the best accuracy as a NumPy number, the script's options."""
    makers = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    renamed = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]  # type: ignore[union-attr]
    kinds = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [argparse.Namespace, np.ndarray, np.dtype, *kinds, *renamed]


def _states(saved: Any, route: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], State]]:
    """Each dictionary of tensors, at whatever depth."""
    if not isinstance(saved, Mapping | list | tuple):
        return
    parts = dict(saved) if isinstance(saved, Mapping) else dict(enumerate(saved))
    if state := {name: part for name, part in parts.items() if isinstance(name, str) and isinstance(part, Tensor)}:
        yield route, state
    for step, part in parts.items():
        yield from _states(part, (*route, step))


def _renamed(saved: State, wanted: Mapping[str, Any]) -> State:
    """`saved` under the module's names. Either may have been inside a wrapper, such as a Lightning module."""
    if saved.keys() == wanted.keys():
        return saved
    own = {WRAPPERS.sub("", name): name for name in wanted}
    plain = {WRAPPERS.sub("", name): value for name, value in saved.items()}
    outer = {name[: -len(end)] for end in list(own)[:1] for name in plain if name.endswith(f".{end}")}
    inner = {name[: -len(end)] for end in list(plain)[:1] for name in own if name.endswith(f".{end}")}
    options = [plain, *({prefix + name: value for name, value in plain.items()} for prefix in sorted(inner))]
    # Of two models in one dictionary, neither is picked, unless one has a usual name.
    for prefix in sorted(outer if len(outer) == 1 else {prefix for prefix in outer if prefix[:-1] in USUAL}):
        options.append({name.removeprefix(prefix): value for name, value in plain.items()})
    best = max(options, key=lambda state: len(state.keys() & own.keys()))
    return {own.get(name, name): value for name, value in best.items()}


def _misfit(state: State, module: nn.Module) -> str:
    """Why `state` is not this module's, or nothing.

    Of tied weights, one name will do. The file may lack the buffers of a normalisation that was added later.
    """
    wanted = module.state_dict(keep_vars=True)
    given = {id(wanted[name]) for name in state if name in wanted}
    missing = [
        name
        for name, value in wanted.items()
        if id(value) not in given and not name.endswith("num_batches_tracked") and torch.is_tensor(value)
        if isinstance(value, nn.Parameter) or name.rpartition(".")[2] not in CONSTANTS
    ]
    extra = [name for name in state if name not in wanted]
    shapes = [
        f"{name} is {tuple(value.shape)} in the file and {tuple(wanted[name].shape)} in the module"
        for name, value in state.items()
        if name in wanted and not nn.parameter.is_lazy(wanted[name]) and value.shape != wanted[name].shape
    ]
    faults = [f"the file lacks {missing[:4]}"] * bool(missing) + [f"the module lacks {extra[:4]}"] * bool(extra)
    return "; ".join(faults + shapes[:1])
