"""Calls plugins' factories, each under a seed of its own: task, base model, defense."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from sepbench.adapters.defenses import adapt_defense
from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Task
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import Bound, Spec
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


def as_tuned(defense: Bound, chosen: str, registry: Registry) -> Bound:
    """A built-in defense with the values that were once `chosen` for it, by an objective that may have changed.

    `votes` is derived from the others, and means something else when it is given.
    """
    if not is_built_in(defense.plugin.factory):
        return defense
    spec = Spec.parse(defense.label)
    values = {key: value for key, value in Spec.parse(f"_:{chosen}").params.items() if key != "votes"}
    automatic = {key: value for key, value in values.items() if defense.values.get(key) == "auto"}
    return replace(registry.bind("defense", Spec(spec.name, spec.params | automatic)), label=defense.label)


def load_task(dataset: str, registry: Registry | None = None) -> Task:
    """The task that a dataset spec names."""
    return build_task((registry or Registry()).bind("dataset", dataset))
