"""Reads the files that other programs save models in. A reader's library is imported only when it is needed."""

from pathlib import Path
from typing import Any

import torch

from sepbench.adapters.probe import Probe
from sepbench.adapters.readers.checkpoints import load_weights
from sepbench.adapters.readers.estimators import read_lightgbm, read_pickle, read_xgboost
from sepbench.adapters.readers.huggingface import is_pipeline, of_pipeline, read_pretrained
from sepbench.adapters.readers.onnx import read_onnx
from sepbench.adapters.readers.programs import exported, read_export, read_torch
from sepbench.contracts.errors import InputError

__all__ = ["load_weights", "read"]

_READERS = {
    ".pt2": read_export,
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), read_pickle),
    **dict.fromkeys((".json", ".ubj"), read_xgboost),
    ".txt": read_lightgbm,
}


def read(model: Any, probe: Probe) -> Any:
    """The module, estimator or function in a file or folder, under a name on the hub, or inside a library's wrapper."""
    if isinstance(model, str):
        return read_pretrained(model, probe)
    if isinstance(model, Path):
        return read(_opened(model, probe), probe)
    if isinstance(model, torch.export.ExportedProgram):
        return exported(model, probe.who, probe.rows.x.device)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return read(model.module, probe)
    if isinstance(model, torch.nn.Module) and hasattr(model, "_orig_mod"):  # What torch.compile returns.
        return read(model._orig_mod, probe)
    return of_pipeline(model, probe) if is_pipeline(model) else model


def _opened(path: Path, probe: Probe) -> Any:
    """Torch's own files have many suffixes, so they are what is left."""
    if not path.exists():
        raise InputError(f"there is no file {str(path)!r}.")
    if path.is_dir():
        return read_pretrained(str(path.absolute()), probe)
    if path.suffix.lower() == ".onnx":
        return read_onnx(path, probe)
    held = _READERS.get(path.suffix.lower(), read_torch)(path)
    if isinstance(held, str | Path):
        raise InputError(f"{path.name} holds text, not a model.")
    return held
