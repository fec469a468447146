"""The exact distance to the nearest error of a linear estimator: the nearest of a few half-spaces."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import ROUNDING, Fitted, Floats, fitted_of, kind
from sepbench_defenses.verifiers.linear.halfspace import step_into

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
BLOCK = 2**20


@dataclass(frozen=True)
class PairwiseMargins:
    """Class i is the answer where it beats every other class j: where (`signs(i)`·(`weight`·x + `bias`))[j] > 0.

    Rounding moves each entry of `weight`·x + `bias` by at most that of `error`·|x| + `least_error`.
    """

    weight: Tensor
    bias: Tensor
    error: Tensor
    least_error: Tensor
    classes: int
    duels: bool

    def signs(self, own: int) -> Tensor:
        """(classes − 1, rows of `weight`)."""
        each = torch.eye(self.classes, dtype=torch.float64, device=self.bias.device)
        if self.classes == 2:
            return each[:1, :1] * (2 * own - 1)
        if not self.duels:
            return (each[own] - each)[each[own] == 0]
        first, second = torch.triu_indices(self.classes, self.classes, 1, device=self.bias.device)
        signs = each[own, first] - each[own, second]
        return signs.diag()[signs != 0]


def nearest_boundary(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Each point's distance to the nearest error, up to the largest radius, and that error."""
    fitted = fitted_of(target, _is_linear, "a linear estimator")
    margins = _read(fitted, query.x)
    radius, candidates = torch.zeros_like(query.lower), torch.full_like(query.x, math.nan)
    inside = query.x.clone()
    at_once = max(1, BLOCK // (query.x.shape[1] * margins.classes))
    for own, label in enumerate(fitted.labels.tolist()):
        for rows in (query.y == label).nonzero()[:, 0].split(at_once):
            if len(rows):
                radius[rows], candidates[rows], inside[rows] = _solve(margins, own, query[rows])
    assert target.model is not None
    if ((target.model(inside) != query.y) & (radius > 0)).any():
        raise sepbench.NotApplicable("the estimator's answers are not those of its coefficients")
    return sepbench.Evidence(radius, candidates=candidates)


def _is_linear(final: Any) -> bool:
    return kind(final) in BY_SCORES or (kind(final) in BY_DUELS and final.kernel == "linear" and not final.break_ties)


def _read(fitted: Fitted, like: Tensor) -> PairwiseMargins:
    final, duels = fitted.final, kind(fitted.final) in BY_DUELS
    weight = _dense(final.coef_)
    bias = np.broadcast_to(np.asarray(final.intercept_, dtype=np.float64), len(weight))
    size, least = np.abs(weight), np.abs(bias)
    if duels:
        # The estimator sums over its support vectors, whose terms may cancel.
        size = size + np.abs(_dense(final.dual_coef_)).max(0) @ np.abs(_dense(final.support_vectors_))
    for stage in reversed(fitted.stages):
        weight, bias = weight @ stage.weight, bias + weight @ stage.bias
        size, least = size @ abs(stage.weight), least + size @ np.abs(stage.bias)
    wide = np.zeros((2, len(weight), like.shape[1]))
    wide[:, :, fitted.columns] = weight, size
    if not (np.isfinite(wide).all() and np.isfinite(least).all()):
        raise sepbench.NotApplicable("the estimator has a coefficient that is not finite")
    unit = ROUNDING * (len(fitted.steps) + 1)
    parts = (torch.tensor(part, device=like.device) for part in (wide[0], bias, unit * wide[1], unit * least))
    weights, biases, error, least_error = parts
    return PairwiseMargins(weights, biases, error, least_error, len(fitted.labels), duels)


def _dense(matrix: Any) -> Floats:
    return np.atleast_2d(np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, dtype=np.float64))


def _solve(margins: PairwiseMargins, own: int, query: sepbench.Query) -> tuple[Tensor, Tensor, Tensor]:
    """For points of one class: the radius, an input just past the boundary, and one just short of it."""
    x, signs, reach = query.x.double(), margins.signs(own), query.reach
    low, high = sepbench.limits(x, query.box)
    room = (low - x).clamp(min=-2 * reach), (high - x).clamp(max=2 * reach)
    normal, gap = -signs @ margins.weight, (x @ margins.weight.T + margins.bias) @ signs.T
    error = ((x.abs() + 2 * reach) @ margins.error.T + margins.least_error) @ signs.abs().T
    least, most = (side.repeat_interleave(len(signs), 0) for side in room)
    short, distance = step_into(normal.repeat(len(x), 1), (gap - error).flatten(), least, most, query.norm)
    radius, rival = distance.view(len(x), -1).min(1)
    rows = torch.arange(len(x), device=x.device)
    past, _ = step_into(normal[rival], (gap + error)[rows, rival], *room, query.norm)
    short = short.view(len(x), len(signs), -1)[rows, rival]
    candidates = _rounded(x + past, past.sign()).clamp(low.float(), high.float())
    candidates[radius > reach] = math.nan
    radius = (radius * (1 - 1e-12)).clamp(max=reach)
    return radius, candidates, sepbench.shrink(query.x, x + short, radius, query.norm, query.box)


def _rounded(x: Tensor, way: Tensor) -> Tensor:
    """`x` in float32, rounded up where `way` is positive and down where it is negative."""
    near = x.float()
    return near.where((near - x) * way >= 0, near.nextafter(way.float() * math.inf))
