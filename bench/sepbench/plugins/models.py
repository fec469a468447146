"""Makes the base model: from a plugin's factory, under a seed of its own, or from what a caller has at hand."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from sepbench.adapters.models import adapt
from sepbench.adapters.readers.estimators import is_estimator
from sepbench.contracts.errors import InputError, PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import LATER, Training
from sepbench.contracts.task import Task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound, format_params, parameters
from sepbench.plugins.weights import Weights, fitter


def build_model(registry: Registry, model: Bound, task: Task, weights: Weights | None = None) -> Model:
    """The base model. Modules found in `weights` are loaded; the others are trained, and added to it."""
    stored, seed = {} if weights is None else weights, _seed(model)
    adapted: list[object] = []

    def wrapped(spec: str) -> Model:
        return build_model(registry, registry.bind("model", spec), task, stored)

    def foreign(thing: Any, **options: Any) -> Any:
        adapted.append(adapt(task, thing, **options))
        return adapted[-1]

    training = Training(
        task.train,
        task.validation,
        task.box,
        task.class_names,
        task.shape or (task.dimension,),
        generator_for(seed),
        task.own_model,
        fitter(stored, seed, task.train.x.device),
        wrapped,
        foreign,
    )
    with global_seed(seed):
        source = model(training)
        if not (callable(source) or is_estimator(source)):
            raise PluginError(f"model {model.label} returned {type(source).__name__}, not a module or a classifier.")
        if (isinstance(source, nn.Module) or not callable(source)) and not any(source is each for each in adapted):
            try:
                source = adapt(task, source, who=f"model {model.label}", native=True)
            except InputError as error:
                raise PluginError(str(error)) from error
    return Model(source, task.classes)


def given_model(model: Any, task: Task, trained_on: str | None = None) -> Model:
    """The base model that `benchmark` was given as an object or a path, after issuing its warnings."""
    return model if isinstance(model, Model) else warn(adapted_model(model, task, trained_on=trained_on))


def adapted_model(model: Any, task: Task, **options: Any) -> Model:
    """The caller's own module is left as it is. `options` are those of `adapt`."""
    if isinstance(model, os.PathLike):
        model, options = Path(model), options | {"who": Path(model).name}
    with global_seed(seed_of("given")):
        return Model(adapt(task, model, lent=not isinstance(model, Path), **options), task.classes)


def warn(model: Model) -> Model:
    """`model`, after issuing its warnings in this process."""
    for message in model.warnings:
        warnings.warn(message, stacklevel=2)
    return model


def _seed(model: Bound) -> int:
    """From the plugin's name and parameters, but for files, and for `Later` parameters at their defaults."""
    idle = {
        name
        for name, each in parameters(model.plugin).items()
        if LATER in getattr(each.annotation, "__metadata__", ()) and model.values[name] in _defaults(each.default)
    }
    values = {name: value for name, value in model.values.items() if name not in {*model.files, *idle}}
    return seed_of(model.plugin.name, format_params(values))


def _defaults(default: object) -> tuple[object, ...]:
    """A flag that can be left open is as idle when it is off."""
    return (None, False) if default is None else (default,)
