"""The distance to an error of the ℓ2 nearest-site rule behind a `Window`.

A rival site z wins where the move v that the rule sees has (z − s)·v ≥ gap(s) = (‖z − x‖² − ‖s − x‖²)/2 for each site s
of the right label. So for any weights w ≥ 0 on those *shields*, with pull = Σ w·(z − s), a step δ that makes z win has

    ‖δ‖² ≥ 2·Σ w·gap − max over all steps of (2·pull·v − ‖δ‖²),

and `best_moves` finds that maximum feature by feature. The weights climb this bound, which is worked out afresh from
them. Tolls make the problem non-convex, so the bound can stay a little short of the distance.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.neighbours.euclidean import Voronoi
from sepbench_defenses.neighbours.other_norms import search_sites
from sepbench_defenses.neighbours.polyhedron import PATIENCE, Polyhedron
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import ROUNDING, Window, best_moves
from sepbench_verifiers.problems.norms import L2

SHIELDS, STEPS = 12, 40
"""For one rival: the most sites that are mixed, and the steps of their weights."""
TRIED = 3
"""For one point: the rivals in whose cells an error is looked for."""
_POINTS, _NUMBERS = 128, 2**17


@dataclass(frozen=True)
class Shielded:
    """For pairs of a point and a rival: the `radius` (k,) that `weights` (k, shields) on the sites `shields` prove."""

    radius: Tensor
    shields: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Windowed:
    sites: Sites
    window: Window

    def search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        """For a plain ball. In ℓ1 and ℓ∞ the tolls are left out, which is sound and not tight."""
        if threat.norm != L2:
            return self._without_tolls(moves, y, threat)
        found = Bracket.empty(moves.x)
        for label in y.unique():
            if len(own := (self.sites.y == label).nonzero()[:, 0]):
                for rows in (y == label).nonzero()[:, 0].split(_POINTS):
                    sepbench.checkpoint()
                    found.radius[rows], found.candidate[rows] = self._search(moves[rows], y[rows], own, threat.reach)
        return found

    def shield(self, moves: sepbench.Moves, own: Tensor, rows: Tensor, rivals: Tensor, enough: Tensor) -> Shielded:
        """Sets the sites `own` against each of `rivals` at the point in `rows`, until it proves more than `enough`."""
        places, count = self.window.places(moves), min(SHIELDS, len(own))
        halves = self.sites.distances(places[1]).square_() / 2
        nearest = halves[:, own].topk(count, largest=False).indices
        defenders, size = self.sites.x[own], self.sites.x.norm(dim=1).max() + places[1].norm(dim=1)
        shields, weights = nearest[rows], halves.new_zeros(len(rows), count)
        best = Shielded(halves.new_zeros(len(rows)), shields.clone(), weights.clone())
        live = torch.arange(len(rows), device=rows.device)
        unmet = halves[rows, rivals, None] - halves[rows[:, None], own[shields]]
        for step in range(STEPS):
            at, rival = rows[live], rivals[live]
            # The products count every feature as free, so a step of 1 is short; but tolls make long ones oscillate.
            weights = self._climbed(weights, 2.5 * (1 - step / STEPS) ** 2 * unmet, own[shields], rival)
            gaps = halves[at, rival, None] - halves[at[:, None], own]
            costs = torch.empty_like(gaps[:, 0])
            for part in torch.arange(len(live), device=live.device).split(max(1, _NUMBERS // moves.x.shape[1])):
                toward = self.sites.x[rival[part]]
                pull = _pull(toward, defenders, shields[part], weights[part])
                seen, costs[part] = best_moves(pull, *places[:, at[part]])
                gaps[part] += seen @ defenders.T - torch.linalg.vecdot(toward, seen)[:, None]
            rounding = ROUNDING * size[at] * (size[at] + costs.sqrt())
            squares = 2 * (weights * (gaps.gather(1, shields) - rounding[:, None])).sum(1) + costs
            radius = squares.nan_to_num(0, 0, 0).clamp(min=0).sqrt() * (1 - ROUNDING)
            up = radius > best.radius[live]
            best.radius[live[up]], best.shields[live[up]], best.weights[live[up]] = radius[up], shields[up], weights[up]
            going = radius <= enough[at]
            if not going.any():
                break
            live, gaps = live[going], gaps[going]
            dense = torch.zeros_like(gaps).scatter_(1, shields[going], weights[going])
            shields = gaps.masked_fill(dense > 0, math.inf).topk(count).indices
            weights, unmet = dense.gather(1, shields), gaps.gather(1, shields)
        return replace(best, shields=own[best.shields])

    def _search(self, moves: sepbench.Moves, y: Tensor, own: Tensor, reach: float) -> tuple[Tensor, Tensor]:
        seen = self.window(moves.x.double())
        bounds = Voronoi(self.sites).lower_bounds(seen, y, 4)
        bounds -= self.sites.tolerance(seen, self.sites.distances(seen)[:, own].amin(1) + reach)[:, None]
        radius, candidate = torch.full_like(bounds[:, 0], reach), Bracket.empty(moves.x).candidate
        near: list[tuple[float, int, int, Tensor, Tensor]] = []
        # The likeliest rivals go first. The others need only be shown to lie no nearer.
        for ranks in bounds.argsort(dim=1, stable=True).tensor_split([2, 8, 64, 256, 1024], 1):
            rows, place = (bounds.gather(1, ranks) < radius[:, None]).nonzero().T
            if len(rows):
                rivals = ranks[rows, place]
                found = self.shield(moves, own, rows, rivals, radius)
                proved = found.radius.maximum(bounds[rows, rivals])
                for k in (proved <= radius[rows]).nonzero()[:, 0].tolist():
                    near.append((float(proved[k]), int(rows[k]), int(rivals[k]), found.shields[k], found.weights[k]))
                radius = radius.scatter_reduce(0, rows, proved, "amin")
        places, upper, tried = self.window.places(moves), [math.inf] * len(y), [0] * len(y)
        for least, row, rival, shields, weights in sorted(near, key=lambda each: each[:3]):
            if least < upper[row] and tried[row] < TRIED:
                tried[row] += 1
                pull = _pull(self.sites.x[rival, None], self.sites.x, shields[None], weights[None])[0]
                error = self._error(places[:, row], own, rival, pull, least)
                if error is not None and (length := float((error - places[0, row]).norm())) < upper[row]:
                    upper[row], candidate[row] = length, error
        return radius, candidate

    def _error(self, places: Tensor, own: Tensor, rival: int, pull: Tensor, least: float) -> Tensor | None:
        """An input in the rival's cell. The features that pay their toll under `pull` move, which is convex."""
        x, seen, low, high = places
        for boost in (1.0, 1.1, 1.5, 1e6):
            free = (x == seen) | (best_moves(boost * pull, *places)[0] != 0)
            origin = x.where(free, seen)
            sites = (self.sites.x[own] - origin).cpu().numpy()
            down, up = ((end - origin).where(free, 0).cpu().numpy() for end in (low, high))
            toward = (self.sites.x[rival] - origin).cpu().numpy()
            region = Polyhedron(toward, sites, np.einsum("ij,ij->i", sites, sites), down, up)
            for _ in range(PATIENCE):
                if not region.tighten():
                    break
            step = region.inside(2.0**-22 * float((x.abs() + least).norm()))
            if step is not None:
                error: Tensor = origin + torch.from_numpy(step).to(x.device)
                return error.where(free & (error != seen), x)
        return None

    def _climbed(self, weights: Tensor, slopes: Tensor, shields: Tensor, rivals: Tensor) -> Tensor:
        """Coordinate ascent on the bound, as if it were the parabola with these `slopes` that free features make."""
        weights, slopes, shields = weights.T.clone(), slopes.T.contiguous(), shields.T
        sides = self._squares[shields, rivals]
        products = (sides[:, None] + sides - self._squares[shields[:, None], shields]) / 2
        for k in 2 * list(range(len(weights))):
            change = torch.maximum(slopes[k] / (sides[k] + 1e-300), -weights[k])
            weights[k] += change
            slopes.addcmul_(products[k], change, value=-1)
        return weights.T.clamp(min=0).contiguous()

    def _without_tolls(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        x, seen, low, high = self.window.places(moves)
        inner = sepbench.Moves(seen, moves.norm, bounds=torch.stack([low, high], 1))
        found = search_sites(self.sites, inner, y, threat)
        return Bracket(found.radius, found.candidate.where(found.candidate != seen.float(), x.float()))

    @cached_property
    def _squares(self) -> Tensor:
        return self.sites.distances(self.sites.x).square_()


def _pull(rivals: Tensor, sites: Tensor, shields: Tensor, weights: Tensor) -> Tensor:
    """Σ weight·(rival − shield) for each of `rivals` (k, d)."""
    mixed = embedding_bag(shields, sites, per_sample_weights=weights, mode="sum")
    return mixed.neg_().addcmul_(rivals, weights.sum(1, keepdim=True))
