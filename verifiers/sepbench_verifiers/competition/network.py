"""An instance's network: as onnxruntime runs it, which decides, and as a torch module, for gradients and proofs."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench_verifiers.competition.files import BadInstance, first_line, onnx_model
from sepbench_verifiers.competition.vnnlib import Property
from sepbench_verifiers.graph.onnx import OnnxModule, Untranslatable
from sepbench_verifiers.proofs.hinged import Hinged

SATURATING = ("Softmax", "LogSoftmax", "Sigmoid", "Tanh")
TOLERANCE = 1e-3
"""Of a tensor's largest entry. The check is for a misread operator; proofs allow for rounding themselves."""


class Network(nn.Module):
    """From one flat input (1, d) to the flat outputs (1, m), followed by the input if the property reads it."""

    def __init__(self, path: Path, stated: Property, *, proofs: bool = False) -> None:
        super().__init__()
        self.name, self.model, self.reads_inputs = path.name, onnx_model(path), stated.reads_inputs
        try:
            self.session = _session(self.model)
            self.translation = (Hinged if proofs else OnnxModule)(
                self.model, [each.name for each in self.model.graph.output]
            )
            self.shape = tuple(side or 1 for side in self.translation.sides)
            if (size := math.prod(self.shape)) != (declared := stated.least.shape[1]):
                raise BadInstance(f"{self.name} takes {size} numbers, and the property declares {declared} inputs.")
            outputs = self(torch.zeros(1, size)).shape[1] - size * self.reads_inputs
        except BadInstance:
            raise
        except Untranslatable as reason:
            raise BadInstance(f"{self.name} is not supported: {reason}.") from None
        except Exception as error:
            raise BadInstance(f"{self.name} cannot be run: {first_line(error)}.") from None
        if outputs != stated.outputs:
            raise BadInstance(
                f"{self.name} gives {outputs} numbers, and the property declares {stated.outputs} outputs."
            )

    def forward(self, x: Tensor) -> Tensor:
        parts = [*self.translation(x.reshape(self.shape)).values(), *[x] * self.reads_inputs]
        return torch.cat([part.reshape(1, -1) for part in parts], 1) if parts[1:] else parts[0].reshape(1, -1)

    def batched(self, x: Tensor) -> Tensor:
        """(k, d) to (k, m), whatever batch the file was saved for."""
        outputs: Tensor = torch.vmap(self)(x[:, None])
        return outputs[:, 0]

    def original(self, x: Tensor) -> Tensor:
        """onnxruntime's outputs (m,) at one input (d,), in float64."""
        parts = [*self._run(self.session, x), *[x] * self.reads_inputs]
        return torch.cat([part.flatten().double() for part in parts])

    def agrees(self, inputs: Tensor) -> bool:
        """Whether the translation gives onnxruntime's values at `inputs` (k, d), also before each saturating layer."""
        import onnx

        ours, session, graph = self.translation, self.session, self.model.graph
        hidden = {node.input[0] for node in graph.node if node.op_type in SATURATING} - {*ours.outputs}
        if hidden := hidden & {name for node in graph.node for name in node.output}:
            exposed = onnx.ModelProto()
            exposed.CopyFrom(self.model)
            exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
            ours, session = type(ours)(exposed, [*ours.outputs, *sorted(hidden)]), _session(exposed)
        found = zip(*(ours(x.view(self.shape)).values() for x in inputs), strict=True)
        expected = zip(*(self._run(session, x) for x in inputs), strict=True)
        for a, b in zip(map(torch.stack, found), map(torch.stack, expected), strict=True):
            allowed = TOLERANCE * float(b.nan_to_num(0, 0, 0).abs().max()) + 1e-6
            if a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=allowed, equal_nan=True):
                return False
        return True

    def _run(self, session: Any, x: Tensor) -> list[Tensor]:
        feed = {self.translation.input: x.to(self.translation.dtype).reshape(self.shape).numpy()}
        return [torch.from_numpy(np.asarray(each)) for each in session.run(None, feed)]


def _session(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
