"""The exact distance to an error of the ℓ2 nearest-neighbour rule.

A rival site z wins where it is nearer than each site s of the right class. With δ = x' − x that is the half-space
2(z − s)·δ ≥ ‖z − x‖² − ‖s − x‖², so each rival's region is a polyhedron, and the box adds more faces to it.
Rivals are refined best first, adding violated faces, until the one with the least lower bound is feasible, or
no ε of the threat is left between that bound and an error.
"""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.neighbours.polyhedron import PATIENCE, Array, Polyhedron
from sepbench_defenses.neighbours.sites import TREE_DIMENSION, Sites

MAX_SOLVES = 800
"""For one point. The least lower bound at that moment is still a certificate."""


@dataclass(frozen=True)
class Voronoi:
    sites: Sites

    def lower_bounds(self, x: Tensor, y: Tensor, faces: int, target: int | None = None) -> Tensor:
        """(n, m): no step shorter than this makes a site of another class the nearest; infinite for class `y`.

        It is the distance to the farthest of the site's bisectors with the `faces` nearest sites of class `y`.
        """
        squares = self.sites.distances(x).square_()
        own = self.sites.harmless(y, target)
        near, which = squares.where(own, math.inf).topk(min(faces, squares.shape[1]), largest=False)
        bounds = torch.zeros_like(squares)
        for k in range(near.shape[1]):
            tolerance = self.sites.tolerance(x, near[:, k].sqrt().nan_to_num(posinf=0.0))
            apart = self.sites.distances(self.sites.x[which[:, k]]).add_(tolerance[:, None] + 1e-300)
            bounds = bounds.maximum((squares - near[:, k, None]) / (2 * apart))
        return bounds.masked_fill_(own, math.inf)

    def search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        """The distance to the nearest error, up to the largest ε, and that error. It takes no units."""
        x, target = moves.x, threat.rules.target
        found, reach, sites = Bracket.empty(x), threat.reach, self.sites.x.cpu().numpy()
        for rows in torch.arange(len(x), device=x.device).split(self.sites.rows_at_once):
            points = x[rows].double()
            bounds = self.lower_bounds(points, y[rows], 4, target)
            if x.shape[1] <= TREE_DIMENSION:
                bounds = bounds.maximum(self._cell_bounds(points))
            least, most = moves[rows].limits
            each = (points, (least - points).clamp(max=0), (most - points).clamp(min=0), bounds)
            for row, point, low, high, bound in zip(rows.tolist(), *(t.cpu().numpy() for t in each), strict=True):
                own = sites[self.sites.harmless(y[row : row + 1], target)[0].cpu().numpy()] - point
                if not len(own):
                    continue
                sizes = np.einsum("ij,ij->i", own, own)
                tolerance = float(self.sites.tolerance(x[row], math.sqrt(sizes.min()) + reach))
                grid = tuple(eps + tolerance for eps in threat.eps)
                radius, step = _nearest_error(sites, point, own, sizes, bound, low, high, grid)
                found.radius[row] = min(reach, max(0.0, radius - tolerance))
                if step is not None:
                    found.candidate[row] = torch.from_numpy(point + step)
        return found

    def _cell_bounds(self, x: Tensor) -> Tensor:
        """Like `lower_bounds`, from each site's own neighbours. In few dimensions that rules out most rivals."""
        squares = self.sites.distances(x).square_()
        bounds = torch.zeros_like(squares)
        for apart, neighbour in zip(*self._neighbours, strict=True):
            bounds = bounds.maximum((squares - squares[:, neighbour]) / (2 * apart))
        return bounds

    @cached_property
    def _neighbours(self) -> tuple[Tensor, Tensor]:
        """(k, m) distances to each site's nearest sites, and their numbers."""
        k = min(9, len(self.sites.x))
        parts = [self.sites.distances(p).topk(k, largest=False) for p in self.sites.x.split(self.sites.rows_at_once)]
        apart = torch.cat([part.values for part in parts]).T
        # Sites that nearly coincide have no bisector worth trusting.
        apart = apart.where(apart > 1000 * self.sites.tolerance(self.sites.x, 0.0).max(), math.inf)
        return apart, torch.cat([part.indices for part in parts]).T


def _nearest_error(
    sites: Array,
    point: Array,
    own: Array,
    sizes: Array,
    bounds: Array,
    low: Array,
    high: Array,
    grid: tuple[float, ...],
) -> tuple[float, Array | None]:
    """A lower bound on the distance to an error, and the step to the nearest error found."""
    near = np.flatnonzero(bounds <= grid[-1])
    queue = sorted(zip(bounds[near].tolist(), near.tolist(), strict=True))
    regions: dict[int, Polyhedron] = {}
    best, upper = None, math.inf
    for solves in range(1, MAX_SOLVES + 1):
        if not queue or queue[0][0] > grid[-1]:
            return math.inf, None
        bound, rival = queue[0]
        if rival not in regions:
            regions[rival] = Polyhedron(sites[rival] - point, own, sizes, low, high)
        region, hair = regions[rival], 2.0**-22 * float(np.linalg.norm(np.abs(point) + bound))
        if not region.tighten():
            return bound, region.inside(hair)
        # Among many rivals that are almost equally near, it is enough to know between which two ε the error lies.
        if solves % PATIENCE == 0:
            for _ in range(PATIENCE):
                if not region.tighten():
                    break
            step = region.inside(hair)
            if step is not None and (size := float(np.linalg.norm(step))) < upper:
                best, upper = step, size
            if not any(0.999 * bound <= eps <= 1.001 * upper for eps in grid):
                return bound, best
        heapq.heapreplace(queue, (max(bound, region.bound), rival))
    return queue[0][0], best
