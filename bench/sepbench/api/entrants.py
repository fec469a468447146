"""Turns the arguments that the calls share into plugins and a base model, and sets the stage for their work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from sepbench.contracts.errors import InputError
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.host import progress
from sepbench.host.arithmetic import plain_arithmetic
from sepbench.plugins import declaring
from sepbench.plugins.declaring import Kind, Plugin
from sepbench.plugins.models import build_model, given_model, warn
from sepbench.plugins.registry import Registry, default_name
from sepbench.plugins.specs import Bound, bind

Factory: TypeAlias = Callable[..., Any]
Stages: TypeAlias = str | Factory | Sequence[str | Factory] | None
"""Attacks or verifiers, as specs or factories. None stands for the default, and "none" for none."""


def bound(registry: Registry, kind: Kind, given: str | Factory | None) -> Bound:
    if given is None or isinstance(given, str):
        return registry.bind(kind, default_name(kind) if given is None else given)
    declared = (plugin for plugin in reversed(declaring.declared) if plugin.factory is given and plugin.kind == kind)
    plugin = next(declared, None) or Plugin(kind, getattr(given, "__name__", kind), given)
    return bind(plugin, {}, plugin.name, Path.expanduser)


def stages(registry: Registry, kind: Kind, given: Stages) -> list[Bound]:
    from sepbench.suites.experiment import without_none

    named = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
    if kind == "attack" and not named:
        raise InputError('attacks: give at least one, or "none" for proofs alone.')
    try:
        kept = without_none(named)
    except InputError as error:
        raise InputError(f"{kind}s: {error}") from None
    return [bound(registry, kind, each) for each in kept]


def base_of(registry: Registry, model: Any, task: Task, trained_on: str | None = None) -> Model:
    from sepbench.running.plan import run_check

    if not isinstance(model, str):
        return given_model(model, task, trained_on)
    if trained_on:
        raise InputError(f"trained_on: give it in the model's spec, as in net.onnx:trained_on={trained_on}.")
    plugin = registry.bind("model", model)
    run_check(plugin, task)
    return warn(build_model(registry, plugin, task))


@contextmanager
def working(title: str) -> Iterator[None]:
    """Shows progress, and keeps to the arithmetic that certificates allow for."""
    with progress.shown(title), plain_arithmetic():
        yield
