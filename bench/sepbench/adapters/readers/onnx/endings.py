"""What the last nodes of an ONNX graph do: which scores decide its label, and where they saturate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepbench.adapters.readers.onnx.runtime import Runtime

RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat")
LOOKUPS = ("Gather", "ArrayFeatureExtractor")
SATURATING = ("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "HardSigmoid", "Softsign", "Hardmax", "Clip", "Exp", "Sign")
WEIGHING = ("MatMul", "Gemm", "Conv", "Shape")
FLOATS = (1, 10, 11, 16)


@dataclass(frozen=True)
class Decision:
    """The label is `classes[i]` where score i of the tensor `scores` is highest; or where i = (it > `threshold`).

    What cannot be told from the graph is empty.
    """

    classes: Sequence[Any] = ()
    scores: str = ""
    threshold: float | None = None
    numbered: bool = False
    """Whether the classes are only the places of the scores."""


def real_outputs(model: Any) -> list[str]:
    return [each.name for each in model.graph.output if each.type.tensor_type.elem_type in FLOATS]


def label_outputs(model: Any) -> list[str]:
    """The outputs that hold one integer, flag or text for each input."""
    kinds = {each.name: each.type.tensor_type for each in model.graph.output if each.type.HasField("tensor_type")}
    return [
        name
        for name, kind in kinds.items()
        if kind.elem_type not in FLOATS and all(side.dim_value <= 1 for side in kind.shape.dim[1:])
    ]


def decision_of(model: Any, label: str) -> Decision:
    """Read off the graph, since no sample of points can tell a threshold of 0.5 from one of 0.499."""
    node = next((node for node in model.graph.node if label in node.output), None)
    if node is None:
        return Decision()
    options = {each.name: each for each in node.attribute}
    for name in options.keys() & {"classlabels_ints", "classlabels_int64s", "classlabels_strings"}:
        if classes := [*options[name].ints, *(text.decode() for text in options[name].strings)]:
            return Decision(classes)
    if node.op_type in RESHAPING and (node.op_type != "Concat" or len(node.input) == 1):
        return decision_of(model, node.input[0])
    if node.op_type in LOOKUPS and (table := _constant(model, node.input[0])) is not None and table.ndim == 1:
        inner = decision_of(model, node.input[1])
        classes = table.tolist() if inner.numbered or not inner.classes else table[list(inner.classes)].tolist()
        return replace(inner, classes=classes, numbered=False)
    if node.op_type in ("Greater", "GreaterOrEqual") and (level := _constant(model, node.input[1])) is not None:
        return Decision((0, 1), node.input[0], float(level.item()), numbered=True) if level.size == 1 else Decision()
    if node.op_type == "ArgMax" and "axis" in options and options["axis"].i in (1, -1):
        (scores,) = Runtime(model, [node.input[0]]).session.get_outputs()
        if len(scores.shape) == 2 and isinstance(scores.shape[1], int):
            return Decision(range(scores.shape[1]), node.input[0], numbered=True)
    return Decision()


def unsaturated(model: Any, ends: Sequence[str]) -> list[str]:
    """The tensors that go into a saturating function between the last weights and the `ends`."""
    varying = {each.name for each in model.graph.input} - {each.name for each in model.graph.initializer}
    for node in model.graph.node:
        varying.update(node.output if node.op_type != "Shape" and varying.intersection(node.input) else ())
    wanted, found = set(ends), []
    for node in reversed(model.graph.node):
        if wanted.intersection(node.output) and node.op_type not in WEIGHING:
            wanted.update(varying.intersection(node.input))
            found += [node.input[0]] * (node.op_type in SATURATING and node.input[0] in varying)
    return [name for name in dict.fromkeys(found) if all(name != each.name for each in model.graph.input)]


def _constant(model: Any, name: str) -> NDArray[Any] | None:
    from onnx import numpy_helper

    stored = {each.name: each for each in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
    return np.asarray(numpy_helper.to_array(stored[name])) if name in stored else None
