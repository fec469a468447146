"""An ONNX graph as a torch module."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from sepbench_verifiers.graph.naming import named
from sepbench_verifiers.graph.onnx.operators import OPERATORS
from sepbench_verifiers.graph.onnx.refusal import Untranslatable
from sepbench_verifiers.graph.onnx.shapes import ARGUMENTS, DTYPES

STANDARD = ("", "ai.onnx")
Rules: TypeAlias = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: dict[str, Any]
    static: bool
    """Whether its value follows from constants and shapes alone."""

    def __call__(self, values: dict[str, Any], rules: Rules = OPERATORS, **more: Any) -> None:
        """Inputs that only configure the operator, such as axes, are passed as the attributes of older opsets were."""
        inputs, options = [values[name] if name else None for name in self.inputs], self.options | more
        if names := ARGUMENTS.get(self.operator):
            names = names[1:] if self.operator == "Resize" and len(inputs) == 2 else names  # Opset 10 has no `roi`.
            with _disable_current_modes():
                options |= {
                    name: each.tolist() for name, each in zip(names, inputs[1:], strict=False) if each is not None
                }
            inputs = inputs[:1]
        try:
            result = rules[self.operator](*inputs, **options)
        except Untranslatable as reason:
            raise Untranslatable(f"in its {self.operator}, {reason}") from None
        results = result if isinstance(result, tuple) else (result,)
        if any(self.outputs[len(results) :]):
            raise Untranslatable(f"in its {self.operator}, output {len(results) + 1} is not implemented")
        values.update(zip(self.outputs, results, strict=False))


class OnnxModule(nn.Module):
    """From the model's one input, laid out as it declares, to tensors by name. A trace sees no arithmetic on shapes.

    `outputs` may name any tensor of the graph, and defaults to the model's floating-point outputs. An operator or
    attribute that is not implemented raises `Untranslatable`, here or at the first call.
    """

    rules: ClassVar[Rules] = OPERATORS
    """For the operators that depend on the input."""

    def __init__(self, model: Any, outputs: Sequence[str] = ()) -> None:
        super().__init__()
        graph = model.graph
        opset = next((each.version for each in model.opset_import if each.domain in STANDARD), 1)
        constants = {each.name: _tensor(each) for each in graph.initializer}
        sources = [each for each in graph.input if each.name not in constants]
        if len(sources) != 1:
            raise Untranslatable(f"it takes {len(sources)} tensors, not one")
        declared = sources[0].type.tensor_type
        self.input, self.dtype = sources[0].name, DTYPES.get(declared.elem_type, torch.int64)
        self.sides = tuple(side.dim_value if side.dim_value > 0 else None for side in declared.shape.dim)
        """The shape that the model declares for its input. None stands for a side of any length."""
        self.outputs = list(outputs) or [each.name for each in graph.output if _is_real(each)]
        if not (self.outputs and self.dtype.is_floating_point):
            raise Untranslatable("it takes or returns only integers")
        protos, wanted = _needed(graph.node, self.outputs)
        if unknown := {each.op_type for each in protos if each.op_type not in OPERATORS or each.domain not in STANDARD}:
            raise Untranslatable(f"sepbench does not translate its operators {', '.join(sorted(unknown))}")
        self.nodes: list[Node] = []
        static, defined = {"", *constants}, {"", self.input, *constants}
        for proto in protos:
            if missing := set(proto.input) - defined:
                raise Untranslatable(f"its {proto.op_type} reads {missing.pop()!r}, which nothing before it defines")
            if proto.op_type in ARGUMENTS and not static.issuperset(proto.input[1:]):
                raise Untranslatable(f"the settings of its {proto.op_type} depend on the input")
            known = proto.op_type in ("Shape", "Size") or static.issuperset(proto.input)
            used = tuple(name if name in wanted else "" for name in proto.output)
            node = Node(proto.op_type, tuple(proto.input), used, _options(proto, opset), known)
            defined.update(used)
            static.update(used if known else ())
            if all(name in constants for name in node.inputs if name):
                try:
                    node(constants)
                except Exception as error:
                    raise Untranslatable(f"its {node.operator} cannot be translated ({error})") from None
            else:
                self.nodes.append(node)
        read = {*self.outputs, *(name for node in self.nodes for name in node.inputs if name)}
        self.constants = [name for name in constants if name in read]
        for place, name in enumerate(self.constants):
            self.register_buffer(f"constant{place}", constants[name])
        self.last_use = {name: place for place, node in enumerate(self.nodes) for name in node.inputs if name}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        values: dict[str, Any] = dict(zip(self.constants, self._buffers.values(), strict=True))
        values[self.input] = x.to(self.dtype)
        for place, node in enumerate(self.nodes):
            if node.static:
                with _disable_current_modes(), x.device:
                    node(values)
            elif node.operator == "Reshape" and len(self.sides) > 1:
                node(values, saved_batch=self.sides[0], batch=len(x))
            else:
                with named(next(filter(None, node.outputs))):
                    node(values, self.rules)
            for name in node.inputs:
                if self.last_use.get(name) == place and name not in self.outputs:
                    values.pop(name, None)
        return {name: values[name] for name in self.outputs}


def _is_real(output: Any) -> bool:
    return DTYPES.get(output.type.tensor_type.elem_type, torch.int64).is_floating_point


def _needed(nodes: Any, outputs: list[str]) -> tuple[list[Any], set[str]]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1], wanted


def _options(node: Any, opset: int) -> dict[str, Any]:
    """The node's attributes. An operator's keyword-only arguments are the attributes that it implements."""
    import onnx

    function = OPERATORS[node.op_type]
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    takes = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    options = {}
    for attribute in node.attribute:
        if attribute.name not in takes:
            raise Untranslatable(f"in its {node.op_type}, the attribute {attribute.name} is not implemented")
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            value = [each.decode() for each in value]
        value = _tensor(value) if isinstance(value, onnx.TensorProto) else value
        options[attribute.name] = value.decode() if isinstance(value, bytes) else value
    return options | {name: value for name, value in (("opset", opset), ("parts", len(node.output))) if name in takes}


def _tensor(proto: Any) -> Tensor:
    from onnx import numpy_helper

    try:
        return torch.from_numpy(numpy_helper.to_array(proto).copy())
    except TypeError:
        raise Untranslatable(f"torch has no type for its tensor {proto.name!r}") from None
