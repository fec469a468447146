"""Finds the scores or the labels in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench.adapters.layers import Route


@dataclass(frozen=True)
class Output:
    """One part of a model's answer to a batch. `width` is the number of scores for each input, or 0 for labels."""

    route: Route
    width: int
    plain: bool
    """Whether it is the whole answer, and already a float32 tensor (n, width)."""


def outputs(answer: Any, rows: int, classes: int) -> list[Output]:
    """The parts of `answer` that could be the verdict on `rows` inputs, likeliest first."""
    found = []
    for route, part in _parts(answer, ()):
        shape = tuple(part.shape)
        sides = [side for side in shape[1:] if side != 1] or [1]
        if shape[:1] != (rows,) or len(sides) > 1 or not sides[0]:
            continue
        real = part.is_floating_point() if isinstance(part, Tensor) else part.dtype.kind == "f"
        plain = not route and part is answer and len(shape) == 2 and part.dtype == torch.float32
        found.append(Output(route, sides[0] if real or sides[0] > 1 else 0, plain))

    def rank(output: Output) -> tuple[bool, ...]:
        fits = max(2, output.width) == classes
        return "logits" not in output.route[-1:], not output.width, not fits

    return sorted(found, key=rank)


def described(answer: Any) -> str:
    return f"shape {tuple(answer.shape)}" if hasattr(answer, "shape") else type(answer).__name__


def _parts(answer: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if isinstance(answer, Tensor | np.ndarray):
        yield route, answer
    elif isinstance(answer, Mapping):
        for key, part in answer.items():
            yield from _parts(part, (*route, key))
    elif isinstance(answer, tuple | list) and any(getattr(part, "ndim", 0) for part in answer):
        for place, part in enumerate(answer):
            yield from _parts(part, (*route, place))
    elif hasattr(answer, "logits"):
        yield from _parts(answer.logits, (*route, "logits"))
    elif isinstance(answer, tuple | list) or hasattr(answer, "__array__"):
        try:
            yield route, np.asarray(answer)
        except ValueError:  # Ragged, so neither scores nor labels.
            return
