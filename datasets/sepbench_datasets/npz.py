"""Users' arrays, from `.npz` files."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import sepbench
from sepbench import Box, Column, Division, InputError, Natural, Schema, Split, Task
from sepbench_datasets.npz_file import Array, arrays_in
from sepbench_datasets.preparing import (
    MAX_PIXELS,
    UNITS,
    Names,
    Scale,
    Share,
    matching,
    pixels,
    prepared,
    share_of,
    split_note,
)

MAX_VALUES = 100_000_000
STREAMED = 2**22
"""Images with more values than this are never all in memory, unless a statistic of theirs is needed."""
CHANNELS = (1, 3, 4)


@sepbench.dataset("npz", suffixes=(".npz",))
def npz(
    generator: torch.Generator,
    *,
    path: Path,
    scale: Scale = "none",
    box: tuple[float, float] | None = None,
    fixed: Names = None,
    ranges: Names = None,
    channels: Literal["auto", "first", "last"] = "auto",
    test: Share = 0.3,
    seed: Natural = 0,
) -> Task:
    """Your arrays: an .npz file with x and y, with x_test and y_test, or with all four.

    `box` bounds every feature of a valid input, after any scaling; `scale=pixels` divides by 255 and implies box=0+1.
    `fixed` and `ranges` are as for tables, with features numbered from 0. `test` is the share held out for testing,
    or `all`, if there is no x_test.
    """
    with arrays_in(path) as arrays:
        inputs = [arrays[name] for name in ("x", "x_test") if name in arrays]
        shape, values = inputs[0].shape[1:] or (1,), sum(array.size for array in arrays.values())
        streamed = len(shape) > 1 and values > STREAMED and scale in ("none", "pixels") and not (fixed or ranges)
        if values > (limit := MAX_PIXELS if streamed else MAX_VALUES):
            raise InputError(f"{values:,} values, and the limit is {limit:,}. Save a subsample.")
        y, y_test = (arrays[name].read() if name in arrays else None for name in ("y", "y_test"))
        division = Division.of(y, y_test, seed=seed, test_share=share_of(test))
        last = _is_channels_last(shape, channels)
        shape = (shape[-1], *shape[:-1]) if last else shape
        details: dict[str, Any] = {
            "shape": shape,
            "notes": tuple(_notes(inputs[0], last, bool(box or ranges or scale != "none"))),
        }
        details["warnings"] = tuple(_warnings(inputs[0], scale))
        if streamed:
            task = _streamed(inputs, division, last, scale, box, details)
        else:
            x = np.concatenate([_flat(array.read(), last) for array in inputs])
            names = list(map(str, range(x.shape[1]))) if fixed or ranges else []
            still = set(matching(fixed, names, "fixed"))
            columns = tuple(Column(n, "number", range(i, i + 1), x.dtype, n in still) for i, n in enumerate(names))
            task = prepared(x, division, Schema(columns), scale, box, ranges, **details)
    schema = replace(task.schema, columns=(), channels_last=last)
    return replace(task, schema=schema, former=partial(_as_first_released, task.former))


def _streamed(
    inputs: list[Array],
    division: Division,
    last: bool,
    scale: Scale,
    box: tuple[float, float] | None,
    details: dict[str, Any],
) -> Task:
    x = sepbench.mapped_zeros((len(division.labels), math.prod(details["shape"])))
    places = torch.from_numpy(division.order.argsort()).split([array.shape[0] for array in inputs])
    for array, own in zip(inputs, places, strict=True):
        for rows, block in array.stream(sepbench.blocks(x[: len(own)])):
            flat = _flat(block, last)
            x[own[rows]] = torch.tensor(pixels(flat) if scale == "pixels" else flat, dtype=torch.float32)
    box = box or ((0, 1) if scale == "pixels" else None)
    details = details | {"notes": (*details["notes"], split_note(division))}
    return Task.divided(x, division, box=box and Box(*box), units=UNITS[scale], **details)


def _is_channels_last(shape: tuple[int, ...], channels: str) -> bool:
    if channels == "last" and len(shape) != 3:
        raise InputError(f"channels=last: a row has shape {shape}, not (height, width, channels).")
    looks_last = len(shape) == 3 and shape[2] in CHANNELS and shape[0] not in CHANNELS
    return looks_last if channels == "auto" else channels == "last"


def _flat(rows: NDArray[Any], last: bool) -> NDArray[Any]:
    """(n, d), channels first, in float32 if the rows are and else in float64."""
    rows = np.moveaxis(rows, -1, 1) if last else rows
    return np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64).reshape(len(rows), -1)


def _notes(x: Array, last: bool, bounded: bool) -> Iterator[str]:
    if len(x.shape) == 4 and not bounded:
        valid = "0+255" if x.dtype == np.uint8 else "0+1"
        yield f"Attacks may give a pixel any value. To keep them to valid images, give their range, as in box={valid}."
    if last:
        height, width, channels = x.shape[1:]
        yield f"{x.name} was read as images of {height}×{width}×{channels}, channels last; channels=first undoes that."


def _warnings(x: Array, scale: Scale) -> Iterator[str]:
    if x.dtype == np.uint8 and len(x.shape) > 2 and scale == "none":
        yield (
            f"{x.name} is uint8 and is not rescaled, so ε counts grey levels: 4, not 4/255. "
            "For pixels in [0, 1], which most networks take, give --scale pixels."
        )


def _as_first_released(reordered: Callable[[Task], Task] | None, task: Task) -> Task:
    """0.1.0 left channels where they were, and gave every model the scaled features."""
    task = reordered(task) if reordered else task
    if task.schema.channels_last and (shape := task.shape):
        train, validation, test = (
            Split(split.x.unflatten(1, shape).movedim(1, -1).flatten(1), split.y)
            for split in (task.train, task.validation, task.test)
        )
        splits: dict[str, Any] = {"train": train, "validation": validation, "test": test, "unlabeled": train.x}
        task = replace(task, **splits, rows=None, shape=(*shape[1:], shape[0]))
    return replace(task, schema=Schema(), former=None)
