"""Scores one defense as `sepbench run` would."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray

from sepbench.contracts.declarations import declare, in_words, refuse_eps_by_feature
from sepbench.contracts.errors import FalseCertificate, InputError, NotApplicable
from sepbench.contracts.geometry import Rejection, Threat
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.host import progress
from sepbench.plugins import declaring
from sepbench.plugins.building import load_task
from sepbench.plugins.declaring import Kind, Plugin
from sepbench.plugins.models import build_model, given_model, warn
from sepbench.plugins.registry import Registry, default_name
from sepbench.plugins.specs import Bound, bind

if TYPE_CHECKING:
    from pandas import DataFrame

Factory = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Details:
    """The per-attack breakdown, the rows that did not apply, and the per-point arrays by a row's `record`."""

    attacks: "DataFrame"
    skipped: "DataFrame"
    arrays: dict[str, dict[str, NDArray[Any]]]
    points: "DataFrame"
    """The rows of `points.csv`: each point's proved radius and nearest error."""

    def __deepcopy__(self, memo: object) -> "Details":
        return self  # pandas deep-copies `attrs` at every operation.


@torch.inference_mode(False)
@torch.enable_grad()
def benchmark(
    dataset: str | Task,
    defense: str | Factory | None = None,
    *,
    eps: float | str | Sequence[float | str],
    model: Any = None,
    attacks: str | Sequence[str | Factory] | None = None,
    norm: float | str = 2,
    points: int = 500,
    seed: int = 0,
    device: str = "cpu",
    registry: Registry | None = None,
    verifiers: str | Sequence[str | Factory] | None = None,
    rejection: Rejection = "error",
    box: Any = None,
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
) -> "DataFrame":
    """Score one defense as `sepbench run` would, without workers or a results folder.

    `defense`, each attack and each verifier are specs or plugin factories. `model` is a spec, or anything that
    `evaluate` takes. The result's `attrs["details"]` is a `Details`. `unit` to `target` declare the threat model, as
    in `evaluate`; `box` is (low, high) with a row for each test point.
    Raises `NotApplicable` if no row applies, and `FalseCertificate`, which holds the rows, if a certificate is false.
    """
    from sepbench.results.header import Job, StoredSpec
    from sepbench.results.tables import tables_of
    from sepbench.running.plan import check_task, run_check
    from sepbench.scoring.identity import adversaries, identify, version_of
    from sepbench.scoring.recording import record_job
    from sepbench.suites.experiment import without_none

    registry = registry or Registry()
    threat = Threat.of(norm, eps, rejection=rejection)
    if points < 1:
        raise InputError(f"points: expected a whole number of at least 1, got {points!r}.")
    guard = _bound(registry, "defense", defense or default_name("defense"))
    attacks = default_name("attack") if attacks is None else attacks
    verifiers = default_name("verifier") if verifiers is None else verifiers
    named = [
        _bound(registry, "attack", attack)
        for attack in without_none([attacks] if isinstance(attacks, str) else attacks)
    ]
    provers = [
        _bound(registry, "verifier", v) for v in without_none([verifiers] if isinstance(verifiers, str) else verifiers)
    ]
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
    base = _base(registry, model, task)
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
        with _full_precision(), progress.shown(f"{guard.label} / {job.identity.adversary}"):
            records.append(record_job(job, task, base, guard, lineup, "sepbench.benchmark", verifiers=provers))
    tables = tables_of(records)
    if tables.results.empty:
        raise NotApplicable("; ".join(tables.skipped.reason))
    arrays = {record.header.job.slot: record.arrays for record in records if record.arrays}
    tables.results.attrs["details"] = Details(tables.attacks, tables.skipped, arrays, tables.points)
    for record in records:
        if record.header.score and record.header.score.false_certificate:
            raise FalseCertificate(record.header.score.false_certificate, tables.results)
    return tables.results


@contextmanager
def _full_precision() -> Iterator[None]:
    """Certificates allow for float32 rounding, and not for TF32's."""
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


def _bound(registry: Registry, kind: Kind, given: str | Factory) -> Bound:
    if isinstance(given, str):
        return registry.bind(kind, given)
    declared = (plugin for plugin in reversed(declaring.declared) if plugin.factory is given and plugin.kind == kind)
    plugin = next(declared, None) or Plugin(kind, getattr(given, "__name__", kind), given)
    return bind(plugin, {}, plugin.name, Path.expanduser)


def _base(registry: Registry, model: Any, task: Task) -> Model:
    from sepbench.running.plan import run_check

    if not isinstance(model, str):
        return given_model(model, task)
    bound = registry.bind("model", model)
    run_check(bound, task)
    return warn(build_model(registry, bound, task))
