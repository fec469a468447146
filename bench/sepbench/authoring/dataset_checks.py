"""What a dataset must do, beyond what `Task` itself refuses. Each function is a check of its name."""

import math
from collections import Counter

from torch import Tensor

from sepbench.authoring.trial import NORMS, Trial, require, threat_for
from sepbench.contracts.errors import InputError, NotApplicable
from sepbench.contracts.geometry import norm_name
from sepbench.contracts.task import Task
from sepbench.plugins.building import build_task
from sepbench.separation.estimate import estimate_separation

_SAMPLE = 1000


def builds(trial: Trial) -> None:
    try:
        trial.task.require_splits()
        trial.registry.bind("model", trial.task.model)
    except InputError as error:
        raise AssertionError(str(error)) from error


def shapes(trial: Trial) -> None:
    shape, dimension = trial.task.shape, trial.task.dimension
    require(not shape or math.prod(shape) == dimension, f"shape is {shape}, but an input has {dimension} features.")


def seeding(trial: Trial) -> None:
    require(
        build_task(trial.plugin).digest == trial.task.digest,
        "two builds gave different data. Draw random numbers only from the generator it is given.",
    )


def _trainable(trial: Trial) -> Task:
    if trial.task.test_only:
        raise NotApplicable("it has test points only")
    return trial.task


def every_class(trial: Trial) -> None:
    task = _trainable(trial)
    unseen = [task.class_names[label] for label in sorted({*task.test.y.tolist()} - {*task.train.y.tolist()})]
    require(not unseen, f"the test split has classes that the training split lacks: {', '.join(unseen[:5])}.")


def shuffled(trial: Trial) -> None:
    """A run scores the first test points, so labels must change about as often as in a random order."""
    y = trial.task.test.y
    expected = (len(y) - 1) * (1 - float((y.bincount() / len(y)).square().sum()))
    changes = int((y[1:] != y[:-1]).sum())
    require(changes >= expected - 5 * math.sqrt(expected), "the test split is ordered by label. Shuffle it.")


def held_out(trial: Trial) -> None:
    """Test points recur in the other splits no more than rows of those recur among themselves."""
    task = _trainable(trial)
    test = _hashes(task.test.x[:_SAMPLE])
    for name, x in {"training": task.train.x, "validation": task.validation.x, "unlabeled": task.unlabeled}.items():
        counts = Counter(_hashes(x))
        leaked = sum(row in counts for row in test) / len(test)
        repeated = sum(count for count in counts.values() if count > 1) / len(x)
        require(leaked <= repeated + 0.1, f"{leaked:.0%} of the test points are in the {name} data too.")


def _hashes(x: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in x.numpy()]


def closed_form(trial: Trial) -> None:
    """Ŝ on a sample is biased low, so it may exceed the true S(2ε) by sampling error only."""
    task = trial.task
    if task.closed_form is None:
        raise NotApplicable("no closed form")
    points = task.test[:_SAMPLE]
    for norm in NORMS:
        for eps in threat_for(task, norm).eps:
            if (stated := task.closed_form(norm, eps)) is not None:
                measured = estimate_separation(points.x, points.y, eps, norm).lower
                require(
                    0 <= stated <= 1 and measured <= stated + 2 / math.sqrt(len(points)),
                    f"in ℓ{norm_name(norm)} at ε = {eps:g} it states {stated:.3g}, but the points give {measured:.3g}.",
                )


TESTS = (builds, shapes, seeding, every_class, shuffled, held_out, closed_form)
