"""Numbers that pandas leaves as text, such as 1,234.5. Taken for categories, they could not be attacked."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from sepbench import InputError, ambiguous
from sepbench_datasets.preparing import plain
from sepbench_datasets.table import Decimal

Cells: TypeAlias = "pd.Series[Any]"
Where: TypeAlias = Callable[[Cells, object], str]
"""Names the first cell of a column that holds a value, as in "line 3, column 'age'"."""

NO_NUMBER = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
_LARGEST = float(np.finfo(np.float32).max)
_NOTATIONS: dict[str, re.Pattern[str]] = {
    decimal: re.compile(rf"[-+−]?(?={mark}?\d)(\d*|[1-9]\d{{0,2}}([{group}'’\s]\d{{3}})+)({mark}\d*)?([eE][-+]?\d+)?")
    for decimal, mark, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_AMBIGUOUS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_FORMATTED = re.compile(r"[-+−(]*[$€£¥]?\s?-?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£¥]?[)-]?")
"""A number as people write it: $12, 5%, (0.3)."""


def is_number(text: str) -> bool:
    return any(notation.fullmatch(text) for notation in _NOTATIONS.values())


def is_numeric(cells: Cells) -> bool:
    return pd.api.types.infer_dtype(cells) in ("integer", "floating", "mixed-integer-float", "decimal")


def decimal_mark(texts: Iterable[str]) -> Decimal:
    """That of most of the numbers which can be read in only one way."""
    votes = Counter(tuple(key for key, notation in _NOTATIONS.items() if notation.fullmatch(text)) for text in texts)
    return "comma" if votes["comma",] > votes["point",] else "point"


def as_numbers(cells: Cells, decimal: Decimal, where: Where, *, told: bool) -> Cells:
    """A column of text as numbers, if most of it is. `told` says that the user named the decimal mark."""
    if not any(_FORMATTED.fullmatch(plain(text)) for text in (cells.dropna() if cells.hasnans else cells).head(1000)):
        return cells
    codes, distinct = pd.factorize(cells)
    written = distinct.tolist()
    texts, counts = [plain(text).replace("−", "-") for text in written], np.bincount(codes + 1)[1:]
    absent = np.array([text in NO_NUMBER for text in texts])
    if 2 * counts[[bool(_FORMATTED.fullmatch(text)) for text in texts]].sum() < max(1, counts[~absent].sum()):
        return cells
    mark, group = (",", ".") if decimal == "comma" else (".", ",")
    numbers = np.full(len(texts) + 1, np.nan)
    for place in np.flatnonzero(~absent):
        if not _NOTATIONS[decimal].fullmatch(text := texts[place]):
            text = str(written[place]).strip()
            raise InputError(f"{where(cells, written[place])}: {_complaint(text[:40], str(cells.name).strip())}")
        numbers[place] = float(re.sub(rf"[{group}'’\s]", "", text).replace(mark, "."))
    grouped = [place for place, text in enumerate(texts) if group in text]
    if grouped and not told and all(_AMBIGUOUS.fullmatch(texts[place]) for place in grouped):
        first = written[grouped[0]]
        raise ambiguous(
            f"{where(cells, first)}: the mark in {first!r} may part thousands or decimals.",
            {"decimal=point": "decimals follow a point", "decimal=comma": "they follow a comma"},
        )
    return pd.Series(numbers[codes], cells.index, name=cells.name)


def require_finite(cells: Cells, where: Where) -> None:
    """Refuse numbers that float32 cannot hold."""
    if cells.dtype.kind == "f" and (large := cells.abs() > _LARGEST).any():
        value = cells[large].iloc[0]
        fault = "is not a finite number" if np.isinf(value) else "is too large for float32"
        raise InputError(f"{where(cells, value)}: {value:g} {fault}. Mend the cell, or leave it empty.")


def _complaint(text: str, name: str) -> str:
    if is_number(text):
        return f"{text!r} has another decimal mark than the other numbers. Write them all one way."
    if _FORMATTED.fullmatch(text):
        return f"{text!r} is not a plain number. Save it like -1234.5; or give categories={name} or ignore={name}."
    return (
        f"{text!r} is not a finite number, as most of this column is. Mend the cell, or remove the line if it "
        f"holds no data; or give categories={name} or ignore={name}."
    )
