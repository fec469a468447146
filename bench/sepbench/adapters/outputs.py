"""Finds the scores or the labels in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench.adapters.layers import Route, follow


@dataclass(frozen=True)
class Output:
    """One part of a model's answer to a batch. `width` is the number of scores for each input, or 0 for labels."""

    route: Route
    name: str
    """As `output=` takes it."""
    width: int
    plain: bool
    """Whether it is the whole answer, and already a float32 tensor (n, width)."""

    def take(self, answer: Any, rows: int) -> Any:
        """Scores as a tensor (rows, width), or labels as an array (rows,)."""
        part = follow(answer, self.route)
        if not self.width:
            labels = np.asarray(part.detach().cpu() if isinstance(part, Tensor) else part).reshape(rows)
            return labels.astype(np.int64) if labels.dtype == bool else labels
        scores = part if isinstance(part, Tensor) else torch.from_numpy(np.array(part))
        return (scores if scores.is_floating_point() else scores.double()).reshape(rows, self.width)


def outputs(answer: Any, rows: int) -> list[Output]:
    """The parts of `answer` that hold scores or one label for each of `rows` inputs."""
    found = []
    for route, part in _parts(answer, ()):
        shape = tuple(part.shape)
        shape = shape if rows > 1 or shape[:1] == (1,) else (1, *shape)
        sides = [side for side in shape[1:] if side != 1] or [1]
        if shape[:1] != (rows,) or len(sides) > 1 or not sides[0]:
            continue
        real = part.is_floating_point() if isinstance(part, Tensor) else part.dtype.kind == "f"
        plain = part is answer and part.ndim == 2 and rows > 1 and part.dtype == torch.float32
        found.append(Output(route, ".".join(map(str, route)), sides[0] if real or sides[0] > 1 else 0, plain))
    return found


def described(answer: Any) -> str:
    return f"shape {tuple(answer.shape)}" if hasattr(answer, "shape") else type(answer).__name__


def _parts(answer: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if isinstance(answer, Tensor | np.ndarray):
        yield route, answer
    elif isinstance(answer, Mapping):
        for key, part in answer.items():
            yield from _parts(part, (*route, key))
    elif isinstance(answer, tuple | list) and any(getattr(part, "ndim", 0) for part in answer) and not _is_rows(answer):
        for step, part in zip(getattr(answer, "_fields", range(len(answer))), answer, strict=True):
            yield from _parts(part, (*route, step))
    elif hasattr(answer, "logits"):
        yield from _parts(answer.logits, (*route, "logits"))
    elif isinstance(answer, tuple | list | int | float | str) or hasattr(answer, "__array__"):
        try:
            yield route, np.asarray(answer)
        except (ValueError, RuntimeError):  # Ragged, so neither scores nor labels.
            return


def _is_rows(answer: Any) -> bool:
    """Whether it is a list with an array of scores for each input, as a loop over the inputs makes."""
    return isinstance(answer, list) and all(isinstance(part, np.ndarray) and part.ndim == 1 for part in answer)
