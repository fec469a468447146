"""Scores a finished classifier on arrays or a table."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sepbench.adapters.classes import as_names, is_integer
from sepbench.adapters.models import has_protocols
from sepbench.api.data import task_of
from sepbench.api.defenses import benchmark
from sepbench.api.entrants import Factory, Stages
from sepbench.contracts.box import Box
from sepbench.contracts.declarations import declare, split_box
from sepbench.contracts.division import MAX_CLASSES
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import Rejection
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier, Differentiable
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task
from sepbench.plugins.models import adapted_model, warn

if TYPE_CHECKING:
    from pandas import DataFrame

End = float | ArrayLike | Tensor


@torch.inference_mode(False)
def evaluate(
    classifier: Any,
    x: "ArrayLike | Tensor | DataFrame",
    y: ArrayLike | Tensor,
    *,
    eps: float | str | Sequence[float | str],
    norm: float | str = 2,
    box: Box | tuple[End, End] | Mapping[Hashable, tuple[float, float]] | None = None,
    attacks: Stages = None,
    seed: int = 0,
    device: str = "cpu",
    verifiers: Stages = None,
    rejection: Rejection = "error",
    fixed: Sequence[Hashable] = (),
    classes: Sequence[object] = (),
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
) -> "DataFrame":
    """Score a finished classifier on all of `x` (n, ...) and `y` (n,), with a row for each ε.

    Args:
        classifier: a torch module, which is copied; an estimator; a function; the path of a saved model; a spec, as
            `--model` takes; or an object with sepbench's optional protocols, which is given flat tensors.
        x: an array, a tensor, or a DataFrame, whose columns are matched to an estimator's by name.
        box: the valid inputs: (low, high), each a number or shaped like one input; a `Box`; or, for a DataFrame,
            a range for each of some columns. Bounds with the shape of `x` are a box for each point.
        fixed: the columns, or the places among an array's flat features, that no attack may move. A DataFrame's
            categories and missing cells are fixed anyway.
        classes: the labels that the model's classes stand for, in its own order, if it does not say so itself.
        unit: how far ε = 1 moves a feature, as in {"income": 500, "age": "5%"}; or an array shaped like one input.
        integers, reals, increase, decrease: the features that stay whole, take any value, or move one way only.
        target: the only class that counts as the attacker's success.
    """
    words = {"unit": unit, "integers": integers, "reals": reals, "increase": increase, "decrease": decrease}
    task, defense, model = subject(
        classifier, x, y, device=device, box=box, fixed=fixed, classes=classes, target=target, **words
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
    classifier: Any,
    x: Any,
    y: Any,
    *,
    device: str = "cpu",
    box: Any = None,
    fixed: Sequence[Hashable] = (),
    classes: Sequence[object] = (),
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
) -> tuple[Task, Factory | None, Any]:
    """The task, the defense if any, and the base model that the arguments of `evaluate` stand for."""
    box, own_boxes = split_box(box, x)
    task = task_of(x, y, box, [fixed] if isinstance(fixed, str) else fixed).to(device)
    model = classifier
    defense: Factory | None = None
    if isinstance(classifier, str):
        if classes:
            raise InputError("classes: with a spec, give them in the spec, as in net.onnx:classes=cat+dog.")
    elif isinstance(classifier, Model) or (has_protocols(classifier) and not isinstance(classifier, nn.Module)):
        task, defense = _renumbered(task, _classes_of(classifier, task)), _as_given(classifier)
    else:
        task, model = _adapted(classifier, task, classes)
    task = declare(
        task,
        unit=unit,
        integers=integers,
        reals=reals,
        increase=increase,
        decrease=decrease,
        target=target,
        box=own_boxes,
    )
    return task, defense, model


def _adapted(classifier: Any, task: Task, classes: Sequence[object]) -> tuple[Task, Model]:
    """Where label i is the model's column i, the results keep those numbers, even if `y` lacks some of them."""
    options = {"flat": False, "numbered": False, "classes": list(classes)}
    model = adapted_model(classifier, task, **options)
    names, numbers = model.adapted.class_names, tuple(as_names(range(model.classes)))
    if names != numbers and set(names) == set(numbers):
        task = _renumbered(task, model.classes)
        model = adapted_model(classifier, task, **options)
    return task, warn(model)


def _renumbered(task: Task, classes: int) -> Task:
    if not all(is_integer(name) and int(name) >= 0 for name in task.class_names):
        raise InputError(f"y: labels must be class numbers, 0, 1, 2..., got {task.class_names[0]}.")
    numbers = torch.tensor([int(name) for name in task.class_names], device=task.test.y.device)
    data = Split(task.test.x, numbers[task.test.y])
    rest = data[:0] if task.test_only else data
    names = tuple(as_names(range(max(classes, int(numbers.max()) + 1))))
    return replace(task, train=rest, validation=rest, test=data, class_names=names)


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
