"""Whether one rival label can beat the right one in a `Committee`, within an ℓ2 ball around one point.

Let v be the move that the rule sees. Less a term that all sites share, a site s scores its score at the point + s·v.
The rival wins only with some *team*: one of its sites from each member. A team's *lead* is the least, over the ball,
by which the right label stays ahead of it. In each member, the right label scores at least any mixture of its sites.
So for any mixtures and any scale t > 0, with n = Σ (team's site − mixture),

    lead ≥ Σ (mixture's score − team's score) − (radius² + max over all steps δ of (2t·n·v − ‖δ‖²)) / 2t,

and `best_moves` finds that maximum. Teams are too many to list. But the least of a sum is at least the sum of the
leasts, so a team of some members is dismissed, with all its completions, once its lead and the least leads of the
other members' single sites add up to more than 0.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import sepbench
from sepbench_defenses.neighbours.window import best_moves

ABSENT = -1e300
"""The score of a place without a site."""
SHIELDS, STEPS = 32, 30
"""The nearest sites of the right label that each member may mix, and the steps of their weights."""
TEAMS = 2000
"""The most that are kept at once. A point that needs more is not proved."""
_DIVES = 3
_LONGEST = 100
"""Of a trial step, in radii. The allowance for rounding covers no longer one."""


@dataclass(frozen=True)
class Contest:
    """The `shields` of the right label and the `rivals` are (members, k, d), with their scores (members, k).

    `places` (4, d) holds the point and then, through the window, the point and its limits.
    """

    shields: Tensor
    shield_scores: Tensor
    rivals: Tensor
    rival_scores: Tensor
    places: Tensor
    radius: float
    rounding: float

    @classmethod
    def between(
        cls, sites: Tensor, scores: Tensor, own: int, rival: int, places: Tensor, radius: float, rounding: float
    ) -> "Contest":
        best, nearest = scores[own].topk(min(SHIELDS, scores.shape[2]))
        shields = sites[own, torch.arange(len(best), device=best.device)[:, None], nearest]
        return cls(shields, best, sites[rival], scores[rival], places, radius, rounding)

    def suspect(self, leads: Tensor) -> Tensor | None:
        """None if the rival cannot win, or else the likeliest error. `leads` (members, k) bound its single sites'."""
        leads, known = leads.clone(), torch.zeros_like(leads, dtype=torch.bool)
        count, first = 2, True
        while (waiting := ~known & (leads <= (needed := self._needed(leads)))).any():
            lowest = leads.where(waiting, math.inf).topk(min(count, leads.shape[1]), largest=False).indices
            member, site = (waiting & torch.zeros_like(known).scatter_(1, lowest, True)).nonzero().T
            teams = site.new_full((len(site), len(leads)), -1).scatter_(1, member[:, None], site[:, None])
            leads[member, site] = leads[member, site].fmax(self._leads(teams, needed[member, 0], STEPS // 2)[0])
            known[member, site], count = True, 4 * count
            if first and leads.amin(1).sum() <= self.rounding and (error := self._dive(leads.argmin(1))) is not None:
                return error
            first = False
        return self._branch(leads)

    def _needed(self, leads: Tensor) -> Tensor:
        """(members, 1): the lead above which a site is in no team that wins."""
        least = leads.amin(1, keepdim=True)
        return self.rounding - (least.sum() - least)

    def _dive(self, team: Tensor) -> Tensor | None:
        """A likely error from `team`, or from those that stand nearest to where it leads. None if all are dismissed."""
        for _ in range(_DIVES):
            lead, seen = self._leads(team[None], self.places.new_full((1,), math.inf), STEPS)
            if not lead > self.rounding:
                return self._input(seen[0])
            before, team = team, (self.rival_scores + self.rivals @ seen[0]).argmax(1)
            if torch.equal(before, team):
                break
        return None

    def _branch(self, leads: Tensor) -> Tensor | None:
        """Adds one member after another to the teams that are not yet dismissed."""
        least, complete = leads.amin(1), True
        teams, known = torch.full_like(least, -1, dtype=torch.int64)[None], least.new_zeros(1)
        for member, own in enumerate(leads):
            needed = self.rounding - least[member + 1 :].sum()
            parent, site = (~(known[:, None] + own > needed)).nonzero().T
            if not len(parent):
                break
            known, order = (known[parent] + own[site]).sort(stable=True)
            complete, known, order = complete and len(order) <= TEAMS, known[:TEAMS], order[:TEAMS]
            teams = teams[parent[order]]
            teams[:, member] = site[order]
            found, seen = self._leads(teams, needed.expand(len(teams)), STEPS)
            known = known.fmax(found)
        else:
            if not known.min() > self.rounding:
                return self._input(seen[known.argmin()])
        return None if complete else self.places[0].float()

    def _leads(self, teams: Tensor, enough: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Lower bounds (n,) on the leads of `teams` (n, members), where −1 leaves a member out; and moves v (n, d).

        A bound stops climbing above `enough`. In each member, a step shifts weight from the worst shield to the best.
        """
        present, members = (teams >= 0).double(), torch.arange(teams.shape[1], device=teams.device)
        chosen, shields = teams.clamp(min=0), self.shields.flatten(0, 1)
        flat = chosen + members * self.rivals.shape[1]
        toward = embedding_bag(flat, self.rivals.flatten(0, 1), per_sample_weights=present, mode="sum")
        against = (self.rival_scores[members, chosen] * present).sum(1)
        weights = present.new_zeros(len(teams), *self.shield_scores.shape)
        weights[..., 0] = present
        best, moves = torch.full_like(against, -math.inf), torch.zeros_like(toward)
        live, stretch = torch.arange(len(teams), device=teams.device), torch.full_like(against, 1.5)
        for step in range(steps):
            sepbench.checkpoint()
            normals = torch.addmm(toward, weights.flatten(1), shields, alpha=-1)
            scale = stretch * self.radius / normals.norm(dim=1).clamp_(min=1e-30)
            seen, costs = best_moves(normals.mul_(scale[:, None]), *self.places)
            scores = (seen @ shields.T).view(weights.shape) + self.shield_scores
            lead = (weights * scores).sum((1, 2)) - against - torch.linalg.vecdot(toward, seen)
            lead = (lead - (self.radius * self.radius - costs) / (2 * scale)).nan_to_num(*3 * [-math.inf])
            best[live], moves[live] = best[live].maximum(lead), seen
            stretch = (stretch * self.radius / costs.sqrt().clamp_(min=self.radius / 2)).clamp_(max=_LONGEST)
            high, taker = scores.max(2, keepdim=True)
            low, giver = scores.masked_fill_(weights <= 0, math.inf).min(2, keepdim=True)
            curvature = self._squares[members[:, None], taker, giver] * scale[:, None, None]
            shift = ((high - low) / (curvature + 1e-300) * (2 - 1.5 * step / steps)).clamp_(min=0)
            shift = shift.minimum(weights.gather(2, giver))
            weights.scatter_add_(2, giver, -shift).scatter_add_(2, taker, shift)
            if not (going := ~(lead > enough)).all():
                live, weights, stretch, toward, against, enough = (
                    each[going] for each in (live, weights, stretch, toward, against, enough)
                )
                if not len(live):
                    break
        return best, moves

    @cached_property
    def _squares(self) -> Tensor:
        return torch.cdist(self.shields, self.shields).square_()

    def _input(self, seen: Tensor) -> Tensor:
        """The input within the radius that comes nearest to being seen as moved by `seen`."""
        x, here = self.places[:2]
        step = (here + seen - x).where(seen != 0, 0)
        moved: Tensor = x + step * (self.radius / step.norm()).clamp(max=1)
        return moved.float()
