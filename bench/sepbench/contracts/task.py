"""A classification task: its splits, its domain, and what is known about it in closed form."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import Box
from sepbench.contracts.protocols import Classifier

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
MAX_CLASSES = 1000


def digest_of(*tensors: Tensor) -> str:
    """A hash of the shapes and contents of `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.cpu().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Split:
    """Points `x` (n, d) with their labels `y` (n,) int64."""

    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device))


@dataclass(frozen=True)
class Task:
    """What a dataset plugin returns. `Task.from_arrays` builds one from raw arrays.

    Inputs are flat float32. A run scores the first points of `test`, so its order should be random.
    """

    train: Split
    validation: Split
    test: Split
    unlabeled: Tensor
    class_names: tuple[str, ...]
    box: Box | None = None
    shape: tuple[int, ...] | None = None
    """The shape of one input before flattening, (channels, height, width) for images."""
    units: str = "the data's own units"
    """What ε is measured in, as the leaderboard prints it."""
    model: str = "mlp"
    """The model to use when none is named."""
    own_model: Classifier | None = None
    """A base model that is part of the task's definition; the model `own` returns it."""
    closed_form: Callable[[float, float], float | None] | None = None
    """Maps (norm, ε) to the distribution's S(2ε), or to None where that is unknown."""
    rows: Split | None = None
    """What `sepbench separation` measures in place of `test`: all rows of a file, at their own precision."""
    facts: Mapping[str, float] = field(default_factory=dict)
    """Figures about how the data came out, kept in each record."""
    index: Tensor | None = None
    """For each test point, its row in the user's data, from 0. None stands for its place in `test`."""

    def __post_init__(self) -> None:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        for name, x in ({name: split.x for name, split in splits.items()} | {"unlabeled": self.unlabeled}).items():
            if x.ndim != 2 or x.dtype != torch.float32 or x.shape[1] != self.test.x.shape[-1]:
                raise InputError(f"{name}: inputs must be float32 of shape (n, d), got {x.dtype} {tuple(x.shape)}.")
            if not len(x):
                continue  # A file too small to split still has a separation; `require_splits` guards runs.
            low, high = (float(bound) for bound in torch.aminmax(x))
            if not math.isfinite(low - high):
                raise InputError(f"{name}: inputs hold NaN, or a value too large for float32.")
            if self.box is not None and not self.box.holds(torch.stack(torch.aminmax(x, dim=0))).all():
                raise InputError(f"{name}: inputs span [{low:g}, {high:g}], outside the declared box.")
        for name, split in splits.items():
            if split.y.dtype != torch.int64 or split.y.shape != split.x.shape[:1]:
                raise InputError(f"{name}: labels must be int64, one for each input.")
            if ((split.y < 0) | (split.y >= self.classes)).any():
                raise InputError(f"{name}: labels must lie in 0..{self.classes - 1}.")
        if len(self.train.y.unique()) < 2:
            raise InputError("labels: the training data has a single class; at least two are needed.")

    def require_splits(self) -> None:
        """Refuse a task that has too few rows to train, tune and test on."""
        for name in ("validation", "test", "unlabeled"):
            if not len(getattr(self, name)):
                raise InputError(f"too few rows: the {name} split is empty.")

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def dimension(self) -> int:
        return self.test.x.shape[1]

    @cached_property
    def digest(self) -> str:
        """A hash of the data."""
        splits = (self.train, self.validation, self.test)
        return digest_of(self.unlabeled, *(tensor for split in splits for tensor in (split.x, split.y)))

    def to(self, device: torch.device | str) -> "Task":
        """The same task with its splits on `device`."""
        if self.test.x.device == torch.device(device):
            return self
        splits = {name: getattr(self, name).to(device) for name in ("train", "validation", "test", "unlabeled")}
        return replace(self, **splits)

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike | Tensor,
        y: ArrayLike | Tensor,
        x_test: ArrayLike | Tensor | None = None,
        y_test: ArrayLike | Tensor | None = None,
        *,
        seed: int = 0,
        **details: Any,
    ) -> "Task":
        """Check, flatten and split raw arrays. `details` are further fields of `Task`.

        Labels may be numbers or text, and are numbered in sorted order. Of each class, 30% is held out for
        testing unless `x_test` is given, and 20% of the rest for validation. The training inputs double as
        the unlabeled data.
        """
        if (x_test is None) != (y_test is None):
            raise InputError("x_test and y_test: give both or neither.")
        parts = [checked_arrays(x, y)]
        if x_test is not None and y_test is not None:
            parts.append(checked_arrays(x_test, y_test, ("x_test", "y_test")))
            _check_alike(*parts)
        inputs, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        names, codes = number_labels(labels)
        rows = Split(torch.from_numpy(inputs.reshape(len(inputs), -1)), torch.from_numpy(codes))

        rng = np.random.default_rng(seed)
        given = len(parts[0][0])
        if len(parts) == 2:
            rest, test = np.arange(given), rng.permutation(np.arange(given, len(codes)))
        else:
            rest, test = _hold_out(np.arange(given), codes, TEST_SHARE, rng)
        train, validation = _hold_out(rest, codes, VALIDATION_SHARE, rng)
        single = Split(rows.x.float(), rows.y)
        splits = [single[torch.from_numpy(part)] for part in (train, validation, test)]
        fields = {"unlabeled": splits[0].x, "class_names": names, "shape": inputs.shape[1:], "rows": rows}
        return cls(*splits, **(fields | details))  # type: ignore[arg-type]


def checked_arrays(
    x: ArrayLike | Tensor, y: ArrayLike | Tensor, names: tuple[str, str] = ("x", "y")
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Finite inputs (n, ...) as float32 or float64, and labels (n,); or an `InputError` naming the fault."""
    inputs, labels = (np.asarray(a.detach().cpu() if isinstance(a, Tensor) else a) for a in (x, y))
    if inputs.dtype.kind not in "buif":
        raise InputError(f"{names[0]}: values must be real numbers, got {inputs.dtype}.")
    if inputs.ndim == 0 or inputs.size == 0:
        raise InputError(f"{names[0]}: there is no data.")
    inputs = inputs.astype(np.float32 if inputs.dtype == np.float32 else np.float64, copy=False)
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    labels = labels[:, 0] if labels.shape == (len(inputs), 1) else labels
    if labels.shape != (len(inputs),):
        raise InputError(f"{names[1]}: needs one label for each of the {len(inputs)} rows, got shape {labels.shape}.")
    bad = np.argwhere(~np.isfinite(inputs))
    if len(bad):
        value = "NaN" if np.isnan(inputs[tuple(bad[0])]) else "infinite"
        raise InputError(f"{names[0]}[{', '.join(map(str, bad[0]))}] is {value}.")
    if labels.dtype.kind == "f":
        bad = np.argwhere(~np.isfinite(labels) | (labels != labels.round()))
        if len(bad):
            raise InputError(f"{names[1]}[{bad[0, 0]}] is {labels[bad[0, 0]]}: labels must be integers or text.")
        labels = labels.astype(np.int64)
    return inputs, labels if labels.dtype.kind in "bui" else labels.astype(str)


def number_labels(labels: NDArray[Any]) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """The distinct labels in sorted order, and each label's place among them."""
    values, codes = np.unique(labels, return_inverse=True)
    if len(values) < 2:
        raise InputError(f"labels: there is a single class, {str(values[0])!r}; at least two are needed.")
    if len(values) > MAX_CLASSES:
        raise InputError(f"labels: {len(values)} classes, and the limit is {MAX_CLASSES}. Are these the labels?")
    return tuple(str(value) for value in values), codes.astype(np.int64)


def _check_alike(train: tuple[NDArray[Any], NDArray[Any]], test: tuple[NDArray[Any], NDArray[Any]]) -> None:
    if train[0].shape[1:] != test[0].shape[1:]:
        raise InputError(f"x_test: a row has shape {test[0].shape[1:]}, but a row of x has {train[0].shape[1:]}.")
    if (train[1].dtype.kind == "U") != (test[1].dtype.kind == "U"):
        raise InputError("y_test: y and y_test must both be text or both be numbers.")


def _hold_out(
    rows: NDArray[np.int64], codes: NDArray[np.int64], share: float, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Shuffled (kept, held) rows. Each class keeps at least one row, and gives one if it has two."""
    rows = rng.permutation(rows)
    held = np.zeros(len(rows), dtype=bool)
    for label in np.unique(codes[rows]):
        places = np.flatnonzero(codes[rows] == label)
        held[places[: min(len(places) - 1, max(1, round(share * len(places))))]] = True
    return rows[~held], rng.permutation(rows[held])
