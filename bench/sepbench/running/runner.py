"""Carries out a plan: skips the jobs that have a record, trains each model once, and stores results as they come."""

import copy
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from sepbench.contracts.errors import InputError
from sepbench.host.progress import Status
from sepbench.host.text import brief
from sepbench.plugins.declaring import Plugin
from sepbench.plugins.loading import PluginFile
from sepbench.results import flags
from sepbench.results.archive import Damaged
from sepbench.results.header import FileNote, Header, Job
from sepbench.results.proofs import has_its_proofs
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.running import shipping
from sepbench.running.cluster import DaskPool
from sepbench.running.keys import SCORING, core_digest, with_model
from sepbench.running.messages import Failure
from sepbench.running.parcels import Parcel
from sepbench.running.plan import BaseModel, Plan
from sepbench.running.pools import Listener, LocalPool, Pool
from sepbench.running.work import Data, Evaluate, Load, Order, Recognise, Scored, Train, Trained, lock_folder
from sepbench.scoring.history import History
from sepbench.scoring.recording import origin_of


class Observer(Protocol):
    def planned(self, models: int, jobs: int, cached: int) -> None: ...
    def working(self, title: str, status: Status) -> None: ...
    def trained(self, title: str, failure: str) -> None: ...
    def finished(self, record: Record, *, cached: bool = False) -> None: ...
    def warn(self, message: str) -> None: ...


@dataclass(frozen=True)
class Resources:
    processes: int
    scheduler: str | None
    time_limit_s: float


def refuse_fatal(files: Iterable[PluginFile], limit_s: float) -> None:
    """Load each plugin file in a worker first, since one that crashes or hangs would take the command with it."""
    files = list(files)
    with closing(LocalPool(1, limit_s)) as pool:
        for number, answer in pool.perform([Load((file,), set()) for file in files], {}, lambda *_: None):
            if isinstance(answer, Failure) and not answer.refused:
                raise InputError(f"plugin {files[number].path.name} cannot be loaded: {answer.reason}.")


class Runner:
    def __init__(self, plan: Plan, store: Store, command: str, observer: Observer, resources: Resources) -> None:
        self.resources = resources
        self.plan, self.store, self.command, self.observer = plan, store, command, observer
        self._run = secrets.token_hex(8)
        self._parcels: dict[str, Parcel] = {}
        self._data: dict[str, Data] = {}
        self._models: dict[str, tuple[str, str | None] | Failure] = {}
        """By key: the parcels of a model's weights and of its source, or why there are none."""
        self._tried: set[str] = set()
        """The keys of the defenses that have had a job in this run."""
        self._earlier: dict[str, Record] = {}
        """By a job's key: the record of less effort that it continues from."""
        self._fitted: dict[str, str | None] = {}
        """By a defense's key: the parcel of its stored weights."""

    def run(self) -> None:
        contents = self.store.read()
        for message in contents.damaged:
            self.observer.warn(f"{message}. It is ignored, and recomputed if this run asks for it.")
        records = [record for record in contents.records if record.header.outcome != "failed"]
        try:
            done = self._done(records)
            # In this order, a worker's next job most often needs the parcels that it already holds.
            jobs = sorted(
                (job for job in self.plan.jobs.values() if job.key not in done),
                key=lambda job: (job.identity.dataset, job.model_key),
            )
            self.observer.planned(len(self._models) + len(self._untrained(jobs)), len(jobs), len(done))
            for record in done.values():
                self.observer.finished(record, cached=True)
            self._earlier = {job.key: lesser for job in jobs if (lesser := _lesser(job, records))}
            del contents, records, done
            self._train_for(jobs)
            while jobs:
                now, jobs = self._not_fitting_twice(jobs)
                for record in self._evaluate(now):
                    self.observer.finished(self.store.write(record))
        finally:
            if "_pool" in vars(self):
                self._pool.close()
            shutil.rmtree(lock_folder(self._run), ignore_errors=True)

    @cached_property
    def _pool(self) -> Pool:
        limit, address = self.resources.time_limit_s, self.resources.scheduler
        return DaskPool(address, self._run, limit) if address else LocalPool(self.resources.processes, limit)

    def _done(self, records: list[Record]) -> dict[str, Record]:
        """By key, the records that are still true. Other people's models and defenses are built to find that out."""
        self._train_for(job for job in self.plan.jobs.values() if self.plan.models[job.model_key].foreign)
        keys = {job.key for job in self.plan.jobs.values()}
        done = {record.header.job.key: record for record in records if record.header.job.key in keys}
        done = {key: record for key, record in done.items() if has_its_proofs(self.store.folder, record)}
        stated = {key: score.fingerprint for key, record in done.items() if (score := record.header.score)}
        outside = {job.defense_key: job for job in self.plan.jobs.values() if stated.get(job.key)}
        self._train_for(outside.values())
        built = [job for job in outside.values() if not isinstance(self._models[job.model_key], Failure)]
        answers = self._perform([self._evaluation(Recognise, job) for job in built], lambda *_: None)
        found = {built[number].defense_key: answer for number, answer in answers}
        return {
            key: record
            for key, record in done.items()
            if stated.get(key, "") in ("", found.get(record.header.job.defense_key))
        }

    def _untrained(self, jobs: Iterable[Job]) -> list[BaseModel]:
        keys = {key for job in jobs for key in (job.model_key, *self.plan.models[job.model_key].wraps)}
        return [model for key, model in self.plan.models.items() if key in keys - self._models.keys()]

    def _train_for(self, jobs: Iterable[Job]) -> None:
        models = self._untrained(jobs)
        for depth in sorted({len(model.wraps) for model in models}):
            self._train([model for model in models if len(model.wraps) == depth])

    def _train(self, models: list[BaseModel]) -> None:
        orders, queued = [], []
        for model in models:
            inner = [self._models[key] for key in model.wraps]
            if failure := next((each for each in inner if isinstance(each, Failure)), None):
                self._models[model.key] = failure
                self.observer.trained(model.title, failure.reason)
                continue
            weights = [each[0] for each in inner if not isinstance(each, Failure)]
            weights += filter(None, [self._stored_weights(model.key, "The model is trained again.")])
            orders.append(
                Train(**self._order(model, model.files, model.plugins), weights=tuple(weights), foreign=model.foreign)
            )
            queued.append(model)
        for number, answer in self._perform(
            orders, lambda number, status: self.observer.working(queued[number].title, status)
        ):
            model = queued[number]
            if isinstance(answer, Trained):
                self.store.write_weights(model.key, answer.weights)
                source = self._keep(answer.source) if answer.source else None
                self._models[model.key] = (self._keep(Parcel.of(answer.weights)), source)
                for slot, job in self.plan.jobs.items():
                    if model.foreign and job.model_key == model.key:
                        self.plan.jobs[slot] = with_model(job, answer.fingerprint)
                self.observer.trained(model.title, "")
                for warning in answer.warnings:
                    self.observer.warn(f"model {model.spec}: {warning}")
                continue
            assert isinstance(answer, Failure)
            self._models[model.key] = replace(answer, reason=f"model {model.spec}: {answer.reason}")
            if answer.refused:
                raise InputError(f"model {model.spec}: {answer.reason}")
            self.observer.trained(model.title, answer.reason)

    def _not_fitting_twice(self, jobs: list[Job]) -> tuple[list[Job], list[Job]]:
        """The jobs to run now, and those that wait for the weights that one of the first may fit."""
        now, later = list[Job](), list[Job]()
        first: dict[str, Job] = {}
        for job in jobs:
            waits = job.defense_key not in self._tried and first.setdefault(job.defense_key, job) is not job
            (later if waits else now).append(job)
        self._tried |= first.keys()
        return now, later

    def _evaluate(self, jobs: list[Job]) -> Iterator[Record]:
        orders = []
        self._fitted.clear()  # Earlier jobs may have fitted more.
        for job in jobs:
            if isinstance(failure := self._models[job.model_key], Failure):
                yield self._without_result(job, failure)
                continue
            history = History(self.store.read_unfinished(job), self._earlier.pop(job.key, None))
            parcel = self._keep(Parcel.of(history)) if history.saved or history.earlier else None
            orders.append(replace(self._evaluation(Evaluate, job), history=parcel))
        for number, answer in self._perform(orders, lambda number, status: self._hear(orders[number].job, status)):
            job = orders[number].job
            if isinstance(answer, Scored):
                if answer.weights:
                    self.store.write_weights(job.defense_key, answer.weights)
                header = answer.record.header
                yield replace(answer.record, header=header.model_copy(update={"reason": brief(header.reason)}))
            else:
                assert isinstance(answer, Failure)
                yield self._without_result(job, answer)

    def _evaluation(self, kind: type[Evaluate], job: Job) -> Evaluate:
        trained = self._models[job.model_key]
        assert not isinstance(trained, Failure)
        if job.defense_key not in self._fitted:
            self._fitted[job.defense_key] = self._stored_weights(job.defense_key, "The defense is fitted again.")
        shared = self._order(self.plan.models[job.model_key], job.files, self.plan.plugins[job.slot])
        fitted = self._fitted[job.defense_key]
        return kind(**shared, weights=trained[:1], job=job, command=self.command, source=trained[1], fitted=fitted)

    def _hear(self, job: Job, status: Status) -> None:
        if not status.saved:
            self.observer.working(job.title, status)
            return
        with suppress(OSError):  # If the disk is full, storing the record will say so.
            self.store.write_unfinished(job, *status.saved)

    def _perform(self, orders: Sequence[Order], listener: Listener) -> Iterator[tuple[int, object]]:
        return self._pool.perform(orders, self._parcels, listener) if orders else iter(())

    def _without_result(self, job: Job, failure: Failure) -> Record:
        header = Header(
            job=job,
            origin=origin_of(self.command),
            outcome="failed" if failure.applicable else "not applicable",
            reason=failure.reason,
            trace=failure.trace,
        )
        return Record(header)

    def _order(self, model: BaseModel, notes: tuple[FileNote, ...], plugins: Iterable[Plugin]) -> dict[str, Any]:
        """The fields that both kinds of order have."""
        elsewhere = self.resources.scheduler is not None
        files = tuple(note for note in notes if note.role == "parameter")
        for note in files:
            if note.digest not in self._parcels:
                self._parcels[note.digest] = shipping.packed(note, elsewhere=elsewhere)
        return {
            "run": self._run,
            "core": core_digest(SCORING) if elsewhere else "",
            "code": tuple((each.kind, each.name, self.plan.keys.code(each)) for each in plugins if elsewhere),
            "device": self.plan.device,
            "plugins": self.plan.registry.files,
            "files": files,
            "data": self._data_of(model.dataset),
            "model": model.spec,
        }

    def _data_of(self, label: str) -> Data:
        if label not in self._data:
            task, (spec, dataset) = self.plan.tasks[label], self.plan.datasets[label]
            sent = copy.copy(task)  # Unlike `replace`, this does not go through the data again.
            object.__setattr__(sent, "rows", None)
            try:
                parcel = Parcel.of(sent)
            except OSError:
                raise
            except Exception:  # Anything may hold what cannot be pickled. Workers then build it.
                parcel = Parcel.of(None)
            files = tuple(note for note in self.plan.keys.notes(dataset) if note.role == "dataset")
            about = (dataset.plugin.description, self.plan.registry.file_of(dataset.plugin))
            self._data[label] = Data(self._keep(parcel), spec, files, task.digest, *about)
        return self._data[label]

    def _stored_weights(self, key: str, otherwise: str) -> str | None:
        try:
            stored = self.store.read_weights(key)
        except Damaged as error:
            self.observer.warn(f"{error}. {otherwise}")
            return None
        return self._keep(Parcel.of(stored)) if stored else None

    def _keep(self, parcel: Parcel) -> str:
        name = str(len(self._parcels))
        self._parcels[name] = parcel
        return name


def _lesser(job: Job, records: Iterable[Record]) -> Record | None:
    """The record of the same job with the most effort short of its own. One with more would not be this row's work."""
    lesser = [
        record
        for record in records
        if (other := record.header.job).lineage == job.lineage
        and other.efforts != job.efforts
        and all(theirs <= ours for theirs, ours in zip(other.efforts, job.efforts, strict=True))
        and record.header.score
        and not flags.AGAINST_PROOF.intersection(record.header.score.flags)
    ]
    return max(lesser, key=lambda record: sum(record.header.job.efforts), default=None)
