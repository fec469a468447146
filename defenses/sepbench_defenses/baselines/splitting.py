"""Branch and bound over the input: a ball is safe when boxes that cover it are.

A bound that is loose on the whole ball becomes tight on small boxes, so in a few dimensions nearly every point
ends up either proven or with a witness.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.findings import Findings, room_around

MAX_DIMENSION = 6
"""Beyond this, halving each side once already takes too many boxes."""
MAX_BOXES = 400
"""For one point at one ε."""


@dataclass(frozen=True)
class Regions:
    """Row i is the set of `x[i]` + δ with ‖δ‖ ≤ `eps` and `low[i]` ≤ δ ≤ `high[i]`, to be labelled `y[i]`. Float64."""

    x: Tensor
    y: Tensor
    low: Tensor
    high: Tensor
    eps: float
    norm: float

    @classmethod
    def around(cls, x: Tensor, y: Tensor, eps: float, norm: float, box: sepbench.Box | None) -> "Regions":
        return cls(x.double(), y, *room_around(x.double(), eps, box), eps, norm)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> "Regions":
        return replace(self, x=self.x[rows], y=self.y[rows], low=self.low[rows], high=self.high[rows])

    def halves(self) -> tuple["Regions", Tensor]:
        """Each box cut across its longest side, less the halves outside the ball; and each half's parent."""
        sides = self.high - self.low
        cut = torch.zeros_like(sides).scatter_(1, sides.argmax(1, keepdim=True), 0.5).bool()
        middle = (self.low + self.high) / 2
        low = torch.cat([self.low, middle.where(cut, self.low)])
        high = torch.cat([middle.where(cut, self.high), self.high])
        parent = torch.arange(len(self), device=low.device).repeat(2)
        inside = sepbench.length(torch.zeros_like(low).clamp(low, high), self.norm) <= self.eps
        return replace(self[parent], low=low, high=high)[inside], parent[inside]


Bound = Callable[[Regions], tuple[Tensor, Tensor]]
"""Says which regions are proven safe, (n,), and for each the step δ (n, d) at which an error is likeliest."""


def by_radius(radius: Callable[[Tensor, Tensor, float], Tensor]) -> Bound:
    """The bound given by a certificate for balls, `radius(x, y, norm)`: each box lies in a ball around its middle."""

    def bound(regions: Regions) -> tuple[Tensor, Tensor]:
        middle = (regions.low + regions.high) / 2
        size = sepbench.length(regions.high - middle, regions.norm)
        return radius(regions.x + middle, regions.y, regions.norm) > size, middle

    return bound


def split_and_bound(
    bound: Bound,
    classifier: sepbench.Classifier,
    x: Tensor,
    y: Tensor,
    threat: sepbench.Threat,
    box: sepbench.Box | None,
    known: Findings,
) -> Findings:
    """Extend `known` from each ε of the threat to the next, until a witness is found or the boxes run out."""
    radius, candidate = known.radius.clone(), known.candidate.clone()
    limit = MAX_BOXES if x.shape[1] - len(box.fixed if box else ()) <= MAX_DIMENSION else 1
    failed = torch.zeros_like(y, dtype=torch.bool)
    for eps in filter(None, threat.eps):
        failed |= sepbench.distance(x, candidate, threat.norm) <= eps
        owner = (~failed & (radius < eps)).nonzero()[:, 0]
        regions = Regions.around(x[owner], y[owner], eps, threat.norm, box)
        spent = torch.zeros_like(y)
        while len(owner):
            sepbench.checkpoint()
            spent += owner.bincount(minlength=len(y))
            safe, step = bound(regions)
            regions, owner = regions[~safe], owner[~safe]
            probes = sepbench.shrink(x[owner], regions.x + step[~safe], eps, threat.norm, box)
            for row in _first_of_each(owner, classifier(probes) != regions.y):
                candidate[owner[row]], failed[owner[row]] = probes[row], True
            pending = owner.bincount(minlength=len(y))
            failed |= (pending > 0) & (spent + 2 * pending > limit)
            regions, parent = regions[~failed[owner]].halves()
            owner = owner[~failed[owner]][parent]
        radius = torch.where(failed, radius, radius.clamp(min=eps))
    return Findings(radius, candidate)


def _first_of_each(owner: Tensor, among: Tensor) -> list[int]:
    """One row of `among` for each owner, the same on every device."""
    rows = among.nonzero()[:, 0].flip(0)
    return list(dict(zip(owner[rows].tolist(), rows.tolist(), strict=True)).values())
