"""Finds the column of labels, and numbers its classes."""

import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench import InputError, ambiguous, suggest
from sepbench_datasets.preparing import plain
from sepbench_datasets.table.numbers import NO_NUMBER, Cells, Where, is_number, is_numeric
from sepbench_datasets.table.roles import ENOUGH, holds_dates

_NAMES = ("label", "labels", "target")
"""Names that only a column of labels has, the surest first."""
_TOTALS = ("total", "totals", "grand total", "sum")
_SHOWN = 8


def named_label(table: pd.DataFrame, label: str | None) -> str | None:
    """The column that `label` names, or else the one with a label's name."""
    names: list[str] = list(table.columns)
    for wanted in (label,) if label else _NAMES:
        matches = [wanted] if wanted == label and label in names else [n for n in names if plain(n) == plain(wanted)]
        if repeats := len(matches) - 1 + sum(f"{name}.1" in names for name in matches) if matches else 0:
            raise InputError(f"{repeats + 1} columns are called {wanted!r}. Rename all but one.")
        if matches and (label or wanted == _NAMES[0] or _may_be_labels(table[matches[0]], last=False)):
            return matches[0]
    if label:
        raise InputError(f"label: there is no column {label!r}. {suggest(label, names)[:500]}")
    return None


def only_label(table: pd.DataFrame) -> str:
    """The one column that could hold classes."""
    names: list[str] = [name for name in table.columns if _may_be_labels(table[name], last=name == table.columns[-1])]
    if not names:
        raise InputError("no column looks like classes, which repeat and have no fractions. Name it with --label.")
    if len(names) > 1:
        shown = names if len(names) <= _SHOWN else [*names[: _SHOWN // 2], *names[-_SHOWN // 2 :]]
        readings = {f"label={name.strip()}": f"its {table[name].nunique()} values are the classes" for name in shown}
        raise ambiguous(f"{len(names)} columns could be the label, which --label names too.", readings)
    return names[0]


def _may_be_labels(cells: Cells, *, last: bool) -> bool:
    """Words or whole numbers that repeat. Many numbers must count from 0 or 1, or stand where labels often do."""
    numeric = is_numeric(cells)
    if str(cells.name).startswith("Unnamed: ") or (numeric and (cells.head(1000).dropna().astype(float) % 1).any()):
        return False
    values = (cells.dropna() if numeric else cells).unique()  # pandas reads a class called None as missing.
    if not 1 < len(values) <= max(2, len(cells) - 1 if len(cells) <= ENOUGH or last else len(cells) / 2):
        return False
    if not numeric:
        return not holds_dates(cells)
    numbers = np.asarray(values, np.float64)
    few = len(values) <= ENOUGH or (numbers.min() <= 1 and np.ptp(numbers) < 2 * len(values))
    return (few or last or plain(cells.name) in ("class", "y")) and not (numbers % 1).any()


def classes_of(labels: Cells, least: int, where: Where) -> tuple[list[Any], NDArray[np.int64]]:
    """The classes, by value if all are numbers, and each row's place among them. There must be `least` classes.

    Labels that look alike, as with a space after one, are one class. Those that only read alike are refused.
    """
    codes, held = pd.factorize(labels, use_na_sentinel=False, size_hint=1000)
    written, counts = held.tolist(), np.bincount(codes)

    def fault(value: object, problem: str) -> InputError:
        return InputError(f"{where(labels, value)}: {problem}")

    spelt: dict[str, Any] = {}
    for value in (written[place] for place in np.argsort(-counts, kind="stable")):
        text = _visible(value)
        if pd.isna(value) or plain(text) in ("", "nan", "#n/a", "<na>") or (text == "?" and len(written) > 2):
            raise fault(value, "the label is missing. Fill it in, or remove the row.")
        if isinstance(value, float) and not value.is_integer():
            raise fault(value, f"{value:g} is no class: labels are whole numbers or text. Name them with --label.")
        if any(unicodedata.category(character) == "Cc" for character in text):
            raise fault(value, f"{text[:40]!r} holds a line break or another control character. Check the quotes.")
        if plain(text) in _TOTALS and counts[codes[-1]] == 1 and value == written[codes[-1]]:
            raise fault(value, "this seems to be a row of totals. Remove it.")
        if _visible(usual := spelt.setdefault(_read(text), value)) != text:
            raise fault(value, f"{text[:40]!r} is also written {_visible(usual)[:40]!r}. Write each class one way.")
    if len(spelt) < least:
        raise fault(
            written[0], f"{_visible(written[0])[:40]!r} is the single class. If these are not the labels, give --label."
        )
    numbered = all(is_number(_visible(value)) for value in spelt.values())
    classes = sorted(spelt.values(), key=lambda value: (_number(value) if numbered else 0, _visible(value)))
    places = {_visible(value): place for place, value in enumerate(classes)}
    codes = np.array([places[_visible(value)] for value in written])[codes]
    return [int(value) if isinstance(value, float) else value for value in classes], codes


def reads_as_missing(labels: Cells) -> bool:
    """Whether pandas may have taken a class such as `None` or `NA` for a missing cell."""
    words = (value for value in labels.dropna().unique() if isinstance(value, str) and plain(value) not in NO_NUMBER)
    return labels.hasnans and any(words)


def _visible(value: object) -> str:
    return unicodedata.normalize("NFC", str(value)).strip()


def _read(text: str) -> str:
    """What `Oak`, `oak` and `oak.` have in common. Single letters keep their case, as classes of letters need."""
    return text if len(text) == 1 else plain(text).rstrip(".")


def _number(value: object) -> float:
    return float(pd.to_numeric(_visible(value).replace("−", "-").replace(",", "."), errors="coerce"))
