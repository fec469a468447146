"""Where orders run: in local processes, or on a Dask cluster. Both put each in a sandbox."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol

from sepbench.contracts.errors import InputError
from sepbench.running.sandbox import Failure, Sandboxes, Sendable


class Pool(Protocol):
    def perform(self, orders: Sequence[Sendable], parcels: Mapping[str, bytes]) -> Iterator[tuple[int, object]]:
        """Each order's number and its result or `Failure`, as they finish."""

    def close(self) -> None:
        """Stop whatever is still running."""


class LocalPool:
    def __init__(self, size: int, limit_s: float) -> None:
        self._threads = ThreadPoolExecutor(size)
        self._sandboxes = Sandboxes()
        self._limit_s = limit_s

    def perform(self, orders: Sequence[Sendable], parcels: Mapping[str, bytes]) -> Iterator[tuple[int, object]]:
        numbers = {
            self._threads.submit(self._sandboxes.perform, order, parcels, self._limit_s): number
            for number, order in enumerate(orders)
        }
        for future in as_completed(numbers):
            yield numbers.pop(future), future.result()

    def close(self) -> None:
        self._sandboxes.close()
        self._threads.shutdown(cancel_futures=True)


_on_this_worker: dict[str, Sandboxes] = {}
"""On a Dask worker: each run's sandboxes."""


def _perform_remotely(run: str, order: Sendable, limit_s: float, names: list[str], *data: bytes) -> object:
    return _on_this_worker.setdefault(run, Sandboxes()).perform(order, dict(zip(names, data, strict=True)), limit_s)


def _close_remotely(run: str) -> None:
    if run in _on_this_worker:
        _on_this_worker.pop(run).close()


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

    def perform(self, orders: Sequence[Sendable], parcels: Mapping[str, bytes]) -> Iterator[tuple[int, object]]:
        from distributed import as_completed

        numbers = {}
        for number, order in enumerate(orders):
            names = sorted(order.parcels)
            for name in set(names) - set(self._sent):
                # A task and not scattered data: the scheduler can then restore it when its worker dies.
                self._sent[name] = self._client.submit(bytes, parcels[name], key=f"parcel-{self._run}-{name}")
            data = [self._sent[name] for name in names]
            future = self._client.submit(_perform_remotely, self._run, order, self._limit_s, names, *data, pure=False)
            numbers[future] = number
        for future in as_completed(list(numbers), loop=self._client.loop):
            try:
                answer = future.result()
            except Exception as error:
                answer = Failure(f"the cluster lost it: {type(error).__name__}: {error}")
            yield numbers.pop(future), answer

    def close(self) -> None:
        try:
            if self._client.status == "running":
                self._client.run(_close_remotely, self._run, on_error="ignore")
        finally:
            self._client.close()
