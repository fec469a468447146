"""Joins runs and leaderboards into one set of tables, so that a new row need not run the published ones again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd

from sepbench.contracts.errors import InputError, suggest
from sepbench.reports.folders import examples, points
from sepbench.reports.folders.csv_tables import read_table, read_tables
from sepbench.reports.folders.examples import no_examples
from sepbench.reports.folders.totals import ROW
from sepbench.reports.standings.series import Row, with_grids
from sepbench.reports.standings.training import title_of
from sepbench.results.tables import COLUMNS, Tables, load_tables

PUBLISHED = Path(__file__).parents[2] / "board"
"""The tables of this release's leaderboard, which are installed with it."""
_JOB = (*ROW, "seed")


@dataclass(frozen=True)
class Material:
    """All that a leaderboard is made from."""

    tables: Tables
    examples: pd.DataFrame = field(default_factory=no_examples)


def is_run(folder: Path) -> bool:
    return any(folder.glob("records/*.npz")) or any(folder.glob("failures/*.npz"))


def open_folder(folder: Path) -> Material:
    """A run from its records, and a leaderboard from its CSV files. Outside a clone, `leaderboard` is `PUBLISHED`."""
    if folder == Path("leaderboard") and not folder.exists():
        folder = PUBLISHED
    if is_run(folder):
        return Material(load_tables([folder]))
    if not (folder / "results.csv").is_file():
        raise InputError(
            f"{folder} holds no records and no results.csv. Give the --out folder of a run or leaderboard."
        )
    tables, path = read_tables(folder), folder / examples.FILE
    if (folder / points.FILE).exists():
        tables = replace(tables, points=points.unpacked(folder / points.FILE, tables.results))
    return Material(tables, read_table(path, examples.COLUMNS) if path.exists() else no_examples())


def merge(sources: Sequence[Material]) -> Material:
    """Where two give the same row on the same test points, the later one counts.

    Rows stand side by side if they met different versions of the adversary, or were tuned for different
    grids and came out differently. Records of the last source keep their names.
    """
    return reduce(_merge, sources)


def _merge(earlier: Material, later: Material) -> Material:
    old, new = earlier.tables, later.tables
    replaced = {key for row in with_grids(new.results.to_dict("records")) for key in _keys(row)}
    stays = [replaced.isdisjoint(_keys(row)) for row in with_grids(old.results.to_dict("records"))]
    earlier = _narrowed(earlier, old.results[pd.Series(stays, dtype=bool, index=old.results.index)])
    old = earlier.tables
    # A record's name does not cover the code or the data, so two that differ may share one.
    taken, names = {*new.results["record"], *old.results["record"]}, {}
    for record in sorted(set(old.results["record"]) & set(new.results["record"])):
        names[record] = next(name for n in range(1, len(taken) + 1) if (name := f"{record}-{n}") not in taken)
    settled = _values(new.results, _JOB) | _values(new.skipped, _JOB)
    # Attacks are shown as sums over a row, which must not count a job twice, or mix two versions of the adversary.
    attacks = old.attacks[~_among(old.attacks, ROW, _values(new.attacks, ROW))]
    old = replace(old, attacks=attacks, skipped=old.skipped[~_among(old.skipped, _JOB, settled)])

    def joined(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
        if "record" in first and names:
            first = first.assign(record=first["record"].replace(names))
        return pd.concat([first, second], ignore_index=True).astype(second.dtypes)

    frames: dict[str, Any] = {name: joined(getattr(old, name), getattr(new, name)) for name in COLUMNS}
    frames["runs"] = frames["runs"].drop_duplicates(ignore_index=True)
    pictures = (*(replace(each, record=names.get(each.record, each.record)) for each in old.pictures), *new.pictures)
    merged = Material(Tables(**frames, pictures=pictures), joined(earlier.examples, later.examples))
    return _narrowed(merged, merged.tables.results)


def _keys(row: Row) -> tuple[tuple[object, ...], ...]:
    same = tuple(row[name] for name in (*_JOB, "points_digest", "eps", "adversary_version"))
    return (*same, row["grid"]), (*same, row["chosen"])


def only(source: Material, specs: Sequence[str]) -> Material:
    """The rows of these datasets, models and defenses. A kind of which none is named is kept whole."""
    results, skipped = source.tables.results, source.tables.skipped
    known = specs_of(source.tables)
    if unknown := [spec for spec in specs if spec not in known]:
        raise InputError(f"only: no dataset, model or defense is called {unknown[0]!r}. {suggest(unknown[0], known)}")
    named = [_names(frame).isin(specs) for frame in (results, skipped)]
    for kind in (["dataset"], ["model"], ["defense", "label", "title"]):
        if any(each[kind].any(axis=None) for each in named):
            results, skipped = (
                frame[each.loc[frame.index, kind].any(axis=1)]
                for frame, each in zip((results, skipped), named, strict=True)
            )
    return _narrowed(replace(source, tables=replace(source.tables, skipped=skipped)), results)


def specs_of(tables: Tables) -> set[str]:
    return {spec for frame in (tables.results, tables.skipped) for spec in _names(frame).to_numpy().flat}


def _names(frame: pd.DataFrame) -> pd.DataFrame:
    titles = list(map(title_of, frame["defense"], frame["label"], frame["model"]))
    return frame[["dataset", "model", "defense", "label"]].assign(title=titles)


def _narrowed(source: Material, results: pd.DataFrame) -> Material:
    """`source` with these of its results, and only what belongs to them."""
    tables, records = source.tables, set(results["record"])
    attacks = tables.attacks
    # A leaderboard's attacks are sums, which name no record.
    summed = (attacks["record"] == "") & _among(attacks, ROW, _values(results, ROW))
    kept = replace(
        tables,
        results=results,
        attacks=attacks[summed | _among(attacks, ("record", "eps"), _values(results, ("record", "eps")))],
        runs=tables.runs[tables.runs["run"].isin({*results["run"], *tables.skipped["run"]})],
        points=tables.points[tables.points["record"].isin(records)],
        pictures=tuple(picture for picture in tables.pictures if picture.record in records),
    )
    return Material(kept, source.examples[source.examples["record"].isin(records)])


def _values(frame: pd.DataFrame, columns: Sequence[str]) -> set[tuple[object, ...]]:
    return set(frame[list(columns)].itertuples(index=False, name=None))


def _among(frame: pd.DataFrame, columns: Sequence[str], values: set[tuple[object, ...]]) -> "pd.Series[bool]":
    rows = frame[list(columns)].itertuples(index=False, name=None)
    return pd.Series([row in values for row in rows], index=frame.index, dtype=bool)
