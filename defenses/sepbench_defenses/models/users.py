"""Models from users' files. Each of these can run code from its file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.models import adapters
from sepbench_defenses.models.user_code import function_in

PROBED = 256
"""Training rows on which a module's answers are looked at."""


def _check_python(task: sepbench.Task, *, path: Path, factory: str | None, function: str | None, **more: Any) -> None:
    if function is not None and (factory is not None or more["weights"] is not None):
        raise sepbench.InputError(f"{path.name}: function= stands alone, without factory= or weights=.")
    try:
        function_in(path, function or factory or "build")
    except sepbench.InputError:
        raise
    except (Exception, SystemExit) as error:
        raise sepbench.InputError(f"{path.name} failed to load. {adapters.summary(error)}") from error


@sepbench.model("python", suffixes=(".py",), check=_check_python)
def python(
    training: sepbench.Training,
    *,
    path: Path,
    factory: str | None = None,
    weights: Path | None = None,
    function: str | None = None,
) -> nn.Module | sepbench.Classifier:
    """Your Python file: a factory for a torch module or a scikit-learn estimator, or a function from batch to labels.

    `factory` (by default `build`) is called without arguments. `weights` is a safetensors file for its module.
    """
    if function is not None:
        return adapters.Function(function_in(path, function), training.shape)
    name = factory or "build"
    made, who = function_in(path, name)(), f"{name}() in {path.name}"
    if isinstance(made, nn.Module):
        if weights is not None:
            adapters.load_weights(made, weights)
        return _adapted(made, training, who)
    if weights is not None:
        raise sepbench.InputError(f"weights= needs a torch module, but {who} returned {type(made).__name__}.")
    if hasattr(made, "predict"):
        return adapters.adapt_estimator(made, training, who)
    if not callable(made):
        raise sepbench.InputError(f"{who} returned {type(made).__name__}, not a module, an estimator or a function.")
    return adapters.Function(made, training.shape)


@sepbench.model("torch-export", suffixes=(".pt2",))
def torch_export(training: sepbench.Training, *, path: Path) -> nn.Module:
    """Your network, as saved by torch.export.save."""
    from torch.export.passes import move_to_device_pass

    try:
        program = move_to_device_pass(torch.export.load(path), training.device)
    except Exception as error:
        raise sepbench.InputError(f"{path.name} is not a torch.export file. {adapters.summary(error)}") from error
    return _adapted(Exported(program, path.name), training, path.name)


@sepbench.model("scikit-learn", suffixes=(".joblib",))
def scikit_learn(training: sepbench.Training, *, path: Path) -> sepbench.Classifier:
    """Your scikit-learn classifier, as saved by joblib.dump."""
    import joblib  # type: ignore[import-untyped,unused-ignore]

    try:
        estimator = joblib.load(path)
    except Exception as error:
        raise sepbench.InputError(f"{path.name} cannot be read by joblib. {adapters.summary(error)}") from error
    return adapters.adapt_estimator(estimator, training, path.name)


def _adapted(module: nn.Module, training: sepbench.Training, who: str) -> nn.Module:
    network = adapters.adapt_module(module, training.train.x[[0, 1, 0]], training.shape, training.classes, who)
    adapters.require_logit(network, training.train.x[:PROBED], who)
    return network


class Exported(nn.Module):
    """An exported program on batches of any size, whatever sizes it was exported for."""

    def __init__(self, program: torch.export.ExportedProgram, who: str) -> None:
        super().__init__()
        names = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
            raise sepbench.InputError(f"{who} must take one tensor, a batch of inputs.")
        if any(_is_training(node) for node in program.graph.nodes):
            raise sepbench.InputError(f"{who} was exported in training mode. Call .eval() before exporting.")
        self.program = program.module()
        size: Any = inputs[0].shape[0]
        if isinstance(size, int):
            self.least = self.most = size
        else:
            allowed = program.range_constraints[size.node.expr]
            self.least, self.most = int(allowed.lower), int(min(allowed.upper, 2**20))

    def train(self, mode: bool = True) -> "Exported":
        """The mode was fixed on export, and the program refuses to be told."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        scores = []
        for part in x.split(self.most):
            filler = part[:1].expand(max(0, self.least - len(part)), *part.shape[1:])
            scores.append(self.program(torch.cat([part, filler]))[: len(part)])
        return torch.cat(scores)


def _is_training(node: torch.fx.Node) -> bool:
    """Whether the node is a dropout or a batch norm in training mode, whose answers depend on chance or the batch."""
    arguments = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else []
    values = zip(arguments, node.args, strict=False)
    return any(argument.name in ("train", "training") and value is True for argument, value in values)
