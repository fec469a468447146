"""How the workers of one machine take turns at timing.

A working job holds a shared file lock, and lets go of it when another job holds the turnstile. File locks die with
their process, so a crashed job blocks nobody.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sepbench.host import quiet

PATIENCE_S = 10.0
"""How long either side waits, so that a plugin that hangs cannot hold up other jobs for good."""
_POLL_S = 0.002


@contextmanager
def working(folder: Path) -> Iterator[None]:
    """Take part, for the length of a job, in the run whose locks are in `folder`."""
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "turnstile").open("ab") as turnstile, (folder / "cores").open("ab") as cores:
        neighbours = _Locks(turnstile, cores)
        neighbours.give_way()
        with quiet.beside(neighbours):
            yield


class _Locks:
    def __init__(self, turnstile: IO[bytes], cores: IO[bytes]) -> None:
        self._turnstile, self._cores = turnstile, cores
        self._ignored_until = 0.0
        self.waited = 0.0

    def give_way(self) -> None:
        if time.perf_counter() < self._ignored_until:
            return
        fcntl.flock(self._cores, fcntl.LOCK_UN)
        if not self._acquire_both(fcntl.LOCK_SH):
            self._ignored_until = time.perf_counter() + 6 * PATIENCE_S
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    @contextmanager
    def excluded(self) -> Iterator[bool]:
        fcntl.flock(self._cores, fcntl.LOCK_UN)
        try:
            yield self._acquire_both(fcntl.LOCK_EX)
        finally:
            fcntl.flock(self._cores, fcntl.LOCK_UN)
            fcntl.flock(self._turnstile, fcntl.LOCK_UN)
            self._ignored_until = 0.0
            self.give_way()

    def _acquire_both(self, mode: int) -> bool:
        return self._acquire(self._turnstile, mode) and self._acquire(self._cores, mode)

    def _acquire(self, file: IO[bytes], mode: int) -> bool:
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
            self.waited += time.perf_counter() - start
