"""Scikit-learn's classifiers and pipelines, and those of XGBoost and LightGBM."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.adapters.classes import as_names, match_labels
from sepbench.adapters.columns import Feed, feeds
from sepbench.adapters.probe import Probe, summary
from sepbench.contracts.cost import Cost
from sepbench.contracts.model import Adapted
from sepbench.contracts.task import Split


@dataclass
class Estimator:
    """A fitted classifier on flat features.

    Attributes:
        estimator: the fitted object.
        labels: for each of its classes, in its own order, sepbench's label.
        columns: for each of its input columns, the feature that it is given there, unchanged and in float64.
            None if its input is not such a plain selection.
    """

    estimator: Any
    labels: tuple[int, ...]
    feed: Feed
    adapted: Adapted = field(default_factory=Adapted)

    @property
    def columns(self) -> tuple[int, ...] | None:
        return self.feed.plain

    def __call__(self, x: Tensor) -> Tensor:
        asked = _asked(self.estimator)
        answers = np.reshape(asked.predict(self.feed(x)), (len(x), 1))
        places = (answers == np.asarray(asked.classes_)).argmax(1)
        return torch.tensor(self.labels)[torch.from_numpy(places)].to(x.device)


@dataclass(frozen=True)
class _Scores:
    """What the estimator's `method` says, in the columns of sepbench's labels. A class that it lacks comes last."""

    of: Estimator
    method: str
    width: int

    def __call__(self, x: Tensor) -> Tensor:
        own = torch.tensor(np.asarray(getattr(_asked(self.of.estimator), self.method)(self.of.feed(x)))).float()
        own = torch.stack([torch.zeros_like(own), own], 1) if own.ndim == 1 else own
        scores = (own.amin(1, keepdim=True) - 1).repeat(1, self.width)
        scores[:, list(self.of.labels)] = own
        return scores.to(x.device)


class _Booster:
    """A booster of XGBoost or LightGBM, with scikit-learn's methods."""

    def __init__(self, booster: Any) -> None:
        self.booster = booster
        if _library(booster) == "xgboost":
            learner = json.loads(booster.save_config())["learner"]
            self.objective, classes = learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
            self.feature_names_in_, self.n_features_in_ = booster.feature_names, booster.num_features()
        else:
            self.objective, classes = str(booster.params.get("objective")), booster.num_model_per_iteration()
            self.feature_names_in_, self.n_features_in_ = booster.feature_name(), booster.num_feature()
        self.classes_ = np.arange(max(2, classes))
        self.classifies = classes > 1 or self.objective.startswith(("binary", "reg:logistic", "cross_entropy"))

    def decision_function(self, rows: Any) -> Any:
        if _library(self.booster) == "xgboost":
            return self.booster.inplace_predict(rows, predict_type="margin")
        return self.booster.predict(rows, raw_score=True)

    def predict(self, rows: Any) -> NDArray[np.int64]:
        margins = self.decision_function(rows)
        return np.asarray(margins > 0 if margins.ndim == 1 else margins.argmax(1), dtype=np.int64)


def is_estimator(thing: Any) -> bool:
    """Whether it follows scikit-learn, or is a booster. Anything else with `predict` is treated as that function."""
    return (
        _is_booster(thing)
        or any(hasattr(type(thing), name) for name in ("get_params", "classes_"))
        or (hasattr(thing, "classes_") and hasattr(thing, "predict"))
    )


def fit_if_needed(estimator: Any, train: Split, probe: Probe) -> Estimator | None:
    """An estimator that is not fitted yet, fitted on the features of `train`; None for one that is."""
    from sklearn.base import BaseEstimator, is_classifier
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(estimator, BaseEstimator):
        return None
    if not is_classifier(estimator):
        raise probe.refusal(f"holds {type(estimator).__name__}, not a scikit-learn classifier.")
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        if not len(train):
            raise probe.refusal("is not fitted, and there is no training data to fit it on.") from None
    else:
        return None
    features, complaints = Feed(tuple(range(train.x.shape[1]))), []
    # A pipeline that picks its columns by name can only be fitted on the table.
    for feed in [features, *([Feed.of_table(probe.schema)] if probe.schema.columns else [])]:
        try:
            estimator.fit(feed(train.x), train.y.cpu().numpy())
        except Exception as error:
            complaints.append(summary(error))
        else:
            return _finished(Estimator(estimator, tuple(map(int, estimator.classes_)), feed), probe.class_names, probe)
    raise probe.refusal(f"could not be fitted. {complaints[-1]}")


def adapt_estimator(estimator: Any, probe: Probe, *, own_units: bool, classes: Sequence[str]) -> Estimator:
    """A fitted `estimator`, whose columns and classes are matched to the data's by name where it has names."""
    asked = _asked(estimator)
    if not (hasattr(asked, "classes_") and getattr(asked, "classifies", True)):
        raise probe.refusal(f"holds a {type(estimator).__name__} that is not a fitted classifier.")
    if classes and len(classes) != len(asked.classes_):
        raise probe.refusal(f"has {len(asked.classes_)} classes, but classes= names {len(classes)}.")
    matched = match_labels(classes or as_names(asked.classes_), probe)
    complaints = []
    for feed, excuse in feeds(asked, probe, own_units=own_units):
        source = Estimator(estimator, matched.labels, feed)
        try:
            source(probe.batch(3))
        except Exception as error:
            complaints.append(excuse or f"fails on the data. {summary(error)}")
        else:
            return _finished(source, matched.names, probe)
    raise probe.refusal(complaints[0])


def _finished(source: Estimator, names: tuple[str, ...], probe: Probe) -> Estimator:
    scores = None
    for method in ("predict_proba", "decision_function"):  # The second does not saturate, so it wins if both work.
        candidate = _Scores(replace(source), method, len(names))
        try:
            candidate(probe.batch(3))
        except Exception:  # Not offered, or not one score for each class.
            continue
        if getattr(source.estimator, "decision_function_shape", "") != "ovo" or method == "predict_proba":
            scores = candidate
    try:
        size = len(pickle.dumps(source.estimator))
    except Exception:
        size = 0
    guess = Cost.guessed(probe.rows.x.shape[1])
    cost = replace(guess, operations=max(guess.operations, size / 4))
    return replace(source, adapted=Adapted(names, cost=cost, scores=scores))


def _asked(estimator: Any) -> Any:
    return _Booster(estimator) if _is_booster(estimator) else estimator


def _is_booster(thing: object) -> bool:
    return type(thing).__name__ == "Booster" and _library(thing) in ("xgboost", "lightgbm")


def _library(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]
