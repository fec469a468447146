"""Checks that a folder's tables say what its records say."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sepbench.reports.run import run_report_files
from sepbench.results.tables import Tables

_NAMING = ("dataset", "model", "label", "adversary", "norm", "eps", "seed", "attack", "point")
_MOST = 10


def table_discrepancies(tables: Tables, folder: Path, *, same_release: bool) -> Iterator[str]:
    """A later release may add columns and reword pages, so for older folders only shared columns count."""
    for name, expected in run_report_files(tables).items():
        path = folder / name
        if not path.is_file():
            if same_release or name == "results.csv":
                yield f"{name} is missing"
        elif path.suffix == ".csv":
            yield from _compare(name, _rows(expected), _rows(path.read_bytes()), same_release=same_release)
        elif same_release and (line := _parting(path.read_bytes(), expected)):
            other = _parting(path.read_bytes(), run_report_files(tables, accuracy=True)[name])
            if other:
                yield f"{name}, line {max(line, other)}: differs from what the records give"


def _parting(found: bytes, expected: bytes) -> int:
    """The first line that differs, from 1; or 0."""
    pairs = zip([*found.splitlines(), None], [*expected.splitlines(), None], strict=False)
    return next((number for number, (a, b) in enumerate(pairs, 1) if a != b), 0)


def _rows(data: bytes) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig", "replace"), newline=""), restval=""))


def _compare(
    name: str, expected: list[dict[str, str]], found: list[dict[str, str]], *, same_release: bool
) -> Iterator[str]:
    def title(row: dict[str, str]) -> str:
        return ", ".join(f"{key}={row[key]}" for key in _NAMING if key in row) or f"run={row.get('run')}"

    def place(row: dict[str, str]) -> tuple[str | None, ...]:
        return (title(row), row.get("record"), row.get("params"), row.get("adversary_params"))

    complaints = []
    stored = {place(row): row for row in found}
    for row in expected:
        other = stored.get(place(row))
        if other is None:
            complaints.append(f"the row {title(row)} is missing")
        elif wrong := [k for k in row if (same_release or k in other) and not _equal(row[k], other.get(k))]:
            key = wrong[0]
            complaints.append(f"the row {title(row)} has {key}={other.get(key)}, but its record gives {row[key]}")
    extra = Counter(map(place, found)) - Counter(map(place, expected))
    complaints += [f"the row {key[0]} has no record" for key in extra]
    yield from (f"{name}: {complaint}" for complaint in complaints[:_MOST])
    if complaints[_MOST:]:
        yield f"{name}: and {len(complaints) - _MOST} more rows"


def _equal(a: str, b: str | None) -> bool:
    """Intervals may differ in their last digits between versions of SciPy."""
    try:
        return a == b or (b is not None and abs(float(a) - float(b)) <= 1e-12 * max(1.0, abs(float(a))))
    except ValueError:
        return False
