"""Adversarial examples beside their originals: as images, or as the columns that changed."""

import base64
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image

from sepbench.contracts.geometry import parse_norm
from sepbench.contracts.task import Task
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


def examples_of(record: Record, task: Task, count: int, within: float = np.inf) -> list[Example]:
    """Of points that are correct when clean: `count` examples, spread from the nearest to the farthest."""
    arrays = record.arrays
    points, witnesses, norm = arrays["witness_point"], arrays["witness"], parse_norm(record.header.job.identity.norm)
    x, y = task.test.x[: len(arrays["y"])].numpy(), arrays["y"][points]
    changes = (
        np.subtract(witness, x[point], dtype=np.float64) for witness, point in zip(witnesses, points, strict=True)
    )
    distances = np.array([np.linalg.norm(change, norm) for change in changes])
    # Rounding may leave an example of the grid's ε a hair beyond it.
    fit = (arrays["clean"][points] == y) & (arrays.get("witness_label", -1) != y) & (distances <= within * (1 + 1e-5))
    order = np.flatnonzero(fit)[np.argsort(distances[fit], kind="stable")]
    nearest = order[np.sort(np.unique(points[order], return_index=True)[1])]
    picked = nearest[np.linspace(0, len(nearest) - 1, min(count, len(nearest))).round().astype(int)]
    found = []
    for place in picked.tolist():
        point, pair = int(points[place]), np.stack([x[points[place]], witnesses[place]], dtype=np.float64)
        answer = int(arrays["witness_label"][place]) if "witness_label" in arrays else None
        images = _images(pair, task, x)
        found.append(
            Example(
                index=point if task.index is None else int(task.index[point]),
                label=task.class_names[arrays["y"][point]],
                answer="" if answer is None else _class_name(task, answer),
                distance=float(distances[place]),
                images=images and images[:2],
                difference=images and images[2],
                changes=[] if images else _changes(pair, task),
            )
        )
    return found


def _class_name(task: Task, answer: int) -> str:
    return "abstains" if answer < 0 else task.class_names[answer] if answer < task.classes else str(answer)


def _images(pair: NDArray[np.float64], task: Task, x: NDArray[np.float32]) -> tuple[Any, Any, Any] | None:
    shape = (1, *task.shape) if task.shape and len(task.shape) == 2 else task.shape or ()
    if len(shape) != 3 or min(shape[1:]) < 2:
        return None
    # Other numbers of channels are shown one above the other.
    laid = pair.reshape(2, *shape).transpose(0, 2, 3, 1) if shape[0] == 3 else pair.reshape(2, -1, shape[2])
    low, high = x.min(), x.max()
    original, adversarial = (255 * (laid - low) / (high - low or 1)).round().clip(0, 255).astype(np.uint8)
    difference = laid[1] - laid[0]
    return original, adversarial, difference / (np.abs(difference).max() or 1)


def _changes(pair: NDArray[np.float64], task: Task) -> list[tuple[str, str, str]]:
    table, moved = task.schema.decode(torch.from_numpy(pair)), np.abs(pair[1] - pair[0])
    sizes = [moved[column.features.start : column.features.stop].max() for column in task.schema.columns] or moved
    names = task.schema.names or task.schema.captions or [f"feature {i}" for i in range(len(moved))]
    return [
        (str(names[i]), *_apart(*table.iloc[:, i].tolist()))
        for i in np.argsort(np.negative(sizes), kind="stable").tolist()
        if sizes[i] > 0
    ]


def _apart(before: object, after: object) -> tuple[str, str]:
    """Numbers with enough digits to show that they differ."""
    if not (isinstance(before, float) and isinstance(after, float)):
        return str(before), str(after)
    digits = next((n for n in range(5, 17) if f"{before:.{n}g}" != f"{after:.{n}g}"), 5)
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
    found = {example.index: example for eps in radii for example in examples_of(record, task, count, eps)}
    return sorted(found.values(), key=lambda example: example.distance)


def _thumbnail(pixels: NDArray[np.uint8]) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(file, format="png")
    return base64.b64encode(file.getvalue()).decode()
