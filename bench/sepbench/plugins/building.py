"""Calls plugins' factories, each under a seed of its own: task, base model, defense."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Setting, Training
from sepbench.contracts.task import Task
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import Bound, format_params

Weights = dict[str, Tensor]
"""The tensors of every module fitted for a model and for those it wraps."""


def build_task(dataset: Bound) -> Task:
    """The data, which is the same for every seed of a run. Any failure is the request's fault."""
    try:
        with global_seed(seed_of("dataset")):
            task = dataset(generator_for("dataset"))
    except (InputError, NotApplicable) as error:
        raise InputError(f"dataset {dataset.label}: {error}") from None
    except Exception as error:
        raise InputError(f"dataset {dataset.label}: {describe(error)}") from error
    if not isinstance(task, Task):
        raise InputError(f"dataset {dataset.label}: returned {type(task).__name__}, not a sepbench.Task.")
    return task


def build_model(registry: Registry, model: Bound, task: Task, weights: Weights | None = None) -> Model:
    """The base model. Modules found in `weights` are loaded; the others are trained, and added to it."""
    stored = {} if weights is None else weights
    seed = seed_of(model.plugin.name, format_params({k: v for k, v in model.values.items() if k not in model.files}))
    calls = count()

    def fit(module: nn.Module, train: Callable[[torch.Generator], object]) -> None:
        prefix = f"{seed:x}.{next(calls)}/"
        state = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
        module.to(task.train.x.device)
        if state:
            module.load_state_dict(state)
        else:
            with global_seed(seed_of(prefix)):
                train(generator_for(prefix))
            for name, value in module.state_dict().items():
                stored[prefix + name] = value.detach().cpu().contiguous().clone()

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


def build_defense(defense: Callable[[Setting], Classifier], setting: Setting) -> Classifier:
    """The defended classifier. The global generators follow `setting.generator`'s seed meanwhile."""
    with global_seed(setting.generator.initial_seed()):
        classifier = defense(setting)
    if not callable(classifier):
        raise PluginError(f"the defense returned {type(classifier).__name__}, not a classifier.")
    return classifier


@dataclass(frozen=True)
class Built:
    """A defense ready to query, with what it was built from."""

    task: Task
    setting: Setting
    classifier: Classifier


def build(
    dataset: str | Task,
    defense: str = "undefended",
    *,
    model: str | Model | None = None,
    eps: float | Sequence[float] = 0.0,
    norm: float | str = 2.0,
    oblivious: bool = False,
    seed: int = 0,
    registry: Registry | None = None,
) -> Built:
    """Build a defense from specs exactly as a run would, to query it by hand."""
    threat = Threat.of(norm, eps, oblivious=oblivious)
    registry = registry or Registry()
    task = dataset if isinstance(dataset, Task) else load_task(dataset, registry)
    if not isinstance(model, Model):
        model = build_model(registry, registry.bind("model", model or task.model), task)
    setting = Setting.of(task, model, threat, generator_for("defense", seed))
    return Built(task, setting, build_defense(registry.bind("defense", defense), setting))


def load_task(dataset: str, registry: Registry | None = None) -> Task:
    """The task that a dataset spec names."""
    return build_task((registry or Registry()).bind("dataset", dataset))
