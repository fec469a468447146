"""Calls a verifier's method directly, on a module or a fitted estimator."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import sepbench

SMALL = {"n_estimators": 6, "max_depth": 3, "random_state": 0}


def xgboost(**options):
    return pytest.importorskip("xgboost").XGBClassifier(**SMALL | options, n_jobs=1)


def lightgbm(**options):
    return pytest.importorskip("lightgbm").LGBMClassifier(**SMALL | options, min_child_samples=3, n_jobs=1, verbose=-1)


def catboost(**options):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return pytest.importorskip("catboost").CatBoostClassifier(**SMALL | options, **quiet)


class Source:
    """An estimator as the adapter presents it."""

    def __init__(self, estimator, columns, labels):
        self.estimator, self.features, self.labels = estimator, columns, labels
        self.spread, self.shift = np.ones(len(columns)), np.zeros(len(columns))
        self.dtype = np.float64

    def inputs(self, x):
        return x.double().numpy()[:, list(self.features)]

    def __call__(self, x):
        rows = self.inputs(x)
        if type(self.estimator).__name__ != "Booster":
            places = (self.estimator.predict(rows).reshape(-1, 1) == self.estimator.classes_).argmax(1)
        else:
            shares = getattr(self.estimator, "inplace_predict", self.estimator.predict)(rows)
            places = shares > 0.5 if shares.ndim == 1 else shares.argmax(1)
        return torch.tensor(self.labels)[places.astype(np.int64)]


class Target:
    def __init__(self, source, classes, x):
        self.model = sepbench.Model(source, classes)
        self.notes, self.points = {}, sepbench.Split(x, self.model(x))

    def __call__(self, x):
        return self.model(x)

    def fooled(self, x, y):
        return self.model(x) != y


def asked(source, x, norm, radii, box=None, budget=0, **more):
    """A target, and a query about the model's own labels."""
    target = Target(source, source(x[:1]).shape[1] if isinstance(source, nn.Module) else max(source.labels) + 1, x)
    zero = torch.zeros(len(x), dtype=torch.float64)
    return target, sepbench.Query(x.clone(), target.model(x), norm, box, zero, zero + math.inf, radii, budget, **more)


def run(method, source, x, norm, radii, box=None):
    """The radius proved for the model's own labels, and the distance to each candidate that is a valid error."""
    target, query = asked(source, x, norm, radii, box, method.budget)
    evidence, y = method.stage(target, query), query.y
    found = x if evidence.candidates is None else evidence.candidates.where(evidence.candidates.isfinite(), x)
    low, high = sepbench.limits(x, box)
    valid = (target.model(found) != y) & ((low <= found) & (found <= high)).all(1)
    return evidence.radius, sepbench.distance(found, x, norm).where(valid, math.inf)
