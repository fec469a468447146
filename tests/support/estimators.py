"""Calls a verifier's method directly, on a module or a fitted estimator."""

import math

import numpy as np
import torch
from torch import nn

import sepbench


class Source:
    """An estimator as the adapter presents it."""

    def __init__(self, estimator, columns, labels):
        self.estimator, self.columns, self.labels = estimator, columns, labels

    def __call__(self, x):
        rows = x.double().numpy()[:, list(self.columns)]
        if type(self.estimator).__name__ != "Booster":
            places = (self.estimator.predict(rows).reshape(-1, 1) == self.estimator.classes_).argmax(1)
        else:
            shares = getattr(self.estimator, "inplace_predict", self.estimator.predict)(rows)
            places = shares > 0.5 if shares.ndim == 1 else shares.argmax(1)
        return torch.tensor(self.labels)[places.astype(np.int64)]


class Target:
    def __init__(self, source, classes):
        self.model = sepbench.Model(source, classes)

    def __call__(self, x):
        return self.model(x)


def run(method, source, x, norm, radii, box=None):
    """The radius proved for the model's own labels, and the distance to each candidate that is a valid error."""
    target = Target(source, source(x[:1]).shape[1] if isinstance(source, nn.Module) else max(source.labels) + 1)
    y, zero = target.model(x), torch.zeros(len(x), dtype=torch.float64)
    evidence = method.stage(
        target, sepbench.Query(x.clone(), y, norm, box, zero, zero + math.inf, radii, method.budget)
    )
    found = x if evidence.candidates is None else evidence.candidates.where(evidence.candidates.isfinite(), x)
    low, high = sepbench.limits(x, box)
    valid = (target.model(found) != y) & ((low <= found) & (found <= high)).all(1)
    return evidence.radius, sepbench.distance(found, x, norm).where(valid, math.inf)
