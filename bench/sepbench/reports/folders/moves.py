"""Which features of a table a row's adversarial examples move, and how far."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.contracts.task import Task
from sepbench.reports.folders.examples import feature_names
from sepbench.reports.folders.witnesses import witnesses_within
from sepbench.results.record import Record


@dataclass(frozen=True)
class FeatureMoves:
    """One feature's change in each of a row's adversarial examples, in the user's own units."""

    name: str
    changes: NDArray[np.float64]
    spread: float
    """The feature's standard deviation over the test points, in the same units."""

    @property
    def up(self) -> float:
        return float((self.changes > 0).mean())

    @property
    def down(self) -> float:
        return float((self.changes < 0).mean())

    @property
    def sizes(self) -> NDArray[np.float64]:
        """Of the changes that are not 0."""
        return np.abs(np.extract(self.changes != 0, self.changes))


def moves_of(record: Record, task: Task, eps: float) -> list[FeatureMoves]:
    """Of each feature that moves at all. Those that move most often come first, and then those that move farthest."""
    found = witnesses_within(record, task, eps)
    if not len(found.points):
        return []
    before = task.values(task.test.x[: len(record.arrays["y"])], torch.arange(len(record.arrays["y"])))
    after = task.values(torch.from_numpy(record.arrays["witness"][found.places]), torch.from_numpy(found.points).long())
    columns = zip(feature_names(task), (after - before[found.points]).T, before.std(0).tolist(), strict=True)
    moves = [FeatureMoves(*column) for column in columns if column[1].any()]
    return sorted(moves, key=lambda each: (-len(each.sizes), -each.sizes.mean() / each.spread if each.spread else 0))
