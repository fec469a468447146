"""The smoothed classifier in one or two dimensions, without samples. This project's own.

The plane is cut into squares, on most of which the base model's answer is proven. The normal law of a square is a
product of two differences of Φ, so the squares of a class bound its chance from below, and all the rest is in doubt.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.splitting import by_radius, sharpen
from sepbench_defenses.bracket import Bracket, Searched
from sepbench_defenses.constancy import Bounded, constancy_of
from sepbench_verifiers.problems.regions import Regions

MAX_DIMENSION = 2
WORK = 1e9
"""For all the squares, in the verifiers' unit."""
LEAST_SQUARES, MOST_SQUARES = 2**12, 2**14
FIRST_DEPTH, LAST_DEPTH = 3, 12
TAILS = 5.0
"""The squares reach this many σ beyond the data and ε."""
ROUNDING = 1e-10
"""More than float64 loses in a sum over the squares."""
BLOCK = 2**18


@dataclass(frozen=True)
class Quadrature:
    """Square i has the answer `labels[i]`, and lies between the `lines[axis]` `first[i, axis]` and `last[i, axis]`."""

    lines: Tensor
    first: Tensor
    last: Tensor
    labels: Tensor
    classes: int
    sigma: float
    box: sepbench.Box | None

    @classmethod
    def of(cls, setting: sepbench.Setting, sigma: float) -> "Quadrature | None":
        """None unless the base model is a small network with few inputs, all of which get noise."""
        base, data, d = setting.base, setting.train.x, setting.dimension
        if d > MAX_DIMENSION or not len(data) or (setting.box and setting.box.fixed) or base.adapted.original:
            return None
        proof = constancy_of(base, data, setting.box, WORK / LEAST_SQUARES)
        if not isinstance(proof, Bounded):
            return None
        proof, left = proof.blurred(0.0), min(MOST_SQUARES, WORK / proof.work)
        spare, size = setting.threat.reach + TAILS * sigma, 2**LAST_DEPTH
        low, high = data.amin(0).double() - spare, data.amax(0).double() + spare
        lines = low[:, None].lerp(high[:, None], torch.linspace(0, 1, size + 1).to(low))
        corners = torch.tensor(list(itertools.product((0, 1), repeat=d)), device=data.device)
        first, found = 0 * corners[:1], []
        for depth in range(1, LAST_DEPTH + 1):
            size //= 2
            first = (first[:, None] + size * corners).flatten(0, 1)
            if depth < FIRST_DEPTH:
                continue
            if not 0 < len(first) <= left:
                break
            squares, left = Regions.boxes(lines.T.gather(0, first), lines.T.gather(0, first + size)), left - len(first)
            labels = base(squares.x)
            held = proof.holds(squares, labels.clamp(min=0)) & (labels >= 0)
            found.append((first[held], first[held] + size, labels[held]))
            first = first[~held]
        first, last, labels = map(torch.cat, zip(*found, strict=True))
        used, ends = torch.stack([first, last]).unique(return_inverse=True)
        return cls(lines[:, used], ends[0], ends[1], labels, base.classes, sigma, setting.box)

    def __call__(self, x: Tensor) -> Tensor:
        """The ideal classifier's labels, or `ABSTAIN` where the doubt is greater than the lead."""
        least, doubt = self.chances(x)
        top, labels = least.topk(2)
        return labels[:, 0].where(top[:, 0] > top[:, 1] + doubt, sepbench.ABSTAIN)

    def chances(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(n, classes) lower bounds on the chance of each answer at x + z, and (n,) how much more any one may have."""
        least = self.lines.new_zeros(len(x), self.classes)
        rows = max(1, BLOCK // max(1, len(self.labels)))
        for part, out in zip(x.split(rows), least.split(rows), strict=True):
            below = torch.special.ndtr((self.lines[..., None] - part.T[:, None]) / self.sigma)
            mass = below.new_ones(())
            for axis, share in enumerate(below):
                mass = mass * (share.index_select(0, self.last[:, axis]) - share.index_select(0, self.first[:, axis]))
            out.copy_(least.new_zeros(self.classes, len(part)).index_add_(0, self.labels, mass).T)
        least = (least - ROUNDING).clamp(min=0)
        return least, 1 - least.sum(1)

    def radius(self, x: Tensor, y: Tensor, norm: float) -> Tensor:
        """Cohen's radius, σ/2·(Φ⁻¹(p) − Φ⁻¹(q)) for the chances p of y and q of the runner-up, in ℓ`norm`."""
        least, doubt = self.chances(x)
        own, rival = least.gather(1, y[:, None])[:, 0], least.scatter(1, y[:, None], 0).amax(1) + doubt
        radius: Tensor = self.sigma / 2 * (torch.special.ndtri(own) - torch.special.ndtri(rival))
        return radius.nan_to_num(0, 0, 0).clamp(min=0) / sepbench.norm_ratio(norm, 2, x.shape[1])

    @cached_property
    def searched(self) -> Searched:
        return Searched(self._search, self.box)

    def _search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        known = Bracket(self.radius(moves.x, y, threat.norm), Bracket.empty(moves.x).candidate)
        return sharpen(known, partial(by_radius, self.radius), self, moves.x, y, threat, moves.box)


@dataclass(frozen=True)
class Plane:
    """Holds one quadrature for all the draws of a defense, and makes it when it is first needed."""

    setting: sepbench.Setting
    sigma: float

    @cached_property
    def quadrature(self) -> Quadrature | None:
        return Quadrature.of(self.setting, self.sigma)
