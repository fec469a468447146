"""What a record's header says: the job, where it ran, and what the harness found besides the per-point arrays."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from sepbench.plugins.registry import default_name
from sepbench.results.archive import FORMAT

_LONGEST = 2000


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"


Brief = Annotated[str, AfterValidator(shortened)]
"""Text that a plugin writes, cut to a length that a table can hold."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants", protected_namespaces=())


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
    verifier: str
    rejection: Literal["error", "allowed"] = "error"
    threat: str = ""
    """In words, what the threat model says besides the norm and ε."""


class StoredSpec(Frozen):
    name: str
    params: dict[str, str]


class FileNote(Frozen):
    """A file that a job read. Only a dataset's file cannot run code."""

    role: Literal["plugin", "dataset", "parameter"]
    given: str
    path: str
    digest: str


def slot_of(identity: dict[str, object], eps: tuple[float, ...], points: int) -> str:
    named = (json.dumps(identity, separators=(",", ":"), ensure_ascii=False), eps, points)
    return hashlib.sha256(repr(named).encode()).hexdigest()[:20]


class Job(Frozen):
    """All that is needed to run a job again."""

    identity: Identity
    dataset: StoredSpec
    model: StoredSpec
    defense: StoredSpec
    attacks: tuple[StoredSpec, ...]
    eps: tuple[float, ...]
    points: int
    verifiers: tuple[StoredSpec, ...] = ()
    curve: bool = False
    """Whether no ε was given, so that the grid follows the data and each point's own bracket is narrowed."""
    proofs: bool = False
    """Whether proofs are written, for anyone to replay."""
    adversary_version: str = ""
    device: str = "cpu"
    files: tuple[FileNote, ...] = ()
    versions: dict[str, str] = {}
    """Digests of what a user may edit between runs: the data, and plugins from files."""
    model_key: str = ""
    defense_key: str = ""
    """Names the weights that the defense fitted, if it fitted any."""
    key: str = ""
    """Covers the parameters, the seed, the data and the source of the code that does the work."""
    lineage: str = ""
    """As `key`, but for the `efforts` of its stages. A job continues from one of its lineage with less effort."""
    efforts: tuple[float, ...] = ()
    file: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    """The `slot` of a migrated record."""

    @property
    def slot(self) -> str:
        """The name of the record's file. Editing code or data changes the key, but not the slot."""
        named = self.identity.model_dump(exclude_defaults=True) | ({"curve": True} if self.curve else {})
        return self.file or slot_of(named, self.eps, self.points)

    @property
    def title(self) -> str:
        who = self.identity
        adversary = f"{who.adversary}:{who.adversary_params}" if who.oblivious else who.adversary
        parts = [who.dataset, who.model, who.label, adversary, f"norm {who.norm}", f"seed {who.seed}"]
        parts += [] if who.verifier == default_name("verifier") else [f"verifier {who.verifier}"]
        return " / ".join(parts + ([] if who.rejection == "error" else ["rejection allowed"]))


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

    description: Brief
    dataset_description: Brief
    units: Brief
    dimension: int
    classes: int
    points_digest: str
    facts: dict[str, float]
    class_names: tuple[Brief, ...] = ()
    reading: Brief = ""
    """How a user's model was read, as the arguments that would declare it."""


class Level(Frozen):
    """What holds at one ε. Separations are shares; `implied` counts points."""

    separation: float
    separation_upper: float
    closed_form: float | None
    implied: int
    separation_all: float | None = None
    n_all: int = 0
    """The labelled points behind `separation_all`."""


class StepReport(Frozen):
    """One stage's work. `alone` counts, for each ε, the audit points that it broke by itself."""

    name: str
    access: str
    reason: Brief
    tried: int
    queries: int
    seconds: float
    alone: tuple[int, ...]
    budget: float | None = None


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
    chosen: Brief
    statistics: Brief
    timing: Timing
    fit_s: float
    provers: tuple[StepReport, ...] = ()
    """The proofs' work. In the arrays they are numbered after `steps`."""
    claimed: bool = False
    """Whether any of the certificate comes from code that is not sepbench's."""
    sampled: bool = False
    """Whether an abstention may be chance, and so is no witness."""
    draws: int = 0
    """For a random defense: how many fresh answers are behind each mean error."""
    false_certificate: Brief = ""
    """The evidence, if an error was found inside a deterministic certificate."""
    fingerprint: str = ""
    """Of the numbers that an outside defense held when it was built, wherever it had them from."""
    proofs: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    """The folder under `proofs/`, which is named by the digest of its model and its claims."""
    unreplayed: Brief = ""
    """Why a certified point has no proof, though proofs were asked for."""
    continued: bool = False
    """Whether the job started from the work of an earlier or an interrupted one."""


class Header(Frozen):
    """A record has a `score`, or else the `reason` why its job has none."""

    format: int = FORMAT
    written_as: Annotated[int, Field(ge=1, le=FORMAT)] = FORMAT
    """The format of the release that scored the job."""
    job: Job
    origin: Origin
    outcome: Literal["done", "not applicable", "failed"]
    reason: Brief = ""
    trace: str = ""
    about: About | None = None
    score: Score | None = None
    train_s: float = 0.0
    stamp: float = 0.0
    """When a run last asked for this job. Where two records give the same row, the later one counts."""

    @property
    def failure(self) -> str:
        """What went wrong, if anything. A job with a false certificate has failed, but keeps its attacks' row."""
        return self.score.false_certificate if self.score else self.reason or self.outcome
