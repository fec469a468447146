"""The real datasets that come with scikit-learn."""

from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch

import sepbench
from sepbench import Box, Division, Natural, Schema, Task
from sepbench_datasets.preparing import prepared

Rows: TypeAlias = Literal["test", "all"]
"""The rows that `sepbench separation` measures. Runs always score the test split."""


@sepbench.dataset("digits")
def digits(generator: torch.Generator, *, split: Rows = "test", seed: Natural = 0) -> Task:
    """1,797 handwritten digits of 8×8 pixels, in ten classes."""
    data = _load("digits")
    images = data.images[:, None] / 16
    task = Task.from_arrays(images, data.target, seed=seed, box=Box(0, 1), units="pixel values / 16, in [0, 1]")
    return _measuring(task, split)


@sepbench.dataset("breast-cancer")
def breast_cancer(generator: torch.Generator, *, split: Rows = "test", seed: Natural = 0) -> Task:
    """569 breast masses, malignant or benign, with 30 features of their cell nuclei."""
    return _table("breast_cancer", split, seed)


@sepbench.dataset("wine")
def wine(generator: torch.Generator, *, split: Rows = "test", seed: Natural = 0) -> Task:
    """178 wines of three cultivars, with 13 chemical measurements."""
    return _table("wine", split, seed)


@sepbench.dataset("iris")
def iris(generator: torch.Generator, *, split: Rows = "test", seed: Natural = 0) -> Task:
    """150 irises of three species, with four measurements."""
    return _table("iris", split, seed)


def _table(name: str, split: Rows, seed: int) -> Task:
    data = _load(name)
    division, names = Division.of(data.target, seed=seed), tuple(map(str, data.target_names))
    task = prepared(data.data, division, Schema(), data.data.shape[1:], "minmax", class_names=names)
    # The scaling is part of these datasets' definition, so a model of the user's sees the scaled values too.
    schema = Schema(captions=tuple(name.removesuffix(" (cm)") for name in map(str, data.feature_names)))
    return _measuring(replace(task, schema=schema), split)


def _measuring(task: Task, split: Rows) -> Task:
    """The split and the float32 values are part of these datasets' definition."""
    schema = Schema(captions=task.schema.captions)
    return replace(task, rows=task.rows if split == "all" else None, schema=schema, own=None, notes=())


def _load(name: str) -> Any:
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")()
