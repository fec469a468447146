"""A certificate that the smoothed classifier inherits from its base model, in any norm. This project's own.

If f answers y at x + z + δ for every allowed step δ, for more than half of all noise z, then y has a majority at each
x + δ. Single samples are checked in opposite pairs, and the betting test decides whether more than half pass.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian import betting
from sepbench_defenses.baselines.gaussian.noise import BATCH, Bank
from sepbench_defenses.constancy import Constancy, constancy_of
from sepbench_verifiers.problems.regions import Regions

WORK = 1.3e7
"""For one point at one ε, in the verifiers' unit."""
L1_FACTOR = 3
"""More work pays in ℓ1, whose ball is a tiny part of the ℓ2 ball that Cohen's radius must cover."""
LEAST_PAIRS, MOST_PAIRS = 32, 4096
FIRST_LOOK = 6
HOPE = 0.5


class _Contradicted(Exception):
    """The base model is not the one that the proof is about."""


@dataclass(frozen=True)
class Inheritance:
    """A point may take `pairs` pairs of the `base` model's `proof` at each ε. Of all noise, ½ + `flaws` must pass."""

    base: sepbench.Model
    proof: Constancy
    pairs: int
    flaws: float

    @classmethod
    def of(
        cls, base: sepbench.Model, x: Tensor, norm: float, box: sepbench.Box | None, flaws: float
    ) -> "Inheritance | None":
        """None unless the base model has a proof that is cheap enough. `x` are sample inputs."""
        proof = constancy_of(base, x, box, WORK / 2 / LEAST_PAIRS)
        work = WORK * (L1_FACTOR if norm == 1 else 1)
        return cls(base, proof, min(int(work / 2 / proof.work), MOST_PAIRS), flaws) if proof else None

    def extend(
        self,
        radius: Tensor,
        noise: Bank,
        x: Tensor,
        y: Tensor,
        threat: sepbench.Threat,
        box: sepbench.Box | None,
        alpha: float,
    ) -> Tensor:
        """`radius`, raised to each ε that can be shown. `noise` must not be lifted.

        A point's claims rest on the same samples, and a false one implies one at the least false ε, so one `alpha`
        covers all. Nothing is raised if the user's own model contradicts the proof at a random point of any region.
        """
        raised, failed = radius.clone(), torch.zeros_like(y, dtype=torch.bool)
        try:
            for eps in filter(None, threat.eps):
                rows = (~failed & (raised < eps)).nonzero()[:, 0]
                regions = sepbench.Moves(x[rows], threat.norm, box).regions(eps)
                # Where the proof fails both without noise and at the first sample, it seldom holds for most noise.
                first = next(noise.blocks(0, 1))
                shown = self._passes(regions, y[rows], torch.cat([0 * first, first])).any(1)
                shown[shown.clone()] = self._mostly_passes(regions[shown], y[rows[shown]], noise, alpha)
                raised[rows[shown]], failed[rows[~shown]] = eps, True
        except _Contradicted:
            return radius
        return raised

    def _mostly_passes(self, regions: Regions, y: Tensor, noise: Bank, alpha: float) -> Tensor:
        """D is 1 where both samples of a pair pass, 0 where one does and −1 where neither does, less the `flaws`."""
        shown, rows = torch.zeros_like(regions.eps).bool(), torch.arange(len(regions), device=regions.x.device)
        values = (regions.x.new_tensor([1, 0, -1]) - 2 * self.flaws) / (1 + 2 * self.flaws)
        counts, done = regions.x.new_zeros(len(regions), 3), 0
        while len(rows) and done < self.pairs:
            stop = min(self.pairs, done + max(FIRST_LOOK, done // 3))
            z, done = torch.cat(list(noise.blocks(done, stop))), stop
            passed = self._passes(regions[rows], y[rows], torch.cat([z, -z])).view(len(rows), 2, -1)
            counts += torch.nn.functional.one_hot(2 - passed.sum(1), 3).sum(1)
            shown[rows] = betting.is_positive(counts, values, alpha)
            hopeful = betting.is_worth_going_on(counts, values, alpha, self.pairs / done, HOPE)
            going = ~shown[rows] & (hopeful | (counts[:, 2] == 0))
            rows, counts = rows[going], counts[going]
        return shown

    def _passes(self, regions: Regions, y: Tensor, z: Tensor) -> Tensor:
        """(n, samples): whether the base model is proven right on each region, moved by each row of `z`."""
        passed, generator = [], sepbench.generator_for("inherit", len(y), len(z))
        for part in torch.arange(len(y) * len(z), device=z.device).split(max(1, BATCH // z.shape[1])):
            own, labels = regions[part // len(z)], y[part // len(z)]
            moved = replace(own, x=own.x + z[part % len(z)])
            right = self.base(moved.x) == labels
            passed.append(right.masked_scatter(right, self.proof.holds(moved[right], labels[right])))
            self._check(moved[passed[-1]], labels[passed[-1]], generator)
        return torch.cat(passed).view(len(y), len(z))

    def _check(self, proven: Regions, y: Tensor, generator: torch.Generator) -> None:
        steps = proven.eps[:, None] * proven.norm.sample(len(y), proven.x.shape[1], generator).to(proven.x)
        if not self.base.confirms(proven.x + steps.clamp(proven.low, proven.high), y):
            raise _Contradicted
