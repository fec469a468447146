"""From the user's rows to a task's features, and from its class numbers to the user's labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.division import as_array
from sepbench.contracts.errors import InputError
from sepbench.contracts.protocols import ABSTAIN, Classifier
from sepbench.contracts.schema import is_whole
from sepbench.contracts.task import Task, checked_inputs

_SAMPLED_VALUES = 2**20
_SLACK = 1e-3
"""The share of the pixels' range that undoing a normalisation may overshoot."""
_TAKE_INPUTS = ("certify", "candidates", "logits", "cells", "padding", "resolve", "statistics")
_TAKE_NONE = ("stand_in", "redraw", "chosen")


@dataclass(frozen=True)
class Intake:
    """Takes in rows for a defense that was built on `task`, and refuses those that are plainly in other units."""

    task: Task

    def read(self, rows: Any) -> tuple[Tensor, NDArray[Any]]:
        """The features (n, d) of the user's `rows`, and the values (n, d) that they stand for."""
        schema, box = self.task.schema, self.task.box
        values = schema.flatten(self._table(rows) if schema.table else self._array(rows))
        if not np.isfinite(values).all():
            raise InputError(f"rows: row {np.isfinite(values).all(1).argmin()} holds NaN or an infinity.")
        images = len(self.task.shape or ()) > 1
        if schema.divisor != 1 or (images and box and box.uniform and box.high == 255 and not schema.scales):
            if 0 < values.max() <= 1 and not is_whole(values):
                raise InputError("rows: the data had pixels from 0 to 255, and these lie in [0, 1]. Multiply by 255.")
            values = values.astype(np.float32) / np.float32(schema.divisor)
        x = torch.from_numpy(schema.scale(values).astype(np.float32))
        if schema.scales and self._favours(values, over=x.numpy()):
            raise InputError("rows: these look scaled already. Give them in the data's own units.")
        if box and (images or schema.divisor != 1):
            low, high = box.ends(x)
            if not ((x - box.clip(x)).abs() <= _SLACK * (high - low).nan_to_num(posinf=0)).all():
                raise InputError(
                    f"rows: they span [{values.min():g}, {values.max():g}], which the data's images cannot."
                )
            x = box.clip(x)
        return x.to(self.task.test.x.device), values

    def guarded(self, classifier: Classifier) -> Classifier:
        """`classifier`, refusing the user's own values where its features are in other units."""
        schema = self.task.schema
        return Guarded(classifier, self._require_features) if schema.scales or schema.divisor != 1 else classifier

    def _require_features(self, x: Tensor) -> None:
        schema, given = self.task.schema, x.detach().cpu().double().numpy()
        if len(given) and self._favours(schema.scale(given / schema.divisor), over=given):
            raise InputError(
                f"these rows look unscaled, and `classifier` takes features, measured in {self.task.units}. "
                "`predict` takes rows in the data's own units."
            )

    def _table(self, rows: Any) -> Any:
        import pandas as pd

        names = self.task.schema.names
        if isinstance(rows, pd.DataFrame) or isinstance(next(iter(rows), None), Mapping):
            return pd.DataFrame(rows)
        cells = as_array(rows) if isinstance(rows, Tensor | np.ndarray) else np.array(rows, dtype=object)
        if cells.shape[1:] != (len(names),):
            raise InputError(f"rows: give a DataFrame, or rows of the {len(names)} columns {list(names[:12])}.")
        return pd.DataFrame(cells, columns=list(names)).infer_objects()

    def _array(self, rows: Any) -> NDArray[Any]:
        task, inputs = self.task, checked_inputs(rows, "rows")
        shape = task.schema.shape or task.shape or (task.dimension,)
        # Flat rows have no layout of their own, so they will do only where the features' is the user's.
        flat = inputs.shape[1:] == (math.prod(shape),) and not task.schema.channels_last
        if not flat and [side for side in inputs.shape[1:] if side > 1] != [side for side in shape if side > 1]:
            raise InputError(f"rows: expected shape (n, {', '.join(map(str, shape))}), got {np.shape(rows)}.")
        return inputs.reshape(len(inputs), *shape)

    @cached_property
    def _known(self) -> NDArray[Any]:
        """(d, k): some of the data's features, each sorted."""
        x = (self.task.train or self.task.test).x
        return np.sort(x[:: 1 + x.numel() // _SAMPLED_VALUES].cpu().numpy().T)

    def _favours(self, other: NDArray[Any], over: NDArray[Any]) -> bool:
        """Whether the features `other` (n, d) are like the data's, and `over`, read from the same rows, clearly not.

        A few rows tell by lying outside the data's range. Many also tell by how they are spread within it.
        """
        known = self._known
        differ = np.flatnonzero((other != over).any(0) & (known[:, 0] < known[:, -1]))
        differ, step = differ[:: 1 + len(differ) // 256], 1 + len(other) // 1024
        if not len(differ):
            return False
        (strays, _, gap), (own_strays, own_far, own_gap) = (
            _misfit(x[::step, differ].T, known[differ]) for x in (other, over)
        )
        noise = 1.5 / math.sqrt(len(other[::step]))
        outside = strays <= 0.1 and (own_strays >= 0.5 or own_far)
        return outside or (gap < 0.1 + noise and own_gap - gap > max(0.1, noise))


def _misfit(x: NDArray[Any], known: NDArray[Any]) -> tuple[float, bool, float]:
    """Of features `x` (d, n) against sorted `known` (d, k): the share of cells outside their range, whether a feature
    is mostly ten ranges outside, and the mean Kolmogorov–Smirnov distance.
    """
    low, high = known[:, :1], known[:, -1:]
    beyond = np.maximum(low - x, x - high) / (high - low)
    gaps = []
    for new, old in zip(np.sort(x.astype(np.float32)), known, strict=True):
        at = np.concatenate([new, old])
        gaps.append(np.abs(new.searchsorted(at, "right") / len(new) - old.searchsorted(at, "right") / len(old)).max())
    return float((beyond > 1e-6).mean()), bool((np.median(beyond, 1) > 10).any()), float(np.mean(gaps))


class Guarded:
    """A classifier with all its protocols, whose inputs pass a check first. `unguarded` has no check."""

    def __init__(self, classifier: Classifier, check: Callable[[Tensor], None]) -> None:
        self.unguarded, self._check = classifier, check
        for name in (*_TAKE_INPUTS, *_TAKE_NONE):
            if method := getattr(classifier, name, None):
                setattr(self, name, method if name in _TAKE_NONE else Guarded(method, check))

    def __call__(self, x: Tensor, *more: Any, **options: Any) -> Any:
        self._check(x)
        return self.unguarded(x, *more, **options)


def as_labels(numbers: Tensor, task: Task, names: Sequence[str]) -> NDArray[Any]:
    """The user's labels for class `numbers` (n,). `names` are those of all classes, the model's own included.

    No answer is `ABSTAIN` among whole numbers that lack it, and else None.
    """
    own = dict(zip(task.class_names, task.schema.labels, strict=False))
    numbered = all(name.removeprefix("-").isdecimal() for name in names) and str not in map(type, own.values())
    labels = [own.get(name, int(name) if numbered else name) for name in names]
    if (numbers == ABSTAIN).any():
        labels.append(ABSTAIN if numbered and ABSTAIN not in labels else None)
    table = np.array(labels, dtype=object if len(set(map(type, labels))) > 1 else None)
    return table.take(numbers.cpu().numpy())
