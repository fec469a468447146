"""What users' arrays and tables share: the parameters for splitting, scaling and the threat, and what they do."""

import math
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sepbench import Division, Domain, InputError, Probability, Schema, Task, suggest

Scale: TypeAlias = Literal["none", "minmax", "standard", "pixels"]
Share: TypeAlias = Probability | Literal["all"]
"""How much of the data is held out for testing, where it has no test split of its own."""
Names: TypeAlias = tuple[str, ...] | None
"""Columns, by name or by a pattern such as `soil_*`."""

MAX_PIXELS = 2_000_000_000
"""Of images, which are kept in a temporary file at four bytes each."""
UNITS = {
    "none": "the data's own units",
    "minmax": "each feature's range in the training data",
    "standard": "each feature's standard deviation in the training data",
    "pixels": "pixel values / 255, in [0, 1]",
}


def share_of(test: Share) -> float:
    return 1.0 if test == "all" else test


def prepared(
    values: NDArray[Any],
    division: Division,
    schema: Schema,
    shape: tuple[int, ...],
    scale: Scale = "none",
    ranges: Names = None,
    *,
    bounds: Mapping[str, Any] | None = None,
    **details: Any,
) -> Task:
    """The task on `values` (n, d), which are in the user's order and units, or from `pixels` under that scale.

    Scaling is done in float64, by statistics of the training split, or of the test points if they are all there is.
    `bounds` are further arguments of `Domain.of`, and `details` further fields of `Task`.
    """
    units, bounds = UNITS[scale], dict(bounds or {})
    if scale == "pixels":
        schema, bounds["box"] = replace(schema, divisor=255.0, whole=()), bounds.get("box") or (0, 1)
    elif scale != "none":
        seen = division.train if len(division.train) else division.test
        schema = schema.scaled(scale, values[seen].astype(np.float64))
        units = units if len(division.train) else units.replace("training", "test")
    domain = Domain.of(values, shape, schema, ranges=_spans(ranges, schema, values), **bounds)
    details["notes"] = (*details.get("notes", ()), split_note(division))
    return Task.of_values(values, division, domain, **(details if domain.pixels else {"units": units} | details))


def pixels(values: NDArray[Any]) -> NDArray[np.float32]:
    """Values from 0 to 255, brought into [0, 1] exactly as torchvision does it."""
    if not 0 <= values.min() <= values.max() <= 255:
        raise InputError(f"scale=pixels: the values span [{values.min():g}, {values.max():g}], not [0, 255].")
    return values.astype(np.float32) / np.float32(255)


def split_note(division: Division) -> str:
    if not len(division.train):
        return f"All {len(division.test):,} points are test points."
    sizes = f"{len(division.train):,} points for training, {len(division.validation):,} for validation"
    drawn = ", drawn at random" if division.drawn else ""
    return f"{sizes} and {len(division.test):,} for testing{drawn}."


def matching(patterns: Names, names: Sequence[str], who: str) -> list[str]:
    """The `names` that `patterns` stand for. Letter case counts only where it tells two names apart."""
    found: list[str] = []
    for pattern in patterns or ():
        wanted = plain(pattern)
        alike = [name for name in names if wanted == plain(name) or fnmatchcase(plain(name), wanted)]
        if not alike:
            raise InputError(f"{who}: there is no column {pattern!r}. {suggest(pattern, names)[:500]}")
        found += [pattern] if pattern in names else alike
    return list(dict.fromkeys(found))


def plain(text: object) -> str:
    """What ` Oak` and `oak` have in common."""
    return unicodedata.normalize("NFKC", str(text)).strip().casefold()


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names for a sentence, cut short if there are many."""
    quoted = [repr(str(name)[:40]) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def _spans(ranges: Names, schema: Schema, values: NDArray[Any]) -> dict[Hashable, tuple[float, float]]:
    """Reads `age:18..90`, `income:0..` and `data`. A later item replaces an earlier one."""
    if not ranges:
        return {}
    places = {str(column.name): column.features.start for column in schema.columns if column.kind == "number"}
    places = places if schema.columns else {str(place): place for place in range(values.shape[1])}
    spans: dict[Hashable, tuple[float, float]] = {}
    for item in ranges:
        pattern, colon, span = item.rpartition(":")
        for name in matching((pattern,), list(places), "ranges") if colon else places:
            least, most = float(values[:, places[name]].min()), float(values[:, places[name]].max())
            try:
                first, last = (least, most) if span == "data" else span.split("..")
                low, high = -math.inf if first == "" else float(first), math.inf if last == "" else float(last)
            except ValueError:
                raise InputError(f"ranges: {item!r} is not like age:18..90, income:0.. or age:data.") from None
            if not np.float32(low) <= np.float32(least) <= np.float32(most) <= np.float32(high):
                raise InputError(f"ranges: column {name!r} spans [{least:g}, {most:g}], which is outside {span}.")
            spans[name if schema.table else int(name)] = (min(low, least), max(high, most))
    return spans
