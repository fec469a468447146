"""Users' tables: delimited text, Excel and Parquet. pandas is imported only when one is read."""

from pathlib import Path
from typing import Literal, TypeAlias

import torch

import sepbench
from sepbench import Natural, Task
from sepbench_datasets.preparing import Names, Scale, Share

Decimal: TypeAlias = Literal["auto", "point", "comma"]

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".xlsx", ".parquet")


@sepbench.dataset("table", suffixes=SUFFIXES)
def table(
    generator: torch.Generator,
    *,
    path: Path,
    label: str | None = None,
    ignore: Names = None,
    keep: Names = None,
    fixed: Names = None,
    categories: Names = None,
    ranges: Names = None,
    scale: Scale = "none",
    box: tuple[float, float] | None = None,
    test: Share | Path = 0.3,
    decimal: Decimal = "auto",
    sheet: str | None = None,
    seed: Natural = 0,
) -> Task:
    """Your table: a .csv, .tsv, .xlsx or .parquet file with a header, features and a column of labels.

    `label` names that column. Columns in `ignore` are left out, as are dates and identifiers that are not in `keep`.
    No attack may move a column in `fixed`, a category or a missing cell. `ranges`, as in age:18..90+income:0..,
    bounds columns in their own units; `box` bounds every feature after scaling. `test` is the share held out for
    testing, `all`, or a file of test rows.
    """
    from sepbench_datasets.table.reading import TableOptions, read_task

    return read_task(
        TableOptions(path, label, ignore, keep, fixed, categories, ranges, scale, box, test, decimal, sheet, seed)
    )
