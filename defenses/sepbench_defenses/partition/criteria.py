"""What a diameter is judged by on validation data: one criterion for each adversary."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.objective import Objective
from sepbench_defenses.partition.arrays import Ints
from sepbench_defenses.partition.classifier import PartitionSmoothing, as_array
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.lattice import Lattices
from sepbench_defenses.partition.tuning import Laps

_OBLIVIOUS_POINTS = 128
_POINTS_PER_DRAW = 8
_TRIAL_VOTES = 15
_FAIR_CUBES = 2400
_FAIR_CARVED_CELLS = 300


def certified_risk(setting: sepbench.Setting, objective: Objective) -> Callable[[PartitionSmoothing], Laps]:
    """A point has a loss at each ε at which the draw does not certify it."""

    def laps(classifier: PartitionSmoothing) -> Laps:
        recipe = classifier.recipe
        fair = _FAIR_CUBES if isinstance(classifier.partition, Cubes) else _FAIR_CARVED_CELLS
        if isinstance(classifier.partition, Lattices) and recipe.frame.dimension > 6:
            fair //= 8  # A cell lies behind hundreds of lattices.
        elif recipe.frame.dimension > 8:
            fair *= 3  # Even a good diameter gives most points cells of their own.
        for rows in _groups(len(objective.points), [24, 80]):
            points = objective.points[int(rows[0]) : int(rows[-1]) + 1]
            radius = classifier.search(setting.moves(points.x), points.y, setting.threat, thorough=False).radius
            yield objective.losses(classifier(points.x) == points.y, radius), classifier.sampled_cells / fair

    return laps


def oblivious_risk(setting: sepbench.Setting, objective: Objective, seed: int) -> Callable[[PartitionSmoothing], Laps]:
    """Oblivious rows have no certificate, and rank by attack: a loss is an error, in a fresh draw, after a blind move.

    Points take turns at the threat's ε.
    """
    turns = len(setting.threat.eps)
    generator = sepbench.generator_for("blind moves", seed)
    points = objective.points[torch.arange(_OBLIVIOUS_POINTS, device=setting.device) % len(objective.points)]
    moved = points.x.clone()
    for turn, eps in enumerate(setting.threat.eps):
        if turn < len(points):
            moved[turn::turns] = _blind_moves(setting, points[turn::turns], eps, generator)
    x, y = as_array(moved), points.y.cpu().numpy()

    def laps(classifier: PartitionSmoothing) -> Laps:
        recipe = classifier.recipe
        # Each query meets a fresh cell, and a few votes are enough to tell diameters apart.
        ballot = recipe.voters.ballot
        few = replace(ballot, votes=min(ballot.votes, _TRIAL_VOTES), first=min(ballot.votes, _TRIAL_VOTES // 3))
        recipe = replace(recipe, voters=replace(recipe.voters, ballot=few))
        for lap in _groups(len(y), [16, 32, 64, 96]):
            answers = [
                PartitionSmoothing(recipe, sepbench.seed_of(seed, int(rows[0]))).predict(x[rows])
                for rows in lap.reshape(-1, _POINTS_PER_DRAW)
            ]
            wrong = (np.concatenate(answers) != y[lap]).astype(np.float64)
            yield np.column_stack([wrong, wrong]), 2 * (lap[-1] + 1) / len(y)

    return laps


def _groups(count: int, cuts: list[int]) -> list[Ints]:
    return [rows for rows in np.split(np.arange(count), cuts) if len(rows)]


def _blind_moves(setting: sepbench.Setting, points: sepbench.Split, eps: float, generator: torch.Generator) -> Tensor:
    """Of some moves toward the nearest training point of another class, the longest that fools the base model.

    Where none does, the full move.
    """
    others, norm = setting.train[:2048], setting.threat.norm
    gaps = torch.cdist(points.x, others.x).masked_fill(points.y[:, None] == others.y, math.inf)
    toward = others.x[gaps.argmin(1)].clamp(*sepbench.limits(points.x, setting.box)) - points.x
    toward = toward.sign() if norm.is_box else toward / sepbench.length(toward, norm).clamp(min=1e-30)[:, None]
    shares = torch.rand(32, generator=generator).sort(descending=True).values.to(toward.device)
    shares[0] = 1
    trials = sepbench.shrink(points.x, points.x + eps * shares[:, None, None] * toward, eps, norm, setting.box)
    fooled = setting.base(trials.flatten(0, 1)).view(len(shares), -1) != points.y
    return trials[fooled.int().argmax(0), torch.arange(len(points))]
