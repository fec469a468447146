"""What stands behind the rows that `evaluate` and `benchmark` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.contracts.task import Task
from sepbench.results.archive import Arrays
from sepbench.results.record import Record
from sepbench.results.rows import witnesses_at

if TYPE_CHECKING:
    from pandas import DataFrame

    from sepbench.results.tables import Tables


@dataclass(frozen=True, eq=False)
class Details:
    """The per-attack breakdown, the rows that did not apply, and what is known of each point."""

    attacks: "DataFrame"
    skipped: "DataFrame"
    arrays: dict[str, Arrays]
    """By a row's `record`, which the rows of one grid share. `witness` has the examples within its largest ε."""
    points: "DataFrame"
    """The rows of `points.csv`: each point's proved radius and nearest error."""
    _rows: list[tuple[Record, int]] = field(repr=False)
    _task: Task = field(repr=False)

    @classmethod
    def of(cls, tables: "Tables", records: Sequence[Record], task: Task) -> "Details":
        scored = {each.header.job.slot: _within_reach(each, task) for each in records if each.arrays}
        results = zip(tables.results["record"], tables.results["eps"], strict=True)
        rows = [(scored[name], scored[name].header.job.eps.index(eps)) for name, eps in results]
        arrays = {name: record.arrays for name, record in scored.items()}
        return cls(tables.attacks, tables.skipped, arrays, tables.points, rows, replace(task, closed_form=None))

    def examples(self, row: int = 0) -> tuple[NDArray[np.int64], Any]:
        """The broken points of the result's row number `row`, and for each an adversarial example within that row's ε.

        Points are places among the test points. Examples are in the data's own form and units. A point that is
        misclassified as it is stands as its own example.
        """
        record, level = self._rows[row]
        own = np.flatnonzero(witnesses_at(record, level) | (record.arrays["witness_step"] < 0))
        points = record.arrays["witness_point"][own]
        return points, self._task.rows_of(torch.from_numpy(record.arrays["witness"][own]), torch.from_numpy(points))

    def __deepcopy__(self, memo: object) -> "Details":
        return self  # pandas deep-copies `attrs` at every operation.


def _within_reach(record: Record, task: Task) -> Record:
    """Without the errors beyond the largest ε, and with each misclassified point as its own witness, from stage −1."""
    arrays = record.arrays
    kept = arrays["witness_level"] < len(record.header.job.eps)
    wrong = np.flatnonzero((arrays["clean"] != arrays["y"]) & ("errors" not in arrays))
    clean = {
        "witness": task.test.x.cpu().numpy()[wrong],
        "witness_point": wrong,
        "witness_level": np.zeros_like(wrong),
        "witness_step": np.full_like(wrong, -1),
        "witness_label": arrays["clean"][wrong],
    }
    joined = {name: np.concatenate([arrays[name][kept], more]) for name, more in clean.items() if name in arrays}
    # The queries of an oblivious game refer to their witnesses by number.
    order = slice(None) if "lead_in" in arrays else joined["witness_point"].argsort(kind="stable")
    return Record(record.header, arrays | {name: array[order] for name, array in joined.items()})
