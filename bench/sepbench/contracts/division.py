"""Numbers the classes, and divides the rows of a dataset among training, validation and test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sepbench.contracts.errors import InputError

TEST_SHARE = 0.3
VALIDATION_SHARE = 0.2
MAX_CLASSES = 1000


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
    shuffle: NDArray[np.int64] | None = None
    """The order in which 0.1.0 scored test rows that were given."""

    @classmethod
    def of(
        cls,
        y: ArrayLike | Tensor | None,
        y_test: ArrayLike | Tensor | None = None,
        *,
        seed: int = 0,
        test_share: float = TEST_SHARE,
    ) -> "Division":
        """Labels may be numbers or text, and are numbered in sorted order. Given test rows keep their order.

        Without `y_test`, `test_share` of each class is held out for testing. A fifth of the rest is for validation.
        Without `y`, or at a share of 1, every row is a test row, and a single class will do.
        """
        if y_test is None and test_share == 1:
            y, y_test = None, y
        parts = [label_array(part, name) for name, part in (("y", y), ("y_test", y_test)) if part is not None]
        if len({part.dtype.kind == "U" for part in parts}) > 1:
            raise InputError("y_test: y and y_test must both be text or both be numbers.")
        names, labels = number_labels(np.concatenate(parts), least=1 if y is None else 2)
        rng, rows = np.random.default_rng(seed), np.arange(len(labels))
        if y_test is None:
            rest, test = _hold_out(rows, labels, test_share, rng)
            index, shuffle = test, None
        else:
            rest, test = np.split(rows, [len(rows) - len(parts[-1])])
            index, shuffle = np.arange(len(test)), rng.permutation(len(test))
        return cls(names, labels, *_hold_out(rest, labels, VALIDATION_SHARE, rng), test, index, shuffle)

    @property
    def order(self) -> NDArray[np.int64]:
        """Every row: those of training, of validation, and of the test."""
        return np.concatenate([self.train, self.validation, self.test])


def as_array(values: ArrayLike | Tensor) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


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


def number_labels(labels: NDArray[Any], least: int = 2) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """The distinct labels in sorted order, and each label's place among them."""
    values, codes = np.unique(labels, return_inverse=True)
    if not len(values):
        raise InputError("labels: there is no data.")
    if len(values) < least:
        raise InputError(f"labels: there is a single class, {str(values[0])!r}; at least two are needed.")
    if len(values) > MAX_CLASSES:
        raise InputError(f"labels: {len(values)} classes, and the limit is {MAX_CLASSES}. Are these the labels?")
    return tuple(str(value) for value in values), codes.astype(np.int64)


def _hold_out(
    rows: NDArray[np.int64], labels: NDArray[np.int64], share: float, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Shuffled (kept, held) rows. Each class keeps at least one row, and gives one if it has two."""
    rows = rng.permutation(rows)
    held = np.zeros(len(rows), dtype=bool)
    for label in np.unique(labels[rows]):
        places = np.flatnonzero(labels[rows] == label)
        held[places[: min(len(places) - 1, max(1, round(share * len(places))))]] = True
    return rows[~held], rng.permutation(rows[held])
