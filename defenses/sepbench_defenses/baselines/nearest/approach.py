"""Candidates against the ℓ1 and ℓ∞ nearest-neighbour rules: spend the budget on the way to a near rival."""

import math

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.neighbours.sites import Sites
from sepbench_verifiers.problems.norms import L1, LINF

RIVALS = 3
DEFENDERS = 8


def approach(sites: Sites, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
    """The triangle inequality's radius, and an error at the least ε of the threat for which one is found."""
    x, found = moves.x, Bracket.empty(moves.x)
    for rows in torch.arange(len(x), device=x.device).split(sites.rows_at_once):
        distances, own = sites.distances(x[rows]), sites.y == y[rows, None]
        near, defenders = distances.where(own, math.inf).topk(min(DEFENDERS, own.shape[1]), largest=False)
        far, rivals = distances.where(~own, math.inf).topk(min(RIVALS, own.shape[1]), largest=False)
        radii = (far - near[:, :1]) / 2 - sites.tolerance(x[rows], near[:, 0])[:, None]
        found.radius[rows] = radii[:, 0].clamp(min=0)
        defenders = defenders.where(near.isfinite(), defenders[:, :1])
        for eps in filter(None, threat.eps):
            for rival, radius in zip(rivals.T, radii.T, strict=True):
                open_ = found.candidate[rows, 0].isnan() & (radius <= eps)
                points, point_rows = x[rows[open_]], rows[open_]
                to_rival, to_own = sites.x[rival[open_]] - points, sites.x[defenders[open_]] - points[:, None]
                low, high = (end - points.double() for end in moves[point_rows].limits)
                for step in _STEPS[moves.norm](to_rival, to_own, low, high, eps):
                    left = found.candidate[point_rows, 0].isnan()
                    tried = moves[point_rows[left]].shrink((points + step)[left], eps)
                    wrong = sites(tried) != y[point_rows[left]]
                    found.candidate[point_rows[left][wrong]] = tried[wrong]
    return found


def _l1_steps(rival: Tensor, own: Tensor, low: Tensor, high: Tensor, eps: float) -> list[Tensor]:
    """Any step toward the `rival` (n, d) gains on it equally, so prefer features that also leave `own` (n, k, d)."""
    rival = rival.clamp(low, high)
    gains = ((rival[:, None] - own).abs() - own.abs()) / rival.abs().clamp(min=1e-300)[:, None]
    extra = own.abs().sum(2) - own[:, :1].abs().sum(2)
    steps = []
    for weights in ((-extra / eps).softmax(1), (-extra / eps / 4).softmax(1)):
        order = (weights[:, :, None] * gains).sum(1).argsort(descending=True, stable=True)
        sizes = rival.abs().gather(1, order)
        moved = (eps - sizes.cumsum(1) + sizes).clamp(min=0).minimum(sizes)
        steps.append(rival.sign() * torch.empty_like(moved).scatter_(1, order, moved))
    return steps


def _linf_steps(rival: Tensor, own: Tensor, low: Tensor, high: Tensor, eps: float) -> list[Tensor]:
    """Come as near to the `rival` as allowed. Most features are then free, and each can escape one of `own`."""
    low, high = low.clamp(min=-eps), high.clamp(max=eps)
    left = (rival - rival.clamp(low, high)).abs().amax(1, keepdim=True)
    low, high = (rival - left).clamp(low, high), (rival + left).clamp(low, high)
    step = plain = rival.clamp(low, high)
    free = torch.ones_like(rival, dtype=torch.bool)
    for site in own.unbind(1):
        away = torch.where(site - low > high - site, low, high).where(free, step)
        feature = (away - site).abs().argmax(1, keepdim=True)
        step, free = step.scatter(1, feature, away.gather(1, feature)), free.scatter(1, feature, False)
    return [step, plain]


_STEPS = {L1: _l1_steps, LINF: _linf_steps}
