"""From a table's file to a task, with a note of every choice that was made on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench import Division, InputError, Schema, Task, ambiguous
from sepbench_datasets.preparing import Names, Scale, Share, listed, matching, pixels, plain, prepared, share_of
from sepbench_datasets.table import Decimal
from sepbench_datasets.table.files import MAX_CELLS, Source
from sepbench_datasets.table.labels import classes_of, named_label, only_label, reads_as_missing
from sepbench_datasets.table.numbers import Cells, as_numbers, is_numeric, require_finite
from sepbench_datasets.table.roles import ENOUGH, Role, holds_dates, role_of


@dataclass(frozen=True)
class TableOptions:
    """The parameters of the `table` plugin."""

    path: Path
    label: str | None
    ignore: Names
    keep: Names
    fixed: Names
    categories: Names
    ranges: Names
    scale: Scale
    box: tuple[float, float] | None
    test: Share | Path
    decimal: Decimal
    sheet: str | None
    seed: int


@dataclass(frozen=True)
class Part:
    """The rows of one file: the main one, or that of the test rows."""

    source: Source
    table: pd.DataFrame
    prefix: str = ""

    def where(self, cells: Cells, value: Any) -> str:
        row = cells.index[cells.isna() if pd.isna(value) else cells.isin([value])][0]
        return f"{self.prefix}{self.source.place(row)}, column {cells.name!r}"


def read_task(request: TableOptions) -> Task:
    main = Part(*Source.read(request.path, request.label, request.sheet, request.decimal))
    names: list[str] = list(main.table.columns)
    ignored, categories, fixed, kept = (
        matching(getattr(request, key), names, key) for key in ("ignore", "categories", "fixed", "keep")
    )
    main = replace(main, table=main.table.drop(columns=ignored))
    _check_columns(main)
    parts = [main, _test_part(request.test, request, main)] if isinstance(request.test, Path) else [main]
    label = named_label(main.table, request.label)
    for name in main.table.columns:
        _type_column(parts, name, request.decimal != "auto", text=name == label or name in categories)
    label = label or only_label(main.table)
    classes, codes = _labels(parts, label, least=1 if request.test == "all" else 2)
    if isinstance(request.test, Path):
        division = Division.of(codes[: len(main.table)], codes[len(main.table) :], seed=request.seed)
    else:
        division = Division.of(codes, seed=request.seed, test_share=share_of(request.test))

    table = pd.concat([part.table for part in parts], ignore_index=True).drop(columns=label)
    exactly = {*categories, *(name for name in kept if plain(name) in map(plain, request.keep or ()))}
    omitted = _omitted(table, codes, exactly, {*kept, *fixed})
    features = table.drop(columns=list(omitted)).astype({name: "category" for name in categories if name in table})
    warnings = [f"Column {name!r} is {what}, and is left out." for name, what in omitted.items()]
    if features.columns.empty:
        raise InputError(" ".join([*warnings, "There is no column of features; keep= names those to use."]))
    schema = Schema.of(features, [name for name in fixed if name in features], division.train)
    schema = replace(schema, label=label, labels=tuple(classes), left_out=tuple(omitted))
    if (size := len(features) * len(schema.feature_names)) > MAX_CELLS:
        raise InputError(f"with its categories spelt out, the table has {size:,} cells; the limit is {MAX_CELLS:,}.")
    if request.scale == "pixels" and any(column.kind != "number" or column.gaps for column in schema.columns):
        raise InputError("scale=pixels: every feature must be a number, and none may be missing.")
    values, notes = schema.flatten(features), tuple(_notes(schema, ignored))
    del main, parts, table, features  # A large table's memory is needed for the splits.
    return prepared(
        pixels(values) if request.scale == "pixels" else values,
        division,
        schema,
        (),
        request.scale,
        request.ranges,
        bounds={"box": request.box},
        class_names=tuple(map(str, classes)),
        notes=notes,
        warnings=(*warnings, *_slips(schema, codes)),
    )


def _check_columns(part: Part) -> None:
    """Only a row index, which comes first, may lack a name."""
    table, named = part.table, False
    for name in list(table.columns):
        if not name.startswith("Unnamed: "):
            named = True
        elif table[name].isna().all():
            del table[name]
        elif named:
            where = part.where(table[name], table[name].dropna().iloc[0])
            raise InputError(f"{where}: there is a value, but no name in the header. Name it, or remove it.")
    if table.shape[1] < 2:
        raise InputError("needs a column of features and a column of labels.")
    if nested := [name for name in table.columns if pd.api.types.infer_dtype(table[name]) == "mixed"]:
        raise InputError(f"column {nested[0]!r} holds lists or records. Give each value a column, or use ignore=.")


def _test_part(path: Path, request: TableOptions, main: Part) -> Part:
    try:
        source, table = Source.read(path, request.label, None, request.decimal)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None
    if lacking := [name for name in main.table.columns if name not in table]:
        raise InputError(f"test: {path.name} has no column {listed(lacking)}.")
    return Part(source, table[list(main.table.columns)].copy(), f"{path.name}, ")


def _type_column(parts: list[Part], name: str, told: bool, *, text: bool) -> None:
    """Make numbers of a column's text, unless it is to stay `text`. Then it is text in every file, if it is in one."""
    for part in parts:
        cells = part.table[name]
        if part.source.separator and _is_text(cells) and not (text or holds_dates(cells)):
            part.table[name] = cells = as_numbers(cells, part.source.decimal, part.where, told=told)
        require_finite(cells, part.where)
    if any(_is_text(part.table[name]) for part in parts):
        for part in parts:
            if part.source.separator and not _is_text(part.table[name]):
                part.table[name] = part.source.text(name)


def _labels(parts: list[Part], label: str, least: int) -> tuple[list[object], NDArray[np.int64]]:
    if any(reads_as_missing(part.table[label]) for part in parts):
        for part in parts:
            part.table[label] = part.source.text(label, gaps=False) if part.source.separator else part.table[label]

    def where(_: Cells, value: object) -> str:
        holds = (part for part in parts if part.table[label].isin([value]).any())
        part = next(holds, parts[0])
        return part.where(part.table[label], value)

    return classes_of(pd.concat([part.table[label] for part in parts]), least, where)


def _omitted(table: pd.DataFrame, codes: NDArray[np.int64], named: set[str], asked: set[str]) -> dict[str, str]:
    """What each column is that is no feature. `named` columns always are, and `asked` ones unless useless."""
    omitted = {}
    for name in (name for name in table.columns if name not in named):
        role = role_of(table[name]) or (
            Role("a copy of the label", "possible") if _copies(table[name], codes) else None
        )
        if role is None or (name in asked and role.sure != "useless"):
            continue
        if role.sure == "possible":
            readings = {f"ignore={name.strip()}": "it is", f"keep={name.strip()}": "it is a feature"}
            raise ambiguous(f"Column {name!r} may be {role.what}, which would make the data look robust.", readings)
        omitted[name] = role.what
    return omitted


def _copies(cells: Cells, codes: NDArray[np.int64]) -> bool:
    """Values are numbered as they first appear, so a copy of the labels under other names gets the same numbers."""
    if len(codes) < ENOUGH * (codes.max() + 1) or not codes.any():
        return False
    spans = (slice(1000), slice(None))
    same = all(np.array_equal(pd.factorize(cells.iloc[span])[0], pd.factorize(codes[span])[0]) for span in spans)
    return same and not (is_numeric(cells) and (cells % 1).any())


def _is_text(cells: Cells) -> bool:
    return pd.api.types.infer_dtype(cells) == "string"


def _notes(schema: Schema, ignored: list[str]) -> Iterator[str]:
    yield f"The label is column {schema.label!r}, with the classes {listed(schema.labels)}."
    yield f"The features are {listed(schema.names, 30)}."
    if ignored:
        yield f"Left out: {listed(ignored)}."
    if fixed := [column.name for column in schema.columns if column.fixed]:
        yield f"No attack may change {listed(fixed)}."
    if gaps := [column.name for column in schema.columns if column.gaps]:
        yield f"Missing cells stay missing under attack; there are some in {listed(gaps)}."


def _slips(schema: Schema, codes: NDArray[np.int64]) -> Iterator[str]:
    """What pandas, and so the user's model, reads as written, and the user may not have meant."""
    for column in schema.columns:
        seen: dict[str, str] = {}
        for text in map(str, column.categories):
            if (other := seen.setdefault(plain(text).rstrip("."), text)) != text:
                yield f"Column {column.name!r} has both {other[:40]!a} and {text[:40]!a}, as two categories."
                break
    counts = np.bincount(codes)
    for value, count in zip(schema.labels, counts, strict=True):
        if count == 1 and np.median(counts) >= ENOUGH:
            yield f"The class {str(value)[:40]!r} has a single row."
