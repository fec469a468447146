"""A decision-based attack for any norm: estimate the boundary's normal, then take the norm's steepest move.

This project's own, after HopSkipJump (Chen et al. 2020) and GeoDA (Rahmati et al. 2020).
"""

import math

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.line_search import starting_points
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import Probe, found, pick

_MAX_SAMPLES = 256
_BLENDS = (1.0, 0.5, 0.25, 0.1)
_BISECTIONS = 7
_MAX_RACERS = 3
_MEMORY = 0.85
_KEEP = (0.0, 0.5, 0.0, 0.75)
"""The share of its change that a feature keeps, in each pass of the retraction."""
_HOPELESS = 4.0
"""A point still this many times the largest ε from an error, after the race, gets no more queries."""


@sepbench.attack("hyperplane")
def hyperplane(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Follows the decision boundary by its estimated normal, in any norm, and takes back needless changes."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    usual, frugal = by_dimension(setting, 400, 3000, 1000), by_dimension(setting, 80, 100, 0)
    return Plan("hyperplane", _search, usual, frugal, minimal=True, width=_MAX_RACERS * _MAX_SAMPLES)


def _search(probe: Probe, eps: float) -> Tensor:
    """Several starts race for the first rounds, since the nearest start need not lead to the nearest error."""
    racers = max(1, min(_MAX_RACERS, probe.budget // (12 * probe.dimension + 100)))
    starts, spent = starting_points(probe, racers)
    left, enough = probe.budget - spent, probe.radii(eps)[0]
    passes = 0 if probe.norm.is_box else min(2 * len(_KEEP), left // (10 * probe.dimension))
    left -= 2 * probe.dimension * passes
    samples = max(4, min(_MAX_SAMPLES, 2 * probe.dimension + 8, left // 4))
    rounds = left // (samples + len(_BLENDS) * (1 + _BISECTIONS))
    heats = rounds // (2 * racers)
    rounds -= heats * racers

    field = probe[torch.arange(len(probe), device=starts.device).repeat(racers)]
    edges, normals = starts.flatten(0, 1), torch.zeros_like(field.x)
    _follow(field, edges, normals, samples, range(heats), enough, math.inf)
    winner = probe.distance(edges.view_as(starts)).argmin(0)
    best, normal = pick(edges.view_as(starts), winner), pick(normals.view_as(starts), winner)
    limit = _HOPELESS * eps if heats > 1 else math.inf
    _follow(probe, best, normal, samples, range(heats, heats + rounds), enough, limit)
    for turn in range(passes):
        rows = _unsettled(probe, best, enough, math.inf)
        if len(rows):
            best[rows] = _retract(probe[rows], best[rows], _KEEP[turn % len(_KEEP)])
    return best


def _unsettled(probe: Probe, errors: Tensor, enough: float, limit: float) -> Tensor:
    distance = probe.distance(errors)
    return (found(errors) & (distance > enough) & (distance <= limit)).nonzero()[:, 0]


def _follow(probe: Probe, edge: Tensor, normal: Tensor, samples: int, turns: range, near: float, far: float) -> None:
    """Improve `edge` and its running `normal` in place, where the distance is between `near` and `far`."""
    for turn in turns:
        rows = _unsettled(probe, edge, near, far)
        if len(rows):
            normal[rows] = _MEMORY * normal[rows] + _normal(probe[rows], edge[rows], probe.normal(samples, turn))
            edge[rows] = _advance(probe[rows], edge[rows], normal[rows])


def _normal(probe: Probe, edge: Tensor, noise: Tensor) -> Tensor:
    """(n, d): the direction in which noise around `edge` makes errors more likely.

    The noise is wide, so that it sees the trend of a boundary made of steps and not a single step.
    """
    spread = (
        probe.unit
        * ((edge - probe.x) / probe.unit).norm(dim=1, keepdim=True)
        * min(0.2, 1 / math.sqrt(probe.dimension))
    )
    votes = probe.wrong(probe.valid(torch.addcmul(edge, spread, noise[:, None]))).float()
    return (votes - votes.mean(0)).T @ noise / len(noise) / probe.unit


def _advance(probe: Probe, edge: Tensor, normal: Tensor) -> Tensor:
    """Blend `edge` with the steepest move of the same length, and bisect the blends that are errors."""
    delta = edge - probe.x
    radius = probe.length(delta)
    goal = probe.steepest(normal, radius)
    blends = torch.lerp(delta, goal, delta.new_tensor(_BLENDS)[:, None, None])
    z = probe.valid(probe.x + blends * (radius / probe.length(blends).clamp(min=1e-30))[..., None])
    wrong = probe.wrong(z)
    blend, row = wrong.nonzero().T
    z[blend, row] = probe[row].bisect(z[blend, row], _BISECTIONS)
    return probe.nearer(edge, probe.nearest(z, wrong))


def _retract(probe: Probe, error: Tensor, keep: float) -> Tensor:
    """Take back the change in each feature alone; then in ever more of those that could, largest first.

    Steps and thresholds, as in rounded inputs and decision trees, leave most of a change without effect.
    """
    back = probe.valid(torch.lerp(probe.x, error, keep))
    alone = torch.eye(probe.dimension, dtype=torch.bool, device=error.device)[:, None]
    free = probe.wrong(torch.where(alone, back, error)).T
    rank = ((error - probe.x).abs() / probe.unit * free).argsort(dim=1, descending=True, stable=True).argsort(1)
    counts = torch.arange(probe.dimension, device=error.device)[:, None, None]
    z = torch.where(free & (rank <= counts), back, error)
    return probe.nearer(error, probe.nearest(z, probe.wrong(z)))
