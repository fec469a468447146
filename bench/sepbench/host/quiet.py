"""Lets one job time its queries while the other jobs of the run, on the same machine, stand still.

A working job holds a shared file lock, and lets go of it at a `checkpoint` when another job holds the
turnstile. File locks die with their process, so a crashed job blocks nobody.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

PATIENCE_S = 10.0
"""How long either side waits, so that a plugin that hangs cannot hold up other jobs for good."""
_POLL_S = 0.002
_CHECK_EVERY_S = 0.01


@dataclass
class _State:
    locks: tuple[IO[bytes], IO[bytes]] | None = None
    next_check: float = 0.0
    paused: float = 0.0


_state = _State()


def clock() -> float:
    """Seconds on a clock that stops while this process waits for another job."""
    return time.perf_counter() - _state.paused


@contextmanager
def working(folder: Path) -> Iterator[None]:
    """Take part, for the length of a job, in the run whose locks are in `folder`."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "turnstile").open("ab") as turnstile, (folder / "cores").open("ab") as cores:
        _step_aside(turnstile, cores)
        _state.locks, _state.next_check = (turnstile, cores), 0.0
        try:
            yield
        finally:
            _state.locks = None


def checkpoint() -> None:
    """Wait here if another job wants the cores. Call it now and then from a long loop."""
    if _state.locks is not None and time.perf_counter() >= _state.next_check:
        passed = _step_aside(*_state.locks)
        _state.next_check = time.perf_counter() + (_CHECK_EVERY_S if passed else 6 * PATIENCE_S)


@contextmanager
def alone() -> Iterator[bool]:
    """Hold the cores. Yields False if some other job did not step aside in time."""
    if _state.locks is None:
        yield True
        return
    (turnstile, cores), _state.locks = _state.locks, None
    fcntl.flock(cores, fcntl.LOCK_UN)
    try:
        yield _acquire(turnstile, fcntl.LOCK_EX) and _acquire(cores, fcntl.LOCK_EX)
    finally:
        fcntl.flock(cores, fcntl.LOCK_UN)
        fcntl.flock(turnstile, fcntl.LOCK_UN)
        _state.locks, _state.next_check = (turnstile, cores), 0.0
        checkpoint()


def _step_aside(turnstile: IO[bytes], cores: IO[bytes]) -> bool:
    fcntl.flock(cores, fcntl.LOCK_UN)
    passed = _acquire(turnstile, fcntl.LOCK_SH) and _acquire(cores, fcntl.LOCK_SH)
    fcntl.flock(turnstile, fcntl.LOCK_UN)
    return passed


def _acquire(file: IO[bytes], mode: int) -> bool:
    start = time.perf_counter()
    try:
        while time.perf_counter() - start < PATIENCE_S:
            try:
                fcntl.flock(file, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL_S)
            else:
                return True
        return False
    finally:
        _state.paused += time.perf_counter() - start
