"""Splits rows into a task, scaling each feature by statistics of the training split alone."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sepbench import Task

Scale: TypeAlias = Literal["none", "minmax", "standard"]

UNITS = {
    "none": "the data's own units",
    "minmax": "each feature's range in the training data",
    "standard": "each feature's standard deviation in the training data",
}


def scaled_task(arrays: list[NDArray[Any]], scale: Scale, seed: int, **details: Any) -> Task:
    """`Task.from_arrays` on x, y and optionally x_test, y_test. A feature constant in training is only shifted."""
    if scale != "none":
        arrays = arrays.copy()
        training = _training_inputs(arrays, seed)
        if scale == "minmax":
            shift, spread = training.min(0), np.ptp(training, axis=0)
        else:
            shift, spread = training.mean(0), training.std(0)
        # Equal values can have a standard deviation of 1e-17, so it is the range that tells a constant.
        spread = np.where(np.ptp(training, axis=0) > 0, spread, 1.0)
        arrays[::2] = [(x - shift) / spread for x in arrays[::2]]
    return Task.from_arrays(*arrays, seed=seed, units=UNITS[scale], **details)


def _training_inputs(arrays: list[NDArray[Any]], seed: int) -> NDArray[np.float64]:
    """The rows of x that will be trained on, before float32 has rounded away small differences."""
    Task.from_arrays(*arrays)  # Faults are named by their place in the user's own arrays.
    numbered = arrays.copy()
    numbered[::2] = [np.arange(len(x)) for x in arrays[::2]]
    rows = Task.from_arrays(*numbered, seed=seed).train.x[:, 0].long().numpy()
    return np.asarray(arrays[0][rows], dtype=np.float64)
