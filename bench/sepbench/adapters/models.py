"""The one way in for someone's model, whether it comes from a file, a plugin, `evaluate` or `benchmark`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn

from sepbench.adapters.callables import adapt_callable
from sepbench.adapters.classes import as_names
from sepbench.adapters.estimators import adapt_estimator, fit_if_needed, is_estimator
from sepbench.adapters.inputs import own_units
from sepbench.adapters.modules import settled
from sepbench.adapters.probe import ROWS, Probe, refusing, sample
from sepbench.adapters.readers import load_weights, read
from sepbench.contracts.errors import InputError
from sepbench.contracts.model import Adapted, Model
from sepbench.contracts.protocols import Certifier, Classifier, Differentiable, Redrawable, Sampled, Searchable
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.task import Split, Task

Source: TypeAlias = nn.Module | Classifier
EXAMINED = 2048


def adapt(
    task: Task,
    model: Any,
    *,
    who: str = "the model",
    weights: Path | None = None,
    classes: Sequence[object] = (),
    scaled: bool = False,
    flat: bool = False,
    numbered: bool = True,
    warn: bool = True,
) -> Source:
    """`model` on the task's flat features and numbered classes, tried on the data; or an `InputError`.

    Args:
        model: a module, an estimator, a function, the `Path` of a saved model, or the name of one on Hugging Face's
            hub. A module is changed in place.
        who: what messages call it.
        weights: a checkpoint to load into a module.
        classes: the names of its classes, in its own order, if it does not say so itself.
        scaled: whether it was fitted on the scaled features. Otherwise it gets the values that the user gave.
        flat: whether to try flat rows before the task's shape.
        numbered: whether a function may answer with class numbers even where the labels are other numbers.
        warn: whether to warn of an accuracy no better than a constant answer's.
    """
    rows = sample(task.train or task.test, ROWS)
    probe = Probe(who, rows, task.shape or (task.dimension,), task.class_names, task.schema)
    with torch.no_grad(), global_seed(0):
        model = read(model, probe)
    if weights is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"weights= needs a torch module, but {who} returned {type(model).__name__}.")
        load_weights(model, weights)
    if isinstance(model, nn.Module):
        model = settled(model, rows.x.device)
    source: Any = fit_if_needed(model, task.train, probe) if is_estimator(model) else None
    with torch.no_grad(), global_seed(0):
        if source is None and has_protocols(model) and not isinstance(model, nn.Module):
            return model  # type: ignore[no-any-return]
        if source is None:
            source = _in_its_units(model, probe, as_names(classes), scaled=scaled, flat=flat, numbered=numbered)
        _examine(source, task.test, probe, warn=warn)
    flags, warnings = (tuple(dict.fromkeys(each)) for each in ([*source.adapted.flags, *probe.flags], probe.warnings))
    source.adapted = replace(source.adapted, flags=flags, warnings=warnings)
    return _bare(source, model, task)


def has_protocols(model: object) -> bool:
    """Whether it was written for sepbench, and so takes flat features and answers with class numbers."""
    return callable(model) and isinstance(model, Certifier | Differentiable | Searchable | Sampled | Redrawable)


def _in_its_units(model: Any, probe: Probe, classes: list[str], *, scaled: bool, flat: bool, numbered: bool) -> Source:
    """The model on the user's own values, unless only the features suit it or it is plainly more accurate on them."""

    def given(own: bool) -> Source:
        if is_estimator(model) and not isinstance(model, nn.Module):
            return adapt_estimator(model, probe, own_units=own, classes=classes)
        predicts = hasattr(model, "predict") and not isinstance(model, nn.Module)
        if not (predicts or callable(model)):
            raise probe.refusal(f"gave {type(model).__name__}, not a module, an estimator or a function.")
        function = _Predict(model) if predicts else model
        front, first = own_units(probe) if own else [], flat or predicts or has_protocols(model)
        return adapt_callable(function, probe, front, flat=first, numbered=numbered, classes=classes)

    if scaled or not own_units(probe):
        return given(own=not scaled)
    options, faults = {}, []
    for own in (True, False):
        try:
            options[own] = given(own)
        except InputError as fault:
            faults.append(fault)
    if not options:
        raise faults[0]
    with refusing(f"{probe.who} fails on the data."):
        own = probe.preferred(list(options), lambda own, x: Model(options[own], len(probe.class_names))(x))
    if not own and probe.schema.spread is not None:
        probe.warnings.append(
            f"{probe.who} does far better on the scaled values than on the data's own, so it was given those. "
            "If it was fitted on them, say so with scaled=true."
        )
    return options[own]


class _Predict:
    """The `predict` of an object that is no estimator. It is given arrays."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, x: Any) -> Any:
        return self.model.predict(x.detach().cpu().numpy())


def _examine(source: Source, test: Split, probe: Probe, *, warn: bool) -> None:
    """Refuse a model that has no answer at test points, and warn of one that seems to misread them."""
    model = Model(source, len(probe.class_names))
    with refusing(f"{probe.who} fails on the test points."):
        rows = sample(test, EXAMINED, model.measure(test.x).operations)
        correct = int((model(rows.x) == rows.y).sum())
    if "nan-scores" in model.flags:
        raise probe.refusal("returns NaN scores at test points. Check its weights, and the range of inputs it expects.")
    # Where the points are all of one class, a constant answer is perfect, so half of them must do.
    constant = int(rows.y.bincount().max())
    if warn and correct <= (constant if constant < len(rows) else (len(rows) - 1) // 2):
        probe.warnings.append(
            f"{probe.who} gets {correct} of {len(rows)} clean points right, no more than a constant answer. "
            f"Likely causes: {'; '.join(_causes(rows, probe))}."
        )


def _causes(rows: Split, probe: Probe) -> list[str]:
    low, high = (float(end) for end in torch.aminmax(probe.schema.unscale(rows.x)))
    span = f"it was given values from {low:.3g} to {high:.3g}"
    if len(probe.shape) == 1:
        remedy = "; scaled=true gives it the scaled ones" * (probe.schema.spread is not None)
        inputs = [f"it expects other units or scaling ({span}{remedy})", "its columns are in another order"]
    elif low >= 0 and 16 < high <= 255:
        inputs = [f"it expects pixels in [0, 1] ({span}; --scale pixels divides by 255)"]
    else:
        inputs = [f"its normalisation is missing ({span}; put it inside the model)", "it expects other channels"]
    return [*inputs, "its classes are in another order (name them with classes=)", "its weights were not loaded"]


def _bare(source: Any, model: Any, task: Task) -> Source:
    """A module that needed no layers is kept as it is where that matters: for its own protocols."""
    if not (isinstance(source, nn.Sequential) and list(source) == [model]):
        return source  # type: ignore[no-any-return]
    if has_protocols(model):
        model.adapted = source.adapted
    elif source.adapted != Adapted(task.class_names) or isinstance(model, torch.jit.ScriptModule):
        return source
    return model  # type: ignore[no-any-return]
