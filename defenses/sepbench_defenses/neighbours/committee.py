"""Several sets of labelled sites that answer together. This project's own.

Each *member* scores a label by its nearest site of that label, and the label with the least sum of squared distances
wins. One member alone is the nearest-site rule. Members that were learned apart err in different ways, so the sum has
a smoother boundary than any of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.neighbours.contest import ABSENT, Contest
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import ROUNDING, Window
from sepbench_verifiers.problems.norms import L2


@dataclass(frozen=True)
class Committee:
    """`sites` is (labels, members, k, d) float64. A member with fewer than k of a label has places not `filled`."""

    labels: Tensor
    sites: Tensor
    filled: Tensor
    window: Window

    @classmethod
    def of(cls, members: Sequence[Sites], window: Window) -> "Committee":
        """A member that lacks a label borrows the sites of the first that has it."""
        labels, groups = torch.cat([member.y for member in members]).unique(), []
        for label in labels:
            own = [member.x[member.y == label] for member in members]
            groups += [each if len(each) else next(filter(len, own)) for each in own]
        places = torch.arange(max(map(len, groups)), device=groups[0].device)
        sites = torch.stack([group[places % len(group)] for group in groups])
        filled = torch.stack([places < len(group) for group in groups])
        shape = (len(labels), len(members))
        return cls(labels, sites.unflatten(0, shape), filled.unflatten(0, shape), window)

    def __call__(self, x: Tensor) -> Tensor:
        totals = [self._scores(part).amax(3).sum(2) for part in x.split(self._flat.rows_at_once)]
        return self.labels[torch.cat(totals).argmax(1)]

    def search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        """For a plain ball, at the threat's radii alone. Another norm's ball is put in one of ℓ2, which is loose."""
        found, places, finite = Bracket.empty(moves.x), self.window.places(moves), moves.x.isfinite().all(1)
        for own, label in enumerate(self.labels):
            for rows in filter(len, (finite & (y == label)).nonzero()[:, 0].split(self._flat.rows_at_once)):
                scores = self._scores(moves.x[rows])
                best, nearest = scores[:, own].max(2)
                gaps, apart = best[:, None, :, None] - scores, self._apart(own, nearest)
                gaps[:, own] = math.inf
                for row, *each in zip(rows, scores, gaps, apart, strict=True):
                    sepbench.checkpoint()
                    found.radius[row], found.candidate[row] = self._ascend(places[:, row], own, threat, *each)
        return found

    def _ascend(
        self, places: Tensor, own: int, threat: sepbench.Threat, scores: Tensor, gaps: Tensor, apart: Tensor
    ) -> tuple[float, Tensor]:
        """One point's bracket. It goes up the radii until it meets an error."""
        proved, safe, doubt = 0.0, True, torch.full_like(places[0], math.nan)
        size = self._squares.max().sqrt() + places[1].norm()
        for eps in filter(None, threat.eps):
            radius = eps * threat.norm.ratio(L2, places.shape[1])
            rounding = float(ROUNDING * self.sites.shape[1] * (size + radius) ** 2)
            leads = gaps - radius * apart
            least, rivals = leads.amin(2).sum(1).sort()
            for rival in rivals[~(least > rounding)].tolist():
                contest = Contest.between(self.sites, scores, own, rival, places, radius, rounding)
                if (suspect := contest.suspect(leads[rival])) is not None:
                    safe, doubt = False, suspect
                    if self(doubt[None]) != self.labels[own]:
                        return proved, doubt
            proved = eps if safe else proved
        return proved, doubt

    def _scores(self, x: Tensor) -> Tensor:
        """(n, labels, members, k): minus half of each squared distance."""
        halves = self._flat.distances(self.window(x.double())).square_().div_(-2)
        return halves.view(len(x), *self.filled.shape).masked_fill_(~self.filled, ABSENT)

    def _apart(self, own: int, chosen: Tensor) -> Tensor:
        """(n, labels, members, k): at least the distance from each site to its member's `chosen` (n, members) one."""
        members = torch.arange(self.sites.shape[1], device=chosen.device)
        products = torch.stack([self.sites[own, members, chosen].transpose(0, 1) @ each.mT for each in self.sites])
        sums = self._squares[own, members, chosen][:, None, :, None] + self._squares
        return (sums * (1 + ROUNDING) - 2 * products.permute(2, 0, 1, 3)).sqrt_()

    @cached_property
    def _squares(self) -> Tensor:
        squares: Tensor = torch.linalg.vecdot(self.sites, self.sites)
        return squares

    @cached_property
    def _flat(self) -> Sites:
        return Sites(self.sites.flatten(0, 2), self.labels.repeat_interleave(self.filled[0].numel()), 2.0)
