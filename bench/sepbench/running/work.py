"""What a worker does: train a base model, or score a job. Orders carry all they need, so no disk is shared."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import safetensors.torch
import torch

from sepbench.contracts.errors import PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.host import quiet
from sepbench.plugins.building import Weights, build_model
from sepbench.plugins.registry import PluginFile, Registry, package_digest
from sepbench.plugins.specs import Spec, file_digest
from sepbench.results.record import FileNote, Job, Record
from sepbench.running.plan import NOT_IN_KEYS
from sepbench.running.turnstile import working
from sepbench.scoring.recording import origin_of as origin_of
from sepbench.scoring.recording import record_job as record_job
from sepbench.scoring.recording import spec_of as spec_of

_SECONDS = "train_s"
"""The entry of a weights file that holds the training time."""


@dataclass(frozen=True)
class Order:
    """Large inputs travel as parcels, named here by their digests, so that a worker is sent each only once."""

    run: str
    core: str
    """For a worker on a cluster: the digest that its sepbench must have."""
    device: str
    plugins: tuple[PluginFile, ...]
    files: tuple[FileNote, ...]
    task: str
    model: Spec
    weights: tuple[str, ...]

    @property
    def parcels(self) -> set[str]:
        return {self.task, *self.weights, *(note.digest for note in self.files)}

    def perform(self, parcels: Mapping[str, bytes]) -> object:
        raise NotImplementedError

    @contextmanager
    def _unpacked(self, parcels: Mapping[str, bytes]) -> Iterator[tuple[Registry, Task, Weights]]:
        """Fresh copies each time, so that a plugin that spoils its data spoils no other job's."""
        if self.core and self.core != package_digest("sepbench", NOT_IN_KEYS):
            raise PluginError("the worker has another version of sepbench than the one that planned the run.")
        configure(self.device)
        with working(lock_folder(self.run)), tempfile.TemporaryDirectory() as scratch:
            places = {note.given: _place(note, parcels[note.digest], Path(scratch)) for note in self.files}
            registry = Registry(self.plugins, lambda path: places.get(str(path), path))
            weights = {k: v for name in self.weights for k, v in safetensors.torch.load(parcels[name]).items()}
            yield registry, pickle.loads(parcels[self.task]).to(self.device), weights


@dataclass(frozen=True)
class Trained:
    """`weights` are stored. `pickled` only travels to this run's workers, and is None if pickling fails."""

    weights: bytes
    pickled: bytes | None


@dataclass(frozen=True)
class Train(Order):
    def perform(self, parcels: Mapping[str, bytes]) -> Trained:
        with self._unpacked(parcels) as (registry, task, weights):
            known, start = set(weights), quiet.clock()
            model = build_model(registry, registry.bind("model", self.model), task, weights)
            if set(weights) != known or _SECONDS not in weights:
                weights[_SECONDS] = torch.tensor(quiet.clock() - start + float(weights.get(_SECONDS, 0)))
            try:
                pickled = cloudpickle.dumps(model.source)
                pickle.loads(pickled)
            except Exception:  # Anything may hold what cannot be pickled. Workers then build it from weights.
                pickled = None
            return Trained(safetensors.torch.save(weights), pickled)


@dataclass(frozen=True)
class Evaluate(Order):
    job: Job
    command: str
    description: str
    """Of the dataset."""
    pickled: str | None

    @property
    def parcels(self) -> set[str]:
        return super().parcels | ({self.pickled} if self.pickled else set())

    def perform(self, parcels: Mapping[str, bytes]) -> Record:
        with self._unpacked(parcels) as (registry, task, weights):
            if self.pickled:
                base = Model(pickle.loads(parcels[self.pickled]), task.classes)
            else:
                base = build_model(registry, registry.bind("model", self.model), task, weights)
            defense = registry.bind("defense", spec_of(self.job.defense))
            attacks = [registry.bind("attack", spec_of(attack)) for attack in self.job.attacks]
            verifiers = [registry.bind("verifier", spec_of(verifier)) for verifier in self.job.verifiers]
            seconds = float(weights[_SECONDS])
            return record_job(
                self.job, task, base, defense, attacks, self.command, self.description, seconds, verifiers
            )


def lock_folder(run: str) -> Path:
    return Path(tempfile.gettempdir()) / f"sepbench-{run}"


def configure(device: str) -> None:
    """One thread and full precision: sums then run in one order, and rates do not depend on `--jobs`."""
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_float32_matmul_precision("highest")
    if device.startswith("cuda"):
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True


def _place(note: FileNote, data: bytes, scratch: Path) -> Path:
    """The file itself if this machine has it, or else a copy."""
    path = Path(note.path)
    if not (path.exists() and file_digest(path) == note.digest):
        path = scratch / note.digest / path.name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return path
