"""Shares the records of a folder between processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.running.work import configure
from sepbench.verify.rebuild import Rebuilder

_WORTH_SHARING_S = 40
"""Records that took less than this to make are checked sooner here than in processes that have yet to start."""


@dataclass(frozen=True)
class Checker:
    """What every process needs to know to check a record."""

    folder: Path
    plugins: tuple[Path, ...]
    device: str
    trust: bool

    def complaints(self, records: Sequence[Record], processes: int) -> Iterator[list[str]]:
        """What is wrong with each of `records`, in their order."""
        processes = min(processes, len(records))
        if processes <= 1 or sum(map(_seconds, records)) < _WORTH_SHARING_S:
            rebuilder = self.rebuilder()
            return (list(rebuilder.check(record)) for record in records)
        from joblib import Parallel, delayed  # type: ignore[import-untyped,unused-ignore]

        work = (delayed(_check)(self, record) for record in records)
        found: Iterator[list[str]] = Parallel(processes, return_as="generator", batch_size=1, max_nbytes=None)(work)
        return found

    def rebuilder(self) -> Rebuilder:
        configure(self.device)
        return Rebuilder(Store(self.folder), self.plugins, self.device, trust=self.trust)


def _seconds(record: Record) -> float:
    score = record.header.score
    return score.fit_s + sum(step.seconds for step in (*score.steps, *score.provers)) if score else 0.0


_rebuilder_of = lru_cache(maxsize=1)(Checker.rebuilder)


def _check(checker: Checker, record: Record) -> list[str]:
    return list(_rebuilder_of(checker).check(record))
