"""Users' arrays, from `.npz` files."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import sepbench
from sepbench import Box, InputError, Natural, Task
from sepbench_datasets.scaling import Scale, scaled_task

MAX_VALUES = 100_000_000
NAMES = ("x", "y", "x_test", "y_test")


@sepbench.dataset("npz", suffixes=(".npz",))
def npz(
    generator: torch.Generator,
    *,
    path: Path,
    scale: Scale = "none",
    box: tuple[float, float] | None = None,
    seed: Natural = 0,
) -> Task:
    """Your arrays: an .npz file with x, y and optionally x_test, y_test.

    `box` bounds every feature of a valid input, after any scaling.
    """
    return scaled_task(read_arrays(path), scale, seed, box=Box(*box) if box else None)


def read_arrays(path: Path) -> list[NDArray[Any]]:
    """x, y, then x_test, y_test if the file has them. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = _wanted([name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")])
            values = sum(_size(archive, name) for name in names)
            if values > MAX_VALUES:
                raise InputError(f"{values:,} values, and the limit is {MAX_VALUES:,}. Save a subsample.")
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in names]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"not a whole .npz file, as numpy.savez writes it ({error}).") from None


def _wanted(held: list[str]) -> tuple[str, ...]:
    for name in held:
        # Passing over X_test would score the defense on other points than the user meant.
        meant = next((known for known in NAMES if _bare(known) == _bare(name)), name)
        if meant not in held:
            raise InputError(f"the array {name!r} must be called {meant!r}.")
    names = NAMES if "x_test" in held or "y_test" in held else NAMES[:2]
    for name in names:
        if name not in held:
            raise InputError(f"there is no array {name!r}; the file holds {', '.join(held[:20]) or 'none'}.")
    return names


def _bare(name: str) -> str:
    return name.lower().replace("_", "")


def _size(archive: zipfile.ZipFile, name: str) -> int:
    """The number of values in an array, from its header alone. A character of text counts as one."""
    formats = np.lib.format
    with archive.open(f"{name}.npy") as file:
        short = formats.read_magic(file) == (1, 0)
        shape, _, dtype = formats.read_array_header_1_0(file) if short else formats.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(f"{name} holds Python objects, which are never unpickled. Save it as numbers or as str.")
    return math.prod(shape) * max(1, dtype.itemsize // 4 if dtype.kind in "SUV" else 1)
