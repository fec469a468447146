"""Which runs of APGD a point gets. Short runs go to all; longer ones only where the evidence says they may pay.

A rival's *gap* is the lead that it still lacks, as a share of what the attack has gained for it so far. Points with a
small gap get more restarts, and a round that breaks a point earns the others another.
"""

import math
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from sepbench_attacks.apgd.ascent import Ascent
from sepbench_attacks.gradients import MAX_RIVALS, first_steps, unit_of
from sepbench_attacks.guides.guide import Guide
from sepbench_attacks.losses import Aim, Kind, leads_of
from sepbench_attacks.probe import Probe
from sepbench_attacks.random_search import scatter

SOFT = 0.3
_FAR, _NEAR, _CLOSE, _TOUCHING = 2.0, 0.6, 0.25, 0.06
"""Gaps that earn a short run, a long one, restarts, and restarts even after a round that broke nothing."""
_RESTARTS: tuple[tuple[Kind, float], ...] = (("margin", 0.1), ("margin", 0.5), ("targeted-dlr", 0.0), ("ce", 0.2))
_DRAWS = 4


@dataclass(frozen=True)
class Batch:
    """m runs: each one's point, in ascending order, and its rival class."""

    point: Tensor
    rival: Tensor

    @classmethod
    def of(cls, rivals: Tensor, wanted: Tensor) -> "Batch":
        """From (n, k) classes, and (n, k) or (n, 1) which of them to run."""
        point, column = wanted.expand_as(rivals).nonzero().T
        return cls(point, rivals[point, column])


class Campaign:
    """Spends at most `left` queries on each point of a probe, following one guide."""

    def __init__(self, probe: Probe, guide: Guide, eps: float, left: int) -> None:
        self.probe, self.guide, self.eps, self.left = probe, guide, eps, left - 1
        self.ascent = Ascent(probe, guide, eps, _DRAWS if probe.target.random and left > 50 * _DRAWS else 1)
        self.unit, self.clean = unit_of(self.ascent.clean), leads_of(self.ascent.clean, probe.own)
        self.count = min(MAX_RIVALS, self.clean.shape[1] - 1)
        self.rivals = self.clean.topk(self.count).indices
        self._round = 0

    def scout(self, *, thorough: bool) -> None:
        """The short runs, against every rival if `thorough`."""
        self.run("ce", self.everyone(1), 20, SOFT)
        self.run("margin", self.everyone(self.affordable(self.count if thorough else 3, 4)), 4, SOFT, linear=True)
        self.run("margin", self.nearest(4 if thorough else 1, _FAR), 12, SOFT, linear=True)
        if self.guide.gated:
            self.run("rejected", self.everyone(1), 40)

    def adaptive(self, *, thorough: bool) -> None:
        """Unless `thorough`, it ends after the short runs if they broke nothing."""
        self.scout(thorough=thorough)
        if not (thorough or self.ascent.broken.any()):
            return
        self.run("margin", self.nearest(3, _NEAR), 50, 3 * SOFT)
        idle, patience = 0, max(len(_RESTARTS) - 1, self.left // 1000)
        for kind, softness in cycle(_RESTARTS):
            before = int(self.ascent.broken.sum())
            batch = (
                self.nearest(2, _TOUCHING, repeats=4) if idle >= patience / 3 else self.nearest(2, _CLOSE, repeats=2)
            )
            if idle == patience or self.run(kind, batch, 50, softness, random=True) is None:
                break
            idle = 0 if int(self.ascent.broken.sum()) > before else idle + 1
        if self.ascent.style.sparse:  # Sparse steps are slow to settle on the last few features.
            self.run("margin", self.nearest(1, _TOUCHING), 150, SOFT / 3)

    def published(self, kind: Kind) -> None:
        """Runs of 100 steps with the exact gradient, as in the paper: one for each rival, or restarts."""
        count = self.affordable(self.count if kind == "targeted-dlr" else 1, 100)
        for _ in range(max(1, self.left // (count * self.ascent.cost(100)))):
            self.run(kind, self.everyone(count), 100, random=True)

    def past_detector(self) -> None:
        """Make each rival win by as much as it can. Where that is rejected, trade the lead against the detector."""
        batch = self.everyone(self.affordable(self.count, 60))
        z = self.run("confident", batch, 25, SOFT, linear=True)
        for count, steps in ((3, 100), (1, 200)):
            if z is None or self.left < 2 * self.count:
                return
            alive = ~self.ascent.broken[batch.point]
            batch, z = Batch(batch.point[alive], batch.rival[alive]), z[alive]
            if not len(z):
                return
            self.left -= int(batch.point.bincount().max())
            leads = leads_of(self.guide.scores(z), self.probe.own[batch.point]).gather(1, batch.rival[:, None])[:, 0]
            clean = self.clean[batch.point, batch.rival]
            best = _highest(batch.point, leads, count) & (leads > _CLOSE * clean)
            batch = Batch(batch.point[best], batch.rival[best])
            z = self.run("joint", batch, steps, SOFT / 3, start=z[best] - self.probe.x[batch.point])

    def deepest(self) -> Tensor:
        """(k, n, d) for the likeliest rivals, the inputs of highest expected loss, whatever the defense answers."""
        count = self.affordable(min(4, self.count), 40)
        rivals, first = first_steps(self.probe, self.guide, self.eps, count)
        self.left -= 1
        batch = Batch.of(rivals.T, torch.ones_like(self.probe.y, dtype=torch.bool)[:, None])
        x, first = self.probe.x[batch.point], first.transpose(0, 1).flatten(0, 1)
        z = self.run("margin", batch, 20 if self.probe.target.random else 30, SOFT, start=first - x)
        z = first if z is None else z
        found: list[Tensor | None] = [z, first[::count]]
        if self.probe.target.random:
            # The error rate rises only on draws near the boundary, so its gradient needs more of them.
            self.ascent.draws *= 2
            two = _turns(batch.point) < 2
            found.append(self.run("likely", Batch(batch.point[two], batch.rival[two]), 50, start=(z - x)[two]))
        parts = [each.view(len(self.probe), -1, self.probe.dimension) for each in found if each is not None]
        return torch.cat(parts, 1).transpose(0, 1)

    def everyone(self, count: int) -> Batch:
        """Each unbroken point with its `count` rivals of the highest clean scores."""
        return Batch.of(self.rivals[:, :count], ~self.ascent.broken[:, None])

    def nearest(self, count: int, gap: float, repeats: int = 1) -> Batch:
        """Each unbroken point with those of its `count` best rivals whose gap is below `gap`."""
        peaks = self.ascent.peaks
        gaps, rivals = (-peaks / (peaks - self.clean)).nan_to_num(math.inf).topk(min(count, self.count), largest=False)
        wanted = (gaps < gap) & ~self.ascent.broken[:, None]
        # Where the attack has gained nothing, the gap says nothing either.
        wanted[:, 0] |= gaps[:, 0].isinf() & ~self.ascent.broken & (self._round < 5)
        return Batch.of(rivals.repeat(1, repeats), wanted.repeat(1, repeats))

    def affordable(self, runs: int, steps: int) -> int:
        return max(1, min(runs, self.left // self.ascent.cost(steps + 1)))

    def run(
        self,
        kind: Kind,
        batch: Batch,
        steps: int,
        softness: float = 0.0,
        *,
        start: Tensor | None = None,
        linear: bool = False,
        random: bool = False,
    ) -> Tensor | None:
        """The best input of each run, or None if there is no run or no budget for one.

        A run starts at the point, or at the move `start`, or at the best move against its `linear` likeness, or at
        a `random` move that is the same for all points.
        """
        if not len(batch.point):
            return None
        most = int(batch.point.bincount().max())
        steps = min(steps, (self.left // most - linear) // self.ascent.cost(1))
        if steps < 2:
            return None
        self.left -= most * (self.ascent.cost(steps) + linear)
        self._round += 1
        probe = self.probe[batch.point]
        aim = Aim(kind, probe.own, batch.rival, self.unit[batch.point])
        if linear:
            start = probe.steepest(self.guide.climb(probe.x, aim)[1], self.eps)
        elif random:
            generator = probe.generator(repr(self.eps), self._round)
            offsets = scatter(most, probe.dimension, probe.norm, generator).to(probe.x.device)
            start = self.eps * offsets[_turns(batch.point)] * probe.unit
        return self.ascent.run(batch.point, aim, torch.zeros_like(probe.x) if start is None else start, steps, softness)


def _turns(point: Tensor) -> Tensor:
    """For each of the sorted `point`, how many runs of the same point come before it."""
    return torch.arange(len(point), device=point.device) - torch.searchsorted(point.contiguous(), point.contiguous())


def _highest(point: Tensor, value: Tensor, count: int) -> Tensor:
    """Which runs are among the `count` of highest `value` for their point."""
    order = value.argsort(descending=True, stable=True)
    order = order[point[order].argsort(stable=True)]
    return torch.zeros_like(point, dtype=torch.bool).index_put_((order,), _turns(point) < count)
