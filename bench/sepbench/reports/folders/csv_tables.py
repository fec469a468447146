"""The tables as CSV files, and back. Every value but an overlong text survives the round trip exactly."""

import csv
import math
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

from sepbench.contracts.errors import InputError
from sepbench.host.plain import shortened
from sepbench.results.migration import migrated_table
from sepbench.results.tables import COLUMNS, Tables

# A spreadsheet runs text that starts like a formula. An apostrophe in front stops that, and text that
# starts with an apostrophe of its own gets one too, so that reading can always drop the first.
_NEEDS_APOSTROPHE = re.compile(r"\s*[=+\-@]|['\t\r]")
_LONGEST_REASON = 1000
_LONGEST_TEXT = 30_000
"""A spreadsheet's cell holds 32,767 characters."""

_NAMES = list(COLUMNS["results"])
_ADDED = frozenset(_NAMES[_NAMES.index("run") + 1 :])
"""The columns that the tables of an earlier release may lack."""
_CHOICES = {"norm": {"1", "2", "inf"}, "status": {"exact", "bracketed", "attack only"}}


def csv_files(tables: Tables, *, without: Collection[str] = ()) -> dict[str, bytes]:
    """The contents of `results.csv` and the others. Rates are unrounded; NaN is an empty field."""
    return {f"{name}.csv": write_table(getattr(tables, name), COLUMNS[name]) for name in COLUMNS if name not in without}


def read_tables(folder: Path | str) -> Tables:
    """The tables in a run's or a leaderboard's folder, of this release or an earlier one. CSV holds no pictures."""
    paths = {name: Path(folder) / f"{name}.csv" for name in COLUMNS}
    frames: dict[str, Any] = {
        name: read_table(path, COLUMNS[name], _ADDED)
        for name, path in paths.items()
        if name != "points" or path.exists()
    }
    return Tables(**frames)


def write_table(frame: pd.DataFrame, columns: Mapping[str, Any]) -> bytes:
    lines: list[str] = []
    # The writer quotes a carriage return only if its own line ending holds one, so that is swapped afterwards.
    writer = csv.writer(SimpleNamespace(write=lines.append))
    writer.writerow(columns)
    writer.writerows(zip(*(_fields(frame[name], kind) for name, kind in columns.items()), strict=True))
    return "".join(f"{line[:-2]}\n" for line in lines).encode(errors="backslashreplace")


def read_table(path: Path, columns: Mapping[str, Any], optional: Collection[str] = ()) -> pd.DataFrame:
    try:
        texts = pd.read_csv(path, dtype=str, na_filter=False)
        if missing := [name for name in columns if name not in texts and name not in optional]:
            raise ValueError(f"it has no column {missing[0]!r}.")
        for name in _CHOICES.keys() & columns.keys():
            if unknown := set(texts[name]) - _CHOICES[name]:
                raise ValueError(f"{shortened(min(unknown), 40)!r} is not a {name}.")
        texts = migrated_table(texts, columns)
        return pd.DataFrame({name: _values(texts[name], kind) for name, kind in columns.items()}).astype(columns)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a table of sepbench: {shortened(str(error))}") from None


def _fields(column: "pd.Series[Any]", kind: Any) -> list[Any]:
    values = column.astype(object).where(column.notna(), None).tolist()
    if kind is not str:
        return values
    room = _LONGEST_REASON if column.name in ("reason", "proof_note") else _LONGEST_TEXT
    guarded = {text: "'" * bool(_NEEDS_APOSTROPHE.match(text)) + shortened(text, room) for text in set(values)}
    return [guarded[text] for text in values]


def _values(texts: "pd.Series[str]", kind: Any) -> list[Any]:
    def value(text: str) -> object:
        if kind is str:
            return text.removeprefix("'")
        if kind is bool:
            return bool(("false", "true").index(text.lower()))
        if kind is float:
            return float(text) if text else math.nan
        return int(text) if text or kind is int else None

    fields = texts.tolist()
    known = {text: value(text) for text in set(fields)}
    return [known[text] for text in fields]
