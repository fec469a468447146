"""Expands a suite into jobs. Everything that can be refused is refused here, before any training."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from sepbench import __version__
from sepbench.contracts.errors import InputError, NotApplicable
from sepbench.contracts.geometry import Threat
from sepbench.contracts.task import Task
from sepbench.plugins.building import build_task
from sepbench.plugins.registry import Registry, describe, package_digest
from sepbench.plugins.specs import Bound, Spec, file_digest
from sepbench.results.record import FileNote, Job, StoredSpec
from sepbench.scoring.identity import adversaries as adversaries
from sepbench.scoring.identity import identify as identify
from sepbench.scoring.identity import version_of
from sepbench.separation.graph import refuse_if_dense
from sepbench.suites.suite import MAX_JOBS, Experiment, Suite

NOT_IN_KEYS = ("authoring", "claims", "cli", "reports", "speed", "verify")
"""The parts of the core that cannot change a record."""


@dataclass(frozen=True)
class BaseModel:
    """A base model to train once. `wraps` are the keys of the models inside it, outermost first."""

    key: str
    dataset: str
    spec: Spec
    wraps: tuple[str, ...]
    files: tuple[FileNote, ...]


@dataclass
class Plan:
    registry: Registry
    device: str = "cpu"
    tasks: dict[str, Task] = field(default_factory=dict)
    """By the dataset's label."""
    models: dict[str, BaseModel] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    """By slot."""
    _notes: dict[tuple[str, str], FileNote] = field(default_factory=dict)

    def add_suite(self, suite: Suite) -> None:
        sizes = [
            e.seeds * len(e.datasets) * max(1, len(e.models)) * len(e.defenses) * len(e.norms)
            for e in suite.experiments
        ]
        if sum(sizes) > MAX_JOBS:
            raise InputError(f"the suite has {sum(sizes):,} jobs or more, and the limit is {MAX_JOBS:,}.")
        # Names first: a misspelling in the last experiment should not wait for the first one's download.
        for e in suite.experiments:
            named = {
                "dataset": e.datasets,
                "model": e.models,
                "defense": e.defenses,
                "attack": e.attacks,
                "verifier": e.verifiers,
            }
            for kind, specs in named.items():
                for spec in specs:
                    self.registry.bind(kind, spec)  # type: ignore[arg-type]
        for experiment in suite.experiments:
            for dataset in experiment.datasets:
                self._add(experiment, dataset)

    def _add(self, experiment: Experiment, spec: Spec) -> None:
        dataset = self.registry.bind("dataset", spec)
        if dataset.label not in self.tasks:
            self.tasks[dataset.label] = build_task(dataset)
        task = self.tasks[dataset.label]
        threats = [Threat(norm, experiment.eps, rejection=experiment.rejection) for norm in experiment.norms]
        try:
            check_task(task, threats, experiment.points)
        except InputError as error:
            raise InputError(f"dataset {dataset.label}: {error}") from None
        models = [self._add_model(dataset, model) for model in experiment.models or [Spec.parse(task.model)]]
        lineups = list(adversaries([self.registry.bind("attack", attack) for attack in experiment.attacks]))
        verifiers = [self.registry.bind("verifier", verifier) for verifier in experiment.verifiers]
        for model, threat, defense_spec in itertools.product(models, threats, experiment.defenses):
            defense = self.registry.bind("defense", defense_spec)
            run_check(defense, threat, task.dimension)
            for attacks, seed in itertools.product(lineups, range(experiment.seeds)):
                used = [dataset, defense, *attacks, *verifiers]
                files = {*model.files, *(note for bound in used for note in self._files(bound))}
                edited = {f"data {dataset.label}": task.digest}
                edited |= {f"{note.role} {note.given}": note.digest for note in files}
                job = Job(
                    identity=identify(
                        dataset.label, str(model.spec), defense, attacks, threat.norm, seed, verifiers, threat.rejection
                    ),
                    dataset=_stored(spec),
                    model=_stored(model.spec),
                    defense=_stored(defense_spec),
                    attacks=tuple(_stored(Spec.parse(attack.label)) for attack in attacks),
                    verifiers=tuple(map(_stored, experiment.verifiers)),
                    adversary_version=version_of(attacks),
                    eps=threat.eps,
                    points=min(experiment.points, len(task.test)),
                    device=self.device,
                    files=tuple(sorted(files, key=lambda note: (note.role, note.given))),
                    versions=dict(sorted(edited.items())),
                    model_key=model.key,
                )
                key = _hash(job.slot, model.key, *map(self._fingerprint, used))
                self.jobs[job.slot] = job.model_copy(update={"key": key})

    def _add_model(self, dataset: Bound, spec: Spec) -> BaseModel:
        task, model = self.tasks[dataset.label], self.registry.bind("model", spec)
        run_check(model, task)
        inner = [self._add_model(dataset, Spec.parse(wrapped)) for wrapped in model.wrapped]
        wraps = tuple(key for each in inner for key in (each.key, *each.wraps))
        core = (__version__, package_digest("sepbench", NOT_IN_KEYS), torch.__version__, self.device.partition(":")[0])
        key = _hash(core, task.digest, self._fingerprint(dataset), self._fingerprint(model), wraps)
        files = (*self._files(model), *(note for each in inner for note in each.files))
        self.models[key] = BaseModel(key, dataset.label, spec, wraps, files)
        return self.models[key]

    def _fingerprint(self, bound: Bound) -> tuple[str, ...]:
        files = (note.digest for note in self._files(bound))
        return (bound.plugin.name, bound.params, self.registry.source_digest(bound.plugin), *files)

    def _files(self, bound: Bound) -> Iterator[FileNote]:
        if file := self.registry.file_of(bound.plugin):
            name = f"{bound.plugin.kind} {bound.plugin.name}"
            yield FileNote(role="plugin", given=name, path=str(file.path), digest=file.digest)
        for given, path in bound.files.values():
            role = "dataset" if bound.plugin.kind == "dataset" else "parameter"
            if (role, given) not in self._notes:
                note = {"role": role, "given": given, "path": str(path), "digest": file_digest(path)}
                self._notes[role, given] = FileNote.model_validate(note)
            yield self._notes[role, given]


def check_task(task: Task, threats: Sequence[Threat], points: int) -> None:
    """Refuse data that cannot be scored at these ε."""
    task.require_splits()
    test = task.test[:points]
    largest, feature = test.x.abs().amax(0).max(0)
    for threat in threats:
        for eps in threat.eps:
            if 0 < eps < 4 * torch.finfo(torch.float32).eps * largest:
                raise InputError(
                    f"eps={eps:g} is lost in float32 rounding, because feature {int(feature)} reaches "
                    f"{float(largest):g}. Centre or scale the data (tables take --scale), or use a larger ε."
                )
        refuse_if_dense(test.x, test.y, threat.reach * threat.conflict_scale, threat.norm)


def run_check(bound: Bound, *context: object) -> None:
    """Let a plugin refuse its parameters. Inapplicability is left for its job to record."""
    try:
        if bound.plugin.check:
            bound.plugin.check(*context, **bound.values)
    except NotApplicable:
        return
    except Exception as error:
        reason = error if isinstance(error, InputError) else describe(error)
        raise InputError(f"{bound.plugin.kind} {bound.label}: {reason}") from None


def _stored(spec: Spec) -> StoredSpec:
    return StoredSpec(name=spec.name, params=spec.params)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
