"""Runs orders in child processes, so that a plugin that hangs or crashes costs only its own job.

This is isolation from accidents. A plugin has all the rights of its user.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Protocol

_START_S = 600.0
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class Sendable(Protocol):
    @property
    def parcels(self) -> set[str]: ...


@dataclass(frozen=True)
class Failure:
    """Why an order gave no result."""

    reason: str
    applicable: bool = True
    trace: str = ""


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        lifeline, self._held = os.pipe()
        self.parcels: set[str] | None = None
        handles = (theirs.fileno(), lifeline)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sepbench.running.worker", *map(str, handles)],
            stdin=subprocess.DEVNULL,
            pass_fds=handles,
            env=os.environ | _ONE_THREAD,
            start_new_session=True,
        )
        theirs.close()
        os.close(lifeline)

    def perform(self, order: Sendable, parcels: Mapping[str, bytes], limit_s: float) -> object:
        if self.parcels is None:
            self._receive(_START_S)
        new = sorted(order.parcels - (self.parcels or set()))
        self.connection.send((order, new))
        for name in new:
            self.connection.send_bytes(parcels[name])
        self.parcels = order.parcels
        return self._receive(limit_s)

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self.connection.close()
        os.close(self._held)

    def _receive(self, limit_s: float) -> object:
        if not self.connection.poll(limit_s):
            raise TimeoutError
        return self.connection.recv()


class Sandboxes:
    """As many children as there are threads calling `perform` at once. A child serves until an order fails."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()
        self._lock = threading.Lock()
        self._closed = False

    def perform(self, order: Sendable, parcels: Mapping[str, bytes], limit_s: float) -> object:
        """The order's result, or a `Failure`. A child killed from outside gets one more try."""
        answer, killed = self._attempt(order, parcels, limit_s)
        return self._attempt(order, parcels, limit_s)[0] if killed else answer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._busy:
                child.kill()
            while self._idle:
                self._idle.pop().close()

    def _attempt(self, order: Sendable, parcels: Mapping[str, bytes], limit_s: float) -> tuple[object, bool]:
        with self._lock:
            if self._closed:
                return Failure("the run was stopped"), False
            child = self._idle.pop() if self._idle else _Child()
            self._busy.add(child)
        killed = False
        try:
            answer = child.perform(order, parcels, limit_s)
        except TimeoutError:
            answer = Failure(f"it passed the time limit of {limit_s:g} s (--time-limit)")
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(5)
            code = child.process.returncode or 0
            killed = code == -signal.SIGKILL
            how = (signal.strsignal(-code) or "") if code < 0 else f"exit status {code}"
            answer = Failure(f"its process crashed ({how}{', perhaps for lack of memory' if killed else ''})")
        with self._lock:
            self._busy.remove(child)
            if self._closed or isinstance(answer, Failure):
                child.close()
            else:
                self._idle.append(child)
        return answer, killed
