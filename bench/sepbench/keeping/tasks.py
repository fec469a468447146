"""A task as plain values and arrays, and back."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.rules import Rules
from sepbench.contracts.schema import Column, Schema
from sepbench.contracts.task import Split, Task

Arrays = dict[str, NDArray[Any]]
_SPLITS = ("train", "validation", "test")
_TASK = ("class_names", "shape", "units", "framing")
_SCHEMA = ("channels_last", "label", "captions", "shape", "whole", "labels", "left_out", "divisor")
_COLUMN = ("name", "kind", "fixed", "categories", "whole", "gaps", "fill", "marker")


def written(task: Task) -> tuple[dict[str, Any], Arrays]:
    """All of `task` that a defense or a model can see."""
    schema, box = task.schema, task.box
    tensors = {f"{name}.{part}": getattr(getattr(task, name), part) for name in _SPLITS for part in ("x", "y")}
    tensors |= {"unlabeled": None if task.unlabeled is task.train.x else task.unlabeled, "index": task.index}
    tensors |= {"shift": schema.shift, "spread": schema.spread}
    tensors |= dict(zip(("box.low", "box.high"), box.ends(task.test.x), strict=True)) if box else {}
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    arrays |= {} if schema.decimals is None else {"decimals": schema.decimals}
    arrays |= {"test.values": task.own.values[task.own.rows]} if task.own else {}
    fields = {name: getattr(task, name) for name in _TASK} | {
        "schema": {name: getattr(schema, name) for name in _SCHEMA} | {"dtype": np.dtype(schema.dtype).name},
        "columns": [_written_column(column) for column in schema.columns],
        "box": box and {"fixed": box.fixed, "missing": box.missing},
        "rules": asdict(replace(task.declared, own_boxes=False)),
    }
    return fields, arrays


def read(fields: dict[str, Any], arrays: Arrays) -> Task:
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    train, validation, test = (Split(tensors[f"{name}.x"], tensors[f"{name}.y"]) for name in _SPLITS)
    schema = Schema(
        tuple(map(_read_column, fields["columns"])),
        tensors.get("shift"),
        tensors.get("spread"),
        decimals=arrays.get("decimals"),
        dtype=np.dtype(fields["schema"]["dtype"]).type,
        **_tuples(fields["schema"], _SCHEMA),
    )
    return Task(
        train,
        validation,
        test,
        tensors.get("unlabeled", train.x),
        box=fields["box"] and Box(tensors["box.low"], tensors["box.high"], **fields["box"]),
        index=tensors.get("index"),
        schema=schema,
        own=OwnRows(test.x, arrays["test.values"], np.arange(len(test))) if "test.values" in arrays else None,
        declared=Rules(**_tuples(fields["rules"], tuple(fields["rules"]))),
        **_tuples(fields, _TASK),
    )


def _written_column(column: Column) -> dict[str, Any]:
    fields = {name: getattr(column, name) for name in _COLUMN}
    fields["categories"] = [
        each.item() if isinstance(each, np.number | np.bool_) else each for each in column.categories
    ]
    if not all(isinstance(each, str | int | float) for each in (column.name, *fields["categories"])):
        raise InputError(f"column {column.name!r} cannot be saved: its name and its values must be text or numbers.")
    return fields | {
        "features": (column.features.start, column.features.stop),
        "dtype": str(column.dtype),
        "ordered": bool(getattr(column.dtype, "ordered", False)),
        "blank": "none" if column.blank is None else "nan",
    }


def _read_column(fields: dict[str, Any]) -> Column:
    import pandas as pd

    categorical = fields["dtype"] == "category"
    dtype = pd.CategoricalDtype(fields["categories"], fields["ordered"]) if categorical else fields["dtype"]
    return Column(
        features=range(*fields["features"]),
        dtype=pd.api.types.pandas_dtype(dtype),
        blank=None if fields["blank"] == "none" else math.nan,
        **_tuples(fields, _COLUMN),
    )


def _tuples(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: tuple(fields[name]) if isinstance(fields[name], list) else fields[name] for name in names}
