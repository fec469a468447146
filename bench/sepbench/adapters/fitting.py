"""Fits an estimator that is not fitted yet, on the training split."""

import copy
from dataclasses import replace
from typing import Any

import torch

from sepbench.adapters.feeds import Feed, TableFeed, Units
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe, summary
from sepbench.adapters.readers.estimators import is_estimator, of_estimator
from sepbench.adapters.readings import Reading
from sepbench.contracts.task import Task


def is_unfitted(model: Any, probe: Probe) -> bool:
    if not is_estimator(model):
        return False
    from sklearn.base import BaseEstimator, is_classifier
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(model, BaseEstimator):
        return hasattr(model, "is_fitted") and not model.is_fitted()  # As CatBoost says it.
    if not (is_classifier(model) or hasattr(model, "classes_")):
        raise probe.refusal(f"holds {type(model).__name__}, not a scikit-learn classifier.")
    try:
        check_is_fitted(model)
    except NotFittedError:
        return not hasattr(model, "classes_")
    return False


def fitted(estimator: Any, task: Task, probe: Probe) -> Original:
    """A copy of `estimator`, fitted on the features; or on the table, as one that picks its columns by name must be."""
    if task.test_only or task.train is task.test:
        raise probe.refusal("is not fitted, and there is no training data to fit it on.")
    schema, scaled = task.schema, Reading(scaled=True)
    options: list[tuple[Feed | TableFeed, Reading]] = [
        (Feed(Units.of(probe, scaled), task.dimension, (), torch.float64, "array", blanks=False), scaled)
    ]
    if schema.table:
        table = TableFeed(Units(schema), task.dimension, schema.columns, schema.names, torch.float64)
        options.append((table, Reading(scaled=False)))
    for feed, reading in options:
        try:
            (made := copy.deepcopy(estimator)).fit(feed(task.train.x), task.train.y.cpu().numpy())
        except Exception as error:
            complaint = summary(error)
        else:
            original = of_estimator(made, probe)
            names = tuple(task.class_names[int(label)] for label in original.classes)
            return replace(original, dtype=torch.float64, reading=replace(reading, classes=names))
    raise probe.refusal(f"could not be fitted. {complaint}")
