"""Models that users trained themselves. `training.adapt` reads each, and fits it to the data."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator
from torch import nn

import sepbench
from sepbench import Later
from sepbench_defenses.models.user_code import callable_in, failing

Source: TypeAlias = nn.Module | sepbench.Classifier
Names: TypeAlias = Later[tuple[str, ...] | None]
Output: TypeAlias = Later[str | None]
Threshold: TypeAlias = Later[float | None]
Scaled: TypeAlias = Later[bool | None]
Pixels: TypeAlias = Later[Literal[1, 255] | None]
Layout: TypeAlias = Later[Literal["channels-first", "channels-last"] | None]
TrainedOn: TypeAlias = Later[Literal["train"] | None]
READING: dict[str, Any] = {
    "classes": Names,
    "output": Output,
    "threshold": Threshold,
    "scaled": Scaled,
    "pixels": Pixels,
    "layout": Layout,
    "columns": Names,
    "trained_on": TrainedOn,
}
"""The parameters that say how a model meets the data. docs/your-model.md explains each."""


def _read_as_declared(plugin: Callable[..., Source]) -> Callable[..., Source]:
    """Give `plugin` the parameters `READING` in place of its `**reading`."""
    signature = inspect.signature(plugin)
    *own, _ = signature.parameters.values()
    more = [inspect.Parameter(name, own[-1].kind, default=None, annotation=kind) for name, kind in READING.items()]
    plugin.__signature__ = signature.replace(parameters=[*own, *more])  # type: ignore[attr-defined]
    plugin.__annotations__ |= READING
    return plugin


def _check_python(task: sepbench.Task, *, path: Path, factory: str | None, function: str | None, **more: Any) -> None:
    if function is not None and (factory is not None or more["weights"] is not None):
        raise sepbench.InputError(f"{path.name}: function= stands alone, without factory= or weights=.")
    callable_in(path, function or factory)


@sepbench.model("python", suffixes=(".py",), check=_check_python)
@_read_as_declared
def python(
    training: sepbench.Training,
    *,
    path: Path,
    factory: str | None = None,
    weights: Path | None = None,
    function: str | None = None,
    **reading: Any,
) -> Source:
    """Your Python file: a factory for a torch module or an estimator, or a function from a batch to labels or scores.

    `factory` is called without arguments. `weights` is a checkpoint for its module, from torch.save or safetensors.
    """
    name, model = callable_in(path, function or factory)
    who = f"{name} in {path.name}"
    if function is None and (
        isinstance(model, type) or not (isinstance(model, nn.Module) or hasattr(model, "predict"))
    ):
        who = f"{name}() in {path.name}"
        with failing(f"{who} failed."):
            model = model()
    return training.adapt(model, who=who, weights=weights, **reading)


def _file_plugin(name: str, description: str, *suffixes: str) -> None:
    @_read_as_declared
    def plugin(training: sepbench.Training, *, path: Path, **reading: Any) -> Source:
        return training.adapt(path, who=path.name, **reading)

    plugin.__doc__ = description
    sepbench.model(name, suffixes=suffixes)(plugin)


_file_plugin("onnx", "Your network or converted estimator, as an ONNX file.", ".onnx")
_file_plugin("torchscript", "Your network, as saved by torch.jit.save.", ".pt", ".pth", ".ts", ".jit", ".torchscript")
_file_plugin("torch-export", "Your network, as saved by torch.export.save.", ".pt2")
_file_plugin("scikit-learn", "Your classifier or pipeline, as saved by joblib or pickle.", ".joblib", ".pkl", ".pickle")
_file_plugin("xgboost", "Your XGBoost classifier, as saved by save_model.", ".json", ".ubj")
_file_plugin("catboost", "Your CatBoost classifier, as saved by save_model.", ".cbm")
_file_plugin("lightgbm", "Your LightGBM classifier, as saved by save_model.", ".txt")


def _folder_or_name(name: str) -> str | Path:
    """As a `Path`, a folder is hashed into the records' keys and sent to workers."""
    return Path(name) if Path(name).expanduser().is_dir() else name


def _check_huggingface(task: sepbench.Task, *, name: str | Path | None, path: Path | None, **_: Any) -> None:
    if (name is None) == (path is None):
        raise sepbench.InputError("give one name or folder, as in huggingface:name=microsoft/resnet-50.")
    if len(task.shape or ()) not in (2, 3):
        raise sepbench.InputError(f"it classifies images, and an input here is a row of {task.dimension} features.")


@sepbench.model("huggingface", suffixes=("/",), check=_check_huggingface)
@_read_as_declared
def huggingface(
    training: sepbench.Training,
    *,
    name: Annotated[str, AfterValidator(_folder_or_name)] | None = None,
    path: Path | None = None,
    **reading: Any,
) -> Source:
    """An image classifier from Hugging Face's hub or a folder, with its resizing and normalisation inside.

    `name` may end in @REVISION.
    """
    place = path or name
    return training.adapt(place, who=place.name if isinstance(place, Path) else place, **reading)
