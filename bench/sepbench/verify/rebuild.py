"""Builds again what a record describes, running only code that the user has chosen to trust."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch

from sepbench.contracts.declarations import in_words
from sepbench.contracts.errors import FalseCertificate, InputError, NotApplicable
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Task, digest_of
from sepbench.host.trust import is_trusted
from sepbench.plugins.digests import bytes_digest, file_digest
from sepbench.plugins.former import stored_defense, stored_task
from sepbench.plugins.loading import PluginFile
from sepbench.plugins.models import build_model
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import Bound
from sepbench.plugins.weights import Weights
from sepbench.results import flags
from sepbench.results.archive import FORMAT, Damaged
from sepbench.results.header import About, FileNote, Header, Job, Score, shortened
from sepbench.results.migration import rules_of
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.floor import conflicts_at_each_eps
from sepbench.scoring.harness import examined, face, statistics_of
from sepbench.scoring.memory import Stateful
from sepbench.scoring.recording import spec_of
from sepbench.scoring.strong import Course
from sepbench.verify.arrays import contradictions, malformed
from sepbench.verify.evidence import discrepancies
from sepbench.verify.floors import wrong_floors
from sepbench.verify.naming import misdescribed, misnamed
from sepbench.verify.proofs import in_conflict, misattributed, unproven
from sepbench.verify.rerun import is_its_adversary, mistimed, other_statistics, repeats_exactly, unearned


class Rebuilder:
    """Keeps the last task and model, so records are best given in order of dataset and model."""

    def __init__(self, store: Store, plugins: Sequence[Path], device: str, *, trust: bool) -> None:
        self._store, self._device, self._trust = store, device, trust
        self._given = [PluginFile.read(path) for path in plugins]
        self._task: tuple[object, Task] | None = None
        self._model: tuple[object, Model] | None = None

    def check(self, record: Record) -> Iterator[str]:
        """What is wrong with `record`, if anything."""
        score, about = record.header.score, record.header.about
        if score is None or about is None:
            return
        try:
            if faults := list(malformed(record, score)):
                yield from faults
                return
            yield from contradictions(record, score)
            with global_seed(seed_of("verify")):
                yield from self._against_the_code(record, score, about)
        except FalseCertificate as error:
            yield f"its certificate is false: {error}"
        except Stateful:
            yield "it lacks the flag stateful: the defense's answers change when it is asked for its certificate"
        except (InputError, NotApplicable, Damaged) as error:
            yield f"cannot be rechecked: {error}"
        except Exception as error:
            yield f"cannot be rechecked: {describe(error)}"

    def sources(self, record: Record) -> tuple[Registry, Task]:
        """The plugins and the data of a record that has a score."""
        assert record.header.about is not None
        registry = self._registry(record.header.job)
        return registry, self._load_task(record.header, record.header.about, registry)

    def _against_the_code(self, record: Record, score: Score, about: About) -> Iterator[str]:
        header, job = record.header, record.header.job
        current, rules = header.written_as == FORMAT, rules_of(header)
        registry, task = self.sources(record)
        points = task.test[: job.points]
        if digest_of(points.x, points.y) != about.points_digest:
            yield "the dataset no longer gives the same test points"
            return
        index = record.arrays.get("index")
        if not np.array_equal(record.arrays["y"], points.y.cpu()):
            yield "its labels are not the dataset's"
            return
        if index is not None and task.index is not None and not np.array_equal(index, task.index[: job.points].cpu()):
            yield "its points have other numbers in the dataset"
        defense, attacks = registry.bind("defense", spec_of(job.defense)), self._attacks(job)
        yield from misnamed(header, defense, attacks, current=current)
        dataset = registry.find("dataset", job.dataset.name)
        if current and (about.description, about.dataset_description) != (
            shortened(defense.plugin.description),
            shortened(dataset.description),
        ):
            yield "it describes another defense or dataset than it was made with"
        if job.identity.threat != (in_words(task) if current else ""):
            yield "its row names another threat model than it was made with"
        if not current:
            defense = stored_defense(defense, score.chosen, header.written_as, registry)
        base = self._load_model(job, registry, task, header.written_as)
        contestant = Contestant.build(job, task, base, defense, self._fitted(job))
        if not contestant.built_in:
            self._task = self._model = None  # It may change either.
        contestant.fresh_noise = rules.fresh_noise
        verifiers = [registry.bind("verifier", spec_of(verifier)) for verifier in job.verifiers]
        ranks = not flags.AGAINST_PROOF.intersection(score.flags)
        again = None
        # First, and in the run's own order, since a defense may fill its cells as it is asked.
        with global_seed(seed_of("harness", job.identity.seed)):
            timing = examined(contestant, points)
            if not score.repeatable and (not contestant.trusted or "undeclared-randomness" in score.flags):
                # The run asked more, and may have seen a rare change of mind.
                contestant.judge = replace(contestant.judge, repeatable=False)
            named = not current or attacks is None or is_its_adversary(score, attacks, contestant, len(points))
            attacked = attacks is not None and named and ranks and (current or score.claimed)
            if attacked or "certified" in record.arrays:
                course = Course(search=False, narrow=job.curve)
                again = face(contestant, attacks if attacks and attacked else (), verifiers, points, course)
            statistics = statistics_of(contestant.classifier, points)
        if not named:
            yield "its attacks and their budgets are not those of the adversary that it names"
        yield from misdescribed(about, score, task, contestant, rules, current=current)
        exact = current and attacked and repeats_exactly(header, score, contestant, self._device)
        if again and attacked:
            yield from unearned(record, score, again, contestant, current=current, exact=exact)
        if current and attacked and not score.continued:
            yield from other_statistics(score.statistics, statistics, exact=exact)
        if current and job.device == self._device:
            yield from mistimed(score, timing, contestant)
        yield from discrepancies(record, score, contestant, points)
        threat = contestant.setting.threat
        found = list(
            conflicts_at_each_eps(points, threat, task.box, relaxed=not (rules.integer_floor and _fixed(score)))
        )
        if again and "certified" in record.arrays:
            if score.proofs:
                from sepbench.verify.replay import against_the_model

                yield from against_the_model(self._store.folder, record, score, contestant, verifiers, points)
            yield from unproven(record, score, contestant, verifiers, points, again)
            yield from misattributed(record, score, again, exact=exact) if current else ()
            yield from in_conflict(score, again, found)
        yield from wrong_floors(record, score, task, threat, found)

    def _fitted(self, job: Job) -> Weights:
        stored = self._store.read_weights(job.defense_key) if job.defense_key else None
        return safetensors.torch.load(stored) if stored else {}

    def _attacks(self, job: Job) -> list[Bound] | None:
        """Witnesses speak for themselves, so a stranger's attack need not be trusted, or even be at hand."""
        theirs = tuple(note for note in job.files if note.given.startswith("attack "))
        without = job.model_copy(update={"files": tuple(note for note in job.files if note not in theirs)})
        for version in (job, without):  # A missing file is no excuse for an attack that is installed.
            try:
                registry = self._registry(version, attacks=True)
                return [registry.bind("attack", spec_of(attack)) for attack in job.attacks]
            except InputError:
                if not theirs:
                    raise
        return None

    def _registry(self, job: Job, *, attacks: bool = False) -> Registry:
        given = {digest: file for file in self._given for digest in _digests(file.path)}
        notes = [
            note for note in job.files if attacks or not (note.role == "plugin" and note.given.startswith("attack "))
        ]
        plugins = [given.get(note.digest) or self._find(note) for note in notes if note.role == "plugin"]
        places = {note.given: self._find(note) for note in notes if note.role != "plugin"}
        data = {note.given for note in notes if note.role == "dataset"}

        def locate(path: Path) -> Path:
            if str(path) not in places:
                raise InputError(f"it names the file {str(path)!r} without its checksum.")
            return places[str(path)]

        registry = Registry(plugins, locate)
        for kind, spec in (
            ("model", job.model),
            ("defense", job.defense),
            *(("verifier", each) for each in job.verifiers),
            *(("attack", each) for each in job.attacks if attacks),
        ):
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
        path = next((path for path in places if path.exists() and note.digest in _digests(path)), None)
        if path is None:
            raise InputError(
                f"{name} is missing or has changed, or a module that it imports has. "
                "Put the run's files in this folder."
            )
        if note.role != "dataset" and not (self._trust or is_trusted(file_digest(path))):
            hint = f"--plugin {name}" if note.role == "plugin" else "--trust"
            raise InputError(f"{path} can run code, and you have not run it before. Read it, then pass {hint}.")
        return path

    def _load_task(self, header: Header, about: About, registry: Registry) -> Task:
        job = header.job
        key = (job.dataset, job.versions.get(f"data {job.identity.dataset}"), header.written_as)
        if self._task is None or self._task[0] != key:
            task = stored_task(registry, spec_of(job.dataset), header.written_as, job.points, about.points_digest)
            self._task = key, task.to(self._device)
        return self._task[1]

    def _load_model(self, job: Job, registry: Registry, task: Task, written_as: int) -> Model:
        key = (job.dataset, job.model, job.model_key, written_as)
        if self._model is None or self._model[0] != key:
            stored = self._store.read_weights(job.model_key)
            weights = safetensors.torch.load(stored) if stored else {}
            self._model = key, build_model(registry, registry.bind("model", spec_of(job.model)), task, weights)
        return self._model[1]


def _digests(path: Path) -> set[str]:
    """A file's digest with the modules that it imports and, as records of format 1 have it, without them."""
    return {file_digest(path), *([bytes_digest(path)] if path.suffix == ".py" and path.is_file() else [])}


def _fixed(score: Score) -> bool:
    return score.repeatable or score.sampled
