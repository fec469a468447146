"""Hashes what a model or a defense really is once it has been built, wherever its code found the weights."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Task
from sepbench.host.mapped import blocks
from sepbench.scoring.diagnostics import FINE, PROBES, is_repeatable, straddle
from sepbench.scoring.snapshot import Walker, data_of

_WORK = 2e9
"""Operations that one pass of a model over the probes may cost."""


def model_fingerprint(model: Model, task: Task) -> str:
    """Of the numbers that it holds, and of its scores and decision boundaries, since some libraries hide theirs."""
    answers: list[Tensor] = []
    with suppress(Exception), global_seed(0):  # A model that cannot answer fails its jobs, which say why.
        x = task.test.x[: max(2, min(PROBES, int(_WORK / model.measure(task.test.x).operations)))]
        sides = straddle(model, x, model.classes, FINE)
        if is_repeatable(model, torch.cat(sides), model.classes):
            # Rounded, so that another processor gives the same.
            answers = [*sides, model(x), *([model.scores(x).bfloat16()] if model.scores else [])]
    return _digest([model.source, answers], ())


def defense_fingerprint(classifier: Classifier, setting: Setting) -> str:
    """Of the numbers that it holds, besides the setting's. It is asked nothing, since it may remember that."""
    return _digest(classifier, (setting.base, setting.base.source, *data_of(setting)))


def _digest(thing: object, skipped: Sequence[object]) -> str:
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        hasher = _Hasher(nowhere, skipped)
        pending = [thing]
        while pending:
            with suppress(Exception):  # What has been hashed until then still counts.
                hasher.dump(pending.pop())
            pending += [getattr(*hasher.places.pop(), None) for _ in range(len(hasher.places))]
    return hasher.digest.hexdigest()[:24]


class _Hasher(Walker):
    """Hashes arrays, floats and bytes. Integers and text are left out: they may be addresses and temporary paths."""

    def __init__(self, file: IO[bytes], skipped: Sequence[object]) -> None:
        super().__init__(file, skipped)
        self.digest = hashlib.sha256()

    def persistent_id(self, value: object) -> int | None:
        if (shared := super().persistent_id(value)) is not None:
            return shared
        if isinstance(value, float | bytes | bytearray):
            self.digest.update(repr(value).encode() if isinstance(value, float) else value)
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            self._add(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            for name in value.dtype.names or [...]:  # The padding between fields holds anything.
                self._add(value[name])
        else:
            return None
        return 0

    def reducer_override(self, value: Any) -> Any:
        """What cannot be pickled is passed over."""
        if (reduced := super().reducer_override(value)) is not NotImplemented or type(value) in self.dispatch_table:
            return reduced
        try:
            return NotImplemented if isinstance(value, type | FunctionType) else value.__reduce_ex__(4)
        except Exception:
            return tuple, ()

    def _add(self, array: np.ndarray[Any, Any]) -> None:
        for rows in blocks(array := np.atleast_1d(array)):
            self.digest.update(array[rows].tobytes())
