"""The four tables as CSV files, and back. Every value survives the round trip exactly."""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd

from sepbench.contracts.errors import InputError
from sepbench.results.tables import COLUMNS, Tables

# A spreadsheet runs text that starts like a formula. An apostrophe in front stops that, and text that
# starts with an apostrophe of its own gets one too, so that reading can always drop the first.
_NEEDS_APOSTROPHE = re.compile(r"\s*[=+\-@]|['\t\r]")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def csv_files(tables: Tables) -> dict[str, bytes]:
    """The contents of `results.csv` and the three others. Rates are unrounded; NaN is an empty field."""
    return {f"{name}.csv": _write(getattr(tables, name), columns) for name, columns in COLUMNS.items()}


def read_tables(folder: Path | str) -> Tables:
    """The tables in a run's or a leaderboard's folder. CSV holds no pictures."""
    frames: dict[str, Any] = {name: _read(Path(folder) / f"{name}.csv", columns) for name, columns in COLUMNS.items()}
    return Tables(**frames)


def _write(frame: pd.DataFrame, columns: dict[str, type]) -> bytes:
    fields = [[_field(value, kind) for value in frame[name].tolist()] for name, kind in columns.items()]
    lines = [",".join(columns), *(",".join(row) for row in zip(*fields, strict=True))]
    return "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")


def _field(value: Any, kind: type) -> str:
    if str(kind) == "Int64":
        return "" if pd.isna(value) else str(value)
    if kind is float:
        return "" if math.isnan(value) else repr(float(value))
    if kind is not str:
        return str(kind(value))
    text = f"'{value}" if _NEEDS_APOSTROPHE.match(value) else str(value)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _read(path: Path, columns: dict[str, type]) -> pd.DataFrame:
    try:
        frame = pd.read_csv(path, dtype=str, na_filter=False, usecols=list(columns))
        values = {name: [_value(text, kind) for text in frame[name].tolist()] for name, kind in columns.items()}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path}: not a table of this version of sepbench: {error}") from None
    return pd.DataFrame(values).astype(columns)


def _value(text: str, kind: type) -> object:
    if str(kind) == "Int64":
        return int(text) if text else None
    if kind is str:
        return text.removeprefix("'")
    if kind is bool:
        return bool(("false", "true").index(text.lower()))
    return math.nan if kind is float and not text else kind(text)
