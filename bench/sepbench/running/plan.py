"""Expands a suite into jobs. Everything that can be refused is refused here, before any training."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sepbench.contracts.declarations import in_words
from sepbench.contracts.errors import InputError, NotApplicable
from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Task
from sepbench.plugins.building import build_task
from sepbench.plugins.declaring import Plugin
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import FOLDERS, Bound, Spec, parameters
from sepbench.results.header import FileNote, Job, StoredSpec
from sepbench.running.keys import EFFORT, Keys
from sepbench.scoring.grid import MOST_EPS, least_eps, natural_grid
from sepbench.scoring.identity import adversaries, identify, version_of
from sepbench.separation.graph import refuse_if_dense
from sepbench.separation.points import Points
from sepbench.suites.experiment import MAX_JOBS, Experiment
from sepbench.suites.suite import Suite


@dataclass(frozen=True)
class BaseModel:
    """A base model to train once. `wraps` are the keys of the models inside it, outermost first."""

    key: str
    dataset: str
    spec: Spec
    wraps: tuple[str, ...]
    files: tuple[FileNote, ...]
    plugins: tuple[Plugin, ...]
    versions: dict[str, str]
    foreign: bool
    """Whether its weights may come from anywhere, so that only building it shows what it is."""

    @property
    def title(self) -> str:
        return f"{self.dataset} / {self.spec}"


@dataclass
class Plan:
    registry: Registry
    device: str = "cpu"
    proofs: bool = False
    tasks: dict[str, Task] = field(default_factory=dict)
    """By the dataset's label."""
    datasets: dict[str, tuple[Spec, Bound]] = field(default_factory=dict)
    models: dict[str, BaseModel] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    """By slot."""
    plugins: dict[str, tuple[Plugin, ...]] = field(default_factory=dict)
    """By slot: those that the job's worker calls."""
    cautions: dict[str, None] = field(default_factory=dict)
    """What the user should know about the data, each once."""

    def __post_init__(self) -> None:
        self.keys = Keys(self.registry, self.device)
        self._checked: set[tuple[object, ...]] = set()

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
            for dataset, model in itertools.product(experiment.datasets, experiment.models or [None]):
                self._add(experiment, self._as_paired(dataset, model), model)

    def _add(self, experiment: Experiment, spec: Spec, model_spec: Spec | None) -> None:
        dataset = self.registry.bind("dataset", spec)
        if dataset.label not in self.tasks:
            self.tasks[dataset.label] = build_task(dataset)
            self.datasets[dataset.label] = spec, dataset
        task = self.tasks[dataset.label]
        threats = [
            Threat.of(norm, experiment.eps or natural_grid(task, norm), rejection=experiment.rejection)
            for norm in experiment.norms
        ]
        if (asked := (dataset.label, experiment.points, *threats)) not in self._checked:
            try:
                check_task(task, threats, experiment.points)
            except InputError as error:
                raise InputError(f"dataset {dataset.label}: {error}") from None
            self._checked.add(asked)
            self.cautions |= dict.fromkeys(f"{dataset.label}: {text}" for text in task.cautions(experiment.points))
        model = self._add_model(dataset, model_spec or Spec.parse(task.model))
        lineups = list(adversaries([self.registry.bind("attack", attack) for attack in experiment.attacks]))
        verifiers = [self.registry.bind("verifier", verifier) for verifier in experiment.verifiers]
        for threat, defense_spec in itertools.product(threats, experiment.defenses):
            defense = self.registry.bind("defense", defense_spec)
            run_check(defense, threat, task.dimension)
            for attacks, seed in itertools.product(lineups, range(experiment.seeds)):
                stages = [*attacks, *verifiers]
                used = [dataset, defense, *stages]
                files = {*model.files, *(note for bound in used for note in self.keys.notes(bound))}
                edited = {f"data {dataset.label}": task.digest} | model.versions
                edited |= {name: digest for bound in used for name, digest in self.keys.versions(bound).items()}
                job = Job(
                    identity=identify(
                        dataset.label,
                        str(model.spec),
                        defense,
                        attacks,
                        threat.norm,
                        seed,
                        verifiers,
                        threat.rejection,
                        in_words(task),
                    ),
                    dataset=_stored(spec),
                    model=_stored(model.spec),
                    defense=_stored(defense_spec),
                    attacks=tuple(_stored(Spec.parse(attack.label)) for attack in attacks),
                    verifiers=tuple(map(_stored, experiment.verifiers)),
                    adversary_version=version_of(attacks),
                    eps=threat.eps,
                    curve=not experiment.eps,
                    proofs=self.proofs,
                    efforts=tuple(each.values[EFFORT] for each in stages if _has_effort(each)),
                    points=min(experiment.points, len(task.test)),
                    device=self.device,
                    files=tuple(sorted(files, key=lambda note: (note.role, note.given))),
                    versions=dict(sorted(edited.items())),
                    model_key=model.key,
                )
                keys = {"key": self.keys.job(job, used), "defense_key": self.keys.defense(job, defense)}
                job = job.model_copy(update=keys)
                self.jobs[job.slot] = job.model_copy(update={"lineage": self.keys.lineage(job, stages)})
                self.plugins[job.slot] = (*model.plugins, *(bound.plugin for bound in used[1:]))

    def _as_paired(self, dataset: Spec, model: Spec | None) -> Spec:
        """A model that was trained elsewhere is scored on all of a folder, behind any image processor of its own.

        What the spec says stands.
        """
        plugin, reader = self.registry.find("dataset", dataset.name), model and self.registry.bind("model", model)
        if plugin.suffixes != (FOLDERS,) or not reader or not reader.plugin.suffixes:
            return dataset
        implied = {} if reader.values.get("trained_on") else {"test": "all"}
        if FOLDERS in reader.plugin.suffixes and is_built_in(reader.plugin.factory):
            places = [*(given for given, _ in reader.files.values()), reader.values["name"]]
            implied |= {"processor": places[0]} if places[0] and not {"size", "resize"} & {*dataset.params} else {}
        implied = {key: value for key, value in implied.items() if key in parameters(plugin).keys() - dataset.params}
        return Spec(dataset.name, dataset.params | implied)

    def _add_model(self, dataset: Bound, spec: Spec) -> BaseModel:
        task, model = self.tasks[dataset.label], self.registry.bind("model", spec)
        run_check(model, task)
        inner = [self._add_model(dataset, Spec.parse(wrapped)) for wrapped in model.wrapped]
        wraps = tuple(key for each in inner for key in (each.key, *each.wraps))
        key = self.keys.model(task, dataset, model, wraps)
        files = (*self.keys.notes(model), *(note for each in inner for note in each.files))
        plugins = (model.plugin, *(plugin for each in inner for plugin in each.plugins))
        versions = self.keys.versions(model) | {k: v for each in inner for k, v in each.versions.items()}
        ours = all(is_built_in(plugin.factory) for plugin in (dataset.plugin, *plugins))
        foreign = not ours or any(plugin.suffixes for plugin in plugins)
        self.models[key] = BaseModel(key, dataset.label, spec, wraps, files, plugins, versions, foreign)
        return self.models[key]


def check_task(task: Task, threats: Sequence[Threat], points: int) -> None:
    """Refuse data that cannot be scored at these ε."""
    task.require_splits()
    for threat in threats:
        check_eps(task, threat, points)
        # Which class is the target may depend on the model, and does not change how many pairs are looked at.
        refuse_if_dense(Points.of([task.test[:points]]), replace(threat, rules=task.rules), task.box)


def check_eps(task: Task, threat: Threat, points: int) -> None:
    if threat.reach > MOST_EPS:
        raise InputError(f"eps={threat.reach:g} would overflow float32. Use at most {MOST_EPS:g}.")
    least, feature, value = least_eps(Moves.of(task.test[:points], replace(threat, rules=task.rules), task.box))
    if (eps := next(filter(None, threat.eps), math.inf)) < least:
        raise InputError(
            f"eps={eps:g} is lost in float32 rounding, because feature {feature} reaches {value:g}. Give it a unit or "
            "make it fixed, centre or scale the data (tables take --scale), or use a larger ε."
        )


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


def _has_effort(bound: Bound) -> bool:
    return isinstance(bound.values.get(EFFORT), int | float)


def _stored(spec: Spec) -> StoredSpec:
    return StoredSpec(name=spec.name, params=spec.params)
