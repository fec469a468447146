"""Reads a dataset or a defense as the release that stored a record did. `results.migration` reads the record."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sepbench.contracts.domain import BOUNDS_IMAGES
from sepbench.contracts.errors import Ambiguous, InputError
from sepbench.contracts.schema import Schema
from sepbench.contracts.task import Split, Task, digest_of
from sepbench.plugins.building import as_tuned, build_task
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound, Spec

_LAST_FORMER = 2
"""The last record format whose release read data otherwise than this one."""
_MOST_READINGS = 20


def stored_task(registry: Registry, spec: Spec, written_as: int, points: int, digest: str) -> Task:
    """The task of a record in the format `written_as`. Where that release guessed, `digest` shows what it chose.

    It is that of the first `points` test points. If no reading has it, the plain one is returned.
    """

    def fits(task: Task) -> bool:
        return digest_of(task.test.x[:points], task.test.y[:points]) == digest

    if written_as > _LAST_FORMER:
        return build_task(registry.bind("dataset", spec))
    token = BOUNDS_IMAGES.set(False)
    try:
        tasks = (_as_released(task, written_as) for task in _readings(registry, spec))
        first = next(tasks)
        return first if fits(first) else next(filter(fits, tasks), first)
    finally:
        BOUNDS_IMAGES.reset(token)


def stored_defense(defense: Bound, chosen: str, written_as: int, registry: Registry) -> Bound:
    """The defense of a record in the format `written_as`, with the values `chosen` for it and the defaults of then."""
    defense = as_tuned(defense, chosen, registry)
    if written_as <= _LAST_FORMER and defense.plugin.name == "cube" and is_built_in(defense.plugin.factory):
        return replace(defense, values=defense.values | {"seats": "own"})
    return defense


def _readings(registry: Registry, spec: Spec) -> Iterator[Task]:
    """The current reading first. Of a table, those releases kept most dates and identifiers, and guessed the label."""
    if registry.find("dataset", spec.name).name != "table":
        yield build_task(registry.bind("dataset", spec))
        return
    pending, faults = [{"keep": "*"} | spec.params], []
    tried: list[dict[str, str]] = []
    while pending and len(tried) < _MOST_READINGS:
        if (params := pending.pop(0)) in tried:
            continue
        tried.append(params)
        try:
            task = build_task(registry.bind("dataset", Spec(spec.name, params)))
        except InputError as error:
            faults.append(error)
            arguments = error.__context__.arguments if isinstance(error.__context__, Ambiguous) else ()
        else:
            yield task
            arguments = tuple(f"label={name}" for name in task.schema.names if "label" not in spec.params)
        pending += [params | dict([argument.split("=", 1)]) for argument in reversed(arguments)]
    if len(faults) == len(tried):
        raise faults[0]


def _as_released(task: Task, written_as: int) -> Task:
    """Neither release refused a split, kept numbers whole, or shuffled sorted rows. 0.1.0 shuffled all given rows."""
    if task.test_split == "given" and task.index is not None and task.split_seed is not None:
        order = task.index.argsort()
        if written_as == 1:
            order = order[torch.from_numpy(np.random.default_rng(task.split_seed).permutation(len(order)))]
        task = replace(task, test=task.test[order], index=task.index[order])
    schema = replace(task.schema, whole=())
    task = replace(task, test_split="defined", framing="own", schema=schema, own=None, class_orders={})
    return _as_first_released(task) if written_as == 1 else task


def _as_first_released(task: Task) -> Task:
    """0.1.0 left channels where they were, and gave every model the scaled features."""
    if task.schema.channels_last and (shape := task.shape):
        train, validation, test = (
            Split(split.x.unflatten(1, shape).movedim(1, -1).flatten(1), split.y)
            for split in (task.train, task.validation, task.test)
        )
        splits: dict[str, Any] = {"train": train, "validation": validation, "test": test, "unlabeled": train.x}
        task = replace(task, **splits, rows=None, shape=(*shape[1:], shape[0]))
    return replace(task, schema=Schema())
