"""The base model that is part of a task's definition."""

import sepbench

_MISSING = "model 'own': this dataset has no model of its own. Use linear or mlp."


def _needs_one(task: sepbench.Task) -> None:
    if task.own_model is None:
        raise sepbench.InputError(_MISSING)


@sepbench.model("own", check=_needs_one)
def own(training: sepbench.Training) -> sepbench.Classifier:
    """The base model that comes with the dataset."""
    if training.own_model is None:
        raise sepbench.InputError(_MISSING)
    return training.own_model
