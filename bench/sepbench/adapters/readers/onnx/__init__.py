"""ONNX models. Onnxruntime answers, by the model's own label output if it has one, and torch gives gradients."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sepbench.adapters.layers import Batches, Threshold
from sepbench.adapters.original import Original, Translation
from sepbench.adapters.probe import Probe, refusing
from sepbench.adapters.readers.extras import extra
from sepbench.adapters.readers.onnx.endings import Decision, decision_of, label_outputs, real_outputs, unsaturated
from sepbench.adapters.readers.onnx.runtime import Runtime, Signature
from sepbench.adapters.readings import as_names
from sepbench_verifiers.graph.onnx import OnnxModule, Untranslatable

_INSTALL = "'sepbench[onnx]'"


def read_onnx(path: Path) -> Any:
    onnx, _ = (extra(name, _INSTALL) for name in ("onnx", "onnxruntime"))
    with refusing(f"{path.name} cannot be read as ONNX."):
        return onnx.load(path)


def is_onnx(model: object) -> bool:
    return type(model).__name__ == "ModelProto"


def of_onnx(model: Any, probe: Probe, output: str | None) -> Original:
    """`output` is the one that the user declared to decide, if any."""
    with refusing(f"{probe.who} cannot be read as ONNX."):
        runtime = Runtime(model)
    # Each weight is used once in a dense layer, and at every place of an image in a convolution.
    reuse = 100 if any("Conv" in node.op_type for node in model.graph.node) else 1
    several = len(runtime.inputs) > 1
    if several and not probe.schema.table:
        raise probe.refusal(f"must take one tensor, a batch of inputs, and it takes {list(runtime.inputs)}.")
    dtype = {"float16": torch.float16, "float32": torch.float32}.get(next(iter(runtime.inputs.values())).name)
    known: dict[str, Any] = {
        "forms": ("tensor", "frame"),
        "dtype": None if several else dtype or torch.float64,
        "columns": tuple(runtime.inputs) if several else (),
        "operations": model.ByteSize() / 2 * reuse,
    }
    labels = [name for name in label_outputs(model) if output in (None, name)]
    if len(labels) != 1:
        return Original(runtime, **known, **_translations(model, runtime, None, output))
    decision = decision_of(model, labels[0])
    return Original(
        partial(runtime.only, labels),
        classes=as_names(decision.classes),
        labels=True,
        numbered=decision.numbered,
        scores=tuple(partial(runtime.scores, name, decision.classes) for name in runtime.outputs if name not in labels),
        **known,
        **_translations(model, runtime, decision, None),
    )


def _translations(model: Any, runtime: Runtime, decision: Decision | None, output: str | None) -> dict[str, Any]:
    """The graph on whole batches; and then mapped over the rows, or on batches of the size that it was saved for."""
    if decision and not decision.scores:
        converted = any(node.domain == "ai.onnx.ml" for node in model.graph.node)
        reason = "it is a converted estimator" if converted else "its label is no argmax or threshold of its scores"
        return {"untranslated": reason}
    ends = [decision.scores] if decision else [output] if output and output in runtime.outputs else real_outputs(model)
    if not ends:
        return {"untranslated": "it returns only integers"}
    try:
        tapped = Runtime(model, unsaturated(model, ends) or ends)
        graph = _LaidOut(model, list(dict.fromkeys([*ends, *tapped.outputs])), runtime.signature)
    except Untranslatable as reason:
        return {"untranslated": str(reason)}
    size = runtime.signature.batch
    modules = [graph, *[_Mapped(graph)] * (size == 1), *([Batches(graph, size, size)] if size else [])]
    return {
        "translations": tuple(
            Translation(_Decided(each, decision) if decision else each, inner=_Inner(each, tapped)) for each in modules
        )
    }


class _LaidOut(OnnxModule):
    def __init__(self, model: Any, outputs: list[str], signature: Signature) -> None:
        super().__init__(model, outputs)
        self.signature = signature

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return super().forward(self.signature.laid_out(x))


class _Mapped(nn.Module):
    """A graph that was saved for one input, on many at once."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, x: Tensor) -> Any:
        if len(x) == 1:
            return self.graph(x)
        return {name: each.reshape(len(x), -1) for name, each in torch.vmap(self.graph)(x[:, None]).items()}


class _Decided(nn.Module):
    """The scores whose highest is the label output."""

    def __init__(self, graph: nn.Module, decision: Decision) -> None:
        super().__init__()
        self.graph, self.name = graph, decision.scores
        self.last = nn.Identity() if decision.threshold is None else Threshold(decision.threshold)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.last(self.graph(x)[self.name].reshape(len(x), -1).float())
        return scores


@dataclass(frozen=True)
class _Inner:
    graph: nn.Module
    tapped: Runtime

    def __call__(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        ours, theirs = self.graph(x), self.tapped(x)
        return [(ours[name].reshape(len(x), -1), torch.from_numpy(theirs[name]).reshape(len(x), -1)) for name in theirs]
