"""Where orders run. Every pool puts each in a sandbox."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Protocol, TypeAlias

from sepbench.host.progress import Status
from sepbench.running.forkserver import local_server
from sepbench.running.messages import Sendable
from sepbench.running.parcels import Parcel
from sepbench.running.sandbox import Sandboxes

Listener: TypeAlias = Callable[[int, Status], None]
"""Is told an order's number and where it stands, on another thread."""


class Pool(Protocol):
    def perform(
        self, orders: Sequence[Sendable], parcels: Mapping[str, Parcel], listener: Listener
    ) -> Iterator[tuple[int, object]]:
        """Each order's number and its result or `Failure`, as they finish."""

    def close(self) -> None:
        """Stop whatever is still running."""


class LocalPool:
    def __init__(self, size: int, limit_s: float) -> None:
        self._threads = ThreadPoolExecutor(size)
        self._sandboxes = Sandboxes(local_server)
        self._limit_s = limit_s

    def perform(
        self, orders: Sequence[Sendable], parcels: Mapping[str, Parcel], listener: Listener
    ) -> Iterator[tuple[int, object]]:
        numbers = {
            self._threads.submit(self._sandboxes.perform, order, parcels, self._limit_s, partial(listener, n)): n
            for n, order in enumerate(orders)
        }
        for future in as_completed(numbers):
            yield numbers.pop(future), future.result()

    def close(self) -> None:
        self._sandboxes.close()
        self._threads.shutdown(cancel_futures=True)
