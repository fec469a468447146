"""An ONNX model as onnxruntime runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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
    """From a batch of any size to every output, by name."""

    def __init__(self, onnxruntime: Any, path: Path, model: Any) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self.inputs = {each.name: _dtype(each.type) for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]
        sides = self.session.get_inputs()[0].shape
        self.signature = Signature(tuple(side if isinstance(side, int) and side > 0 else None for side in sides))
        # Each weight is used once in a dense layer, and at every place of an image in a convolution.
        reuse = 100 if any("Conv" in node.op_type for node in model.graph.node) else 1
        self.operations = model.ByteSize() / 2 * reuse

    def __call__(self, x: Tensor) -> dict[str, Any]:
        return self.run({next(iter(self.inputs)): self.signature.laid_out(x).detach().cpu().numpy()})

    def run(self, feeds: dict[str, NDArray[Any]]) -> dict[str, Any]:
        feeds = {name: _cast(values, self.inputs[name]) for name, values in feeds.items()}
        rows, size = len(next(iter(feeds.values()))), self.signature.batch
        if size is None:
            return dict(zip(self.outputs, self.session.run(None, feeds), strict=True))
        parts = []
        for start in range(0, rows, size):
            places = np.arange(start, start + size).clip(max=rows - 1)
            unbatched = len(self.signature.sides) == 1
            answer = self.session.run(
                None, {name: each[start if unbatched else places] for name, each in feeds.items()}
            )
            parts.append([np.reshape(each, (size, -1)) for each in answer])
        return {name: np.concatenate(each)[:rows] for name, *each in zip(self.outputs, *parts, strict=True)}


class Converted:
    """A converted estimator, with scikit-learn's methods again. It may have an input for each column."""

    def __init__(self, runtime: Runtime, labels: list[Any]) -> None:
        self.runtime, self.classes_ = runtime, np.array(labels)
        self.feature_names_in_ = list(runtime.inputs) if len(runtime.inputs) > 1 else None

    def predict(self, rows: Any) -> NDArray[Any]:
        return np.ravel(self._run(rows)[0])

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        scores = self._run(rows)[1]
        if isinstance(scores, list) or scores.dtype == object:
            return np.array([[row[label] for label in self.classes_.tolist()] for row in np.ravel(scores)])
        return np.asarray(scores)

    def _run(self, rows: Any) -> list[Any]:
        names = self.feature_names_in_
        feeds = {name: rows[[name]].to_numpy() for name in names} if names else dict.fromkeys(self.runtime.inputs, rows)
        return list(self.runtime.run(feeds).values())


def class_labels(model: Any) -> list[Any]:
    """The labels that a converted estimator answers with, or none for a plain network."""
    for node in reversed(model.graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
                return [*attribute.ints, *(label.decode() for label in attribute.strings)]
    return []


def _dtype(declared: str) -> np.dtype[Any]:
    name = declared.removeprefix("tensor(").removesuffix(")")
    return np.dtype({"float": "float32", "string": "object"}.get(name, name))


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu" and values.dtype.kind == "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)
