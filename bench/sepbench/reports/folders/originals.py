"""The data behind a record. A record keeps adversarial examples, but not the points that they came from."""

from collections.abc import Sequence
from pathlib import Path

from sepbench.contracts.errors import InputError
from sepbench.contracts.task import Task, digest_of
from sepbench.plugins.former import stored_task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Spec
from sepbench.results.record import Record


class Originals:
    """Loads datasets again, and keeps the last. It runs no file of code but `plugins`, whatever a record names."""

    def __init__(self, folder: Path, plugins: Sequence[Path] = ()) -> None:
        self._folder, self._plugins = folder, plugins
        self._last: tuple[object, Task] | None = None

    def task(self, record: Record) -> Task:
        """Raises `InputError` unless its first test points are the record's."""
        job, about = record.header.job, record.header.about
        key = (job.dataset, about and about.points_digest, record.header.written_as)
        if self._last is None or self._last[0] != key:
            self._last = key, self._load(record)
        return self._last[1]

    def _load(self, record: Record) -> Task:
        job, about = record.header.job, record.header.about
        stored = {note.given: Path(note.path) for note in job.files if note.role == "dataset"}

        def locate(path: Path) -> Path:
            places = (stored.get(str(path), path), path, self._folder / path.name)
            return next((place for place in places if place.exists()), path)

        spec, digest = Spec(job.dataset.name, job.dataset.params), about.points_digest if about else ""
        task = stored_task(Registry(self._plugins, locate), spec, record.header.written_as, job.points, digest)
        points = task.test[: job.points]
        if digest_of(points.x, points.y) != digest:
            raise InputError(f"dataset {job.identity.dataset}: it no longer gives the test points of this run.")
        return task
