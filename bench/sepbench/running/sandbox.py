"""Runs orders in worker processes, so that a plugin that hangs or crashes costs only its own job.

This is isolation from accidents. A plugin has all the rights of its user.
"""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import wait
from typing import TypeAlias

from sepbench.host.progress import Status
from sepbench.running.forkserver import ForkServer
from sepbench.running.messages import Answer, Failure, Sendable
from sepbench.running.parcels import Parcel, receive, send

Listener: TypeAlias = Callable[[Status], None]
_START_S = 600.0
_END_S = 5.0


class _Worker:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._connection, self._lifeline = server.fork()
        self._parcels: set[str] | None = None

    def perform(self, order: Sendable, parcels: Mapping[str, Parcel], limit_s: float, listener: Listener) -> object:
        if self._parcels is None:
            self._receive(time.monotonic() + _START_S)
        send(self._connection, (order, {name: parcels[name] for name in order.parcels - (self._parcels or set())}))
        self._parcels, deadline = order.parcels, time.monotonic() + limit_s
        while isinstance(message := self._receive(deadline), Status):
            listener(message)
        assert isinstance(message, Answer)
        self._server.preload(message.imports)
        return message.result

    def exit_code(self) -> int:
        """Of a worker that has hung up. One that outlives its server, or its connection, counts as killed."""
        with suppress(EOFError, OSError):
            if self._lifeline.poll(_END_S):
                return int(self._lifeline.recv())
        return -signal.SIGKILL

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.send(None)

    def close(self) -> None:
        self.kill()
        if self._parcels is not None:
            self.exit_code()
        self._connection.close()
        self._lifeline.close()

    def _receive(self, deadline: float) -> object:
        left = deadline - time.monotonic()
        # The lifeline speaks even if a process that the plugin forked holds the connection open.
        ready = wait([self._connection, self._lifeline], max(0, left))
        if not ready or left <= 0:
            raise TimeoutError
        if self._connection not in ready:
            raise EOFError
        return receive(self._connection)


class Sandboxes:
    """As many workers as there are threads calling `perform` at once. A worker serves until an order fails."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._lock = threading.Lock()
        self._closed = False

    def perform(self, order: Sendable, parcels: Mapping[str, Parcel], limit_s: float, listener: Listener) -> object:
        """The order's result, or a `Failure`. A worker killed from outside gets one more try."""
        result, killed = self._attempt(order, parcels, limit_s, listener)
        return self._attempt(order, parcels, limit_s, listener)[0] if killed else result

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().close()

    def _attempt(
        self, order: Sendable, parcels: Mapping[str, Parcel], limit_s: float, listener: Listener
    ) -> tuple[object, bool]:
        with self._lock:
            if self._closed:
                return Failure("the run was stopped"), False
            worker = self._idle.pop() if self._idle else _Worker(self._server)
            self._busy.add(worker)
        killed = False
        try:
            result = worker.perform(order, parcels, limit_s, listener)
        except TimeoutError:
            result = Failure(f"it passed the time limit of {limit_s:g} s (--time-limit)")
        except (EOFError, OSError):
            code = worker.exit_code()
            killed = code == -signal.SIGKILL
            how = (signal.strsignal(-code) or "") if code < 0 else f"exit status {code}"
            result = Failure(f"its process crashed ({how}{', perhaps for lack of memory' if killed else ''})")
        with self._lock:
            self._busy.remove(worker)
            if self._closed or (isinstance(result, Failure) and result.applicable):
                worker.close()
            else:
                self._idle.append(worker)
        return result, killed
