"""Scores one defense as `sepbench run` would."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from sepbench.api.entrants import Factory, Stages, base_of, bound, stages, working
from sepbench.contracts.declarations import declare, in_words, refuse_eps_by_feature
from sepbench.contracts.errors import FalseCertificate, InputError, NotApplicable
from sepbench.contracts.geometry import Rejection, Threat
from sepbench.contracts.task import Task
from sepbench.plugins.building import load_task
from sepbench.plugins.registry import Registry

if TYPE_CHECKING:
    from pandas import DataFrame


@torch.inference_mode(False)
@torch.enable_grad()
def benchmark(
    dataset: str | Task,
    defense: str | Factory | None = None,
    *,
    eps: float | str | Sequence[float | str],
    model: Any = None,
    attacks: Stages = None,
    norm: float | str = 2,
    points: int = 500,
    seed: int = 0,
    device: str = "cpu",
    registry: Registry | None = None,
    verifiers: Stages = None,
    rejection: Rejection = "error",
    box: Any = None,
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
    trained_on: str | None = None,
) -> "DataFrame":
    """Score one defense as `sepbench run` would, without workers or a results folder.

    `defense`, each attack and each verifier are specs or plugin factories. `model` is a spec, or anything that
    `evaluate` takes. The result's `attrs["details"]` is a `Details`. `unit` to `target` declare the threat model, as
    in `evaluate`; `box` is (low, high) with a row for each test point. `trained_on="train"` says that a model
    which is no spec was trained on the dataset's training split.
    Raises `NotApplicable` if no row applies, and `FalseCertificate`, which holds the rows, if a certificate is false.
    """
    from sepbench.api.details import Details
    from sepbench.results.header import Job, StoredSpec
    from sepbench.results.tables import tables_of
    from sepbench.running.plan import check_task, run_check
    from sepbench.scoring.identity import adversaries, identify, version_of
    from sepbench.scoring.recording import record_job

    registry = registry or Registry()
    threat = Threat.of(norm, eps, rejection=rejection)
    if points < 1:
        raise InputError(f"points: expected a whole number of at least 1, got {points!r}.")
    guard = bound(registry, "defense", defense)
    named, provers = stages(registry, "attack", attacks), stages(registry, "verifier", verifiers)
    task = (dataset if isinstance(dataset, Task) else load_task(dataset, registry)).to(device)
    task = declare(
        task, unit=unit, integers=integers, reals=reals, increase=increase, decrease=decrease, target=target, box=box
    )
    refuse_eps_by_feature(eps, task)
    check_task(task, [threat], points)
    for caution in task.cautions(points):
        warnings.warn(caution, stacklevel=4)
    run_check(guard, threat, task.dimension)
    model = task.model if model is None else model
    base = base_of(registry, model, task, trained_on)
    labels = (dataset if isinstance(dataset, str) else "arrays", model if isinstance(model, str) else "given")
    unstored = StoredSpec(name="", params={})
    records = []
    for lineup in adversaries(named):
        job = Job(
            identity=identify(*labels, guard, lineup, threat.norm, seed, provers, rejection, in_words(task)),
            adversary_version=version_of(lineup),
            dataset=unstored,
            model=unstored,
            defense=unstored,
            attacks=(),
            eps=threat.eps,
            points=points,
            device=device,
        )
        with working(f"{guard.label} / {job.identity.adversary}"):
            records.append(record_job(job, task, base, guard, lineup, "sepbench.benchmark", verifiers=provers))
    tables = tables_of(records)
    if tables.results.empty:
        raise NotApplicable("; ".join(tables.skipped.reason))
    tables.results.attrs["details"] = Details.of(tables, records, task)
    for record in records:
        if record.header.score and record.header.score.false_certificate:
            raise FalseCertificate(record.header.score.false_certificate, tables.results)
    return tables.results
