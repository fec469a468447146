"""The adversarial examples that count for a row. A record also keeps those that lie beyond its ε."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.contracts.geometry import parse_norm
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Task
from sepbench.results.record import Record
from sepbench.results.rows import witnesses_at


@dataclass(frozen=True)
class Witnesses:
    """One for each of m points that are correct when clean and broken within ε, the nearest first."""

    places: NDArray[np.int64]
    """In the record's `witness` array."""
    points: NDArray[np.int64]
    distances: NDArray[np.float64]


def witnesses_within(record: Record, task: Task, eps: float) -> Witnesses:
    arrays, job = record.arrays, record.header.job
    points, y = arrays["witness_point"], arrays["y"][arrays["witness_point"]]
    moves = Moves(task.test.x[torch.from_numpy(points).long()], parse_norm(job.identity.norm), rules=task.rules)
    distances = moves.distance(torch.tensor(arrays["witness"])).numpy()
    within = witnesses_at(record, job.eps.index(eps)) if eps in job.eps else distances <= eps
    fit = within & (arrays["clean"][points] == y) & (arrays.get("witness_label", -1) != y)
    order = np.flatnonzero(fit)[np.argsort(distances[fit], kind="stable")]
    nearest = order[np.sort(np.unique(points[order], return_index=True)[1])]
    return Witnesses(nearest, points[nearest], distances[nearest])
