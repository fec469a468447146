"""The words of a threat model as a spec writes them, as in `unit=income:500+age:5%,increase=age,target=approved`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sepbench.contracts.declarations import LISTS, WORDS, declare
from sepbench.contracts.errors import InputError
from sepbench.contracts.task import Task


def is_threat_word(name: str, text: str) -> bool:
    """Whether every dataset takes `name=text`. A `box` that names a file is a box for each point."""
    return name in WORDS or (name == "box" and text.endswith(".npz"))


def declare_words(task: Task, words: Mapping[str, str | Path]) -> Task:
    """`task` under the threat model of a spec's `words`."""
    arguments: dict[str, Any] = {}
    for name, text in words.items():
        if isinstance(text, Path):
            arguments[name] = _boxes(text, task)
        elif name == "unit":
            arguments[name] = _units(text.split("+"))
        else:
            arguments[name] = text.split("+") if name in LISTS else text
    task = declare(task, **arguments)
    if not task.test_only:  # Otherwise the model may know classes that the data lacks.
        task.rules.among(task.class_names)
    return task


def _units(items: list[str]) -> object:
    if not any(":" in item for item in items):
        return items if len(items) > 1 else items[0]
    if odd := [item for item in items if ":" not in item]:
        raise InputError(f"unit: write each as column:size, as in income:500+age:5%, got {odd[0]!r}.")
    return {name.strip(): size for name, _, size in (item.rpartition(":") for item in items)}


def _boxes(path: Path, task: Task) -> tuple[Any, Any]:
    """The arrays `low` and `high` have a row for each row of the data that the test points come from."""
    rows = np.arange(len(task.test)) if task.index is None else task.index.cpu().numpy()
    with np.load(path) as arrays:
        if not all(name in arrays and arrays[name].shape[:1] > (rows.max(),) for name in ("low", "high")):
            raise InputError(f"box: {path.name} needs the arrays low and high, with a row for each row of the data.")
        return arrays["low"][rows], arrays["high"][rows]
