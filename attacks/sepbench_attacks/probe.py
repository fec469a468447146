"""One call of an attack: its points, its share of queries and its random bits.

Every built-in attack gives each point the same random numbers and plans its queries per point, so that a
point's result does not depend on the other points of its batch.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import sepbench
from sepbench import Moves, Setting, Target
from sepbench_verifiers.problems.norms import Norm

BLOCK = 2**22
"""How many numbers a tensor of candidates may hold."""


@dataclass(frozen=True)
class Probe:
    """The points of `moves` with labels `y` (n,), each of which may cost `budget` queries of `target`."""

    target: Target
    setting: Setting
    moves: Moves
    y: Tensor
    budget: int
    seed: int

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> "Probe":
        return replace(self, moves=self.moves[rows], y=self.y[rows])

    @property
    def x(self) -> Tensor:
        return self.moves.x

    @property
    def norm(self) -> Norm:
        return self.moves.norm

    @property
    def unit(self) -> Tensor:
        """(n, d) or (n, 1): how far ε = 1 moves each feature. In these units the ball is the norm's own."""
        return torch.ones_like(self.x[:, :1]) if self.moves.unit is None else self.moves.unit.float()

    @property
    def own(self) -> Tensor:
        """(n,) the column of a guide's scores that the attack must beat. See `guides.guide.aimed`."""
        return self.y if self.moves.rules.target is None else torch.zeros_like(self.y)

    @property
    def rivals(self) -> int:
        """How many other columns those scores have."""
        return self.setting.classes - 1 if self.moves.rules.target is None else 1

    @property
    def dimension(self) -> int:
        return self.x.shape[1]

    def typical_unit(self) -> Tensor:
        """(d,) or (1,) float64: one positive unit for each feature, by which to compare points with each other."""
        unit = self.setting.moves(self.target.points.x[:256]).unit
        return self.x.new_ones(1, dtype=torch.float64) if unit is None else unit.quantile(0.9, 0)

    def radii(self, largest: float) -> list[float]:
        """The positive values of ε that are scored, ascending, up to the `largest`."""
        return [*(eps for eps in self.setting.threat.eps if 0 < eps < largest), largest]

    def generator(self, *parts: int | str) -> torch.Generator:
        return sepbench.generator_for(self.seed, *parts)

    def normal(self, count: int, *parts: int | str) -> Tensor:
        """(count, d) standard normal numbers that depend on the seed and `parts` alone."""
        return torch.randn(count, self.dimension, generator=self.generator(*parts)).to(self.x.device)

    def valid(self, z: Tensor) -> Tensor:
        """`z` (..., n, d) as inputs that the adversary may make of `x` at some ε, in float32."""
        return z.float() if self.moves.free else self.moves.valid(z)

    def room(self) -> tuple[Tensor, Tensor]:
        """(n, d) each: how far each feature may move down, as a negative number, and up, in its `unit`."""
        low, high = self.moves.limits
        return (low - self.x) / self.unit, (high - self.x) / self.unit

    def steepest(self, w: Tensor, eps: float | Tensor) -> Tensor:
        """The allowed move of `eps` that gains most along `w` (..., n, d), were all features real."""
        return self.moves.steepest(w, eps)

    def length(self, move: Tensor) -> Tensor:
        return self.moves.length(move)

    def in_range(self, z: Tensor) -> Tensor:
        """Inputs `z` (..., d) that belong to no point, as float32 and with each feature in its range."""
        box = self.setting.box
        return z.float() if box is None else box.clip(z.float())

    def within(self, z: Tensor, eps: float | Tensor) -> Tensor:
        """`z` (..., n, d) made valid and pulled within `eps`, as the harness measures it."""
        return self.moves.shrink(z, eps)

    def wrong(self, z: Tensor) -> Tensor:
        """Whether each of the valid inputs `z` (..., n, d) fools the target."""
        return self.target.fooled(z, self.y)

    def distance(self, z: Tensor) -> Tensor:
        """(..., n) float64 distances from `x`; infinite for a row of NaN."""
        return self.moves.distance(z).nan_to_num(math.inf, math.inf)

    def nothing(self) -> Tensor:
        """(n, d) NaN: no candidate for any point."""
        return torch.full_like(self.x, math.nan)

    def nearest(self, z: Tensor, wrong: Tensor | None = None) -> Tensor:
        """(n, d): of the candidates `z` (k, n, d) that are `wrong` (k, n), the nearest; NaN if there is none."""
        distance = self.distance(z)
        least, index = (distance if wrong is None else distance.masked_fill(~wrong, math.inf)).min(0)
        return pick(z, index).masked_fill(least.isinf()[:, None], math.nan)

    def nearer(self, a: Tensor, b: Tensor) -> Tensor:
        """Row by row, the nearer of two (n, d) candidates."""
        return torch.where((self.distance(b) < self.distance(a))[:, None], b, a)

    def first(self, z: Tensor) -> Tensor:
        """(n, d): the first of the valid inputs `z` (k, n, d) that fools the target; NaN if none does."""
        hit, index = self.wrong(z).max(0)
        return pick(z, index).masked_fill(~hit[:, None], math.nan)

    def bisect(self, z: Tensor, steps: int) -> Tensor:
        """Move the errors `z` (..., n, d) toward `x`, at `steps` queries each. They stay errors."""
        right = self.x.expand_as(z)
        for _ in range(steps):
            middle = torch.lerp(right, z, 0.5)
            middle = self.valid(middle) if self.moves.rules.whole else middle
            wrong = self.wrong(middle)[..., None]
            right, z = torch.where(wrong, right, middle), torch.where(wrong, middle, z)
        return z


def pick(z: Tensor, index: Tensor) -> Tensor:
    """Row `index[i]` of `z` (k, n, ...) for each point i."""
    return z[index, torch.arange(len(index), device=index.device)]


def found(z: Tensor) -> Tensor:
    """Which rows of `z` (..., d) hold a candidate."""
    return ~z[..., 0].isnan()


def first_of_each(rows: Tensor) -> Tensor:
    """Where each value of the sorted `rows` first occurs."""
    counts: Tensor = rows.unique_consecutive(return_counts=True)[1]
    return counts.cumsum(0) - counts
