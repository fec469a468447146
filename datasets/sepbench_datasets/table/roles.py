"""Tells the columns that are no features unasked: dates and identifiers.

As a feature, either holds all rows apart, and so makes any data look robust.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench_datasets.preparing import plain
from sepbench_datasets.table.numbers import NO_NUMBER, Cells, is_numeric

ENOUGH = 10
"""With fewer rows, values may be distinct, or in order, by chance."""
_SAMPLED = 1000

_ID_WORDS = {"id", "uuid", "guid"}
_SERIAL_WORDS = {"idx", "index", "key", "no", "nr", "num", "number", "row", "serial", "code"}
_DATE_WORDS = {"date", "datetime", "timestamp", "time", "day", "dob", "dt", "ts", "at", "on", "birthdate", "birthday"}
_AMOUNT_WORDS = {"salary", "wage", "wages", "income", "price", "cost", "amount", "revenue", "balance", "sales"}
_YEAR, _PART = r"(1[6-9]|2[01])\d\d", r"[0-3]?\d"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|ember|ober)?(?![a-z])"
_DATE = re.compile(
    "|".join(
        (
            rf"{_YEAR}(?P<a>[-/. ]){_PART}(?P=a){_PART}(?!\d)",  # 2024-01-31
            rf"{_PART}(?P<b>[-/. ]) ?{_PART}(?P=b) ?{_YEAR}(?!\d)",  # 31.01.2024
            rf"({_PART}/{_PART}/|[0-3]\d[-.][0-3]\d[-.])\d\d(?![\d.-])",  # 1/31/24
            rf"{_YEAR}([-/][01]\d|[- ]?(q[1-4]|[wm]\d\d?))$|(q[1-4][- /]|[01]?\d/){_YEAR}$",  # 2024-01, 2024Q1
            rf"(\w+,? )?({_PART}(st|nd|rd|th)?[-/. ]*{_MONTH}|{_MONTH}[-/., ]*\d)|{_YEAR}[-/ ]{_MONTH}",  # 31 Jan
            rf"(\w+,? )?{_PART}\.?( de)? [^\W\d]+\.?,?( de)? {_YEAR}(?!\d)",  # 31. März 2024
            rf"{_YEAR}( ?[年년]|\d{{4}}[t_ ]\d\d)|[0-2]?\d:[0-5]\d(?!\d)",  # 2024年1月, 20240131T12, 12:30
        )
    )
)


@dataclass(frozen=True)
class Role:
    """What a column is, as in "a date", and how sure that is.

    A column that is `useless` stays out unless it is named itself, and one that is `likely` unless it is asked for.
    Where the role is only `possible`, the user must say.
    """

    what: str
    sure: Literal["useless", "likely", "possible"]


def role_of(cells: Cells) -> Role | None:
    """None for an ordinary feature."""
    filled = cells.dropna() if cells.hasnans else cells
    if filled.empty:
        return Role("empty", "useless")
    if plain(cells.name) in ("id", "index") and cells.is_unique:
        return Role("an identifier", "useless")
    if plain(cells.name).startswith("unnamed: "):
        return Role("a row index", "useless")
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(cells.name)).casefold()) or [""]
    if is_numeric(filled):
        role = _of_numbers(filled, words)
    elif (distinct := filled.nunique()) > max(ENOUGH, len(filled) / 2):
        return Role("a date" if holds_dates(filled) else "an identifier or free text", "useless")
    else:
        role = Role("a date", "likely") if distinct and holds_dates(filled) else None
    # A name such as id_verified stands over a flag.
    named = _ID_WORDS.intersection(words) and filled.head(_SAMPLED).nunique() > 2
    return Role("an identifier", "likely") if named else role


def holds_dates(cells: Cells) -> bool:
    """By their type; or, for text, by the spelling of most cells."""
    sample = (cells.dropna() if cells.hasnans else cells).head(_SAMPLED)
    sample = sample.astype(sample.cat.categories.dtype) if sample.dtype == "category" else sample
    held = pd.api.types.infer_dtype(sample)
    texts = [text for text in map(plain, sample) if text not in NO_NUMBER] if held == "string" else []
    dated = sum(bool(_DATE.match(text)) for text in texts)
    return held in ("datetime64", "datetime", "date", "time", "period") or 2 * dated > len(texts)


def _of_numbers(cells: Cells, words: list[str]) -> Role | None:
    sample = cells.iloc[:: 1 + len(cells) // _SAMPLED].to_numpy(np.float64)
    low, high, whole = sample.min(), sample.max(), not (sample % 1).any()
    named = bool(_DATE_WORDS.intersection(words))
    unix = any(low >= 6e8 * unit and high <= 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9))
    # A spreadsheet counts days from 1900: 36,526 is the year 2000.
    if (whole and _spell_dates(sample, named)) or (named and (unix or 10_000 <= low <= high <= 55_000)):
        return Role("a date", "likely")
    distinct = len(np.unique(sample))
    if distinct > 2 and words[-1] in ("date", "datetime", "timestamp"):
        return Role("a date", "possible")
    if not whole or len(sample) < ENOUGH or (words[-1] in _AMOUNT_WORDS and not named):
        return None
    if unix or (36_526 <= low <= high <= 48_000 and (sample % 10).any()):  # Sums are often round, and days are not.
        return Role("a date, as a count of days or seconds", "possible")
    if low >= 2**53:
        return Role("an identifier", "possible")
    if distinct < 0.95 * len(sample) or (distinct := cells.nunique()) < 0.95 * len(cells):
        return None
    low, high = float(cells.min()), float(cells.max())
    if words[-1] in _SERIAL_WORDS or (low in (0, 1) and high <= len(cells)):
        return Role("an identifier", "likely")
    ordered = cells.is_monotonic_increasing or cells.is_monotonic_decreasing
    if ordered or high - low < 2 * distinct or 1e6 <= low < high < 10 * low or words[-1].endswith("id"):
        return Role("an identifier", "possible")
    return None


def _spell_dates(numbers: NDArray[Any], named: bool) -> bool:
    """Whether all read as 20240131, with or without a time; or, under a date's name, as 202401."""
    texts = pd.Series(numbers).map("{:.0f}".format)
    forms = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"} | ({6: "%Y%m"} if named else {})
    if (form := forms.get(len(texts[0]))) is None or not texts.str.match(_YEAR).all():
        return False
    return bool(pd.to_datetime(texts, format=form, errors="coerce").notna().all())
