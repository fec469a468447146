"""Calls plugins' factories, each under a seed of its own: task, base model, defense."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sepbench.adapters.defenses import adapt_defense
from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.contracts.geometry import Rejection, Threat
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Task
from sepbench.plugins.models import build_model, given_model
from sepbench.plugins.registry import Registry, default_name, describe
from sepbench.plugins.specs import Bound
from sepbench.plugins.threats import declare_words

_listeners: list[list[Task]] = []


def build_task(dataset: Bound) -> Task:
    """The data, which is the same for every seed of a run. Any failure is the request's fault."""
    try:
        with global_seed(seed_of("dataset")):
            task = dataset(generator_for("dataset"))
        if dataset.threat and isinstance(task, Task):
            task = declare_words(task, dataset.threat)
    except (InputError, NotApplicable) as error:
        raise InputError(f"dataset {dataset.label}: {error}") from None
    except Exception as error:
        raise InputError(f"dataset {dataset.label}: {describe(error)}") from error
    if not isinstance(task, Task):
        raise InputError(f"dataset {dataset.label}: returned {type(task).__name__}, not a sepbench.Task.")
    for loaded in _listeners:
        loaded.append(task)
    return task


@contextmanager
def loaded_tasks() -> Iterator[list[Task]]:
    """Collects the tasks that are built meanwhile, since a defense must not fetch its own test points."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def build_defense(defense: Callable[[Setting], Classifier], setting: Setting) -> Classifier:
    """The defended classifier. The global generators follow `setting.generator`'s seed meanwhile."""
    with global_seed(setting.generator.initial_seed()):
        try:
            classifier: Classifier = adapt_defense(defense(setting.for_defense()), setting)
        except Exception as error:
            if len(setting.train) or isinstance(error, NotApplicable):
                raise
            raise NotApplicable(f"the dataset has only test points, and no training data: {describe(error)}") from error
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
    defense: str | None = None,
    *,
    model: Any = None,
    eps: float | str | Sequence[float | str] = 0.0,
    norm: float | str = 2.0,
    oblivious: bool = False,
    rejection: Rejection = "error",
    seed: int = 0,
    registry: Registry | None = None,
) -> Built:
    """Build a defense from specs exactly as a run would, to query it by hand."""
    threat = Threat.of(norm, eps, oblivious=oblivious, rejection=rejection)
    registry = registry or Registry()
    task = dataset if isinstance(dataset, Task) else load_task(dataset, registry)
    named = model is None or isinstance(model, str)
    base = (
        build_model(registry, registry.bind("model", model or task.model), task) if named else given_model(model, task)
    )
    setting = Setting.of(task, base, threat, generator_for("defense", seed))
    return Built(task, setting, build_defense(registry.bind("defense", defense or default_name("defense")), setting))


def load_task(dataset: str, registry: Registry | None = None) -> Task:
    """The task that a dataset spec names."""
    return build_task((registry or Registry()).bind("dataset", dataset))
