"""A run's folder: a record for each job, and the weights of its base models and defenses.

Files are written atomically and there is no index, so any number of runs may share a folder.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from sepbench.contracts.errors import InputError
from sepbench.host import mapped
from sepbench.host.files import clear_abandoned, replacing, write_atomic
from sepbench.results import archive
from sepbench.results.archive import Damaged
from sepbench.results.header import Job
from sepbench.results.record import Record

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Contents:
    records: list[Record]
    damaged: list[str]
    """A message for each file that could not be read."""


@dataclass(frozen=True)
class Store:
    folder: Path

    def path_of(self, job: Job, *, failed: bool = False) -> Path:
        """Failures are kept apart, so that one never overwrites a result."""
        return self.folder / ("failures" if failed else "records") / f"{job.slot}.npz"

    def read(self) -> Contents:
        """Every record, oldest first. Raises `NewerFormat`."""
        records, damaged = [], []
        for path in sorted([*self.folder.glob("records/*.npz"), *self.folder.glob("failures/*.npz")]):
            try:
                records.append(Record.decode(_contents(path), str(path)))
            except Damaged as error:
                damaged.append(str(error))
            except FileNotFoundError:
                continue  # Another run has just mended this failure.
        return Contents(sorted(records, key=lambda record: record.header.stamp), damaged)

    def read_existing(self) -> Contents:
        contents = self.read()
        if not (contents.records or contents.damaged):
            raise InputError(f"{self.folder} holds no records. Give the --out folder of `sepbench run`.")
        return contents

    def write(self, record: Record) -> Record:
        """Store `record` as the latest word on its job."""
        header = record.header.model_copy(update={"stamp": time.time()})
        files = {name: each for name, each in record.arrays.items() if "/" in name}
        for name, each in files.items():
            write_atomic(self.folder / name, each.tobytes())
        arrays = {name: each for name, each in record.arrays.items() if name not in files}
        record, failed = Record(header, arrays), header.outcome == "failed"
        with replacing(self.path_of(header.job, failed=failed)) as file:
            archive.write(file, header.model_dump_json().encode(), record.arrays)
        if not failed:
            for path in (self.path_of(header.job, failed=True), *self.folder.glob(f"unfinished/{header.job.slot}-*")):
                path.unlink(missing_ok=True)
        return record

    def write_unfinished(self, job: Job, part: int, state: bytes) -> None:
        """Keep a part of a running job's work, until the job has a record."""
        write_atomic(self.folder / "unfinished" / f"{job.slot}-{job.key}-{part}.npz", state)

    def read_unfinished(self, job: Job) -> dict[int, bytes]:
        """The parts that are whole. Any other is simply done again."""
        parts = {}
        for path in self.folder.glob(f"unfinished/{job.slot}-{job.key}-*.npz"):
            with suppress(Exception):
                archive.unpack(state := path.read_bytes(), str(path))
                parts[int(path.stem.rpartition("-")[2])] = state
        return parts

    def load_weights(self, key: str) -> "dict[str, Tensor]":
        """The tensors under a job's `model_key` or `defense_key`; there may be none. Raises `Damaged`."""
        import safetensors.torch

        stored = self.read_weights(key)
        return safetensors.torch.load(stored) if stored else {}

    def read_weights(self, key: str) -> bytes | None:
        """A safetensors file, or None. Its name ends in its checksum. Raises `Damaged`."""
        for path in sorted(self.folder.glob(f"models/{key}-*.safetensors")):
            data = path.read_bytes()
            if path != self._weights_path(key, data):
                raise Damaged(f"{path} is damaged: its checksum does not match")
            return data
        return None

    def write_weights(self, key: str, data: bytes) -> None:
        path = self._weights_path(key, data)
        write_atomic(path, data)
        for other in set(self.folder.glob(f"models/{key}-*.safetensors")) - {path}:
            other.unlink(missing_ok=True)

    def _weights_path(self, key: str, data: bytes) -> Path:
        return self.folder / "models" / f"{key}-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs from writing the tables meanwhile, and clear away what killed runs left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".sepbench-lock"):
            clear_abandoned(self.folder)
            yield


def _contents(path: Path) -> bytes | mapped.Mapping:
    with path.open("rb") as file:
        return mapped.map_file(file, private=True) if path.stat().st_size >= mapped.LARGE else file.read()


def current(records: Sequence[Record]) -> list[Record]:
    """Of one folder's records, oldest first, those that no edit of a plugin file or of the data outdates."""
    latest = {name: digest for record in records for name, digest in record.header.job.versions.items()}
    by_slot = {record.header.job.slot: record for record in records}
    return [
        record
        for record in records
        if by_slot[record.header.job.slot] is record and record.header.job.versions.items() <= latest.items()
    ]
