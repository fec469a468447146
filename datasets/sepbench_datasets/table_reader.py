"""Reads a delimited table into features and labels. Every row is read as written, or the fault is named."""

import csv
import re
import unicodedata
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TextIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sepbench import InputError, suggest

MAX_BYTES = 200_000_000
SEPARATORS = ",;\t"
_LARGEST = float(np.finfo(np.float32).max)
_MISSING = ("na", "n/a", "nan", "null", "none", "?")
_NUMERAL = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")

Decimal: TypeAlias = Literal["point", "comma"]
Row: TypeAlias = tuple[int, list[str]]
"""The line on which a row ends, counted from 1, and its cells."""


@dataclass(frozen=True)
class Table:
    """Features `x` (n, d), and labels `y` (n,) as places in `class_names`."""

    x: NDArray[np.float64]
    y: NDArray[np.int64]
    class_names: tuple[str, ...]


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    label: int
    by_name: bool
    """False when the last column was taken for the labels, for want of a better guess."""

    @property
    def features(self) -> list[int]:
        return [column for column, name in enumerate(self.names) if name and column != self.label]


def read_table(path: Path, label: str | None = None, decimal: Decimal = "point") -> Table:
    """Passes over blank rows, empty columns and one-cell titles above the header, and nothing else."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"the file has {size:,} bytes, and the limit is {MAX_BYTES:,}. Save a subsample.")
    values, labels, lines = array("d"), [], dict[str, int]()
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = _rows(file)
            header = _header(rows, label)
            features = header.features
            unnamed = [column for column, name in enumerate(header.names) if not name]
            for line, cells in rows:
                _check_shape(line, cells, header, unnamed)
                values.extend([_number(cells[column], decimal, line, header, column) for column in features])
                labels.append(cells[header.label])
                lines.setdefault(labels[-1], line)
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text. Save it as CSV UTF-8.") from None
    if not labels:
        raise InputError(f"there are no rows below the header on line {header.line}.")
    x = np.frombuffer(values).reshape(len(labels), -1)
    _refuse_row_numbers(x, header)
    names = _class_names(lines, header)
    places = {name: place for place, name in enumerate(names)}
    return Table(x, np.array([places[name] for name in labels], dtype=np.int64), names)


def _rows(file: TextIO) -> Iterator[Row]:
    """The rows that are not blank, with each cell stripped of surrounding space."""
    first = next((line for line in file if line.strip() and set(line) & set(SEPARATORS)), "")
    file.seek(0)
    try:
        separator = csv.Sniffer().sniff(first[:4096], SEPARATORS).delimiter
    except csv.Error:
        raise InputError("found no columns separated by commas, semicolons or tabs.") from None
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    line = 0
    try:
        for row in reader:
            line, cells = reader.line_num, [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
    except csv.Error as error:
        raise InputError(f"line {line + 1}: {error}. Check its quotation marks.") from None


def _header(rows: Iterator[Row], label: str | None) -> _Header:
    # A title fills one cell. So does a row of data that lost its other values, but that cell is a number.
    found = next((row for row in rows if sum(map(bool, row[1])) > 1 or _NUMERAL.fullmatch("".join(row[1]))), None)
    if found is None:
        raise InputError("needs a header, a column of features and a column of labels.")
    line, names = found
    wanted = (label or "label").strip()
    matches = [column for column, name in enumerate(names) if name.casefold() == wanted.casefold()]
    if label and names.count(wanted) == 1:
        matches = [names.index(wanted)]
    if len(matches) > 1:
        raise InputError(f"line {line}: {len(matches)} columns are called {wanted!r}. Rename all but one.")
    if any(map(_NUMERAL.fullmatch, names)) and (not matches or _NUMERAL.fullmatch(wanted)):
        raise InputError(
            f"line {line} holds numbers, so the header seems to be missing. Add a row of column names; "
            "if this is one, call the column of labels 'label'."
        )
    if label and not matches:
        raise InputError(f"label: line {line} has no column {label!r}. {suggest(label, filter(None, names))}")
    last = max(column for column, name in enumerate(names) if name)
    return _Header(line, names, matches[0] if matches else last, bool(matches))


def _check_shape(line: int, cells: list[str], header: _Header, unnamed: list[int]) -> None:
    width = len(header.names)
    if any(cells[width:]) or any(header.names[len(cells) :]):
        raise InputError(
            f"line {line} has {len(cells)} cells, but the header on line {header.line} has {width}. Look for a "
            "stray or missing separator, a decimal comma, or a title or note that is no part of the table."
        )
    for column in unnamed:
        if column < len(cells) and cells[column]:
            raise InputError(
                f"column {column + 1} has a value on line {line} but no name on line {header.line}. Name it, or "
                "remove it if it is a row index; remove that line if it is a title."
            )
    if not cells[header.label]:
        raise InputError(f"line {line}, column {header.names[header.label]!r}: the label is missing.")


def _number(text: str, decimal: Decimal, line: int, header: _Header, column: int) -> float:
    # Swapped, not replaced: among decimal commas, 1.234 may mean 1234.
    plain = text if decimal == "point" else text.translate({ord(","): ".", ord("."): ","})
    try:
        if abs(value := float(plain)) <= _LARGEST and "_" not in plain:
            return value
    except ValueError:
        pass
    if not text:
        fault = "the value is missing."
    elif _NUMERAL.fullmatch(text) and "," not in plain:
        fault = f"{text} is too large for float32."
    elif decimal == "comma" and "." in text:
        fault = f"{text[:40]!r} has a point, but decimal=comma."
    elif _NUMERAL.fullmatch(text):
        fault = f"{text!r} has a comma. If it is a decimal comma, add :decimal=comma to the file's name."
    else:
        fault = f"{text[:40]!r} is not a finite number, as every feature must be."
        if not header.by_name:
            fault += " If this column holds the labels, name it with --label."
    raise InputError(f"line {line}, column {header.names[column]!r}: {fault}")


def _refuse_row_numbers(x: NDArray[np.float64], header: _Header) -> None:
    """As a feature, an index would hold all rows apart, and make the data look separable."""
    for values, column in zip(x.T, header.features, strict=True):
        name = header.names[column]
        if name.casefold() in ("id", "index", "unnamed: 0") and len(np.unique(values)) == len(values):
            raise InputError(f"column {name!r} seems to be a row index. Remove it, or rename it if it is a feature.")


def _class_names(lines: dict[str, int], header: _Header) -> tuple[str, ...]:
    """The labels as written, by value if all are numbers. `lines` gives a line on which each one stands."""

    def fault(name: str, problem: str) -> InputError:
        return InputError(f"line {lines[name]}, column {header.names[header.label]!r}: {name[:40]!r} {problem}")

    numbers = {name: float(name.replace(",", ".")) for name in sorted(lines) if _NUMERAL.fullmatch(name)}
    counted = len(numbers) == len(lines) - 1 > 1 and all(name == f"{value:.0f}" for name, value in numbers.items())
    seen: dict[str, str] = {}
    for name in lines:
        if len(lines) < 2:
            raise fault(name, "is the single class; at least two are needed.")
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise fault(name, "holds a line break or another control character. Check the quotation marks.")
        if counted and name.casefold() in _MISSING:
            raise fault(name, "among numbered classes is a missing label. Remove the row, or rename the class.")
        plain = re.sub(r"[.,]0*$", "", name) if name in numbers else _spelling(name)
        if seen.setdefault(plain, name) != name:
            raise fault(name, f"is also written {seen[plain]!r}. Write each class one way.")
        if not header.by_name and not numbers.get(name, 0.0).is_integer():
            raise fault(name, "looks like a feature. Name the column of labels with --label.")
    if len(numbers) == len(lines):
        return tuple(sorted(numbers, key=numbers.__getitem__))
    return tuple(sorted(lines, key=lambda name: unicodedata.normalize("NFC", name)))


def _spelling(name: str) -> str:
    """What `Oak`, `oak` and `oak.` have in common. Single letters keep their case, as classes of letters need."""
    plain = unicodedata.normalize("NFKC", name)
    return plain if len(plain) == 1 else plain.casefold().rstrip(".")
