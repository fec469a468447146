"""Certificates and errors of the ℓ2 nearest-site rule against an adversary in ℓ1 or ℓ∞, or with units.

A rival wins where a step clears its bisectors with all sites of the right class. Any mixture of those half-spaces
holds that region, so one mixture that the steepest step cannot reach rules the rival out. Frank and Wolfe's method on
the soft minimum of the clearances gives both the mixtures and, as their steps' mean, a candidate.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.neighbours.euclidean import Voronoi
from sepbench_defenses.neighbours.sites import BLOCK, Sites
from sepbench_verifiers.problems.norms import L2, Norm
from sepbench_verifiers.problems.regions import Regions

STEPS = 200
SHARPNESS = 8.0
RIVALS = 32
"""A point with more rivals left by the bound from single bisectors is not certified. Units loosen that bound."""


def search_sites(sites: Sites, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
    """The bracket of the ℓ2 nearest-site rule under any threat: exact where its ball is round."""
    if threat.norm == L2 and moves.unit is None:
        return Voronoi(sites).search(moves, y, threat)
    return Bisectors(sites, threat.norm, None if moves.unit is None else moves.unit.amax(0)).search(moves, y, threat)


@dataclass(frozen=True)
class Bisectors:
    sites: Sites
    norm: Norm
    unit: Tensor | None = None
    """(d,): the largest unit of each feature."""

    def search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        """A proven radius, up to the largest ε, and an error at the least ε at which one is found."""
        found = Bracket.empty(moves.x)
        for label in y.unique():
            if len(own := self.sites.harmless(label[None], threat.rules.target)[0].nonzero()[:, 0]):
                for rows in (y == label).nonzero()[:, 0].split(max(1, 4 * BLOCK // (len(own) * len(self.sites.y)))):
                    found.radius[rows], found.candidate[rows] = self._search(moves[rows], own, threat)
        return found

    def _search(self, moves: sepbench.Moves, own: Tensor, threat: sepbench.Threat) -> tuple[Tensor, Tensor]:
        x, points = moves.x, moves.x.double()
        squares = self.sites.distances(points).square_()
        rounding = 1e-4 * self.sites.tolerance(points, squares.amax(1).sqrt()) * squares.amax(1).sqrt()
        gaps = (squares[:, :, None] - squares[:, None, own]) / 2 - rounding[:, None, None]
        bounds = (gaps / self._apart[:, own]).amax(2).index_fill_(1, own, math.inf)
        radius, candidate = bounds.amin(1).clamp(0, threat.reach), Bracket.empty(x).candidate
        most = RIVALS if self.unit is None else max(RIVALS, 2048 // x.shape[1])
        for eps in filter(None, threat.eps):
            open_ = (bounds <= eps) & candidate[:, :1].isnan()
            failed = ~candidate[:, 0].isnan() | (open_.sum(1) > most)
            # The likeliest rival goes first, because an error there spares the others.
            for ranks in bounds.argsort(dim=1, stable=True)[:, :most].tensor_split([1, 4], 1):
                rows, place = (open_.gather(1, ranks) & candidate[:, :1].isnan()).nonzero().T
                for part, rivals in zip(
                    *(t.split(max(1, BLOCK // x.shape[1])) for t in (rows, ranks[rows, place])), strict=True
                ):
                    excluded, step = self._contest(moves[part].regions(eps), rivals, own, gaps[part, rivals], eps)
                    part, step = part[~excluded], step[~excluded]
                    failed[part] = True
                    tried = moves[part].shrink(points[part] + step, eps)
                    for hit in (~torch.isin(self.sites.nearest(tried), own)).nonzero()[:, 0].tolist():
                        candidate[part[hit]] = tried[hit]
            radius = radius.where(failed, radius.clamp(min=eps))
        return radius, candidate

    def _contest(
        self, regions: Regions, rivals: Tensor, own: Tensor, gaps: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """For pairs of a point and a rival: whether the rival is out of reach, and the best step toward it."""
        x, origin = regions.x, self.sites.x[own[0]]
        toward, defenders = self.sites.x[rivals] - origin, self.sites.x[own] - origin
        units = eps * self._apart[rivals][:, own]
        excluded, steps = torch.zeros_like(rivals, dtype=torch.bool), torch.zeros_like(x)
        live, clearance = torch.arange(len(x), device=x.device), -gaps / units
        for turn in range(STEPS):
            if not len(live):
                break
            weights = (-SHARPNESS * math.sqrt(turn + 2) * clearance).softmax(1) / units[live]
            normal = weights.sum(1, keepdim=True) * toward[live] - weights @ defenders
            step = regions[live].steepest(normal)
            reached = (toward[live] * step).sum(1, keepdim=True) - step @ defenders.T - gaps[live]
            excluded[live] = (weights * reached).sum(1) < -1e-9
            steps[live] = steps[live].lerp(step, 2 / (turn + 2))
            clearance = clearance.lerp(reached / units[live], 2 / (turn + 2))
            going = ~excluded[live] & (clearance.amin(1) < 1e-3)
            live, clearance = live[going], clearance[going]
        return excluded, steps

    @cached_property
    def _apart(self) -> Tensor:
        """(m, m) distances between the sites in the dual norm: how fast a step can gain on each bisector."""
        sites = self.sites.x if self.unit is None else self.sites.x * self.unit
        return torch.cdist(sites, sites, p=self.norm.dual) * (1 + 1e-12) + 1e-100
