"""From a table's file to a task, with a note of every choice that was made on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from sepbench import Division, InputError, Schema, Task
from sepbench_datasets.preparing import Names, Scale, Share, listed, matching, prepared, share_of
from sepbench_datasets.table import Decimal, doubts
from sepbench_datasets.table.columns import composed, typed
from sepbench_datasets.table.files import MAX_CELLS, Cells, read_cells
from sepbench_datasets.table.labels import as_text, class_names, label_column


@dataclass(frozen=True)
class TableOptions:
    """The parameters of the `table` plugin."""

    path: Path
    label: str | None
    ignore: Names
    fixed: Names
    categories: Names
    ranges: Names
    scale: Scale
    box: tuple[float, float] | None
    test: Share | Path
    decimal: Decimal
    sheet: str | None
    seed: int


def read_task(request: TableOptions) -> Task:
    cells = read_cells(request.path, request.label, request.sheet)
    names, given = list(cells.table.columns), len(cells.table)
    ignored = matching(request.ignore, names, "ignore")
    table = cells.table.drop(columns=ignored)
    if table.shape[1] < 2:
        raise InputError("needs a column of features and a column of labels.")
    if nested := [name for name in table.columns if cells.typed and pd.api.types.infer_dtype(table[name]) == "mixed"]:
        raise InputError(f"column {nested[0]!r} holds lists or records. Give each value a column, or use ignore=.")
    if isinstance(request.test, Path):
        table = pd.concat([table, _test_rows(request.test, request, cells, list(table.columns))])

    label, warnings = label_column(table, request.label)
    labels = composed(as_text(table[label]))
    classes = class_names(labels, least=1 if request.test == "all" else 2)
    codes = pd.Index(classes).get_indexer(pd.Index(labels))
    if isinstance(request.test, Path):
        division = Division.of(codes[:given], codes[given:], seed=request.seed)
    else:
        division = Division.of(codes, seed=request.seed, test_share=share_of(request.test))

    features, omitted = _features(table.drop(columns=label), cells.typed, request)
    fixed = [name for name in matching(request.fixed, names, "fixed") if name in features]
    schema = replace(Schema.of(features, fixed, division.train), label=label)
    if (size := len(features) * len(schema.feature_names)) > MAX_CELLS:
        raise InputError(f"with its categories spelt out, the table has {size:,} cells; the limit is {MAX_CELLS:,}.")
    return prepared(
        schema.encode(features),
        division,
        schema,
        (),
        request.scale,
        request.ranges,
        bounds={"box": request.box},
        class_names=classes,
        notes=(*cells.notes, *_notes(schema, classes, ignored)),
        warnings=(*warnings, *omitted, *doubts.about_features(features, labels), *doubts.about_labels(labels)),
    )


def _test_rows(path: Path, request: TableOptions, training: Cells, names: list[str]) -> pd.DataFrame:
    try:
        cells = read_cells(path, request.label, None)
    except InputError as error:
        raise InputError(f"{path.name}: {error}") from None
    if cells.typed != training.typed:
        raise InputError("test: either both files are Parquet, or neither is.")
    if lacking := [name for name in names if name not in cells.table]:
        raise InputError(f"test: {path.name} has no column {listed(lacking)}.")
    return cells.table[names].rename(index=lambda place: f"{path.name}, {place}")


def _features(table: pd.DataFrame, has_types: bool, request: TableOptions) -> tuple[pd.DataFrame, list[str]]:
    """The columns that can be features, and a warning for each of the others."""
    categories = matching(request.categories, list(table.columns), "categories")
    table = table if has_types else typed(table, request.decimal, categories)
    reasons = {name: doubts.reason_to_omit(table[name]) for name in table.columns if name not in categories}
    omitted = {name: reason for name, reason in reasons.items() if reason}
    features = table.drop(columns=list(omitted)).astype(dict.fromkeys(categories, "category"))
    return features, [f"Column {name!r} {reason}, and is left out." for name, reason in omitted.items()]


def _notes(schema: Schema, classes: tuple[str, ...], ignored: list[str]) -> Iterator[str]:
    yield f"The label is column {schema.label!r}, with the classes {listed(classes)}."
    yield f"The features are {listed(schema.names, 30)}."
    if ignored:
        yield f"Left out: {listed(ignored)}."
    if fixed := [column.name for column in schema.columns if column.fixed]:
        yield f"No attack may change {listed(fixed)}."
    if gaps := [column.name for column in schema.columns if column.gaps]:
        yield f"Missing cells stay missing under attack; there are some in {listed(gaps)}."
