"""Proofs that the independent checker can replay, as a verifier or a defense hands them in."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.model import Model

TOLERANCE = 1e-4
"""Of the largest score: how far an exported network may be from its module."""


@dataclass(frozen=True)
class StoredModel:
    """A model as the checker reads it. Its `kind` is `onnx`, `trees` or `cells`."""

    kind: str
    data: bytes


@dataclass(frozen=True)
class Proofs:
    """For each point of a query, a proof file about `model` that covers the point's radius in `aims`, or None."""

    model: StoredModel
    files: Sequence[bytes | None]


_exported: WeakKeyDictionary[Model, StoredModel] = WeakKeyDictionary()


def stored_network(model: Model | None, x: Tensor) -> StoredModel:
    """The model as torch's exporter writes it for one flat input, checked on `x` (n, d). Raises `NotApplicable`."""
    if model is None or not isinstance(model.source, nn.Module):
        raise NotApplicable("the model is not a network")
    if model not in _exported:
        from sepbench_verifiers.graph.tracing import trace

        file = io.BytesIO()
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                trace(model.source, x.shape[1:], x.dtype, x.device)  # The exporter would keep one branch of an `if`.
                # Folding constants would round the weights of a batch norm into its convolution.
                torch.onnx.export(model.source, (x[:1].clone(),), file, dynamo=False, do_constant_folding=False)  # type: ignore[arg-type]
                _compare(file.getvalue(), model.source, x[:32])
        except Exception as error:
            raise NotApplicable(f"it cannot be stored as ONNX ({str(error).partition(chr(10))[0][:120]})") from None
        _exported[model] = StoredModel("onnx", file.getvalue())
    return _exported[model]


def _compare(data: bytes, module: nn.Module, x: Tensor) -> None:
    import onnx

    from sepbench_verifiers.graph.onnx import OnnxModule

    copy = OnnxModule(onnx.load_from_string(data)).to(x.device)
    for row in x.split(1):
        (found,), expected = copy(row.clone()).values(), module(row.clone())
        if not torch.allclose(found, expected, rtol=0, atol=TOLERANCE * float(expected.abs().max())):
            raise ValueError("the file gives other scores than the module")
