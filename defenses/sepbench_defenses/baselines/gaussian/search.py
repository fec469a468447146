"""A white-box search for errors of the smoothed classifier, with new noise at each step (after Salman et al. 2019).

An attack on a few frozen samples learns their quirks, and its candidates then fail under the judge's noise. Each point
goes down the grid of ε for as long as it breaks. At each ε several rival classes race in rounds of more and more
samples, and a point leaves after the first round that makes its outcome plain.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian.noise import Bank
from sepbench_verifiers.problems.norms import L1


class Round(NamedTuple):
    """After it, a lead above `doubt` is a win, and one below −`doubt` less the share `hope` of the gain is a loss."""

    rivals: int
    steps: int
    pairs: int
    rate: float
    """The weight of each new gradient in the mean."""
    doubt: float
    hope: float


ROUNDS = (
    Round(rivals=9, steps=2, pairs=1, rate=0.5, doubt=2.5, hope=0.7),
    Round(rivals=4, steps=3, pairs=2, rate=0.4, doubt=1.2, hope=0.3),
    Round(rivals=2, steps=4, pairs=4, rate=0.25, doubt=0.7, hope=0.15),
    Round(rivals=1, steps=6, pairs=8, rate=0.18, doubt=0.5, hope=0.05),
    Round(rivals=1, steps=10, pairs=16, rate=0.15, doubt=0.4, hope=0.0),
)
SOFTNESS = 0.3
"""The softmax's temperature, as a share of the margin's deviation under noise. Hard votes have no gradient."""
NUMBERS = 2**21
"""In the directions of all the runs that go together."""


@dataclass(frozen=True)
class _Runs:
    """Each tries to make one `rival` win at one `point`. `spread` is its margin's deviation under noise."""

    point: Tensor
    rival: Tensor
    direction: Tensor
    move: Tensor
    spread: Tensor


@dataclass
class Search:
    """It uses up the samples of `bank` in turn."""

    bank: Bank
    box: sepbench.Box | None
    threat: sepbench.Threat
    used: int = 0

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """(3, n, d): at the least ε of each kind, a narrow loss, a narrow win and a plain one. NaN if there is none."""
        rows = max(1, NUMBERS // (ROUNDS[0].rivals * x.shape[1]))
        return torch.cat([self._descend(*part) for part in zip(x.split(rows), y.split(rows), strict=True)], 1)

    def _descend(self, x: Tensor, y: Tensor) -> Tensor:
        found, rows = x.new_full((4, *x.shape), math.nan), torch.arange(len(x), device=x.device)
        if not len(x):
            return found[1:]
        runs = self._start(x, y)
        for eps in filter(None, reversed(self.threat.eps)):
            if not len(rows):
                break
            move, lead = self._race(runs, x, y, rows, eps)
            moved = sepbench.shrink(x[rows], x[rows] + move, eps, self.threat.norm, self.box)
            outcome = torch.bucketize(lead, ROUNDS[-1].doubt * lead.new_tensor([-1, 0, 1]), right=True)
            found[outcome, rows], rows = moved, rows[outcome > 1]
        return found[1:]

    def _start(self, x: Tensor, y: Tensor) -> _Runs:
        """A run for each of the likeliest rivals of each point, point by point."""
        self.used = 0
        noise = self._noise(ROUNDS[2].pairs)
        rows = max(1, self.bank.voter.copies_at_once(noise) // len(noise))
        with torch.no_grad():
            scores = torch.cat([self.bank.voter.noisy_scores(part, noise) for part in x.split(rows)])
        margins = scores - scores.take_along_dim(y[:, None, None], 2)
        spread, count = margins.std(1), min(ROUNDS[0].rivals, scores.shape[2] - 1)
        rival = (margins.mean(1) / spread).nan_to_num().scatter(1, y[:, None], -math.inf).topk(count).indices
        point = torch.arange(len(x), device=x.device).repeat_interleave(count)
        direction, move = x.new_zeros(2, len(point), x.shape[1])
        return _Runs(point, rival.flatten(), direction, move, spread.gather(1, rival).flatten())

    def _race(self, runs: _Runs, x: Tensor, y: Tensor, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """For each of the points `rows`, the best move and its lead."""
        field = torch.arange(len(runs.point), device=x.device).view(len(x), -1)[rows]
        best, leads, racing = field[:, 0].clone(), x.new_zeros(len(rows)), torch.arange(len(rows), device=x.device)
        for each in ROUNDS:
            field = field[:, : each.rivals]
            if not len(field):
                break
            soft, gain, real = (part.view(field.shape) for part in self._climb(runs, field.flatten(), x, y, eps, each))
            # Real votes are noisy, and soft ones mislead where the margin is skewed. A lead is what both show.
            lead = torch.zeros_like(soft).clamp(soft.minimum(real), soft.maximum(real))
            order = soft.argsort(dim=1, descending=True, stable=True)
            field, first = field.gather(1, order), lead.gather(1, order)[:, 0]
            best[racing], leads[racing] = field[:, 0], first
            going = (first <= each.doubt) & ((lead + each.hope * gain).amax(1) >= -each.doubt)
            field, racing = field[going], racing[going]
        return runs.move[best], leads

    def _climb(self, runs: _Runs, chosen: Tensor, x: Tensor, y: Tensor, eps: float, each: Round) -> tuple[Tensor, ...]:
        """Dual averaging: each step goes as far as it can along the mean gradient, so noise averages out.

        Returns the soft lead over the later steps, how much of it the move has gained, and the lead in real votes.
        """
        x, y, rival = x[runs.point[chosen]], y[runs.point[chosen]], runs.rival[chosen]
        direction, spread, seen = runs.direction[chosen], runs.spread[chosen], []
        norm = self.threat.norm
        moves = sepbench.Moves(x, norm, self.box)
        move = norm.shrink(runs.move[chosen], eps)
        for _ in range(each.steps):
            noise = self._noise(each.pairs)
            rows = max(1, self.bank.voter.copies_at_once(noise) // len(noise))
            parts = zip(*(whole.split(rows) for whole in (x + move, y, rival, spread)), strict=True)
            looks = [self._lead(noise, *part) for part in parts]
            lead, slope, votes, deviation = map(torch.cat, zip(*looks, strict=True))
            seen.append(torch.stack([lead, (slope * move).sum(1).abs(), *votes.T]))
            direction.lerp_(torch.nn.functional.normalize(slope, eps=1e-30), each.rate)
            spread.lerp_(deviation, each.rate)
            furthest = moves.steepest(direction, eps)
            # In ℓ1 that is a corner, and the best move may lie between several.
            move = move.lerp(furthest, each.rate).where(move.any(1, keepdim=True), furthest) if norm == L1 else furthest
        runs.direction[chosen], runs.move[chosen], runs.spread[chosen] = direction, move, spread
        lead, gain, own, theirs = torch.stack(seen[len(seen) // 2 :]).mean(0)
        return lead, gain, (theirs / own).log().where(own + theirs > 0, lead)

    def _lead(self, noise: Tensor, x: Tensor, y: Tensor, rival: Tensor, spread: Tensor) -> tuple[Tensor, ...]:
        """The log ratio of the rival's soft votes to those of `y`, its gradient, both real votes, and the `spread`."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            scores, both = self.bank.voter.noisy_scores(x, noise), torch.stack([y, rival], 1)[:, None]
            margin = scores.detach().take_along_dim(both, 2).diff()[..., 0]
            # Where noise changes nothing, the margin itself gives the scale.
            heat = (SOFTNESS * spread).maximum(1e-3 * margin.abs().amax(1)).clamp(min=1e-30)
            lead = (scores / heat[:, None, None]).log_softmax(2).take_along_dim(both, 2).logsumexp(1).diff()[:, 0]
            votes = (scores.argmax(2, keepdim=True) == both).sum(1)
            if not lead.requires_grad:
                return torch.full_like(lead, -math.inf), torch.zeros_like(x), votes, spread
            (slope,) = torch.autograd.grad(lead.sum(), x, materialize_grads=True)
        return lead.detach().nan_to_num(-math.inf), slope.nan_to_num(), votes, margin.std(1)

    def _noise(self, pairs: int) -> Tensor:
        self.used += pairs
        return self.bank.pairs(self.used - pairs, self.used)
