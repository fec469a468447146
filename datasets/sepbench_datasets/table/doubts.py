"""Spots what is read correctly and would still mislead: identifiers, copies of the label, stray classes and slips.

As a feature, an identifier holds all rows apart, and so makes any data look separable.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from sepbench_datasets.table.columns import NO_NUMBER, Cells, spelling

ENOUGH = 10
"""With fewer rows, values may be distinct, or in order, by chance."""
_ID = re.compile(r"(?i:(^|[\W_])(id|uuid)($|[\W_]))|[a-z](Id|ID)$")
_SERIAL = re.compile(r"(?i)(^|[\W_])(idx|index|key|no|nr|number|row)\W?$|^unnamed: \d")


def reason_to_omit(cells: Cells) -> str | None:
    """Why this column cannot be a feature, if it cannot."""
    filled = cells.dropna()
    if filled.empty:
        return "is empty"
    if str(cells.name).casefold() in ("id", "index", "unnamed: 0") and cells.is_unique:
        return "looks like an identifier"
    if not _is_numeric(cells) and filled.nunique() > max(ENOUGH, len(filled) / 2):
        return "looks like an identifier, a date or free text"
    return None


def about_features(features: pd.DataFrame, labels: Cells) -> Iterator[str]:
    codes, classes = pd.factorize(labels)
    for name, cells in features.items():
        # Values are numbered as they first appear, so a copy of the labels under other names gets the same numbers.
        if len(cells) >= ENOUGH * len(classes) > ENOUGH and np.array_equal(pd.factorize(cells)[0], codes):
            yield f"Column {name!r} repeats the label under other names. Leave it out with ignore={name}."
        if _looks_like_an_identifier(cells):
            yield (
                f"Column {name!r} looks like an identifier. As a feature it holds rows apart, and makes the data look "
                f"more robust than it is. Leave it out with ignore={name}."
            )
        if not _is_numeric(cells):
            seen: dict[str, str] = {}
            for text in map(str, cells.dropna().unique()):
                if (other := seen.setdefault(spelling(text), text)) != text:
                    yield f"Column {name!r} has both {other[:40]!r} and {text[:40]!r}, which count as two categories."
                    break


def about_labels(labels: Cells) -> Iterator[str]:
    counts = labels.value_counts()
    for name, count in counts.items():
        if str(name).casefold() in NO_NUMBER:
            yield f"The label {name!r} is read as a class. If it means that the label is missing, remove those rows."
        elif count == 1 and counts.median() >= ENOUGH:
            yield f"The class {str(name)[:40]!r} has a single row, on {(labels == name).idxmax()}."


def _looks_like_an_identifier(cells: Cells) -> bool:
    """By its name; or by whole numbers that never repeat, and that are sorted or leave few gaps."""
    if _ID.search(str(cells.name)) and cells.nunique() > 2:
        return True
    if not (_is_numeric(cells) and cells.is_unique) or (cells.to_numpy(np.float64, na_value=np.nan) % 1).any():
        return False
    counts = cells.is_monotonic_increasing or cells.is_monotonic_decreasing or np.ptp(cells) < 2 * len(cells)
    return bool(_SERIAL.search(str(cells.name)) or (len(cells) >= ENOUGH and counts))


def _is_numeric(cells: Cells) -> bool:
    return pd.api.types.infer_dtype(cells) in ("integer", "floating", "mixed-integer-float", "decimal")
