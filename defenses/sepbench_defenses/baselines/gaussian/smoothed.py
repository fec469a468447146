"""The smoothed classifier g(x) = argmax_c P[f(x + z) = c], z ~ N(0, σ²I), through Monte Carlo tests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian import confidence
from sepbench_defenses.baselines.gaussian.inheritance import Inheritance
from sepbench_defenses.baselines.gaussian.noise import Bank, Voter
from sepbench_defenses.baselines.gaussian.resolution import resolve
from sepbench_defenses.baselines.gaussian.search import ascend

GIVE_UP = 0.01
"""The chance, at each stage, of dropping a radius that the remaining samples could have certified."""
INHERITED = 0.1
"""The share of α that goes to the certificate inherited from the base model."""


@dataclass(frozen=True)
class Smoothed:
    """PREDICT and CERTIFY on up to `n` samples. Each answer and each radius is wrong with chance at most `alpha`."""

    voter: Voter
    box: sepbench.Box | None
    sigma: float
    n: int
    alpha: float
    full: bool
    seed: int
    tuned: Mapping[str, float | int]

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """The leading class as soon as a stage separates it from the second, or `ABSTAIN` if none does."""
        h = self.voter.head(x)
        labels = torch.full((len(x),), sepbench.ABSTAIN, device=x.device)
        rows = torch.arange(len(x), device=x.device)
        counts, done = rows.new_zeros(len(x), self.voter.base.classes + 1), 0
        for size, alpha in confidence.stages(self.n, self.alpha):
            if not len(rows):
                break
            counts, done = counts + self._bank.votes(h[rows], done, size), size
            top, classes = counts.topk(2)
            first, second = top.cpu().numpy().T
            decided = torch.from_numpy(confidence.is_decided(first, second, alpha)).to(x.device)
            labels[rows[decided]] = classes[decided, 0] + sepbench.ABSTAIN
            rows, counts = rows[~decided], counts[~decided]
        return labels

    @torch.no_grad()
    def resolve(self, x: Tensor) -> Tensor:
        """The ideal classifier's labels by a sharper test, on up to 2·`n` opposite pairs of other samples."""
        return resolve(self._second_bank, x, 2 * self.n, self.alpha)

    @torch.no_grad()
    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        """The larger of Cohen's radius and, for a small network, the one inherited from the base model."""
        stages = [(self.n, self.alpha)] if self.full else confidence.stages(self.n, self.alpha)
        inheritance = Inheritance.of(self.voter.base, x) if len(x) and not self.full else None
        if inheritance is None:
            return sepbench.Certificate(self.voted_radius(x, y, threat, stages), self.alpha)
        # The early looks hold half of α, and give up the share.
        stages[:-1] = [(size, alpha * (1 - 2 * INHERITED)) for size, alpha in stages[:-1]]
        noise = Bank(replace(self.voter, affine=None, tail=None), self.sigma, sepbench.seed_of(self.seed, "inherit"))
        radius = self.voted_radius(x, y, threat, stages)
        return sepbench.Certificate(
            inheritance.extend(radius, noise, x, y, threat, self.box, INHERITED * self.alpha), self.alpha
        )

    @torch.no_grad()
    def voted_radius(self, x: Tensor, y: Tensor, threat: sepbench.Threat, stages: list[tuple[int, float]]) -> Tensor:
        """σ·Φ⁻¹(p), for a lower bound p on the chance that f answers y, converted from ℓ2 to the threat's norm.

        The bounds of all `stages` hold together, so their chances cover every ε. As y is known beforehand, no samples
        go to guessing the class. A point stops once no ε lies between its lower and upper bound.
        """
        unit = self.sigma / sepbench.norm_ratio(threat.norm, 2, self.voter.dimension)
        # Even ε = 0 needs a positive radius, since the answer at the point itself is only a test's.
        goals = np.array([max(eps / unit, 1e-12) for eps in threat.eps])
        goals = goals[goals <= confidence.largest_radius(*stages[-1])]
        h = self.voter.head(x)
        radius, hits, rows, done = np.zeros(len(x)), np.zeros(len(x), dtype=np.int64), np.arange(len(x)), 0
        for size, alpha in stages:
            if not len(rows):
                break
            votes = self._bank.votes(h[rows], done, size).gather(1, y[rows, None] - sepbench.ABSTAIN)
            hits[rows], done = hits[rows] + votes[:, 0].cpu().numpy(), size
            radius[rows] = np.maximum(radius[rows], confidence.lower_radius(hits[rows], size, alpha))
            hope = confidence.upper_radius(hits[rows], size, GIVE_UP)
            rows = rows[((radius[rows, None] < goals) & (goals <= hope[:, None])).any(1)]
        return torch.from_numpy(radius * unit).to(x.device)

    def stand_in(self) -> sepbench.Classifier:
        return self._frozen

    def redraw(self, generator: torch.Generator) -> "Smoothed":
        return replace(self, seed=sepbench.draw_seed(generator))

    def chosen(self) -> Mapping[str, float | int]:
        return self.tuned

    @cached_property
    def _bank(self) -> Bank:
        return Bank(self.voter, self.sigma, self.seed)

    @cached_property
    def _second_bank(self) -> Bank:
        return Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "resolve"))

    @cached_property
    def _frozen(self) -> "Frozen":
        bank = Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "frozen"))
        half = torch.cat(list(bank.blocks(0, Frozen.PAIRS)))
        return Frozen(self.voter, torch.cat([half, -half, torch.zeros_like(half[:1])]))


@dataclass(frozen=True)
class SmoothedWithLogits(Smoothed):
    def logits(self, x: Tensor) -> Tensor:
        return self.voter.mean_scores(x, self._frozen.lifted)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return ascend(Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "search")), self.box, x, y, threat)


@dataclass(frozen=True)
class Frozen:
    """Smoothing over a few fixed samples, for attacks: opposite pairs and zero, exact on a binary linear model."""

    PAIRS = 8

    voter: Voter
    lifted: Tensor

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        return self.voter.votes(self.voter.head(x), self.lifted)[:, 1:].argmax(1)
