"""Has pandas read a table's file. All that is decided here is where the table starts, and what parts its cells."""

import csv
import gzip
import io
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from sepbench import InputError, ambiguous, suggest
from sepbench_datasets.preparing import plain
from sepbench_datasets.table import Decimal
from sepbench_datasets.table.numbers import Cells, decimal_mark, is_number

MAX_BYTES = 200_000_000
MAX_CELLS = 100_000_000
SEPARATORS = "\t;,|"
"""Where two fit a file equally well, the earlier is taken: names and numbers hold commas more often than tabs."""
_SAMPLED_ROWS, _SAMPLED_BYTES = 100, 2**22


@dataclass(frozen=True)
class Source:
    """A table's file, and how pandas is to read it. Parquet has no `separator`, and needs nothing else."""

    path: Path
    sheet: str | None = None
    separator: str = ""
    above: int = 0
    """The lines before the header."""
    row_names: bool = False
    """Whether each row starts with a name that has no cell in the header, as R writes them."""
    decimal: Decimal = "point"

    @classmethod
    def read(cls, path: Path, label: str | None, sheet: str | None, decimal: Decimal) -> tuple["Source", pd.DataFrame]:
        """The table without its blank rows. A header may hold numbers if it also has the `label` asked for."""
        _check_size(path.stat().st_size)
        if sheet and path.suffix.lower() != ".xlsx":
            raise InputError("sheet: only an .xlsx file has sheets.")
        if path.suffix.lower() == ".parquet":
            return cls(path), _parquet(path)
        data = _as_utf8(path, sheet)
        lines = list(io.StringIO(data[:_SAMPLED_BYTES].decode(errors="ignore"), newline=""))
        fits = {each: _fit(lines, each) for each in SEPARATORS}
        # Spaces, which R and NumPy write by default, also stand inside cells, so they come last.
        separator = max(fits, key=fits.__getitem__) if any(map(any, fits.values())) else " "
        rows = [row for row in islice(_rows(lines, separator), _SAMPLED_ROWS) if any(row[1])]
        above, row_names = _header(rows, label)
        cells = (cell for line, row in rows if line > above + 1 for cell in row)
        source = cls(path, sheet, separator, above, row_names, decimal_mark(cells) if decimal == "auto" else decimal)
        table = source._parse(data)
        if table.iloc[:, 0].isna().any():
            table = table.dropna(how="all")
        if table.empty:
            raise InputError(f"there are no rows below the header on line {above + 1}.")
        if table.iloc[:, -1].isna().any():
            source._refuse_ragged(data)  # pandas pads a short row, whose cells may then be in the wrong columns.
        for name in table.columns:
            if table[name].dtype == object and pd.api.types.infer_dtype(table[name]) not in ("string", "boolean"):
                table[name] = source.text(name)  # A long file is typed in parts, which may disagree.
        return source, table

    def text(self, name: str, *, gaps: bool = True) -> Cells:
        """One column as it is written. Without `gaps`, words such as NA are text too."""
        table = self._parse(_as_utf8(self.path, self.sheet), usecols=[name], dtype=str, keep_default_na=gaps)
        return table[name]

    def place(self, row: int) -> str:
        """Where the row with this index is, for a message."""
        if not self.separator:
            return f"row {row}"
        return f"line {next(islice(self._body(_as_utf8(self.path, self.sheet)), row + 1, None))[0]}"

    def _parse(self, data: bytes, **options: Any) -> pd.DataFrame:
        start = sum(map(len, data[:_SAMPLED_BYTES].splitlines(keepends=True)[: self.above])) if self.above else 0
        data = f'""{self.separator}'.encode() + data[start:] if self.row_names else data[start:]
        options |= {"sep": r"\s+" if self.separator == " " else self.separator, "index_col": False}
        options |= {"decimal": "," if self.decimal == "comma" else "."}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            warnings.simplefilter("error", pd.errors.ParserWarning)
            try:
                table: pd.DataFrame = pd.read_csv(io.BytesIO(data), **options)
            except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
                self._refuse_ragged(_as_utf8(self.path, self.sheet))
                raise InputError(f"pandas cannot read it ({str(error).strip()[:200]}).") from None
        return table

    def _body(self, data: bytes) -> Iterator[tuple[int, list[str]]]:
        """The header, and the rows that pandas numbers."""
        lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        rows = _rows(lines, self.separator)
        return ((line, row) for line, row in rows if line > self.above and (len(row) > 1 or any(row)))

    def _refuse_ragged(self, data: bytes) -> None:
        rows = self._body(data)
        names = [""] * self.row_names + next(rows)[1]
        for line, row in rows:
            if any(row[len(names) :]) or (any(row) and any(names[len(row) :])):
                raise InputError(
                    f"line {line} has {len(row)} cells, but the header on line {self.above + 1} has {len(names)}. Look "
                    "for a stray separator or quotation mark, a decimal comma, or a note that is no part of the table."
                )


def _rows(lines: Any, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, from 1, and its cells."""
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=separator == " "), 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}. Check its quotation marks.") from None


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """How many numbers `separator` sets free in the first rows, and how many of those rows are equally wide."""
    first = (line[:100_000] for line in islice(filter(str.strip, lines), _SAMPLED_ROWS))
    rows = [row for line in first for row in csv.reader([line], delimiter=separator) if len(row) > 1]
    numbers = sum(is_number(cell.strip(' "')) for row in rows for cell in row)
    return numbers, max(Counter(map(len, rows)).values(), default=0)


def _header(rows: list[tuple[int, list[str]]], label: str | None) -> tuple[int, bool]:
    """`Source.above` and `Source.row_names`. The header is the first row that reaches as far as most do."""
    reach = [max(place for place, cell in enumerate(row, 1) if cell) for _, row in rows]
    counts = Counter(each for each in reach if each > 1)
    if not counts:
        raise InputError("found no columns. A table needs a header, a column of features and a column of labels.")
    usual = max(counts, key=lambda each: (counts[each], each))
    start = next(place for place, each in enumerate(reach) if each >= usual)
    row_names = start > 0 and reach[start - 1] == usual - 1 > 1 and any(map(is_number, rows[start][1]))
    row_names = row_names and len({row[0] for _, row in rows[start:]}) == len(rows) - start
    line, names = rows[start - row_names]
    numbers, wanted = [name for name in names if is_number(name)], plain(label or "label")
    words = set(names) - {"", *numbers}
    # pandas calls an array's columns 0, 1, 2, … A word that comes again below is a class.
    counted = len(numbers) > (1 if words else 3) and numbers == list(map(str, range(len(numbers))))
    counted = counted and all(words.isdisjoint(row) for _, row in rows[start + 1 :])
    if numbers and not counted and wanted not in map(plain, words):
        raise InputError(
            f"line {line} holds numbers, so the header seems to be missing. Add a row of column names; "
            "if this is one, call the column of labels 'label'."
        )
    return line - 1, row_names


def _as_utf8(path: Path, sheet: str | None) -> bytes:
    with _whole(path):
        if path.suffix.lower() == ".xlsx":
            return _sheet(path, sheet).to_csv(header=False, index=False).encode()
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    if not data.isascii():
        from bs4 import UnicodeDammit

        data = (UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "").encode()
    if b"\0" in data[:8]:
        raise InputError("the file is not text, or is UTF-16 without a byte-order mark. Save it as CSV UTF-8.")
    return data


def _sheet(path: Path, sheet: str | None) -> pd.DataFrame:
    """The cells of the sheet named, or else of the only one that is more than a few notes."""
    _require("openpyxl")
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    grids = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    if sheet is not None and sheet not in grids:
        raise InputError(f"sheet: there is no sheet {sheet!r}. {suggest(sheet, map(str, grids))}")
    most = max(grids.values(), key=lambda grid: grid.size)
    tables = [name for name, grid in grids.items() if grid is most or (len(grid) > 10 and grid.shape[1] > 1)]
    if sheet is None and len(tables) > 1:
        raise ambiguous("Several sheets hold a table.", {f"sheet={name}": "that is the data" for name in tables})
    return grids[sheet or tables[0]]


def _parquet(path: Path) -> pd.DataFrame:
    _require("pyarrow")
    from pyarrow import parquet  # type: ignore[import-untyped,unused-ignore]

    with _whole(path):
        about = parquet.read_metadata(path)
        if (cells := about.num_rows * about.num_columns) > MAX_CELLS:
            raise InputError(f"the table has {cells:,} cells, and the limit is {MAX_CELLS:,}. Save a subsample.")
        if not about.num_rows:
            raise InputError("the table has no rows.")
        return pd.read_parquet(path, engine="pyarrow").rename(columns=str).reset_index(drop=True)


@contextmanager
def _whole(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"not a whole {path.suffix.lower()} file ({str(error)[:200]}).") from None


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the table is too large: the limit is {MAX_BYTES:,} bytes, unpacked. Save a subsample.")


def _require(package: str) -> None:
    if find_spec(package) is None:
        raise InputError(f'reading this file needs {package}. In sepbench\'s folder, run: pip install ".[tables]"')
