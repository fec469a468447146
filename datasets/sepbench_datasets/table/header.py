"""Finds the header among a file's rows. Titles above it, empty columns and a row index are passed over; no data is."""

import re
from collections import Counter
from statistics import mode
from typing import TypeAlias

import pandas as pd

from sepbench import InputError

NUMERAL = re.compile(r"[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
SAMPLED = 100
"""The rows from which a file's layout is told."""
_TOTALS = ("total", "totals", "grand total", "sum")

Row: TypeAlias = tuple[int, tuple[str, ...]]
"""The line on which a row ends, counted from 1, and its cells."""


def below_header(rows: list[Row], label: str | None) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The cells under their names, indexed by "line N", and notes on what was left out. No row may be blank."""
    start = _header_place(rows[:SAMPLED])
    (line, names), body = rows[start], rows[start + 1 :]
    wanted = (label or "label").strip().casefold()
    named = wanted in map(str.casefold, names) and not NUMERAL.fullmatch(wanted)
    if any(map(NUMERAL.fullmatch, names)) and not named and not _numbers_columns(names, body):
        raise InputError(
            f"line {line} holds numbers, so the header seems to be missing. Add a row of column names; "
            "if this is one, call the column of labels 'label'."
        )
    if not body:
        raise InputError(f"there are no rows below the header on line {line}.")
    if _has_row_names(names, body):
        names = ("", *names)
    for place, cells in body:
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise InputError(
                f"line {place} has {len(cells)} cells, but the header on line {line} has {len(names)}. Look for a "
                "stray or missing separator, a decimal comma, or a title or note that is no part of the table."
            )
    if _ends_with_totals(body):
        raise InputError(f"line {body[-1][0]} seems to be a row of totals. Remove it.")
    grid = pd.DataFrame([cells for _, cells in body], index=[f"line {place}" for place, _ in body], dtype=object)
    notes: tuple[str, ...] = ()
    for column, name in enumerate(names[: grid.shape[1]]):
        if not name and len(filled := grid[column][grid[column].astype(bool)]):
            if any(names[:column]) or not _is_index(filled.tolist(), len(grid)):
                raise InputError(
                    f"column {column + 1} has a value on {filled.index[0]} but no name on line {line}. Name it, or "
                    "remove that line if it is a title."
                )
            notes = ("The first column has no name, so it was taken for a row index and left out.",)
    kept = [column for column, name in enumerate(names) if name]
    return grid[kept].set_axis(_distinct([names[column] for column in kept]), axis=1), notes


def _header_place(rows: list[Row]) -> int:
    """A title fills one cell, or else fewer than a full row of words that follows it."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    numbers = [any(map(NUMERAL.fullmatch, cells)) for _, cells in rows]
    # A row of data that lost its other values fills one cell too, but that cell is a number.
    first = next((place for place, count in enumerate(filled) if count > 1 or numbers[place]), None)
    if first is None:
        raise InputError("found no columns. A table needs a header, a column of features and a column of labels.")
    usual = mode(reversed(filled[first:]))
    for place in range(first, len(rows) - 1):
        if filled[place] >= usual:
            return place if not numbers[place] and any(numbers[place + 1 :]) else first
    return first


def _numbers_columns(names: tuple[str, ...], body: list[Row]) -> bool:
    """Whether the names count 0, 1, 2, …, as pandas writes for an array. A word that recurs below is a class."""
    numbers = [name for name in names if NUMERAL.fullmatch(name)]
    words = set(names) - {"", *numbers}
    counts = len(numbers) > (1 if words else 3) and numbers == list(map(str, range(len(numbers))))
    return counts and all(words.isdisjoint(cells) for _, cells in body)


def _has_row_names(names: tuple[str, ...], body: list[Row]) -> bool:
    """R's `write.table` starts each row with its name, and gives that column no cell in the header."""
    first = [cells[0] for _, cells in body]
    longer = all(len(cells) == len(names) + 1 for _, cells in body) and any(cells[-1] for _, cells in body)
    return longer and all(names) and len(set(first)) == len(first) > 2 and _is_index(first, len(body))


def _is_index(cells: list[str], rows: int) -> bool:
    """Whether every row has a name or a number from 0 up."""
    return len(cells) == rows and all(cell.isdecimal() or not NUMERAL.fullmatch(cell) for cell in cells)


def _ends_with_totals(body: list[Row]) -> bool:
    column, word = next((column, cell) for column, cell in enumerate(body[-1][1]) if cell)
    return word.casefold() in _TOTALS and all(cells[column] != word for _, cells in body[:-1])


def _distinct(names: list[str]) -> list[str]:
    """A repeated name is numbered as pandas does it: a, a.1, a.2."""
    seen = Counter[str]()
    distinct = []
    for name in names:
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct
