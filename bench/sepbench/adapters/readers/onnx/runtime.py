"""An ONNX model as onnxruntime runs it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.adapters.readers.extras import extra


@dataclass(frozen=True)
class Signature:
    """The shape that the model declares for its input. None stands for a side of any length."""

    sides: tuple[int | None, ...]

    @property
    def batch(self) -> int | None:
        """The number of inputs that it takes at once, if that is fixed."""
        return self.sides[0] if len(self.sides) > 1 else 1 if self.sides else None

    def laid_out(self, x: Tensor) -> Tensor:
        """`x` in the declared shape. Only sides of 1 come and go, or a plane is folded: nothing that could scramble."""
        declared, given = self.sides[1:], tuple(x.shape[1:])
        if not declared or (
            len(declared) == len(given) and all(a in (None, b) for a, b in zip(declared, given, strict=True))
        ):
            return x
        wanted, have = ([side for side in sides if side != 1] for sides in (declared, given))
        if None not in wanted and (wanted == have or (len(have) == 1 and len(wanted) == 2)):
            return x.reshape(len(x), *declared)  # type: ignore[arg-type]
        raise ValueError(f"it takes inputs of shape {declared}")


class Runtime:
    """From a batch of any size to every output by name, or to the graph's tensors `taps` instead.

    The batch is a tensor, or a DataFrame with a column for each of several inputs.
    """

    def __init__(self, model: Any, taps: Sequence[str] = ()) -> None:
        if taps:
            model = copy.deepcopy(model)
            del model.graph.output[:]
            for name in taps:
                model.graph.output.add().name = name
        self.saved: bytes = model.SerializeToString()
        self.inputs = {each.name: _dtype(each.type) for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]
        sides = self.session.get_inputs()[0].shape
        self.signature = Signature(tuple(side if isinstance(side, int) and side > 0 else None for side in sides))

    @cached_property
    def session(self) -> Any:
        onnxruntime = extra("onnxruntime", "'sepbench[onnx]'")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        return onnxruntime.InferenceSession(self.saved, options, providers=["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def __call__(self, x: Any) -> dict[str, Any]:
        return self.only(self.outputs, x)

    def only(self, outputs: list[str], x: Any) -> dict[str, Any]:
        if len(self.inputs) > 1:
            batch = {
                name: x[name].to_numpy().reshape(-1, *[1] * (len(self.signature.sides) > 1)) for name in self.inputs
            }
        else:
            rows = self.signature.laid_out(x).detach().cpu().numpy() if isinstance(x, Tensor) else x.to_numpy()
            batch = dict.fromkeys(self.inputs, rows)
        batch, size = {name: _cast(values, self.inputs[name]) for name, values in batch.items()}, self.signature.batch
        if size is None:
            return dict(zip(outputs, self.session.run(outputs, batch), strict=True))
        parts, unbatched = [], len(self.signature.sides) == 1
        for start in range(0, len(x), size):
            places = start if unbatched else np.arange(start, start + size).clip(max=len(x) - 1)
            answer = self.session.run(outputs, {name: each[places] for name, each in batch.items()})
            parts.append([np.reshape(each, (size, -1)) for each in answer])
        return {name: np.concatenate(each)[: len(x)] for name, *each in zip(outputs, *parts, strict=True)}

    def scores(self, output: str, classes: Sequence[Any], x: Any) -> NDArray[Any]:
        """That output, with a column for each of the `classes`. A converted estimator gives dictionaries."""
        scores = self.only([output], x)[output]
        if isinstance(scores, list) or scores.dtype == object:
            return np.array([[row[label] for label in classes] for row in np.ravel(scores)])
        return np.reshape(scores, (len(x), len(classes)))


def _dtype(declared: str) -> np.dtype[Any]:
    name = declared.removeprefix("tensor(").removesuffix(")")
    return np.dtype({"float": "float32", "string": "object"}.get(name, name))


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu" and values.dtype.kind == "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)
