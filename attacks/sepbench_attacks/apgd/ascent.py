"""Runs of APGD, many at once. Each has its own step size, and all the runs of a point end when one breaks it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TypeVar

import torch
from torch import Tensor

import sepbench
from sepbench_attacks.guides.guide import Guide
from sepbench_attacks.losses import Aim, leads_of
from sepbench_attacks.probe import Probe, first_of_each
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

ASK_EVERY = 4
"""Where the scores are not the defense's answers, it is also asked at every so many steps."""
_MOMENTUM = 0.25
_MEMORY = 0.7
"""Against a random defense, how much of the earlier steps' gradient is kept, which averages over their draws."""
_RISING = 0.75
_LONG = 40
Self = TypeVar("Self", bound="Rows")


@dataclass
class Rows:
    """Tensors with a row for each run."""

    def __getitem__(self: Self, rows: Tensor) -> Self:
        return type(self)(*(getattr(self, each.name)[rows] for each in fields(self)))


@dataclass
class Runs(Rows):
    """`point` is a row of the probe. Moves are offsets from `x` in its `unit`, between `below` and `above`."""

    number: Tensor
    point: Tensor
    aim: Aim
    x: Tensor
    unit: Tensor
    below: Tensor
    above: Tensor
    move: Tensor
    last: Tensor
    value: Tensor
    best: Tensor
    best_value: Tensor
    best_slope: Tensor
    size: Tensor
    rises: Tensor
    mark: Tensor
    """At the last checkpoint: the best value, or in ℓ1 how many features a step moves."""


class Ascent:
    """The points of `probe` under attack at `eps`, and what their runs have found so far.

    Attributes:
        broken: (n,) whether the defense itself was fooled.
        best: (n, d) an error, or NaN.
        peaks: (n, classes) the highest lead that each class has had over the true one, inside the ball.
    """

    def __init__(self, probe: Probe, guide: Guide, eps: float, draws: int = 1) -> None:
        self.probe, self.guide, self.eps, self.draws = probe, guide, eps, draws
        self.style = _STYLES[probe.norm]
        self.clean = guide.scores(probe.x)
        self.peaks = leads_of(self.clean, probe.own)
        self.broken = torch.zeros_like(probe.y, dtype=torch.bool)
        self.best = probe.nothing()
        # One wrong answer of a defense that samples may be luck, so its runs go as deep as they can.
        self.stops = not (probe.target.sampled or probe.target.random)

    def cost(self, steps: int) -> int:
        """The most queries that one run of `steps` takes."""
        return steps * (self.draws + self.stops)

    def run(self, point: Tensor, aim: Aim, start: Tensor, steps: int, softness: float = 0.0) -> Tensor:
        """A run from each move of `start` (m, d), for the sorted rows `point` (m,). Returns their best inputs.

        The gradient is `softness` soft at first, and exact at the end. In ℓ1 a long run begins in larger balls.
        """
        probe = self.probe[point]
        x, start = probe.x, start / probe.unit
        blank = torch.zeros_like(x[:, :1])
        number = torch.arange(len(x), device=x.device)
        runs = Runs(
            number, point, aim, x, probe.unit, *probe.room(), start, start, blank, start, blank, start, *[blank] * 3
        )
        results, widths = x.clone(), fading(softness, steps)
        early = int(0.2 * steps) if self.style.sparse and steps >= _LONG else 0
        for turn, factor in enumerate((3, 2) if early else ()):
            runs = self._phase(runs, factor * self.eps, widths[turn * early : (turn + 1) * early])
        runs = self._phase(runs, self.eps, widths[2 * early :])
        results[runs.number] += runs.unit * runs.best
        return results

    def _phase(self, runs: Runs, eps: float, widths: list[float]) -> Runs:
        norm, style, steps = self.probe.norm, self.style, len(widths)
        runs.move = runs.last = runs.best = norm.project(runs.best, runs.below, runs.above, eps)
        runs.value = runs.best_value = torch.full_like(runs.value, -math.inf)
        runs.size, runs.rises = torch.full_like(runs.value, style.first_size * eps), torch.zeros_like(runs.value)
        runs.mark = torch.full_like(runs.value, _first_sparsity(runs.x.shape[1])) if style.sparse else runs.value
        checks = _checkpoints(steps, style)
        for step in range(steps):
            if not len(runs.x):
                break
            z = torch.addcmul(runs.x, runs.unit, runs.move)
            value, slope, scores = self.guide.climb(z, runs.aim, self.draws, widths[step])
            value, slope = value[:, None], slope.mul_(runs.unit)
            if self.probe.target.random and step:
                slope = slope.add_(runs.best_slope, alpha=_MEMORY)
            # A noisy value says little, so against a random defense the latest input counts as the best.
            better = (value > runs.best_value) | self.probe.target.random
            runs.rises, runs.value = runs.rises + (value > runs.value), value
            runs.best_value = value.where(better, runs.best_value)
            runs.best, runs.best_slope = runs.move.where(better, runs.best), slope.where(better, runs.best_slope)
            if eps == self.eps:
                going = self._record(runs, z, scores, ask=step % ASK_EVERY == ASK_EVERY - 1 or step == steps - 1)
                if going is not None:
                    runs, slope = runs[going], slope[going]
            if step in checks:
                back = style.adapt(runs, checks[step], eps, self.probe.target.random)
                runs.move, slope = runs.best.where(back, runs.move), runs.best_slope.where(back, slope)
            if step < steps - 1 and len(runs.x):
                runs.move, runs.last = advance(runs, slope, eps, norm, first=not step), runs.move
        return runs

    def _record(self, runs: Runs, z: Tensor, scores: Tensor, *, ask: bool) -> Tensor | None:
        """Note the leads at `z`, and ask the defense about likely errors. The runs that go on, if some end."""
        leads = leads_of(scores, runs.aim.y)
        self.peaks.scatter_reduce_(0, runs.point[:, None].expand_as(leads), leads, "amax")
        lead = leads.amax(1)
        if not self.stops:
            return None
        hopeful = (lead > 0) & (self.guide.origin == "defense")
        rows = (hopeful | (ask and not self.guide.exact)).nonzero()[:, 0]
        if not len(rows):
            return None
        asked = self.probe[runs.point[rows]]
        z = asked.within(z[rows], self.eps)
        hits = asked.wrong(z).nonzero()[:, 0]
        if not len(hits):
            return None
        # Of several errors of one point, the deepest is the least likely to round the other way elsewhere.
        hits = hits[lead[rows[hits]].argsort(descending=True, stable=True)]
        hits = hits[runs.point[rows[hits]].argsort(stable=True)]
        hits = hits[first_of_each(runs.point[rows[hits]])]
        self.best[runs.point[rows[hits]]], self.broken[runs.point[rows[hits]]] = z[hits], True
        return (~self.broken[runs.point]).nonzero()[:, 0]


def fading(softness: float, steps: int) -> list[float]:
    """The softness at each step: falling evenly, and 0 for the last fifth."""
    return [softness * max(0.0, 1 - step / (0.8 * steps)) for step in range(steps)]


def advance(runs: Runs, slope: Tensor, eps: float, norm: Norm, *, first: bool) -> Tensor:
    """The next moves: a step in the norm's own direction, projected, and given momentum unless it is sparse."""
    style = _STYLES[norm]
    stepped = torch.addcmul(runs.move, runs.size, style.direction(runs, slope))
    stepped = norm.project(stepped, runs.below, runs.above, eps)
    if first or style.sparse:
        return stepped
    return norm.project(stepped.lerp_(2 * runs.move - runs.last, _MOMENTUM), runs.below, runs.above, eps)


def normalised(slope: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """`slope`, scaled so that its part that the box does not block has length 1."""
    slope = slope / slope.abs().amax(1, keepdim=True).clamp(min=1e-38)
    return slope / sepbench.length(slope.clamp(below.sign(), above.sign()), 2)[:, None].clamp(min=1e-3)


def sparse_sign(slope: Tensor, below: Tensor, above: Tensor, count: Tensor) -> Tensor:
    """Of ℓ1 length 1: the signs of the `count` (m, 1) steepest features that have room in that direction."""
    slope = slope / slope.abs().amax(1, keepdim=True).clamp(min=1e-38)
    size = slope.clamp_(below.sign(), above.sign()).abs()
    ranks = count.ceil().long().clamp(1, size.shape[1]) - 1
    least = size.topk(int(ranks.max()) + 1).values.gather(1, ranks)
    signs = slope.sign_().mul_(size >= least)
    return signs / signs.abs().sum(1, keepdim=True).clamp(min=1)


def _first_sparsity(dimension: int) -> float:
    return max(1.0, min(0.05 * dimension, 200.0))


def _checkpoints(steps: int, style: "_Style") -> dict[int, int]:
    """The steps at which sizes adapt, each with the number of steps since the last."""
    checks, at, share = {}, 0, style.first_check
    while at < steps:
        gap = max(2, round(share * steps))
        at += gap
        checks[at], share = gap, max(share - 0.03, style.last_check)
    return checks


def _adapt_size(runs: Runs, steps: int, eps: float, noisy: bool) -> Tensor:
    """Halve the step, and go back to the best input, where the loss rose too seldom or found no new height."""
    stalled = (runs.rises <= _RISING * steps) | (runs.best_value <= runs.mark) | noisy
    runs.size, runs.rises = runs.size.where(~stalled, runs.size / 2), torch.zeros_like(runs.rises)
    runs.mark = runs.best_value.masked_fill(stalled, -math.inf)
    return stalled


def _adapt_sparsity(runs: Runs, steps: int, eps: float, noisy: bool) -> Tensor:
    """Move two thirds as many features as the best input does. While that number falls, steps stay long."""
    count = (runs.best != 0).sum(1, keepdim=True) / 1.5
    falling = count < 0.95 * runs.mark
    runs.size, runs.mark = (runs.size / 1.5).clamp(min=eps / 10).masked_fill(falling, eps), count
    return falling


@dataclass(frozen=True)
class _Style:
    """How APGD steps in one norm. `first_size` is in units of ε, and the gaps between checks are shares of a run."""

    direction: Callable[[Runs, Tensor], Tensor]
    adapt: Callable[[Runs, int, float, bool], Tensor] = _adapt_size
    sparse: bool = False
    first_size: float = 2
    first_check: float = 0.22
    last_check: float = 0.06


_STYLES = {
    L1: _Style(
        lambda runs, slope: sparse_sign(slope, runs.below, runs.above, runs.mark),
        _adapt_sparsity,
        sparse=True,
        first_size=1,
        first_check=0.04,
        last_check=0.04,
    ),
    L2: _Style(lambda runs, slope: normalised(slope, runs.below - runs.move, runs.above - runs.move)),
    LINF: _Style(lambda runs, slope: slope.sign()),
}
