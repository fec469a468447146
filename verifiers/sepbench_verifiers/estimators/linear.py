"""Scikit-learn's linear classifiers, alone or behind affine steps."""

from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.estimators.pipeline import Fitted, kind, numbers, refuse
from sepbench_verifiers.operators.base import gamma

BY_SCORES = (
    "LogisticRegression",
    "LogisticRegressionCV",
    "LinearSVC",
    "RidgeClassifier",
    "RidgeClassifierCV",
    "SGDClassifier",
    "Perceptron",
    "PassiveAggressiveClassifier",
    "LinearDiscriminantAnalysis",
)
BY_DUELS = ("SVC", "NuSVC")
"""With a linear kernel. These hold a duel between each two classes, and count the wins."""


def is_linear(final: Any) -> bool:
    return kind(final) in BY_SCORES or (kind(final) in BY_DUELS and final.kernel == "linear" and not final.break_ties)


class LinearModel:
    """Its outputs change by `weight`·δ when the movable columns of its input change by δ.

    They are the classes' scores or, if it has `duels`, the lead of i over j for each i < j.
    """

    def __init__(self, fitted: Fitted) -> None:
        final, slopes = fitted.final, fitted.slopes
        own = _dense(final.coef_)
        bias, size, terms = np.broadcast_to(final.intercept_, len(own)).astype(np.float64), np.abs(own), own.shape[1]
        if kind(final) in BY_DUELS:
            # The estimator sums over its support vectors, whose terms may cancel.
            size = size + np.abs(_dense(final.dual_coef_)).max(0) @ np.abs(_dense(final.support_vectors_))
            terms += len(final.support_)
        refuse(not np.isfinite(size.sum() + bias.sum()), "the estimator has a coefficient that is not finite")
        self.fitted, self.duels = fitted, kind(final) in BY_DUELS and len(own) > 1
        # A lone output is the second class's score, and the first one's is 0.
        first = int(len(own) == 1)
        self._own, self._size = (np.pad(each, ((first, 0), (0, 0))) for each in (own, size))
        self._bias, self.weight = np.pad(bias, (first, 0)), (self._own @ slopes.weight) * fitted.movable
        self._error = gamma(terms + 4, fitted.unit), gamma(slopes.roundings + 1, fitted.unit)

    def outputs(self, rows: Any, moves: Floats) -> tuple[Floats, Floats]:
        """At some `rows`; and how far the estimator may be from the formula, while no column `moves` by more."""
        slopes, prepared, (final, steps) = self.fitted.slopes, numbers(self.fitted.prepared(rows)), self._error
        # The steps round at the point, and again at the moved input.
        drift = 2 * steps * ((np.abs(self.fitted.values(rows)) + moves) @ slopes.size.T + slopes.least)
        sizes = np.abs(prepared) + moves @ slopes.size.T + drift
        error = (final * sizes + drift) @ self._size.T + final * np.abs(self._bias)
        return prepared @ self._own.T + self._bias, error


def _dense(matrix: Any) -> Floats:
    return np.atleast_2d(np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, dtype=np.float64))
