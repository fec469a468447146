"""Reads a model of any kind as an `Original`. A reader's library is imported only when it is needed."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from sepbench.adapters.borrowing import Borrowed, readied
from sepbench.adapters.original import Original, Translation
from sepbench.adapters.probe import Probe
from sepbench.adapters.readers.checkpoints import load_weights
from sepbench.adapters.readers.estimators import READERS, is_estimator, of_estimator, of_method
from sepbench.adapters.readers.huggingface import Pretrained, is_pipeline, of_pretrained, read_pretrained
from sepbench.adapters.readers.onnx import is_onnx, of_onnx, read_onnx
from sepbench.adapters.readers.programs import exported, read_export, read_torch
from sepbench.adapters.readings import Reading, as_names
from sepbench.contracts.errors import InputError

_READERS: dict[str, Callable[[Path], Any]] = {".pt2": read_export, ".onnx": read_onnx, **READERS}
"""Torch's other files have many suffixes, so they are what is left."""


def opened(model: Any, probe: Probe, weights: Path | None) -> Any:
    """The object in a file or folder, or under a name on the hub, with any `weights` loaded."""
    if isinstance(model, Path) and not model.exists():
        raise InputError(f"there is no file {str(model)!r}.")
    if isinstance(model, str) or (isinstance(model, Path) and model.is_dir()):
        return read_pretrained(model, probe)
    if isinstance(model, Path):
        path, model = model, _READERS.get(model.suffix.lower(), read_torch)(model)
        if isinstance(model, str | Path):
            raise InputError(f"{path.name} holds text, not a model.")
    model = _unwrapped(model)
    if weights is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"weights= needs a torch module, but {probe.who} returned {type(model).__name__}.")
        load_weights(model, weights)
    return model


def read(model: Any, probe: Probe, declared: Reading, *, lent: bool) -> Original:
    """A `lent` object is left as it is."""
    device = probe.rows.x.device
    if isinstance(model, torch.export.ExportedProgram):
        model, lent = exported(copy.deepcopy(model) if lent else model, probe.who, device), False
    if isinstance(model, nn.Module):
        return of_module(model, readied(model, device, lent=lent))
    if isinstance(model, Pretrained) or is_pipeline(model):
        return of_pretrained(readied(model.model, device, lent=is_pipeline(model)), model.image_processor, probe)
    if is_onnx(model):
        return of_onnx(model, probe, declared.output)
    if is_estimator(model):
        return of_estimator(model, probe)
    if is_estimator(getattr(model, "__self__", None)):
        return of_method(model, probe)
    if hasattr(model, "predict"):
        return Original(Borrowed(model.predict), ("array", "frame"))
    if not callable(model):
        raise probe.refusal(f"gave {type(model).__name__}, not a module, an estimator or a function.")
    function = Borrowed(model)
    return Original(function, ("tensor", "array", "frame"), None, (Translation(function),), classes=_names(model))


def of_module(module: nn.Module, ready: nn.Module) -> Original:
    """`ready` is `module` as it is to be run. It is its own translation."""
    weights = (*module.parameters(), *module.buffers())
    dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
    return Original(ready, dtype=dtype, translations=(Translation(ready),), classes=_names(module))


def _unwrapped(model: Any) -> Any:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = isinstance(model, nn.Module) and hasattr(model, "_orig_mod")
    return _unwrapped(model._orig_mod) if compiled else model


def _names(model: Any) -> tuple[str, ...]:
    """The names that a model gives its own scores, if it does."""
    if isinstance(by_number := getattr(getattr(model, "config", None), "id2label", None), dict):
        return Pretrained.names(by_number)
    names = (getattr(model, attribute, None) for attribute in ("class_names", "classes_", "classes"))
    return next((as_names(each) for each in names if isinstance(each, list | tuple | np.ndarray)), ())
