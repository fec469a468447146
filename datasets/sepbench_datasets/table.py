"""Users' tables, from `.csv` and `.tsv` files."""

from pathlib import Path

import torch

import sepbench
from sepbench import Box, Natural, Task
from sepbench_datasets.scaling import Scale, scaled_task
from sepbench_datasets.table_reader import Decimal, read_table


@sepbench.dataset("table", suffixes=(".csv", ".tsv"))
def table(
    generator: torch.Generator,
    *,
    path: Path,
    label: str | None = None,
    scale: Scale = "none",
    box: tuple[float, float] | None = None,
    decimal: Decimal = "point",
    seed: Natural = 0,
) -> Task:
    """Your table: a .csv or .tsv file with a header, numeric features and a column of labels.

    `label` names that column: by default the one called label, else the last. `box` bounds every feature of a
    valid input, after any scaling.
    """
    data = read_table(path, label, decimal)
    return scaled_task([data.x, data.y], scale, seed, class_names=data.class_names, box=Box(*box) if box else None)
