"""An ONNX graph as a torch module."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from sepbench.adapters.readers.onnx.operators import ARGUMENTS, DTYPES, OPERATORS
from sepbench.adapters.readers.onnx.runtime import Signature


class Untranslatable(Exception):
    """The message says why, as a clause."""


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: dict[str, Any]
    static: bool
    """Whether its value follows from constants and shapes alone."""

    def __call__(self, values: dict[str, Any], **more: Any) -> None:
        """Inputs that only configure the operator, such as axes, are passed as the attributes of older opsets were."""
        inputs, options = [values[name] if name else None for name in self.inputs], self.options | more
        if names := ARGUMENTS.get(self.operator):
            with _disable_current_modes():
                options |= {
                    name: each.tolist() for name, each in zip(names, inputs[1:], strict=False) if each is not None
                }
            inputs = inputs[:1]
        result = OPERATORS[self.operator](*inputs, **options)
        values.update(zip(self.outputs, result if isinstance(result, tuple) else (result,), strict=False))


class OnnxGraph(nn.Module):
    """From a batch to the floating-point outputs, by name. A trace sees no arithmetic on shapes."""

    def __init__(self, onnx: Any, model: Any, signature: Signature) -> None:
        super().__init__()
        graph, self.signature = model.graph, signature
        opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 1)
        constants = {each.name: _tensor(onnx, each) for each in graph.initializer}
        (source,) = (each for each in graph.input if each.name not in constants)
        self.input, self.dtype = source.name, DTYPES.get(source.type.tensor_type.elem_type, torch.int64)
        self.outputs = [each.name for each in graph.output if each.type.tensor_type.elem_type in (1, 10, 11)]
        if not (self.outputs and self.dtype.is_floating_point):
            raise Untranslatable("it takes or returns only integers")
        protos = _needed(graph.node, self.outputs)
        if unknown := {n.op_type for n in protos if n.op_type not in OPERATORS or n.domain not in ("", "ai.onnx")}:
            raise Untranslatable(f"sepbench does not translate its operators {', '.join(sorted(unknown))}")
        self.nodes: list[Node] = []
        static = {"", *constants}
        for proto in protos:
            known = proto.op_type == "Shape" or static.issuperset(proto.input)
            node = Node(proto.op_type, tuple(proto.input), tuple(proto.output), _options(onnx, proto, opset), known)
            static.update(node.outputs if known else ())
            if all(name in constants for name in node.inputs if name):
                try:
                    node(constants)
                except Exception as error:
                    raise Untranslatable(f"its {node.operator} cannot be translated ({error})") from None
            else:
                self.nodes.append(node)
        used = {*self.outputs, *(name for node in self.nodes for name in node.inputs)}
        self.constants = [name for name in constants if name in used]
        for place, name in enumerate(self.constants):
            self.register_buffer(f"constant{place}", constants[name])
        self.last_use = {name: place for place, node in enumerate(self.nodes) for name in node.inputs if name}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        values: dict[str, Any] = dict(zip(self.constants, self._buffers.values(), strict=True))
        values[self.input] = self.signature.laid_out(x).to(self.dtype)
        for place, node in enumerate(self.nodes):
            if node.static:
                with _disable_current_modes(), x.device:
                    node(values)
            elif node.operator == "Reshape":
                node(values, saved_batch=self.signature.batch, batch=len(x))
            else:
                node(values)
            for name in node.inputs:
                if self.last_use.get(name) == place and name not in self.outputs:
                    values.pop(name, None)
        return {name: values[name] for name in self.outputs}


def _needed(nodes: Any, outputs: list[str]) -> list[Any]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _options(onnx: Any, node: Any, opset: int) -> dict[str, Any]:
    options = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        value = _tensor(onnx, value) if isinstance(value, onnx.TensorProto) else value
        options[attribute.name] = value.decode() if isinstance(value, bytes) else value
    function = OPERATORS[node.op_type]
    takes = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    return options | {name: value for name, value in (("opset", opset), ("parts", len(node.output))) if name in takes}


def _tensor(onnx: Any, proto: Any) -> Tensor:
    try:
        return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())
    except TypeError:
        raise Untranslatable(f"torch has no type for its tensor {proto.name!r}") from None
