"""Users' images, from a folder with a subfolder for each class."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import numpy as np
import torch
from pydantic import Field

import sepbench
from sepbench import Auto, Box, Division, InputError, Natural, Schema, Task
from sepbench_datasets.folder.framing import Framing
from sepbench_datasets.folder.listing import Listing
from sepbench_datasets.folder.processing import Processing
from sepbench_datasets.preparing import MAX_PIXELS, UNITS, Share, listed, share_of, split_note

Side: TypeAlias = Annotated[int, Field(ge=1, le=4096)]
FEWEST = 3
"""A class needs an image for each split."""


@sepbench.dataset("folder", suffixes=("/",))
def folder(
    generator: torch.Generator,
    *,
    path: Path,
    size: Side | Auto = "auto",
    resize: Side | Auto = "auto",
    resample: Literal["bilinear", "bicubic"] = "bilinear",
    processor: str | None = None,
    channels: Literal["auto", 1, 3] = "auto",
    scale: Literal["pixels"] = "pixels",
    test: Share = 0.3,
    seed: Natural = 0,
) -> Task:
    """Your images: a folder with a subfolder for each class, or with train/ and test/ folders of those.

    Pixels are in [0, 1]. An image's shorter side is scaled to `resize`, and its central `size` × `size` pixels are
    kept: by default 256 and 224, unless all are small and of one size. `processor` names a Hugging Face model whose own
    recipe replaces that default. `test` is the share held out for testing, or `all`, if there is no test/ folder.
    """
    if not path.is_dir():
        raise InputError(f"{path.name} is not a folder.")
    listing = Listing.of(path)
    files, division = _divided(listing, share_of(test), seed)
    plain = Framing.fitting(files, resample, *(None if each == "auto" else each for each in (size, resize, channels)))
    unasked = plain.resize is not None and size == resize == "auto"
    frame = Processing(processor, plain.shape[0], files[0]) if processor and unasked else plain
    if (values := len(files) * math.prod(frame.shape)) > MAX_PIXELS:
        raise InputError(f"{values:,} values, and the limit is {MAX_PIXELS:,}. Take fewer images, or a smaller size=.")
    x, order = sepbench.mapped_zeros((len(files), math.prod(frame.shape))), division.order
    for rows in sepbench.blocks(x):
        x[rows] = torch.from_numpy(np.stack([frame.read(files[row]) for row in order[rows]])).flatten(1) / 255
    return Task.divided(
        x,
        division,
        class_names=listing.classes,
        box=Box(0, 1),
        shape=frame.shape,
        units=UNITS[scale],
        model="cnn",
        schema=Schema(shape=frame.shape, labels=listing.classes, decoded=True),
        split_seed=None,
        framing="own" if not unasked else "processor" if processor else "default",
        class_orders={} if (by_text := tuple(sorted(listing.classes))) == listing.classes else {"ImageFolder": by_text},
        notes=(f"The classes are {listed(listing.classes)}, in that order.", frame.note, split_note(division)),
        warnings=listing.warnings,
    )


def _divided(listing: Listing, share: float, seed: int) -> tuple[list[Path], Division]:
    """The files, and their rows. Files come sorted by class, so test images are shuffled, and `index` says how."""
    rest = listing.train + listing.validation
    y, y_test = (np.array([label for _, label in part]) if part else None for part in (rest, listing.test))
    if y is not None and y_test is None and (len(listing.classes) < 2 or np.bincount(y).max() < FEWEST):
        share = 1.0
    division = Division.of(y, y_test, seed=seed, test_share=share)
    rng = np.random.default_rng(seed)
    if listing.validation:
        train, validation = map(rng.permutation, np.split(np.arange(len(rest)), [len(listing.train)]))
        division = replace(division, train=train, validation=validation)
    order = rng.permutation(len(division.test))
    files = [file for file, _ in rest + listing.test]
    return files, replace(division, test=division.test[order], index=division.index[order])
