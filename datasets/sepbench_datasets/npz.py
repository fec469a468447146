"""Users' arrays, from `.npz` files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

import sepbench
from sepbench import Auto, Division, InputError, Natural, Schema, Task
from sepbench_datasets.npz_file import Array, arrays_in
from sepbench_datasets.preparing import MAX_PIXELS, Names, Scale, Share, matching, pixels, prepared, share_of

MAX_VALUES = 100_000_000
CHANNELS = (1, 3, 4)


@sepbench.dataset("npz", suffixes=(".npz",))
def npz(
    generator: torch.Generator,
    *,
    path: Path,
    scale: Scale = "none",
    box: tuple[float, float] | Auto | Literal["none"] = "auto",
    mean: tuple[float, ...] | None = None,
    std: tuple[float, ...] | None = None,
    fixed: Names = None,
    ranges: Names = None,
    channels: Literal["auto", "first", "last"] = "auto",
    test: Share = 0.3,
    seed: Natural = 0,
) -> Task:
    """Your arrays: an .npz file with x and y, with x_test and y_test, or with all four.

    `box` bounds every feature of a valid input, after any scaling; images get 0+1 or 0+255 by default. `mean` and
    `std` say how images were normalised, so that ε is in pixels. `fixed` and `ranges` are as for tables, with features
    numbered from 0. `test` is the share held out for testing, or `all`, if there is no x_test.
    """
    with arrays_in(path) as arrays:
        inputs = [arrays[name] for name in ("x", "x_test") if name in arrays]
        shape, size = inputs[0].shape[1:] or (1,), sum(array.size for array in arrays.values())
        in_blocks = len(shape) > 1 and scale in ("none", "pixels") and not ranges
        if size > (limit := MAX_PIXELS if in_blocks else MAX_VALUES):
            raise InputError(f"{size:,} values, and the limit is {limit:,}. Save a subsample.")
        y, y_test = (arrays[name].read() if name in arrays else None for name in ("y", "y_test"))
        division = Division.of(y, y_test, seed=seed, test_share=share_of(test))
        last = _is_channels_last(shape, channels)
        values = _values(inputs, scale, last)
    if len(shape) == 1:
        schema = Schema.of_array(values, division.train)
        values = schema.flatten(values)
    else:
        schema = Schema(channels_last=last, dtype=values.dtype.type)
    still = map(int, matching(fixed, list(map(str, range(math.prod(shape)))), "fixed") if fixed else ())
    return prepared(
        values,
        division,
        replace(schema, shape=shape),
        (shape[-1], *shape[:-1]) if last else shape,
        scale,
        ranges,
        bounds={"box": None if box == "auto" else box, "mean": mean, "std": std, "fixed": list(still)},
        notes=tuple(_notes(inputs[0], scale, last)),
    )


def _values(inputs: list[Array], scale: Scale, last: bool) -> NDArray[Any]:
    """The rows of `inputs`, flat and channels first: in float32 if that holds them, and in a file if they are many."""
    single = scale == "pixels" or all(np.can_cast(array.dtype, np.float32) for array in inputs)
    shape = (sum(array.shape[0] for array in inputs), math.prod(inputs[0].shape[1:]))
    values = sepbench.mapped_zeros(shape, torch.float32 if single else torch.float64).numpy()
    for array, part in zip(inputs, np.split(values, [inputs[0].shape[0]]), strict=False):
        for rows, block in array.stream(sepbench.blocks(part)):
            flat = (np.moveaxis(block, -1, 1) if last else block).reshape(len(block), -1)
            part[rows] = pixels(flat) if scale == "pixels" else flat
    return values


def _is_channels_last(shape: tuple[int, ...], channels: str) -> bool:
    if channels == "last" and len(shape) != 3:
        raise InputError(f"channels=last: a row has shape {shape}, not (height, width, channels).")
    looks_last = len(shape) == 3 and shape[2] in CHANNELS and shape[0] not in CHANNELS
    return looks_last if channels == "auto" else channels == "last"


def _notes(x: Array, scale: Scale, last: bool) -> Iterator[str]:
    if last:
        height, width, channels = x.shape[1:]
        yield f"{x.name} was read as images of {height}×{width}×{channels}, channels last; channels=first undoes that."
    if x.dtype == np.uint8 and len(x.shape) > 2 and scale == "none":
        yield f"{x.name} is uint8, so ε counts grey levels: 4, not 4/255. For pixels in [0, 1], give --scale pixels."
