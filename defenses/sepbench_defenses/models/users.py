"""Models that users trained themselves. `training.adapt` reads each, and fits it to the data."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator
from torch import nn

import sepbench
from sepbench import Later
from sepbench_defenses.models.user_code import callable_in, failing

Source: TypeAlias = nn.Module | sepbench.Classifier
Classes: TypeAlias = Later[tuple[str, ...] | None]
"""The model's classes in its own order, as the data names them."""
Scaled: TypeAlias = Later[bool]
"""Whether it was fitted on values scaled as `--scale` scales them."""


def _check_python(task: sepbench.Task, *, path: Path, factory: str | None, function: str | None, **more: Any) -> None:
    if function is not None and (factory is not None or more["weights"] is not None):
        raise sepbench.InputError(f"{path.name}: function= stands alone, without factory= or weights=.")
    callable_in(path, function or factory)


@sepbench.model("python", suffixes=(".py",), check=_check_python)
def python(
    training: sepbench.Training,
    *,
    path: Path,
    factory: str | None = None,
    weights: Path | None = None,
    function: str | None = None,
    classes: Classes = None,
    scaled: Scaled = False,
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
    return training.adapt(model, who=who, weights=weights, classes=classes or (), scaled=scaled)


def _file_plugin(name: str, description: str, *suffixes: str) -> None:
    def plugin(training: sepbench.Training, *, path: Path, classes: Classes = None, scaled: Scaled = False) -> Source:
        return training.adapt(path, who=path.name, classes=classes or (), scaled=scaled)

    plugin.__doc__ = description
    sepbench.model(name, suffixes=suffixes)(plugin)


_file_plugin("onnx", "Your network or converted estimator, as an ONNX file.", ".onnx")
_file_plugin("torchscript", "Your network, as saved by torch.jit.save.", ".pt", ".pth", ".ts", ".jit", ".torchscript")
_file_plugin("torch-export", "Your network, as saved by torch.export.save.", ".pt2")
_file_plugin("scikit-learn", "Your classifier or pipeline, as saved by joblib or pickle.", ".joblib", ".pkl", ".pickle")
_file_plugin("xgboost", "Your XGBoost classifier, as saved by save_model.", ".json", ".ubj")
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
def huggingface(
    training: sepbench.Training,
    *,
    name: Annotated[str, AfterValidator(_folder_or_name)] | None = None,
    path: Path | None = None,
    classes: Classes = None,
) -> Source:
    """An image classifier from Hugging Face's hub or a folder, with its resizing and normalisation inside.

    `name` may end in @REVISION.
    """
    place = path or name
    return training.adapt(place, who=place.name if isinstance(place, Path) else place, classes=classes or ())
