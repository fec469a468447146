"""Adversarial examples beside their originals: as images, or as the columns that changed."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from sepbench.contracts.task import Task
from sepbench.reports.folders.witnesses import witnesses_within
from sepbench.results.record import Record

FILE = "examples.csv"
COLUMNS: dict[str, Any] = {
    "record": str,
    "index": int,
    "label": str,
    "answer": str,
    "distance": float,
    **dict.fromkeys(("changes", "original", "adversarial"), str),
}
"""`original` and `adversarial` are small PNG files in base 64. A table has `changes` in their place."""

_ON_THE_PAGE = 4
_CHANGES_ON_THE_PAGE = 6
_THUMBNAIL = 80
"""Pixels a side. Even noise then fits a field of a CSV file."""


@dataclass(frozen=True)
class Example:
    index: int
    """The original's row in the user's data."""
    label: str
    answer: str
    """The defense's, or empty if the record does not say."""
    distance: float
    images: tuple[NDArray[np.uint8], NDArray[np.uint8]] | None
    """The original and the example, (h, w) or (h, w, 3), if the task is one of images."""
    difference: NDArray[np.float64] | None
    """For images: the change, scaled into [−1, 1]."""
    changes: list[tuple[str, str, str]]
    """Otherwise: each changed column's name, and its value before and after, the largest change first."""


def examples_of(record: Record, task: Task, count: int, eps: float) -> tuple[list[Example], int]:
    """Examples of `count` of the points broken within `eps`, and the number of those points.

    They are spread from the nearest to the farthest. Points that are misclassified as they are fill what is left.
    """
    arrays, found = record.arrays, witnesses_within(record, task, eps)
    picked = np.linspace(0, len(found.places) - 1, min(count, len(found.places))).round().astype(int)
    labels = arrays.get("witness_label")
    chosen = [
        (point, arrays["witness"][place], None if labels is None else labels[place], distance)
        for point, place, distance in zip(
            found.points[picked], found.places[picked], found.distances[picked], strict=True
        )
    ]
    wrong, x = (
        np.flatnonzero((arrays["clean"] != arrays["y"]) & (arrays["upper"] == 0)),
        task.test.x[: len(arrays["y"])].numpy(),
    )
    chosen += [(point, x[point], arrays["clean"][point], 0.0) for point in wrong[: count - len(chosen)]]
    examples, span = [], (x.min(), x.max())
    for point, witness, answer, distance in chosen:
        pair = np.stack([x[point], witness], dtype=np.float64)
        images = _images(pair, task, *span) if is_image(task) else None
        examples.append(
            Example(
                index=int(point if task.index is None else task.index[point]),
                label=task.class_names[arrays["y"][point]],
                answer="" if answer is None else _class_name(task, int(answer)),
                distance=float(distance),
                images=images and images[:2],
                difference=images and images[2],
                changes=[] if images else _changes(pair, int(point), task),
            )
        )
    return examples, len(found.places) + len(wrong)


def is_image(task: Task) -> bool:
    return task.shape is not None and len(task.shape) in (2, 3) and min(task.shape[-2:]) > 1


def feature_names(task: Task) -> Sequence[str]:
    return task.schema.feature_names or task.schema.captions or [f"feature {i}" for i in range(task.dimension)]


def _class_name(task: Task, answer: int) -> str:
    return "abstains" if answer < 0 else task.class_names[answer] if answer < task.classes else str(answer)


def _images(pair: NDArray[np.float64], task: Task, low: float, high: float) -> tuple[Any, Any, Any]:
    shape = (1, *(task.shape or ()))[-3:]
    # Other numbers of channels are shown one above the other.
    laid = pair.reshape(2, *shape).transpose(0, 2, 3, 1) if shape[0] == 3 else pair.reshape(2, -1, shape[2])
    original, adversarial = (255 * (laid - low) / (high - low or 1)).round().clip(0, 255).astype(np.uint8)
    difference = laid[1] - laid[0]
    return original, adversarial, difference / (np.abs(difference).max() or 1)


def _changes(pair: NDArray[np.float64], point: int, task: Task) -> list[tuple[str, str, str]]:
    before, after = task.values(torch.from_numpy(pair), torch.tensor([point, point])).tolist()
    names, order = feature_names(task), np.argsort(-np.abs(pair[1] - pair[0]), kind="stable").tolist()
    return [(names[i], *_apart(before[i], after[i])) for i in order if before[i] != after[i]]


def _apart(before: float, after: float) -> tuple[str, str]:
    """With enough digits to show that they differ, and all those before the point."""
    least = min(max(5, len(f"{max(abs(before), abs(after)):.0f}")), 16)
    digits = next((n for n in range(least, 17) if f"{before:.{n}g}" != f"{after:.{n}g}"), 17)
    return f"{before:.{digits}g}", f"{after:.{digits}g}"


def no_examples() -> pd.DataFrame:
    return examples_table([])


def examples_table(jobs: Iterable[tuple[Record, Task]]) -> pd.DataFrame:
    """A few examples of each job, small enough for a page to hold them all."""
    rows = []
    for record, task in jobs:
        for example in _for_the_page(record, task):
            changes = [f"{name}: {old} → {new}" for name, old, new in example.changes[:_CHANGES_ON_THE_PAGE]]
            changes += [f"and {more} more"] if (more := len(example.changes) - len(changes)) else []
            images = map(_thumbnail, example.images) if example.images else ("", "")
            about = (example.index, example.label, example.answer, example.distance)
            rows.append((record.header.job.slot, *about, "; ".join(changes), *images))
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


def _for_the_page(record: Record, task: Task) -> list[Example]:
    """Spread over the grid, since a row shows only those within its ε."""
    grid = record.header.job.eps
    radii = grid[:: -math.ceil(len(grid) / _ON_THE_PAGE)]
    count = max(2, _ON_THE_PAGE // len(radii))
    found = {example.index: example for eps in radii for example in examples_of(record, task, count, eps)[0]}
    return sorted((example for example in found.values() if example.distance), key=lambda example: example.distance)


def _thumbnail(pixels: NDArray[np.uint8]) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file, format="png")
    return base64.b64encode(file.getvalue()).decode()
