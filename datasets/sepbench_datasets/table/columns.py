"""Tells what each column of text holds: numbers, True and False, or categories. What is in doubt is refused."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench import InputError
from sepbench_datasets.table import Decimal
from sepbench_datasets.table.header import NUMERAL

Cells: TypeAlias = "pd.Series[Any]"

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
"""What pandas reads as missing, so that a pipeline fitted on `read_csv` meets the cells that it knows."""
NO_NUMBER = frozenset(word.casefold() for word in (*MISSING, "?"))
FLAGS = {"true": True, "false": False}

_LARGEST = float(np.finfo(np.float32).max)
_MARKS: dict[Decimal, str] = {"point": ".", "comma": ","}
_AMBIGUOUS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    "point": re.compile(r"[-+−]?[1-9]\d{0,2}([,'’\s]\d{3})+(\.\d*)?"),
    "comma": re.compile(r"[-+−]?[1-9]\d{0,2}([.'’\s]\d{3})+(,\d*)?"),
}
_FORMATTED = re.compile(r"[-+−(]*[$€£¥]?\s?-?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?\s?[%$€£¥]?[)-]?")
"""A number as people write it: $12, 5%, (0.3). A column of these must not pass for categories."""


def typed(table: pd.DataFrame, decimal: Decimal, categories: Collection[str]) -> pd.DataFrame:
    """The table with a dtype for each column, and NaN in its missing cells. Any text may stand in `categories`."""
    told = decimal != "auto"
    decimal = decimal if told else _decimal_mark(table)
    return pd.DataFrame({name: _column(table[name], decimal, told, name in categories) for name in table.columns})


def fault(cells: Cells, value: object, problem: str) -> InputError:
    """An error at the first cell that holds `value`."""
    return InputError(f"{(cells == value).idxmax()}, column {cells.name!r}: {problem}")


def composed(cells: Cells) -> Cells:
    """The text with one spelling of each accent, which macOS and Windows store in different ways."""
    first: dict[str, str] = {}
    return cells.map({text: first.setdefault(unicodedata.normalize("NFC", text), text) for text in cells.unique()})


def spelling(text: str) -> str:
    """What `Oak`, `oak` and `oak.` have in common. Single letters keep their case, as classes of letters need."""
    plain = unicodedata.normalize("NFKC", text)
    return plain if len(plain) == 1 else plain.casefold().rstrip(".")


def _decimal_mark(table: pd.DataFrame) -> Decimal:
    """That of the first number which can be read in only one way."""
    for row in table.to_numpy():
        if "," in (joined := "".join(row)) or "." in joined:
            for text in (text for text in row if ("," in text or "." in text) and not _AMBIGUOUS.fullmatch(text)):
                for decimal, mark in _MARKS.items():
                    if mark in text and (NUMERAL.fullmatch(text) or _GROUPED[decimal].fullmatch(text)):
                        return decimal
    return "point"


def _column(cells: Cells, decimal: Decimal, told: bool, categorical: bool) -> Cells:
    """`told` says that the user named the decimal mark, so that the other one can only part thousands."""
    codes, texts = pd.factorize(cells.to_numpy())
    numbers = _numbers(texts, decimal)
    absent = np.isnan(numbers)
    absent[absent] = [text.casefold() in NO_NUMBER for text in texts[absent]]
    if not absent.all() and all(text.casefold() in FLAGS for text in texts[~absent]):
        return cells.map({text: FLAGS.get(text.casefold(), np.nan) for text in texts})
    grouped = [place for place in np.flatnonzero(np.isnan(numbers)) if _GROUPED[decimal].fullmatch(texts[place])]
    if told or not all(map(_AMBIGUOUS.fullmatch, texts[grouped])):
        numbers[grouped] = [_number(re.sub(rf"[^-−\d{_MARKS[decimal]}]", "", text), decimal) for text in texts[grouped]]
    unread = np.isnan(numbers) & ~absent
    if not unread.any():
        whole = not (absent.any() or (numbers % 1).any()) and np.abs(numbers).max() < 2**53
        return pd.Series(numbers[codes], cells.index, np.int64 if whole else np.float64)
    numeric = np.array([bool(_FORMATTED.fullmatch(text)) for text in texts]) | ~np.isnan(numbers)
    if not categorical and 2 * numeric[codes].sum() >= (~absent[codes]).sum():
        raise fault(cells, text := texts[unread.argmax()], _complaint(text, decimal, str(cells.name)))
    return composed(cells).mask(cells.isin(MISSING))


def _numbers(texts: NDArray[Any], decimal: Decimal) -> NDArray[np.float64]:
    """`_number` of each text. NumPy does the same for a column of plain numbers, much faster."""
    if decimal == "point" and "_" not in "".join(texts):
        with suppress(ValueError):
            numbers = texts.astype(np.float64)
            return np.where(np.abs(numbers) <= _LARGEST, numbers, np.nan)
    return np.array([_number(text, decimal) for text in texts])


def _number(text: str, decimal: Decimal) -> float:
    """NaN unless `text` is a number that float32 can hold."""
    if "_" in text or ("." in text and decimal == "comma"):
        return np.nan
    try:
        value = float((text.replace(",", ".") if decimal == "comma" else text).replace("−", "-"))
    except ValueError:
        return np.nan
    return value if abs(value) <= _LARGEST else np.nan


def _complaint(text: str, decimal: Decimal, name: str) -> str:
    if _AMBIGUOUS.fullmatch(text):
        return f"the mark in {text!r} may part thousands or decimals. Say which with decimal=point or decimal=comma."
    if NUMERAL.fullmatch(text):
        if "." in text and decimal == "comma":
            return f"{text[:40]!r} has a point, among decimal commas. Write all numbers one way."
        if "," in text and decimal == "point":
            return f"{text[:40]!r} has a comma, among decimal points. Write all numbers one way."
        return f"{text[:40]} is too large for float32."
    if _FORMATTED.fullmatch(text):
        return f"{text[:40]!r} is not a plain number. Save it like -1234.5, with no unit; or give ignore={name}."
    return (
        f"{text[:40]!r} is not a finite number, as most of this column is. Mend the cell, or remove the line if it "
        f"holds no data; or give categories={name} or ignore={name}."
    )
