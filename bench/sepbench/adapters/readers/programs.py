"""Networks that torch saved with their code: TorchScript and torch.export."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sepbench.adapters.layers import Batches
from sepbench.adapters.probe import refusing
from sepbench.adapters.readers.checkpoints import read_checkpoint
from sepbench.contracts.errors import InputError

_EXPORTED = {"archive_format", "serialized_exported_program.json"}
"""One of these is in every version's archive."""


def read_torch(path: Path) -> nn.Module | torch.export.ExportedProgram:
    """TorchScript, or an exported program under another suffix. A file of weights alone is refused."""
    names = _names(path)
    if "constants.pkl" in names:
        with refusing(f"{path.name} cannot be read as TorchScript."):
            module: nn.Module = torch.jit.load(path, map_location="cpu")
            return module
    if names & _EXPORTED:
        return read_export(path)
    read_checkpoint(path)
    raise InputError(
        f"{path.name} holds weights, but not the network that they belong to. "
        f"Build that in a Python file, and give --model net.py:weights={path.name}."
    )


def read_export(path: Path) -> torch.export.ExportedProgram:
    complaint = f"{path.name} is not a torch.export file."
    if _names(path) & _EXPORTED:
        complaint = (
            f"{path.name} is a torch.export file that torch {torch.__version__} cannot read. "
            "Use the version of torch that saved it, or export the network to ONNX."
        )
    with refusing(complaint), path.open("rb") as file:
        return torch.export.load(file)


def exported(program: torch.export.ExportedProgram, who: str, device: torch.device) -> nn.Module:
    """The program on batches of any size, whatever sizes it was exported for."""
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(program, device)
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise InputError(f"{who} must take one tensor, a batch of inputs.")
    if any(_is_training(node) for node in program.graph.nodes):
        raise InputError(f"{who} was exported in training mode. Call .eval() before exporting.")
    size: Any = inputs[0].shape[0]
    if isinstance(size, int):
        return Batches(_Program(program), size, size)
    allowed = program.range_constraints[size.node.expr]
    return Batches(_Program(program), int(allowed.lower), int(min(allowed.upper, 2**20)))


def _names(path: Path) -> set[str]:
    """Of the files inside an archive, if it is one."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}


class _Program(nn.Module):
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.module = program.module()

    def train(self, mode: bool = True) -> "_Program":
        """The mode was fixed on export, and the program refuses to be told."""
        return self

    def forward(self, x: Tensor) -> Any:
        return self.module(x)


def _is_training(node: torch.fx.Node) -> bool:
    """Whether the node is a dropout or a batch norm in training mode, whose answers depend on chance or the batch."""
    arguments = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    values = zip(arguments, node.args, strict=False)
    return any(argument.name in ("train", "training") and value is True for argument, value in values)
