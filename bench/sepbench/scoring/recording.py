"""Scores a job into a record."""

from collections.abc import Sequence

from sepbench import __version__
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task, digest_of
from sepbench.host import provenance
from sepbench.plugins.specs import Bound, Spec
from sepbench.plugins.weights import Weights
from sepbench.results.header import About, Header, Job, Origin, StoredSpec
from sepbench.results.record import Record
from sepbench.scoring.harness import score
from sepbench.scoring.history import History


def record_job(
    job: Job,
    task: Task,
    base: Model,
    defense: Bound,
    attacks: list[Bound],
    command: str,
    dataset_description: str = "",
    train_s: float = 0.0,
    verifiers: Sequence[Bound] = (),
    weights: Weights | None = None,
    history: History | None = None,
) -> Record:
    """Score `job`, or record why it does not apply.

    Modules that the defense fits are loaded from `weights`, or trained and added to it.
    """
    points, origin = task.test[: job.points], origin_of(command, job.device)
    about = About(
        description=defense.plugin.description,
        dataset_description=dataset_description,
        units=task.units,
        dimension=task.dimension,
        classes=task.classes,
        points_digest=digest_of(points.x, points.y),
        facts=dict(task.facts),
        class_names=task.class_names,
        reading=base.adapted.reading,
    )
    try:
        found, arrays = score(job, task, base, defense, attacks, verifiers, weights, history)
    except NotApplicable as error:
        return Record(Header(job=job, origin=origin, outcome="not applicable", reason=str(error), about=about))
    return Record(Header(job=job, origin=origin, outcome="done", about=about, score=found, train_s=train_s), arrays)


def origin_of(command: str, device: str = "cpu") -> Origin:
    hardware = provenance.hardware(device)
    return Origin(command=command, version=__version__, hardware=hardware, libraries=provenance.libraries())


def spec_of(stored: StoredSpec) -> Spec:
    return Spec(stored.name, stored.params)
