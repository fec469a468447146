"""ONNX files: as a torch module where that agrees with onnxruntime on the data, and else as a black box."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sepbench.adapters.callables import fit
from sepbench.adapters.inputs import own_units
from sepbench.adapters.layers import Batches
from sepbench.adapters.probe import Probe, refusing, sample, summary
from sepbench.adapters.readers.extras import extra
from sepbench.adapters.readers.onnx.runtime import Converted, Runtime, Signature, class_labels
from sepbench_verifiers.graph.onnx import OnnxModule, Untranslatable

TOLERANCE = 1e-4
"""Of the largest score. Float32 sums in another order differ by about a hundredth of this."""


def read_onnx(path: Path, probe: Probe) -> Any:
    onnx, onnxruntime = (extra(name, "'sepbench[onnx]'") for name in ("onnx", "onnxruntime"))
    with refusing(f"{path.name} cannot be read as ONNX."):
        model = onnx.load(path)
        runtime = Runtime(onnxruntime, path, model)
    if labels := class_labels(model):
        return _black_box(Converted(runtime, labels), "it is a converted estimator", probe)
    if len(runtime.inputs) != 1:
        raise probe.refusal(f"must take one tensor, a batch of inputs, and it takes {list(runtime.inputs)}.")
    before = nn.Sequential(*fit(runtime, probe, own_units(probe), flat=False).layers[:-1])
    x = torch.as_tensor(before(sample(probe.rows, 4).x.clone())).float().cpu()
    # Beside the data too, as attacks will go there.
    x = torch.cat([x, x + (0.1 * x.std().nan_to_num() + 1e-3) * torch.randn_like(x)])
    try:
        return _translated(_LaidOut(model, runtime.signature), runtime, x)
    except Untranslatable as reason:
        return _black_box(runtime, str(reason), probe)


class _LaidOut(OnnxModule):
    def __init__(self, model: Any, signature: Signature) -> None:
        super().__init__(model)
        self.signature = signature

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return super().forward(self.signature.laid_out(x))


def _translated(graph: OnnxModule, runtime: Runtime, x: Tensor) -> nn.Module:
    """The graph on whole batches if that works, and else on those of the size that it was saved for."""
    size, expected, reason = runtime.signature.batch, runtime(x), ""
    for module in (graph, *([Batches(graph, size, size)] if size else [])):
        try:
            if all(_agree(module(x[:rows]), expected, rows) for rows in (len(x), 1)):
                return module
            reason = "its translation to torch disagrees with onnxruntime"
        except Exception as error:
            reason = f"its translation to torch fails ({summary(error)})"
    raise Untranslatable(reason)


def _agree(ours: dict[str, Tensor], theirs: dict[str, Any], rows: int) -> bool:
    for name, found in ours.items():
        expected = torch.from_numpy(theirs[name][:rows])
        allowed = max(TOLERANCE, 8 * torch.finfo(expected.dtype).eps) * float(expected.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(found.reshape(expected.shape), expected, rtol=0, atol=allowed, equal_nan=True):
            return False
    return True


def _black_box(model: Any, reason: str, probe: Probe) -> Any:
    probe.flags.append("black-box")
    probe.warnings.append(f"{probe.who} runs as a black box, with no gradients or certificates: {reason}.")
    return model
