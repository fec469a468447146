"""A job's proofs as files: the model, what is claimed of each point, and a proof for each claim."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sepbench.results.archive import Arrays
from sepbench.results.record import Record

CLAIMS = "claims"


def name_of(model: bytes, claims: bytes) -> str:
    """Of the folder. A record holds it, and so names its model and its claims."""
    return hashlib.sha256(hashlib.sha256(model).digest() + claims).hexdigest()[:20]


def as_arrays(name: str, files: Mapping[str, bytes]) -> Arrays:
    """Files travel with a record's arrays, under names with a slash, until the store takes them out."""
    return {f"proofs/{name}/{file}": np.frombuffer(data, np.uint8) for file, data in files.items()}


def top_levels(arrays: Arrays, grid: tuple[float, ...]) -> Any:
    """(n,) the largest ε at which each point is certified, or 0."""
    return np.array((0.0, *grid))[arrays["certified"].sum(0)]


@dataclass(frozen=True)
class ProofFolder:
    path: Path

    @classmethod
    def of(cls, run: Path, name: str) -> "ProofFolder":
        return cls(run / "proofs" / name)

    def proof(self, point: int) -> Path:
        return self.path / f"{point}.proof"

    def models(self) -> Iterator[Path]:
        return iter(sorted(self.path.glob("model.*")))


def has_its_proofs(run: Path, record: Record) -> bool:
    """False if its proofs have been deleted, so that its job must run again."""
    if not (record.header.score and record.header.score.proofs):
        return True
    folder = ProofFolder.of(run, record.header.score.proofs)
    return any(folder.models()) and (folder.path / CLAIMS).is_file()
