"""A pool on a Dask cluster. Each Dask worker keeps sandboxes for a run while it has orders of that run."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from sepbench.contracts.errors import InputError
from sepbench.host.mapped import LARGE
from sepbench.host.progress import Status
from sepbench.running.forkserver import ForkServer
from sepbench.running.messages import Failure, Sendable
from sepbench.running.parcels import Parcel
from sepbench.running.pools import Listener
from sepbench.running.sandbox import Sandboxes

_IDLE_S = 3.0
_LOOK_EVERY_S = 0.25


class DaskPool:
    def __init__(self, address: str, run: str, limit_s: float) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError('--scheduler needs Dask: in the checkout, pip install ".[cluster]".') from None
        try:
            self._client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"--scheduler {address}: {error}") from None
        self._run, self._limit_s = run, limit_s
        self._sent: dict[str, Any] = {}

    def perform(
        self, orders: Sequence[Sendable], parcels: Mapping[str, Parcel], listener: Listener
    ) -> Iterator[tuple[int, object]]:
        from distributed import as_completed

        numbers: dict[str, int] = {}

        def heard(event: tuple[float, Sequence[Any]]) -> None:
            key, *status = event[1]
            if (number := numbers.get(key)) is not None:
                listener(number, Status(*status))

        self._client.subscribe_topic(self._run, heard)
        futures = []
        for number, order in enumerate(orders):
            names, key = sorted(order.parcels), f"order-{self._run}-{secrets.token_hex(8)}"
            for name in set(names) - set(self._sent):
                # A task and not scattered data: the scheduler can then restore it when its worker dies.
                parts = _Opaque(parcels[name].inline())
                self._sent[name] = self._client.submit(_Opaque.reveal, parts, key=f"parcel-{self._run}-{name}")
            numbers[key], data = number, [self._sent[name] for name in names]
            arguments = (self._run, key, _Opaque(order), self._limit_s, names, *data)
            futures.append(self._client.submit(_perform_remotely, *arguments, key=key))
        waiting = as_completed(futures, loop=self._client.loop)
        futures.clear()
        for future in waiting:
            try:
                answer = future.result().open()
            except Exception as error:
                answer = Failure(f"the cluster lost it: {type(error).__name__}: {error}")
            yield numbers.pop(future.key), answer

    def close(self) -> None:
        self._client.close()


class _Opaque:
    """Keeps Dask from taking a dataclass apart in search of its own tasks."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def reveal(self) -> Any:
        return self._value


class _Stay:
    """One run's stay on a Dask worker. It ends when no order is wanted any more, as when the client has died."""

    def __init__(self, run: str, worker: Any) -> None:
        self._run, self._worker, self._server = run, worker, ForkServer()
        self.sandboxes = Sandboxes(self._server)
        self.parcels: dict[str, Parcel] = {}
        self.last_wanted = time.monotonic()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_EVERY_S)
            with _lock:
                if any(self._run in str(t.key) and t.state != "cancelled" for t in self._worker.state.executing.copy()):
                    self.last_wanted = time.monotonic()
                elif time.monotonic() > self.last_wanted + _IDLE_S:
                    del _stays[self._run, self._worker.id]
                    break
        self.sandboxes.close()
        time.sleep(_LOOK_EVERY_S)  # For the server to kill what was still running.
        self._server.close()


_stays: dict[tuple[str, str], _Stay] = {}
_lock = threading.Lock()


def _perform_remotely(run: str, key: str, order: _Opaque, limit_s: float, names: list[str], *data: Parcel) -> Parcel:
    from distributed import get_worker

    worker = get_worker()
    with _lock:
        if (run, worker.id) not in _stays:
            _stays[run, worker.id] = _Stay(run, worker)
        stay = _stays[run, worker.id]
        stay.last_wanted = time.monotonic()
        parcels = stay.parcels = {
            name: stay.parcels.get(name) or parcel.spilled() for name, parcel in zip(names, data, strict=True)
        }

    def tell(status: Status) -> None:
        if not status.saved or len(status.saved[1]) < LARGE:  # The scheduler keeps every event.
            worker.log_event(run, [key, *astuple(status)])

    return Parcel.of(stay.sandboxes.perform(order.reveal(), parcels, limit_s, tell)).inline()
