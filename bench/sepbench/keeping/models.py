"""The forms in which a base model is saved. None of them can run code of its own when it is read."""

import inspect
import io
import pydoc
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from sepbench.adapters.readings import Reading
from sepbench.contracts.errors import InputError
from sepbench.contracts.model import Model
from sepbench.keeping.recipes import Given, Recipe
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound, Spec

_INERT = (".onnx", ".json", ".ubj", ".txt", ".cbm")
"""Model files that hold only data."""
_LIBRARIES = ("sklearn.", "xgboost.", "lightgbm.", "catboost.", "collections.", "numpy.dtype", "numpy.random.")
"""Whose classes a saved estimator may hold."""

Kind = Literal["spec", "file", "skops", "onnx", "absent"]


@dataclass(frozen=True)
class Form:
    """A plugin's `spec`, or a `file` that is read with `options`. A spec may name that file."""

    kind: Kind
    spec: str = ""
    file: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def read(self, folder: Path, registry: Registry, given: Any) -> Bound | Given:
        if self.kind == "absent" and given is None:
            raise InputError("its base model was left out. Give it as model=.")
        if self.kind != "absent" and given is not None:
            raise InputError("it has its base model, so leave model= out.")
        if self.kind == "spec":
            return self_contained(registry, "model", self.spec)
        if self.kind == "absent":
            return registry.bind("model", given) if isinstance(given, str) else Given(given, self.options)
        if self.kind == "skops":
            return Given(_estimator(folder / self.file), self.options)
        if not self.file.endswith(_INERT):
            raise InputError(f"{self.file} could run code, and is not read.")
        return Given(folder / self.file, self.options)


def forms(recipe: Recipe, base: Model, *, keep: bool) -> Iterator[tuple[Form, bytes]]:
    """The ways to save the base model, the most faithful first, each with its file. `save` tries them in turn."""
    model, names = recipe.model, base.adapted.class_names or recipe.task.class_names
    if isinstance(model, Bound) and not _files(recipe.registry, model):
        yield Form("spec", model.label), b""
        return
    given = model.values if isinstance(model, Bound) else model.options
    known = (*(each.name for each in fields(Reading)), "native")
    options = {name: given[name] for name in known if given.get(name) is not None}
    if not keep:
        yield Form("absent", options=options), b""
        return
    path = model.values.get("path") if isinstance(model, Bound) else model.model
    if isinstance(path, Path) and path.suffix.lower() in _INERT:
        yield Form("file", file=f"model{path.suffix.lower()}", options=options), path.read_bytes()
    if (estimator := getattr(base.source, "estimator", None)) is not None:
        import skops.io

        data, classes = skops.io.dumps(estimator), [names[label] for label in getattr(base.source, "labels", ())]
        # One that was fitted here knows its classes by number, and took the features or else the table.
        for each in (options, *({"classes": classes, "scaled": scaled} for scaled in (True, False))):
            yield Form("skops", file="model.skops", options=each), data
    if isinstance(base.source, nn.Module):
        options = {"native": True, "classes": list(names)}
        yield Form("onnx", file="model.onnx", options=options), _exported(base.source, recipe.task.test.x[[0, -1]])


def self_contained(registry: Registry, kind: Literal["dataset", "model", "defense"], spec: Spec | str) -> Bound:
    """The plugin that `spec` names, which must read no file."""
    bound = registry.bind(kind, spec)
    if files := _files(registry, bound):
        raise InputError(f"{kind} {bound.label} reads the file {files[0]}, which a saved defense cannot hold.")
    return bound


def _files(registry: Registry, bound: Bound) -> list[str]:
    inner = (name for spec in bound.wrapped for name in _files(registry, registry.bind("model", spec)))
    return [*(given for given, _ in bound.files.values()), *inner]


def _estimator(path: Path) -> Any:
    import skops.io

    types = skops.io.get_untrusted_types(file=path)
    for name in types:
        if not (name.startswith(_LIBRARIES) and inspect.isclass(pydoc.locate(name))):
            raise InputError(f"the estimator holds {name}, which is no class of its library.")
    return skops.io.load(path, trusted=types)


def _exported(module: nn.Module, x: torch.Tensor) -> bytes:
    """The module from flat features to scores, as ONNX."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    return bytes(file.getvalue())
