"""Scores a finished classifier on arrays or a table."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sepbench.adapters.classes import is_integer
from sepbench.adapters.readings import Reading, as_names
from sepbench.adapters.wrapping import has_protocols
from sepbench.api.data import task_of
from sepbench.api.defenses import benchmark
from sepbench.api.entrants import Factory, Stages
from sepbench.contracts.declarations import declare, split_box
from sepbench.contracts.division import MAX_CLASSES
from sepbench.contracts.domain import Bounds, PerChannel
from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.geometry import Rejection
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier, Differentiable
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task
from sepbench.plugins.models import adapted_model, warn

if TYPE_CHECKING:
    from pandas import DataFrame

_DATA = ("box", "fixed", "mean", "std")
_THREAT = ("unit", "integers", "reals", "increase", "decrease", "target")
_READING = tuple(vars(Reading()))


@torch.inference_mode(False)
def evaluate(
    classifier: Any,
    x: "ArrayLike | Tensor | DataFrame",
    y: ArrayLike | Tensor,
    *,
    eps: float | str | Sequence[float | str],
    norm: float | str = 2,
    attacks: Stages = None,
    verifiers: Stages = None,
    rejection: Rejection = "error",
    seed: int = 0,
    device: str = "cpu",
    box: Bounds | Mapping[Hashable, tuple[float, float]] = None,
    fixed: Sequence[Hashable] = (),
    mean: PerChannel = None,
    std: PerChannel = None,
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
    classes: Sequence[object] = (),
    output: str | int | None = None,
    threshold: float | None = None,
    scaled: bool | None = None,
    pixels: int | None = None,
    layout: str | None = None,
    columns: Sequence[Hashable] = (),
) -> "DataFrame":
    """Score a finished classifier on all of `x` (n, ...) and `y` (n,), with a row for each ε.

    Args:
        classifier: a torch module; an estimator; a function; the path of a saved model; a spec, as `--model` takes;
            or an object with sepbench's optional protocols, which is given flat tensors. It is left as it is.
        x: an array, a tensor, or a DataFrame, whose columns are matched to an estimator's by name.
        box: the valid inputs: (low, high), each a number or shaped like one input; a `Box`; or, for a DataFrame,
            a range for each of some columns. Bounds with the shape of `x` are a box for each point.
        fixed: the columns, or the places among an array's flat features, that no attack may move. A DataFrame's
            categories and missing cells are fixed anyway.
        mean, std: what normalised the images, so that ε is in pixels.
        unit: how far ε = 1 moves a feature, as in {"income": 500, "age": "5%"}; or an array shaped like one input.
        integers, reals, increase, decrease: the features that stay whole, take any value, or move one way only.
        target: the only class that counts as the attacker's success.
        classes, output, threshold, scaled, pixels, layout, columns: how the model is read, where that is not plain.
            A refusal names the one that is needed.
    """
    data = {"box": box, "fixed": fixed, "mean": mean, "std": std}
    threat = {"unit": unit, "integers": integers, "reals": reals, "increase": increase, "decrease": decrease}
    inputs = {"scaled": scaled, "pixels": pixels, "layout": layout, "columns": columns}
    outputs = {"classes": classes, "output": output, "threshold": threshold}
    task, defense, model = subject(
        classifier, x, y, device=device, target=target, **data, **threat, **inputs, **outputs
    )
    return benchmark(
        task,
        defense,
        eps=eps,
        model=model,
        attacks=attacks,
        norm=norm,
        points=len(task.test),
        seed=seed,
        device=device,
        verifiers=verifiers,
        rejection=rejection,
    )


def subject(
    classifier: Any, x: Any, y: Any, *, device: str = "cpu", **options: Any
) -> tuple[Task, Factory | None, Model | str | Classifier]:
    """The task, defense and model that `benchmark` is to score. `options` are `evaluate`'s, from `box` on."""
    for name in options.keys() - {*_DATA, *_THREAT, *_READING}:
        raise InputError(f"unknown argument {name!r}. {suggest(name, [*_DATA, *_THREAT, *_READING])}")
    data, threat, reading = ({k: options[k] for k in names if k in options} for names in (_DATA, _THREAT, _READING))
    data["box"], own_boxes = split_box(data.get("box"), x)
    task, defense, model = task_of(x, y, **data, bounded=own_boxes is not None).to(device), None, classifier
    as_given = isinstance(classifier, Model) or (has_protocols(classifier) and not isinstance(classifier, nn.Module))
    if (as_given or isinstance(classifier, str)) and (declared := str(Reading.of(**reading))):
        place = f"give it in the spec, as in net.onnx:{declared}" if not as_given else "this one takes flat features"
        raise InputError(f"{declared.partition('=')[0]} says how a model is read, and {place}.")
    if as_given:
        task, defense = _renumbered(task, _classes_of(classifier, task)), _as_given(classifier)
    elif not isinstance(classifier, str):
        model = warn(adapted_model(classifier, task, keep_numbers=True, **reading))
        if model.adapted.class_names[: task.classes] != task.class_names:
            task = _renumbered(task, len(model.adapted.class_names))
    return declare(task, box=own_boxes, **threat), defense, model


def _renumbered(task: Task, classes: int) -> Task:
    if not all(is_integer(name) and int(name) >= 0 for name in task.class_names):
        raise InputError(f"y: labels must be class numbers, 0, 1, 2..., got {task.class_names[0]}.")
    numbers = torch.tensor([int(name) for name in task.class_names], device=task.test.y.device)
    data = Split(task.test.x, numbers[task.test.y])
    rest = data[:0] if task.test_only else data
    names = tuple(as_names(range(max(classes, int(numbers.max()) + 1))))
    schema = replace(task.schema, labels=tuple(range(len(names))))
    return replace(task, train=rest, validation=rest, test=data, class_names=names, schema=schema)


def _classes_of(classifier: object, task: Task) -> int:
    if isinstance(classifier, Model):
        return classifier.classes
    if isinstance(classifier, Differentiable):
        return classifier.logits(task.test.x[:2].clone()).shape[1]
    return MAX_CLASSES


def _as_given(classifier: Classifier) -> Factory:
    def classifier_as_given(setting: Setting) -> Classifier:
        """The classifier as it was given."""
        return classifier

    classifier_as_given.__name__ = getattr(classifier, "__name__", type(classifier).__name__)
    return classifier_as_given
