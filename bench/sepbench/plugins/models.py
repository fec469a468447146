"""Calls a model plugin's factory, under a seed of its own."""

from torch import nn

from sepbench.contracts.errors import PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Training
from sepbench.contracts.task import Task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound, format_params
from sepbench.plugins.weights import Weights, fitter


def build_model(registry: Registry, model: Bound, task: Task, weights: Weights | None = None) -> Model:
    """The base model. Modules found in `weights` are loaded; the others are trained, and added to it."""
    stored = {} if weights is None else weights
    seed = seed_of(model.plugin.name, format_params({k: v for k, v in model.values.items() if k not in model.files}))
    fit = fitter(stored, seed, task.train.x.device)

    def wrapped(spec: str) -> Model:
        return build_model(registry, registry.bind("model", spec), task, stored)

    shape = task.shape or (task.dimension,)
    training = Training(
        task.train,
        task.validation,
        task.box,
        task.class_names,
        shape,
        generator_for(seed),
        task.own_model,
        fit,
        wrapped,
    )
    with global_seed(seed):
        source = model(training)
    if not callable(source):
        raise PluginError(f"model {model.label} returned {type(source).__name__}, not a module or a classifier.")
    if isinstance(source, nn.Module):
        source.to(task.train.x.device).eval().requires_grad_(False)
    return Model(source, task.classes)
