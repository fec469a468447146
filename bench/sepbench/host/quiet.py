"""Lets one job time its queries while the other jobs of the run, on the same machine, stand still.

A job that works beside others has `Neighbours`, and gives way to them at a `checkpoint`.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from sepbench.host import mapped, progress

_CHECK_EVERY_S = 0.01


class Neighbours(Protocol):
    waited: float
    """Seconds spent waiting for them."""

    def give_way(self) -> None: ...
    def excluded(self) -> AbstractContextManager[bool]: ...


@dataclass
class _State:
    neighbours: Neighbours | None = None
    next_check: float = 0.0
    timing: bool = False


_state = _State()


def clock() -> float:
    """Seconds on a clock that stops while this job waits for another."""
    return time.perf_counter() - (_state.neighbours.waited if _state.neighbours else 0.0)


@contextmanager
def beside(neighbours: Neighbours) -> Iterator[None]:
    """Share the cores with `neighbours`, for the length of a job."""
    _state.neighbours = neighbours
    try:
        yield
    finally:
        _state.neighbours = None


def checkpoint() -> None:
    """Call it now and then from a long loop.

    It waits if another job is timing its queries, shows that this job is alive, and gives back mapped pages.
    """
    if time.perf_counter() >= _state.next_check and not _state.timing:
        if _state.neighbours:
            _state.neighbours.give_way()
        mapped.release_when_due()
        progress.pulse()
        _state.next_check = time.perf_counter() + _CHECK_EVERY_S


@contextmanager
def alone() -> Iterator[bool]:
    """Hold the cores. Yields False if some other job did not step aside in time."""
    nested, _state.timing = _state.timing, True
    try:
        with _state.neighbours.excluded() if _state.neighbours and not nested else nullcontext(True) as quiet:
            yield quiet
    finally:
        _state.timing = nested
