"""Finds the images in a folder, with their classes and splits."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from sepbench import InputError
from sepbench_datasets.preparing import listed

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")

Labelled: TypeAlias = list[tuple[Path, int]]
"""Files with their places in `Listing.classes`, sorted by class and then by path."""


@dataclass(frozen=True)
class Listing:
    """Without folders for the splits, every image is in `train`. val/ stands in for a missing test/ or train/."""

    classes: tuple[str, ...]
    train: Labelled
    validation: Labelled
    test: Labelled
    warnings: tuple[str, ...]

    @classmethod
    def of(cls, root: Path) -> "Listing":
        files = _files(root)
        images = [parts for parts in files if parts[-1].lower().endswith(SUFFIXES)]
        tops = {parts[0].lower() for parts in images if len(parts) > 1}
        nesting = {parts[0].lower() for parts in images if len(parts) > 2} & SPLITS.keys()
        # One such name among others is a class: trains are a kind of vehicle.
        has_splits = len(nesting) > 1 or (bool(nesting) and tops <= SPLITS.keys())
        depth = 1 if has_splits else 0
        used = [parts for parts in images if len(parts) > depth + 1 and (not has_splits or parts[0].lower() in SPLITS)]
        if not used:
            raise InputError("found no images in subfolders. Give each class a folder of its own, as in cat/1.jpg.")
        names = sorted({parts[depth] for parts in used})
        classes = tuple(sorted(names, key=int) if all(map(str.isdecimal, names)) else names)
        places = {name: place for place, name in enumerate(classes)}
        splits: tuple[Labelled, Labelled, Labelled] = ([], [], [])
        for parts in sorted(used, key=lambda parts: (places[parts[depth]], parts)):
            splits[SPLITS[parts[0].lower()] if has_splits else 0].append((root.joinpath(*parts), places[parts[depth]]))
        train, validation, test = splits
        if not test:
            validation, test = [], validation
        elif not train:
            train, validation = validation, []
        stray = ["/".join(parts) for parts in sorted(set(files) - set(used))]
        left = f"Left out, as not images in a class's folder: {listed(stray, 5)}."
        return cls(classes, train, validation, test, (left,) if stray else ())


def _files(root: Path) -> list[tuple[str, ...]]:
    """The parts of each file's path below `root`, without what is hidden or what a file manager leaves behind."""
    found = []
    for place, folders, names in os.walk(root, followlinks=True):
        here = Path(place)
        above = {each.resolve() for each in (here, *here.parents)}  # A link back to one of these would never end.
        folders[:] = [name for name in filter(_is_visible, folders) if (here / name).resolve() not in above]
        found += [(*here.relative_to(root).parts, name) for name in filter(_is_visible, names)]
    return found


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER
