"""One job's record: a NumPy `.npz` archive of per-point arrays and a JSON header. It holds no pickles."""

import hashlib
import io
import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from sepbench.contracts.errors import InputError

FORMAT = 1


class Damaged(Exception):
    """A stored file is not what was written."""


class NewerFormat(InputError):
    """A stored file comes from a later release."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Identity(Frozen):
    """The columns that say which job a row is about."""

    dataset: str
    model: str
    defense: str
    params: str
    label: str
    adversary: str
    adversary_params: str
    oblivious: bool
    norm: str
    seed: int


class StoredSpec(Frozen):
    name: str
    params: dict[str, str]


class FileNote(Frozen):
    """A file that a job read. Only a dataset's file cannot run code."""

    role: Literal["plugin", "dataset", "parameter"]
    given: str
    path: str
    digest: str


class Job(Frozen):
    """All that is needed to run a job again."""

    identity: Identity
    dataset: StoredSpec
    model: StoredSpec
    defense: StoredSpec
    attacks: tuple[StoredSpec, ...]
    eps: tuple[float, ...]
    points: int
    device: str = "cpu"
    files: tuple[FileNote, ...] = ()
    versions: dict[str, str] = {}
    """Digests of what a user may edit between runs: the data, and plugins from files."""
    model_key: str = ""
    key: str = ""
    """Covers the parameters, the seed, the data and the source of the code that does the work."""

    @property
    def slot(self) -> str:
        """The name of the record's file. Editing code or data changes the key, but not the slot."""
        named = (self.identity.model_dump_json(), self.eps, self.points)
        return hashlib.sha256(repr(named).encode()).hexdigest()[:20]

    @property
    def title(self) -> str:
        who = self.identity
        adversary = f"{who.adversary}:{who.adversary_params}" if who.oblivious else who.adversary
        return f"{who.dataset} / {who.model} / {who.label} / {adversary} / norm {who.norm} / seed {who.seed}"


class Origin(Frozen):
    command: str
    version: str
    hardware: str
    libraries: str

    @property
    def run(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:8]


class About(Frozen):
    """What the leaderboard says about the task and the defense."""

    description: str
    dataset_description: str
    units: str
    dimension: int
    classes: int
    points_digest: str
    facts: dict[str, float]


class Level(Frozen):
    """What holds at one ε. Separations are shares; `implied` counts points."""

    separation: float
    separation_upper: float
    closed_form: float | None
    implied: int


class StepReport(Frozen):
    """One attack's work. `alone` counts, for each ε, the audit points that it broke by itself."""

    name: str
    access: str
    reason: str
    tried: int
    queries: int
    seconds: float
    alone: tuple[int, ...]


class Timing(Frozen):
    """Microseconds and base-model evaluations per query. Cold is the first pass over the points."""

    query_us: float
    query_cold_us: float
    query_single_us: float
    query_single_cold_us: float
    base_evals: float
    base_evals_cold: float


class Score(Frozen):
    """What the harness found, besides the per-point arrays."""

    levels: tuple[Level, ...]
    alpha: float | None
    steps: tuple[StepReport, ...]
    sample: int
    together: tuple[int, ...]
    flags: tuple[str, ...]
    repeatable: bool
    chosen: str
    statistics: str
    timing: Timing
    fit_s: float


class Header(Frozen):
    """A record has a `score`, or else the `reason` why its job has none."""

    format: int = FORMAT
    job: Job
    origin: Origin
    outcome: Literal["done", "not applicable", "failed"]
    reason: str = ""
    trace: str = ""
    about: About | None = None
    score: Score | None = None
    train_s: float = 0.0
    stamp: float = 0.0
    """When a run last asked for this job. Where two records give the same row, the later one counts."""


Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Record:
    """docs/formats.md lists the arrays."""

    header: Header
    arrays: Arrays = field(default_factory=dict)

    def encode(self) -> bytes:
        header = self.header.model_dump_json().encode()
        members = {"header": _bytes(header), "checksum": _bytes(_checksum(header, self.arrays)), **self.arrays}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **members)  # type: ignore[arg-type]
        return buffer.getvalue()

    @classmethod
    def decode(cls, data: bytes, name: str) -> "Record":
        """Raises `Damaged` or `NewerFormat`, with `name` in the message."""
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as archive:
                header = archive["header"].tobytes()
                fields = json.loads(header)
                if fields["format"] > FORMAT:
                    raise NewerFormat(
                        f"{name} has record format {fields['format']}, and this sepbench reads up to {FORMAT}. "
                        "Upgrade sepbench, or use another folder."
                    )
                arrays = {member: archive[member] for member in archive.files if member != "header"}
            if arrays.pop("checksum").tobytes() != _checksum(header, arrays):
                raise ValueError("its checksum does not match")
            return cls(Header.model_validate(fields), arrays)
        except NewerFormat:
            raise
        except Exception as error:  # zipfile, zlib, numpy, json and pydantic each have their own.
            raise Damaged(f"{name} is damaged: {str(error).partition('.')[0][:120]}") from None


def _bytes(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, dtype=np.uint8)


def _checksum(header: bytes, arrays: Arrays) -> bytes:
    digest = hashlib.sha256(header)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}{array.dtype.str}".encode() + array.tobytes())
    return digest.digest()
