"""Chooses the diameter on validation data."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.partition.arrays import Floats, length
from sepbench_defenses.partition.classifier import PartitionSmoothing, Recipe, as_array

Score = Callable[[Recipe, float], float]
"""A recipe's risk on validation data. It may stop early with any value above the second argument."""

_POINTS = 200
_OBLIVIOUS_POINTS = 48
_OBLIVIOUS_DRAWS = 4
_MAX_STEPS = 10


def choose_diameter(
    recipe_for: Callable[[float], Recipe], score: Score, points: Floats, p: float, threat: sepbench.Threat
) -> float:
    """The best of a falling geometric ladder of diameters, refined twice around its best rung.

    The ladder runs from four times the typical ℓp distance between `points` down to about the smallest ε.
    """
    sample = points[:512].astype(np.float64)
    spread = float(np.sqrt(np.mean(length(sample - np.roll(sample, 1, axis=0), p) ** 2))) or 1.0
    top = 4 * spread
    bottom = min(spread / 8, next((2 * eps for eps in threat.eps if eps > 0), spread / 64))
    ratio = max(2.0, (top / bottom) ** (1 / _MAX_STEPS))
    scores: dict[float, float] = {}

    def attempt(diameter: float) -> None:
        diameter = float(f"{diameter:.3g}")  # Short enough to be typed back in.
        try:
            scores[diameter] = score(recipe_for(diameter), min(scores.values(), default=math.inf))
        except sepbench.NotApplicable:
            if not scores:
                raise
            scores[diameter] = math.inf

    for step in range(round(math.log(top / bottom, ratio)) + 1):
        attempt(top / ratio**step)
        seen = list(scores.values())
        # The largest cells give a constant classifier. Once something clearly beats that, stop past the dip.
        if seen[-1] == math.inf or (min(seen) < 0.8 * seen[0] and min(seen[-2:]) > min(seen)):
            break
    for factor in (ratio ** (1 / 2), ratio ** (1 / 4)):
        best = min(scores, key=scores.__getitem__)
        attempt(best * factor)
        attempt(best / factor)
    return min(scores, key=scores.__getitem__)


def certified_risk(setting: sepbench.Setting, seed: int) -> Score:
    """The mean, over ε = 0 and the threat's ε, of the share of points that the draw `seed` does not certify."""
    points = setting.validation[:_POINTS]
    x, y = as_array(points.x), points.y.cpu().numpy()
    grid = np.array(setting.threat.eps)

    def score(recipe: Recipe, to_beat: float) -> float:
        classifier = PartitionSmoothing(recipe, seed)
        failed = 0.0
        for rows in np.array_split(np.arange(len(y)), [len(y) // 4]):
            correct = classifier.predict(x[rows]) == y[rows]
            failed += (~correct).sum()
            if failed / len(y) > to_beat:
                return float(failed / (rows[-1] + 1))
            rows = rows[correct]
            radius = classifier.search(x[rows], y[rows], setting.threat, thorough=False).radius
            failed += (radius[:, None] < grid).sum() / (len(grid) + 1)
            if failed / (len(y) // 4 or 1) > to_beat + 0.15 and len(correct) == len(y) // 4 >= 25:
                return float(failed / len(correct))  # The first quarter already shows a clear loser.
        return float(failed / len(y))

    return score


def oblivious_risk(setting: sepbench.Setting, seed: int) -> Score:
    """The error, over several draws, on clean points and on moves of each ε that need no sight of the partition."""
    points = setting.validation[: _OBLIVIOUS_POINTS * _OBLIVIOUS_DRAWS // 2]
    generator = sepbench.generator_for("blind moves", seed)
    moved = [_blind_moves(setting, points, eps, generator) for eps in setting.threat.eps]
    queries, y = as_array(torch.stack([points.x, *moved], dim=1)), points.y.cpu().numpy()

    def score(recipe: Recipe, to_beat: float) -> float:
        errors = []
        for draw in range(min(_OBLIVIOUS_DRAWS, len(y))):
            rows = slice(draw, None, _OBLIVIOUS_DRAWS)
            classifier = PartitionSmoothing(recipe, sepbench.seed_of(seed, draw))
            answers = classifier.predict(queries[rows].reshape(-1, setting.dimension))
            errors.append(np.mean(answers.reshape(len(y[rows]), -1) != y[rows, None]))
            if sum(errors) / _OBLIVIOUS_DRAWS > to_beat:
                break
        return float(np.mean(errors))

    return score


def _blind_moves(setting: sepbench.Setting, points: sepbench.Split, eps: float, generator: torch.Generator) -> Tensor:
    """Of some moves toward the nearest training point of another class, the longest that fools the base model.

    Where none does, the full move.
    """
    others, norm = setting.train[:2048], setting.threat.norm
    gaps = torch.cdist(points.x, others.x).masked_fill(points.y[:, None] == others.y, math.inf)
    toward = others.x[gaps.argmin(1)] - points.x
    toward = toward.sign() if norm == math.inf else toward / sepbench.length(toward, norm).clamp(min=1e-30)[:, None]
    shares = torch.rand(32, generator=generator).sort(descending=True).values.to(toward.device)
    shares[0] = 1
    trials = sepbench.shrink(points.x, points.x + eps * shares[:, None, None] * toward, eps, norm, setting.box)
    fooled = setting.base(trials.flatten(0, 1)).view(len(shares), -1) != points.y
    return trials[fooled.int().argmax(0), torch.arange(len(points))]
