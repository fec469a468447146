"""Builds again what a record describes, running only code that the user has chosen to trust."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch

from sepbench.contracts.errors import InputError, NotApplicable
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Task, digest_of
from sepbench.host.trust import is_trusted
from sepbench.plugins.building import build_model, build_task
from sepbench.plugins.registry import PluginFile, Registry, describe
from sepbench.plugins.specs import file_digest
from sepbench.results.record import Damaged, FileNote, Job, Record
from sepbench.results.store import Store
from sepbench.running.work import spec_of
from sepbench.scoring.harness import fit
from sepbench.verify.evidence import discrepancies


class Rebuilder:
    """Keeps the last task and model, so records are best given in order of dataset and model."""

    def __init__(self, store: Store, plugins: Sequence[Path], device: str, *, trust: bool) -> None:
        self._store, self._device, self._trust = store, device, trust
        self._given = [PluginFile.read(path) for path in plugins]
        self._task: tuple[object, Task] | None = None
        self._model: tuple[object, Model] | None = None

    def check(self, record: Record) -> Iterator[str]:
        """What is wrong with `record`, if anything."""
        job, score, about = record.header.job, record.header.score, record.header.about
        if score is None or about is None:
            return
        try:
            registry = self._registry(job)
            task = self._load_task(job, registry)
            points = task.test[: job.points]
            if digest_of(points.x, points.y) != about.points_digest:
                yield "the dataset no longer gives the same test points"
                return
            defense, who = registry.bind("defense", spec_of(job.defense)), job.identity
            named = (str(spec_of(job.dataset)), str(spec_of(job.model)), defense.label, defense.plugin.name)
            if named != (who.dataset, who.model, who.label, who.defense):
                yield "its row names another dataset, model or defense than it was made with"
            draws = fit(job, task, self._load_model(job, registry, task), defense)
            with global_seed(seed_of("verify")):
                yield from discrepancies(record, score, task, draws)
        except (InputError, NotApplicable, Damaged) as error:
            yield f"cannot be rechecked: {error}"
        except Exception as error:
            yield f"cannot be rechecked: {describe(error)}"

    def _registry(self, job: Job) -> Registry:
        given = {file.digest: file for file in self._given}
        # Witnesses speak for themselves, so an attack's code is not needed.
        notes = [note for note in job.files if not (note.role == "plugin" and note.given.startswith("attack "))]
        plugins = [given.get(note.digest) or self._find(note) for note in notes if note.role == "plugin"]
        places = {note.given: self._find(note) for note in notes if note.role != "plugin"}
        data = {note.given for note in notes if note.role == "dataset"}

        def locate(path: Path) -> Path:
            if str(path) not in places:
                raise InputError(f"it names the file {str(path)!r} without its checksum.")
            return places[str(path)]

        registry = Registry(plugins, locate)
        for kind, spec in (("model", job.model), ("defense", job.defense)):
            pending = [registry.bind(kind, spec_of(spec))]  # type: ignore[arg-type]
            for bound in pending:
                pending += [registry.bind("model", inner) for inner in bound.wrapped]
                if data & {name for name, _ in bound.files.values()}:
                    raise InputError("it passes off a file of code as data.")
        return registry

    def _find(self, note: FileNote) -> Path:
        """The file, unchanged, where it was, at the path given, or beside the results."""
        name = Path(note.path).name
        places = (Path(note.path), Path(note.given), Path(name), self._store.folder / name)
        path = next((path for path in places if path.is_file() and file_digest(path) == note.digest), None)
        if path is None:
            raise InputError(f"{name} is missing or has changed. Put the file that the run used in this folder.")
        if note.role != "dataset" and not (self._trust or is_trusted(note.digest)):
            hint = f"--plugin {name}" if note.role == "plugin" else "--trust"
            raise InputError(f"{path} can run code, and you have not run it before. Read it, then pass {hint}.")
        return path

    def _load_task(self, job: Job, registry: Registry) -> Task:
        key = (job.dataset, job.versions.get(f"data {job.identity.dataset}"))
        if self._task is None or self._task[0] != key:
            self._task = key, build_task(registry.bind("dataset", spec_of(job.dataset))).to(self._device)
        return self._task[1]

    def _load_model(self, job: Job, registry: Registry, task: Task) -> Model:
        key = (job.dataset, job.model, job.model_key)
        if self._model is None or self._model[0] != key:
            stored = self._store.read_weights(job.model_key)
            weights = safetensors.torch.load(stored) if stored else {}
            self._model = key, build_model(registry, registry.bind("model", spec_of(job.model)), task, weights)
        return self._model[1]
