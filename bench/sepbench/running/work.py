"""What a worker does: train a base model, or score a job. Orders carry all they need, so no disk is shared."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
import torch

from sepbench.contracts.errors import PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.host import progress, quiet
from sepbench.host.arithmetic import keep_plain
from sepbench.plugins.building import build_task
from sepbench.plugins.declaring import Kind
from sepbench.plugins.digests import is_python
from sepbench.plugins.loading import PluginFile
from sepbench.plugins.models import build_model
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound, Spec
from sepbench.plugins.weights import Weights
from sepbench.results.header import FileNote, Job
from sepbench.results.record import Record
from sepbench.running.keys import SCORING, core_digest
from sepbench.running.parcels import Parcel
from sepbench.running.shipping import placed
from sepbench.running.turnstile import working
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.fingerprint import model_fingerprint
from sepbench.scoring.history import History
from sepbench.scoring.recording import record_job, spec_of

_TRAIN_S, _FIT_S = "train_s", "fit_s"
"""The entries that hold, beside a model's or a defense's weights, how long it took to make them."""


@dataclass(frozen=True)
class Load:
    """Run plugin files, to learn whether a process survives that."""

    plugins: tuple[PluginFile, ...]
    parcels: set[str]

    def perform(self, parcels: Mapping[str, Parcel]) -> None:
        Registry(self.plugins)


@dataclass(frozen=True)
class Data:
    """A task's parcel, and how to build the task where that cannot be opened."""

    parcel: str
    spec: Spec
    files: tuple[FileNote, ...]
    digest: str
    description: str
    plugin_file: PluginFile | None


@dataclass(frozen=True)
class Order:
    """Large inputs travel as parcels, named here, so that a worker is sent each only once."""

    run: str
    core: str
    """For a worker on a cluster: the digest that its sepbench must have."""
    code: tuple[tuple[Kind, str, str], ...]
    """Likewise the kind, the name and the digest of each plugin in use."""
    device: str
    plugins: tuple[PluginFile, ...]
    files: tuple[FileNote, ...]
    data: Data
    model: Spec
    weights: tuple[str, ...]

    @property
    def parcels(self) -> set[str]:
        return {self.data.parcel, *self.weights, *(note.digest for note in self.files)}

    def perform(self, parcels: Mapping[str, Parcel]) -> object:
        raise NotImplementedError

    @contextmanager
    def _unpacked(self, parcels: Mapping[str, Parcel]) -> Iterator[tuple[Registry, Task, Weights]]:
        if self.core and self.core != core_digest(SCORING):
            raise PluginError("the worker has another version of sepbench than the one that planned the run.")
        configure(self.device)
        with working(lock_folder(self.run)), tempfile.TemporaryDirectory() as scratch:
            places = {note.given: Path(note.path) for note in self.data.files}
            places |= {note.given: placed(note, parcels[note.digest], Path(scratch)) for note in self.files}
            registry = Registry(self.plugins, lambda path: places.get(str(path), path))
            for kind, name, digest in self.code:
                if registry.source_digest(registry.get(kind, name)) != digest:
                    raise PluginError(f"the worker has another version of the {kind} {name}, or of what it imports.")
            weights = {k: v for name in self.weights for k, v in safetensors.torch.load(parcels[name].open()).items()}
            yield registry, self._task(registry, parcels[self.data.parcel]).to(self.device), weights

    def _task(self, registry: Registry, parcel: Parcel) -> Task:
        task = None
        with suppress(Exception):
            file = self.data.plugin_file
            with file.entered() if file else nullcontext():
                task = parcel.open()
        if isinstance(task, Task):
            return task
        built = build_task(registry.bind("dataset", self.data.spec))
        if built.digest != self.data.digest:
            raise PluginError(f"dataset {self.data.spec} cannot be pickled, and gives other data when built again.")
        return built


@dataclass(frozen=True)
class Trained:
    """`weights` are stored. `source` only travels to this run's workers; without it they build from the weights."""

    weights: bytes
    source: Parcel | None
    warnings: tuple[str, ...]
    fingerprint: str


@dataclass(frozen=True)
class Train(Order):
    foreign: bool

    def perform(self, parcels: Mapping[str, Parcel]) -> Trained:
        with self._unpacked(parcels) as (registry, task, weights):
            progress.report("building the model")
            known, start, bound = set(weights), quiet.clock(), registry.bind("model", self.model)
            model = build_model(registry, bound, task, weights)
            if set(weights) != known or _TRAIN_S not in weights:
                weights[_TRAIN_S] = torch.tensor(quiet.clock() - start + float(weights.get(_TRAIN_S, 0)))
            source = None
            if not _imports_from_beside(registry, bound):
                with suppress(Exception):  # Anything may hold what cannot be pickled.
                    source = Parcel.of(model.source)
            fingerprint = model_fingerprint(model, task) if self.foreign else ""
            return Trained(safetensors.torch.save(weights), source, model.warnings, fingerprint)


@dataclass(frozen=True)
class Scored:
    record: Record
    weights: bytes | None
    """What the defense fitted, if that was more than it was given."""


@dataclass(frozen=True)
class Evaluate(Order):
    job: Job
    command: str
    source: str | None
    fitted: str | None
    """The parcel of the defense's stored weights."""
    history: str | None = None
    """The parcel of the work that the job starts from."""

    @property
    def parcels(self) -> set[str]:
        return super().parcels | {name for name in (self.source, self.fitted, self.history) if name}

    def perform(self, parcels: Mapping[str, Parcel]) -> object:
        with self._unpacked(parcels) as (registry, task, weights):
            job, base = self.job, self._base(registry, task, weights, parcels)
            defense = registry.bind("defense", spec_of(job.defense))
            attacks = [registry.bind("attack", spec_of(attack)) for attack in job.attacks]
            verifiers = [registry.bind("verifier", spec_of(verifier)) for verifier in job.verifiers]
            fitted = self._fitted(parcels)
            history = replace(parcels[self.history].open() if self.history else History(), save=progress.save)
            known, about = set(fitted), (self.command, self.data.description, float(weights[_TRAIN_S]))
            record = record_job(job, task, base, defense, attacks, *about, verifiers, fitted, history)
        if fitted and (score := record.header.score):
            # A row states what fitting costs, whichever job paid for it.
            fitted.setdefault(_FIT_S, torch.tensor(score.fit_s, dtype=torch.float64))
            score = score.model_copy(update={"fit_s": max(score.fit_s, float(fitted[_FIT_S]))})
            record = replace(record, header=record.header.model_copy(update={"score": score}))
        return Scored(record, safetensors.torch.save(fitted) if set(fitted) != known else None)

    def _fitted(self, parcels: Mapping[str, Parcel]) -> Weights:
        return safetensors.torch.load(parcels[self.fitted].open()) if self.fitted else {}

    def _base(self, registry: Registry, task: Task, weights: Weights, parcels: Mapping[str, Parcel]) -> Model:
        if self.source:
            with suppress(Exception):  # Some pickles load only in the process that made them.
                return Model(parcels[self.source].open(), task.classes)
        return build_model(registry, registry.bind("model", self.model), task, weights)


@dataclass(frozen=True)
class Recognise(Evaluate):
    """Build a job's defense, and give its fingerprint."""

    def perform(self, parcels: Mapping[str, Parcel]) -> str:
        with self._unpacked(parcels) as (registry, task, weights):
            base, defense = (
                self._base(registry, task, weights, parcels),
                registry.bind("defense", spec_of(self.job.defense)),
            )
            return Contestant.build(self.job, task, base, defense, self._fitted(parcels)).fingerprint()


def lock_folder(run: str) -> Path:
    return Path(tempfile.gettempdir()) / f"sepbench-{run}"


def configure(device: str) -> None:
    """One thread and full precision: sums then run in one order, and rates do not depend on `--jobs`."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    keep_plain()
    if device.startswith("cuda"):
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True


def _imports_from_beside(registry: Registry, model: Bound) -> bool:
    """A pickle names such a module, and by that name another folder's may answer in another worker."""
    files = [registry.file_of(model.plugin), *(PluginFile.read(p) for _, p in model.files.values() if is_python(p))]
    inner = (_imports_from_beside(registry, registry.bind("model", spec)) for spec in model.wrapped)
    return any(file.beside for file in files if file) or any(inner)
