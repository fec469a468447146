"""Budgets are counted work, never the clock. The unit is about a nanosecond of one processor core of 2025."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import torch

SECOND = 1e9

T = TypeVar("T")
Steps: TypeAlias = Generator[float, None, T]
"""A computation that yields the work of each short step, and so can be paused, resumed or dropped after any."""


def finish(steps: Steps[T], pause: Callable[[], None] = lambda: None) -> T:
    """Take all the steps, and call `pause` between them."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        pause()


def metered(steps: Steps[T]) -> Steps[tuple[T, float]]:
    """The same steps, which also return their total work."""
    total = 0.0
    while True:
        try:
            work = next(steps)
        except StopIteration as end:
            return end.value, total
        total += work
        yield work


def limited(steps: Steps[T], budget: float) -> Steps[T | None]:
    """The same steps, or None once they have taken the `budget`."""
    while budget > 0:
        try:
            work = next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        budget -= work
        yield work
    return None


def block(device: torch.device) -> int:
    """How many coefficients to work on at once: a processor's cache holds them, and a GPU wants far more."""
    return 2**18 if device.type == "cpu" else 2**23
