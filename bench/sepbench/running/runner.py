"""Carries out a plan: skips the jobs that have a record, trains each model once, and stores results as they come."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from sepbench.contracts.errors import InputError
from sepbench.plugins.registry import describe, package_digest
from sepbench.results.record import Damaged, FileNote, Header, Job, Record
from sepbench.results.store import Store
from sepbench.running.plan import NOT_IN_KEYS, BaseModel, Plan
from sepbench.running.pools import DaskPool, LocalPool, Pool
from sepbench.running.sandbox import Failure
from sepbench.running.work import Evaluate, Train, Trained, lock_folder, origin_of


class Observer(Protocol):
    def planned(self, models: int, jobs: int, cached: int) -> None: ...
    def trained(self, title: str) -> None: ...
    def finished(self, record: Record) -> None: ...
    def warn(self, message: str) -> None: ...


@dataclass(frozen=True)
class Resources:
    processes: int
    scheduler: str | None
    time_limit_s: float


class Runner:
    def __init__(self, plan: Plan, store: Store, command: str, observer: Observer, resources: Resources) -> None:
        self.resources = resources
        self.plan, self.store, self.command, self.observer = plan, store, command, observer
        self._run = secrets.token_hex(8)
        self._parcels: dict[str, bytes] = {}
        self._tasks: dict[str, str] = {}
        self._models: dict[str, tuple[str, str | None] | Failure] = {}
        """By key: the parcels of a model's weights and of its pickle, or why there are none."""

    def run(self) -> None:
        contents = self.store.read()
        for message in contents.damaged:
            self.observer.warn(f"{message}. It is ignored, and recomputed if this run asks for it.")
        have = {record.header.job.key for record in contents.records if record.header.outcome != "failed"}
        # In this order, a worker's next job most often needs the parcels that it already holds.
        jobs = sorted(
            (job for job in self.plan.jobs.values() if job.key not in have),
            key=lambda job: (job.identity.dataset, job.model_key),
        )
        keys = {key for job in jobs for key in (job.model_key, *self.plan.models[job.model_key].wraps)}
        self.observer.planned(len(keys), len(jobs), len(self.plan.jobs) - len(jobs))
        if not jobs:
            return
        limit, address = self.resources.time_limit_s, self.resources.scheduler
        pool = DaskPool(address, self._run, limit) if address else LocalPool(self.resources.processes, limit)
        try:
            with closing(pool):
                models = [model for key, model in self.plan.models.items() if key in keys]
                for depth in sorted({len(model.wraps) for model in models}):
                    self._train([model for model in models if len(model.wraps) == depth], pool)
                for record in self._evaluate(jobs, pool):
                    self.observer.finished(self.store.write(record))
        finally:
            shutil.rmtree(lock_folder(self._run), ignore_errors=True)

    def _train(self, models: list[BaseModel], pool: Pool) -> None:
        orders, queued = [], []
        for model in models:
            inner = [self._models[key] for key in model.wraps]
            if failure := next((each for each in inner if isinstance(each, Failure)), None):
                self._models[model.key] = failure
                self.observer.trained(str(model.spec))
                continue
            weights = [each[0] for each in inner if not isinstance(each, Failure)]
            try:
                if stored := self.store.read_weights(model.key):
                    weights.append(self._parcel(stored))
            except Damaged as error:
                self.observer.warn(f"{error}. The model is trained again.")
            orders.append(Train(**self._order(model, model.files), weights=tuple(weights)))
            queued.append(model)
        for number, answer in pool.perform(orders, self._parcels):
            model = queued[number]
            if isinstance(answer, Trained):
                self.store.write_weights(model.key, answer.weights)
                pickled = self._parcel(answer.pickled) if answer.pickled else None
                self._models[model.key] = (self._parcel(answer.weights), pickled)
            else:
                assert isinstance(answer, Failure)
                self._models[model.key] = Failure(
                    f"model {model.spec}: {answer.reason}", answer.applicable, answer.trace
                )
            self.observer.trained(f"{model.dataset} / {model.spec}")

    def _evaluate(self, jobs: list[Job], pool: Pool) -> Iterator[Record]:
        orders = []
        for job in jobs:
            trained = self._models[job.model_key]
            if isinstance(trained, Failure):
                yield self._without_result(job, trained)
            else:
                shared = self._order(self.plan.models[job.model_key], job.files)
                shared["description"] = self.plan.registry.find("dataset", job.dataset.name).description
                orders.append(
                    Evaluate(**shared, weights=trained[:1], job=job, command=self.command, pickled=trained[1])
                )
        for number, answer in pool.perform(orders, self._parcels):
            assert isinstance(answer, Record | Failure)
            yield answer if isinstance(answer, Record) else self._without_result(orders[number].job, answer)

    def _without_result(self, job: Job, failure: Failure) -> Record:
        header = Header(
            job=job,
            origin=origin_of(self.command),
            outcome="failed" if failure.applicable else "not applicable",
            reason=failure.reason,
            trace=failure.trace,
        )
        return Record(header)

    def _order(self, model: BaseModel, notes: tuple[FileNote, ...]) -> dict[str, Any]:
        """The fields that both kinds of order have."""
        if model.dataset not in self._tasks:
            try:
                task = replace(self.plan.tasks[model.dataset], rows=None)
                self._tasks[model.dataset] = self._parcel(cloudpickle.dumps(task))
            except Exception as error:
                raise InputError(f"dataset {model.dataset} cannot be sent to a worker: {describe(error)}") from None
        files = tuple(note for note in notes if note.role == "parameter")
        for note in files:
            if Path(note.path).is_dir():
                self._parcels[note.digest] = b""
            elif note.digest not in self._parcels and self._parcel(Path(note.path).read_bytes()) != note.digest:
                raise InputError(f"{note.given} changed during the run. Repeat the command.")
        return {
            "run": self._run,
            "core": package_digest("sepbench", NOT_IN_KEYS) if self.resources.scheduler else "",
            "device": self.plan.device,
            "plugins": self.plan.registry.files,
            "files": files,
            "task": self._tasks[model.dataset],
            "model": model.spec,
        }

    def _parcel(self, data: bytes) -> str:
        name = hashlib.sha256(data).hexdigest()
        self._parcels[name] = data
        return name
