"""Numbers the classes, and divides the rows of a dataset among training, validation and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sepbench.contracts.errors import InputError

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
MAX_CLASSES = 1000
_SCORED = 500
"""The test points that a run scores by default."""


@dataclass(frozen=True, eq=False)
class Division:
    """The rows of each split, counted from 0 through the main rows and then through the test rows, if any are given."""

    class_names: tuple[str, ...]
    labels: NDArray[np.int64]
    """Each row's place in `class_names`."""
    train: NDArray[np.int64]
    validation: NDArray[np.int64]
    test: NDArray[np.int64]
    index: NDArray[np.int64]
    """For each test point, its row in the array or file that it came from."""
    classes: tuple[Any, ...]
    """The labels that `class_names` name."""
    drawn: bool
    """Whether the test rows were drawn here, and not given."""
    seed: int

    @classmethod
    def of(
        cls,
        y: ArrayLike | Tensor | None,
        y_test: ArrayLike | Tensor | None = None,
        *,
        seed: int = 0,
        test_share: float = TEST_SHARE,
    ) -> "Division":
        """Labels may be numbers or text, and are numbered in sorted order.

        Given test rows keep their order, unless the first, which a run scores, are no fair sample of their classes.
        Without `y_test`, `test_share` of each class is held out for testing. A fifth of the rest is for validation.
        Without `y`, or at a share of 1, every row is a test row, and a single class will do.
        """
        if y_test is None and test_share == 1:
            y, y_test = None, y
        parts = [label_array(part, name) for name, part in (("y", y), ("y_test", y_test)) if part is not None]
        if len({part.dtype.kind == "U" for part in parts}) > 1:
            raise InputError("y_test: y and y_test must both be text or both be numbers.")
        classes, labels = number_labels(np.concatenate(parts), least=1 if y is None else 2)
        rng, rows = np.random.default_rng(seed), np.arange(len(labels))
        if y_test is None:
            rest, test = _hold_out(rows, labels, test_share, rng)
            index = test
        else:
            rest, test = np.split(rows, [len(rows) - len(parts[-1])])
            index = rng.permutation(len(test))
            index = index if _starts_unfairly(labels[test]) else np.sort(index)
            test = test[index]
        train, validation = _hold_out(rest, labels, VALIDATION_SHARE, rng)
        return cls(tuple(map(str, classes)), labels, train, validation, test, index, classes, y_test is None, seed)

    @property
    def order(self) -> NDArray[np.int64]:
        """Every row: those of training, of validation, and of the test."""
        return np.concatenate([self.train, self.validation, self.test])


def as_array(values: ArrayLike | Tensor) -> NDArray[Any]:
    if isinstance(values, Tensor):  # NumPy has no bfloat16.
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu()
    return np.asarray(values)


def label_array(y: ArrayLike | Tensor, name: str = "y") -> NDArray[Any]:
    """Labels (n,), as integers or text; or an `InputError` naming the fault."""
    labels = as_array(y)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        hint = " For one-hot labels, give their argmax." if labels.ndim == 2 else ""
        raise InputError(f"{name}: needs one label for each row, got shape {labels.shape}.{hint}")
    if labels.dtype.kind == "O":
        import pandas as pd

        if (absent := pd.isna(labels)).any():
            raise InputError(f"{name}[{absent.argmax()}] is missing.")
    if labels.dtype.kind == "f":
        if (bad := ~np.isfinite(labels) | (labels != labels.round())).any():
            raise InputError(f"{name}[{bad.argmax()}] is {labels[bad.argmax()]}: labels must be integers or text.")
        labels = labels.astype(np.int64)
    return labels if labels.dtype.kind in "bui" else labels.astype(str)


def number_labels(labels: NDArray[Any], least: int = 2) -> tuple[tuple[Any, ...], NDArray[np.int64]]:
    """The distinct labels in sorted order, and each label's place among them."""
    values = np.unique(labels)
    if not len(values):
        raise InputError("labels: there is no data.")
    if len(values) < least:
        raise InputError(f"labels: there is a single class, {str(values[0])!r}; at least two are needed.")
    if len(values) > MAX_CLASSES:
        raise InputError(f"labels: {len(values)} classes, and the limit is {MAX_CLASSES}. Are these the labels?")
    return tuple(values.tolist()), np.searchsorted(values, labels).astype(np.int64)


def _starts_unfairly(labels: NDArray[np.int64]) -> bool:
    """Whether there are more than a run scores, sorted by class or starting with clearly other shares of them."""
    if len(labels) <= _SCORED:
        return False
    counts = np.bincount(labels)
    first, share, free = (
        np.bincount(labels[:_SCORED], minlength=len(counts)),
        _SCORED / len(labels),
        np.count_nonzero(counts) - 1,
    )
    # In a random order, this is at most about chi-squared. The 1 keeps a rare class from deciding.
    misfit = ((first - share * counts) ** 2 / (share * (1 - share) * counts + 1)).sum()
    return bool(0 < np.count_nonzero(np.diff(labels)) == free or misfit > free + 5 * np.sqrt(2 * free) + 10)


def _hold_out(
    rows: NDArray[np.int64], labels: NDArray[np.int64], share: float, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Shuffled (kept, held) rows. Each class keeps at least one row, and gives one if it has two."""
    rows = rng.permutation(rows)
    held, labels = np.zeros(len(rows), dtype=bool), labels[rows]
    for label in np.flatnonzero(np.bincount(labels)):
        places = np.flatnonzero(labels == label)
        held[places[: min(len(places) - 1, max(1, round(share * len(places))))]] = True
    return rows[~held], rng.permutation(rows[held])
