"""Makes a task of the arrays or the table that a caller gives with a finished classifier."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.division import number_labels
from sepbench.contracts.errors import InputError
from sepbench.contracts.schema import Schema
from sepbench.contracts.task import Split, Task, checked_arrays


def task_of(x: Any, y: Any, box: Any, fixed: Sequence[Hashable]) -> Task:
    """Every point is a test point. Attacks may also start from the others, as they would from training points."""
    ranges = box if isinstance(box, Mapping) else None
    if not (box is None or ranges is not None or isinstance(box, Box)):
        if len(box) != 2:
            raise InputError("box: give (low, high), a sepbench.Box, or a range for each of some columns.")
        box = Box(*box)
    schema, within = Schema(), box if isinstance(box, Box) else None
    if hasattr(x, "iloc") and x.ndim == 2:
        schema = Schema.of(x, fixed)
        x = schema.encode(x)
    elif ranges is not None:
        raise InputError("box: ranges by column need x to be a DataFrame.")
    inputs, labels = checked_arrays(x, y)
    dimension = inputs[0].size
    if within is not None and isinstance(within.low, Tensor):
        within = _for_each_feature(within, inputs.shape[1:])
    if schema.columns:
        within = schema.box(ranges, within)
    elif len(fixed):
        if not all(isinstance(place, int | np.integer) and 0 <= place < dimension for place in fixed):
            raise InputError(f"fixed: for an array, give places from 0 to {dimension - 1}, got {list(fixed)}.")
        free = within or Box(np.full(dimension, -np.inf), np.inf)
        within = Box(free.low, free.high, (*free.fixed, *fixed), free.missing)  # type: ignore[arg-type]
    names, codes = number_labels(labels, least=1)
    data = Split(torch.from_numpy(inputs.reshape(len(inputs), -1).astype(np.float32)), torch.from_numpy(codes))
    rest = data if len(names) > 1 else data[:0]
    return Task(rest, rest, data, rest.x, names, within, inputs.shape[1:], schema=schema)


def _for_each_feature(box: Box, shape: tuple[int, ...]) -> Box:
    """Bounds for each channel of an image, as after a normalisation, stand for all its pixels."""
    low, high = box.ends(torch.zeros(()))
    dimension = int(np.prod(shape))
    if len(low) == dimension:
        return box
    if len(shape) > 1 and len(low) in (1, shape[0], shape[-1]):
        view = (-1, *[1] * (len(shape) - 1)) if len(low) == shape[0] else (-1,)
        return Box(low.view(view).expand(shape), high.view(view).expand(shape), box.fixed, box.missing)
    raise InputError(f"box: has bounds for {len(low)} features, and an input has {dimension}.")
