"""The smoothed classifier g(x) = argmax_c P[f(x + z) = c], z ~ N(0, σ²I), through Monte Carlo tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian import confidence
from sepbench_defenses.baselines.gaussian.flaws import core_of
from sepbench_defenses.baselines.gaussian.halfspace import HalfSpace
from sepbench_defenses.baselines.gaussian.inheritance import Inheritance
from sepbench_defenses.baselines.gaussian.noise import BLOCK, TAILS, Bank, Voter
from sepbench_defenses.baselines.gaussian.quadrature import Plane, Quadrature
from sepbench_defenses.baselines.gaussian.resolution import may_err, resolve
from sepbench_defenses.baselines.gaussian.search import Search

INHERITED = 0.1
"""The share of α that goes to the certificate inherited from the base model."""
RIVALS = 0.15
"""The share of α that goes to bounding the runner-up, where there are more than two classes."""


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
    shared: Plane | None = None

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
        """The ideal classifier's labels in an exact form, or by a sharp test on up to 2·`n` pairs of other samples."""
        labels = self.exact(x) if self.exact else torch.full((len(x),), sepbench.ABSTAIN, device=x.device)
        unsure = labels == sepbench.ABSTAIN
        labels[unsure] = resolve(self._second_bank, x[unsure], 2 * self.n, self.alpha)
        return labels

    @torch.no_grad()
    def may_err(self, x: Tensor, y: Tensor) -> Tensor:
        """(n,) false where an exact form, or else a few other samples, show a lead of `y` that `resolve` would find."""
        return self.exact(x) != y if self.exact else may_err(self._third_bank, x, y, self.n // 4)

    @torch.no_grad()
    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        """The largest of Cohen's radius and, where they apply, those of quadrature and of the base model."""
        if self.full or not len(x):
            return sepbench.Certificate(self.voted_radius(x, y, threat, [(self.n, self.alpha)]), self.alpha)
        if isinstance(self.exact, HalfSpace):
            return sepbench.Certificate(self.exact.radius(x, y, threat), self.alpha)
        voter, flaws = core_of(self.voter, self.sigma, x, max(threat.reach, TAILS * self.sigma))
        core, stages = replace(self, voter=voter) if flaws else self, confidence.stages(self.n, self.alpha)
        inheritance = None if self.plane else Inheritance.of(voter.base, x, threat.norm, self.box, flaws)
        inherited, rivals = INHERITED if inheritance else 0.0, RIVALS if self.voter.base.classes > 2 else 0.0
        # The early looks hold half of α, and give up these shares.
        early = [(size, alpha * (1 - 2 * (inherited + rivals))) for size, alpha in stages[:-1]]
        radius = core.voted_radius(x, y, threat, [*early, stages[-1]], [rivals * alpha for _, alpha in stages], flaws)
        if self.plane:
            radius = radius.maximum(self.plane.searched.certify(x, y, threat).radius)
        if inheritance:
            noise = Bank(replace(voter, affine=None, tail=None), self.sigma, sepbench.seed_of(self.seed, "inherit"))
            radius = inheritance.extend(radius, noise, x, y, threat, self.box, inherited * self.alpha)
        return sepbench.Certificate(radius, self.alpha)

    @torch.no_grad()
    def voted_radius(
        self,
        x: Tensor,
        y: Tensor,
        threat: sepbench.Threat,
        stages: list[tuple[int, float]],
        rivals: Sequence[float] = (),
        flaws: float = 0.0,
    ) -> Tensor:
        """σ/2·(Φ⁻¹(p) − Φ⁻¹(q)), converted from ℓ2 to the threat's norm.

        p bounds from below the chance that f answers y, and q from above that of the runner-up: by 1 − p or, with a
        chance of error for each stage in `rivals`, by the most votes of another answer. These are no fewer than the
        true runner-up's, so one test covers all classes. Within the radius, y leads by more than 2·`flaws`.

        The bounds of all `stages` hold together, so their chances cover every ε. As y is known beforehand, no samples
        go to guessing the class. A point stops once no ε lies between its radius and what luck could yet make of it.
        """
        unit = self.sigma / sepbench.norm_ratio(threat.norm, 2, self.voter.dimension)
        # Even ε = 0 needs a positive radius, since the answer at the point itself is only a test's.
        goals = np.array([max(eps / unit, 1e-12) for eps in threat.eps])
        goals = goals[goals <= confidence.largest_radius(*stages[-1])]
        h, own = self.voter.head(x), y[:, None] - sepbench.ABSTAIN
        radius, rows, done = np.zeros(len(x)), np.arange(len(x)), 0
        votes = y.new_zeros(len(x), self.voter.base.classes + 1)
        chances = {size: (alpha, rival) for (size, alpha), rival in zip_longest(stages, rivals)}
        n = max(chances)
        last_alpha, last_rival_alpha = chances[n]
        # A look that may only give up needs no share of α.
        for size in sorted({*chances, *(each * 3 // 2 for each in chances if BLOCK <= each < n * 2 // 3)}):
            alpha, rival_alpha = chances.get(size, (0.0, 0.0))
            if not len(rows):
                break
            votes[rows], done = votes[rows] + self._bank.votes(h[rows], done, size), size
            hits = votes[rows].gather(1, own[rows])[:, 0].cpu().numpy()
            least = confidence.lower_radius(hits, size, alpha)
            hope = confidence.lower_radius(n - confidence.fewest(size - hits, size, n), n, last_alpha)
            most, feared = -least, -hope
            if last_rival_alpha:
                second = votes[rows].scatter(1, own[rows], 0).amax(1).cpu().numpy()
                most = np.minimum(most, confidence.upper_radius(second, size, rival_alpha))
                lucky = confidence.fewest(second, size, n)
                feared = np.minimum(feared, confidence.upper_radius(lucky, n, last_rival_alpha))
            least, hope = confidence.radius_between(least, most, flaws), confidence.radius_between(hope, feared, flaws)
            radius[rows] = np.maximum(radius[rows], least)
            rows = rows[((radius[rows, None] < goals) & (goals <= hope[:, None])).any(1)]
        return torch.from_numpy(radius * unit).to(x.device)

    def stand_in(self) -> sepbench.Classifier:
        return self._frozen

    def redraw(self, generator: torch.Generator) -> "Smoothed":
        return replace(self, seed=sepbench.draw_seed(generator))

    def chosen(self) -> Mapping[str, float | int]:
        return self.tuned

    @property
    def plane(self) -> Quadrature | None:
        return self.shared.quadrature if self.shared else None

    @cached_property
    def exact(self) -> HalfSpace | Quadrature | None:
        """The ideal classifier, where it needs no samples."""
        return HalfSpace.of(self.voter, self.sigma, self.box) or self.plane

    @cached_property
    def _bank(self) -> Bank:
        return Bank(self.voter, self.sigma, self.seed)

    @cached_property
    def _second_bank(self) -> Bank:
        return Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "resolve"))

    @cached_property
    def _third_bank(self) -> Bank:
        return Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "glance"))

    @cached_property
    def _frozen(self) -> "Frozen":
        bank = Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "frozen"))
        pairs = bank.pairs(0, Frozen.PAIRS)
        return Frozen(self.voter, torch.cat([pairs, torch.zeros_like(pairs[:1])]))


@dataclass(frozen=True)
class SmoothedWithLogits(Smoothed):
    def logits(self, x: Tensor) -> Tensor:
        return self.voter.mean_scores(x, self._frozen.lifted)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        found = Search(Bank(self.voter, self.sigma, sepbench.seed_of(self.seed, "search")), self.box, threat)(x, y)
        return torch.cat([self.plane.searched.candidates(x, y, threat)[None], found]) if self.plane else found


@dataclass(frozen=True)
class Frozen:
    """Smoothing over a few fixed samples, for attacks: opposite pairs and zero, exact on a binary linear model."""

    PAIRS = 8

    voter: Voter
    lifted: Tensor

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        return self.voter.votes(self.voter.head(x), self.lifted)[:, 1:].argmax(1)
