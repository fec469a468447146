"""Opens a table's file, and gives its cells under their column names. Each row keeps its place in the file."""

import csv
import gzip
import io
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from sepbench import InputError, suggest
from sepbench_datasets.preparing import listed
from sepbench_datasets.table.header import NUMERAL, SAMPLED, Row, below_header

MAX_BYTES = 200_000_000
MAX_CELLS = 100_000_000
SEPARATORS = "\t;,|"
"""Where two fit a file equally well, the earlier is taken: names and numbers hold commas more often than tabs."""


@dataclass(frozen=True)
class Cells:
    """`table` holds text, unless the file stores types. Its index says where each row is, as in "line 7"."""

    table: pd.DataFrame
    typed: bool = False
    notes: tuple[str, ...] = ()


def read_cells(path: Path, label: str | None, sheet: str | None) -> Cells:
    """`label` is the name asked for, which tells a header of numbers from a row of data."""
    _check_size(path.stat().st_size)
    kind = path.suffix.lower()
    if sheet and kind != ".xlsx":
        raise InputError("sheet: only an .xlsx file has sheets.")
    try:
        if kind == ".parquet":
            return _parquet(path)
        rows, notes = _sheet(path, sheet) if kind == ".xlsx" else (_delimited(path), ())
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"not a whole {kind} file ({str(error)[:200]}).") from None
    table, remarks = below_header(rows, label)
    return Cells(table, notes=notes + remarks)


def _delimited(path: Path) -> list[Row]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    text = data and UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    lines = list(io.StringIO(text or "", newline=""))
    if lines and "\0" in lines[0]:
        raise InputError("the file is not text, or is UTF-16 without a byte-order mark. Save it as CSV UTF-8.")
    fits = {each: _fit(lines, each) for each in SEPARATORS}
    # Spaces, which R and NumPy write by default, also stand inside cells, so they come last.
    separator = max(fits, key=fits.__getitem__) if any(map(any, fits.values())) else " "
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    try:
        rows.extend((reader.line_num, tuple(map(str.strip, row))) for row in reader)
    except csv.Error as error:
        raise InputError(f"line {rows[-1][0] + 1 if rows else 1}: {error}. Check its quotation marks.") from None
    return [row for row in rows if any(row[1])]


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """How many numbers `separator` sets free in the first rows, and how many of those rows are equally wide."""
    first = (line[:100_000] for line in islice(filter(str.strip, lines), SAMPLED))
    rows = [row for line in first for row in csv.reader([line], delimiter=separator) if len(row) > 1]
    numbers = sum(bool(NUMERAL.fullmatch(cell.strip(' "'))) for row in rows for cell in row)
    return numbers, max(Counter(map(len, rows)).values(), default=0)


def _sheet(path: Path, sheet: str | None) -> tuple[list[Row], tuple[str, ...]]:
    """The rows of the sheet named, or else of the one with the most cells: others are often notes or summaries."""
    _require("openpyxl")
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with pd.ExcelFile(path, engine="openpyxl") as book:
        names = list(map(str, book.sheet_names))
        if sheet and sheet not in names:
            raise InputError(f"sheet: there is no sheet {sheet!r}. {suggest(sheet, names)}")
        grids = pd.read_excel(book, [sheet] if sheet else None, header=None, dtype=object, na_filter=False)
    chosen = max(grids, key=lambda name: grids[name].size)
    rows = [(line, tuple(str(cell).strip() for cell in row)) for line, row in enumerate(grids[chosen].to_numpy(), 1)]
    notes = (f"Read the sheet {chosen!r}, the largest of {listed(names)}; sheet= names another.",)
    return [row for row in rows if any(row[1])], notes if len(grids) > 1 else ()


def _parquet(path: Path) -> Cells:
    _require("pyarrow")
    from pyarrow import parquet  # type: ignore[import-untyped,unused-ignore]

    about = parquet.read_metadata(path)
    if (cells := about.num_rows * about.num_columns) > MAX_CELLS:
        raise InputError(f"the table has {cells:,} cells, and the limit is {MAX_CELLS:,}. Save a subsample.")
    if not about.num_rows:
        raise InputError("the table has no rows.")
    table = pd.read_parquet(path, engine="pyarrow").rename(columns=str)
    return Cells(table.set_axis([f"row {row}" for row in range(len(table))]), typed=True)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the table is too large: the limit is {MAX_BYTES:,} bytes, unpacked. Save a subsample.")


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(f'reading this file needs {package}. In sepbench\'s folder, run: pip install ".[tables]"')
