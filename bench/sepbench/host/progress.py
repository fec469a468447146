"""Says where the work stands inside a job. Short jobs stay quiet, and no result depends on any of this."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

QUIET_S = 3.0
"""Nothing is said of a job that is younger."""
LOG_EVERY_S = 20.0
_EVERY_S = 0.5


@dataclass(frozen=True)
class Status:
    """`total` is 0 where it is unknown. `seconds` count from the job's start."""

    stage: str
    done: int
    total: int
    seconds: float
    found: str = ""
    """The result so far."""
    saved: tuple[int, bytes] | None = None
    """A numbered part of the job's state, for its owner to keep."""

    @property
    def place(self) -> str:
        place = f"{self.stage} {self.done:,}/{self.total:,}" if self.total else self.stage
        return f"{place}, {self.found}" if self.found else place

    def __str__(self) -> str:
        return f"{self.place}, {self.seconds:.0f} s"


@dataclass
class _Job:
    listener: Callable[[Status], None]
    start: float
    next_word: float
    place: tuple[str, int, int] = ("working", 0, 0)
    found: Callable[[], str] = str


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


def report(stage: str, done: int = 0, total: int = 0) -> None:
    """Say that `done` of the `total` items of `stage` are finished. It is cheap enough for any loop."""
    if job := _job.get():
        job.place = (stage, int(done), int(total))
        pulse()


def describe(found: Callable[[], str]) -> None:
    """From now on, each report ends with the result so far, as `found` words it."""
    if job := _job.get():
        job.found = found


def save(part: int, state: bytes) -> None:
    """Hand the job's owner what it would need to resume."""
    if job := _job.get():
        job.listener(Status(*job.place, time.perf_counter() - job.start, job.found(), (part, state)))


def pulse() -> None:
    """Repeat the last report if a word is due, so that a long stage shows that it is alive."""
    if (job := _job.get()) and (now := time.perf_counter()) >= job.next_word:
        job.next_word = now + _EVERY_S
        job.listener(Status(*job.place, now - job.start, job.found()))


@contextmanager
def listening(listener: Callable[[Status], None]) -> Iterator[None]:
    """Pass the reports of one job to `listener`, about twice a second."""
    now = time.perf_counter()
    token = _job.set(_Job(listener, now, now + QUIET_S))
    try:
        yield
    finally:
        _job.reset(token)


class Log:
    """Thins one job's reports out to a line now and then."""

    def __init__(self, title: str, write: Callable[[str], None]) -> None:
        self._title, self._write, self._next_line = title, write, LOG_EVERY_S / 2

    def __call__(self, status: Status) -> None:
        if status.seconds >= self._next_line:
            self._next_line = status.seconds + LOG_EVERY_S
            self._write(f"{self._title}: {status}")


@contextmanager
def shown(title: str) -> Iterator[None]:
    """Show one job's reports on standard error: a line that is rewritten in a terminal or a notebook, else a log."""
    width = 0

    def rewrite(status: Status) -> None:
        nonlocal width
        line = f"{title}: {status}"[-79:]
        width = max(width, len(line))
        print(f"\r{line:{width}}", end="", file=sys.stderr, flush=True)

    live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    try:
        with listening(rewrite if live else Log(title, lambda line: print(line, file=sys.stderr, flush=True))):
            yield
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
