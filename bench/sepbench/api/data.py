"""Makes a task of the arrays or the table that a caller gives with a finished classifier."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from sepbench.contracts.division import number_labels
from sepbench.contracts.domain import Bounds, Domain, PerChannel
from sepbench.contracts.errors import InputError
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.schema import Schema
from sepbench.contracts.task import Split, Task, checked_arrays


def task_of(
    x: Any,
    y: Any,
    box: Bounds | Mapping[Hashable, tuple[float, float]] = None,
    fixed: Sequence[Any] = (),
    mean: PerChannel = None,
    std: PerChannel = None,
    *,
    bounded: bool = False,
) -> Task:
    """Every point is a test point. Attacks may also start from the others, as they would from training points."""
    ranges, box = (box, None) if isinstance(box, Mapping) else (None, box)
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    if hasattr(x, "iloc") and x.ndim == 2:
        schema = Schema.of(x, fixed)
        values, labels = checked_arrays(schema.flatten(x), y)
        fixed = []
    elif ranges is not None:
        raise InputError("box: ranges by column need x to be a DataFrame.")
    else:
        inputs, labels = checked_arrays(x, y)
        schema = Schema.of_array(inputs)
        values = schema.flatten(inputs)
        if not all(isinstance(place, int | np.integer) and 0 <= place < inputs[0].size for place in fixed):
            raise InputError(f"fixed: for an array, give places from 0 to {inputs[0].size - 1}, got {fixed}.")
    classes, codes = number_labels(labels, least=1)
    domain = Domain.of(
        values, schema.shape or (), replace(schema, labels=classes), box, mean, std, ranges, fixed, bounded=bounded
    )
    data = Split(torch.from_numpy(domain.features(values).astype(np.float32)), torch.from_numpy(codes))
    rest = data if len(classes) > 1 else data[:0]
    own = OwnRows.of(data.x, values, np.arange(len(values)))
    return Task(rest, rest, data, rest.x, tuple(map(str, classes)), own=own, **domain.fields)
