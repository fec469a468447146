"""The ledger of a random defense: for each point and ε, the input at which it errs most often.

A lucky draw is no witness. The adversary chooses on draws of its own, and the row reports fresh ones.
"""

import math

import torch
from torch import Tensor

from sepbench.contracts.moves import Moves
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split
from sepbench.scoring.candidates import stretched
from sepbench.scoring.certificates import Proofs
from sepbench.scoring.judge import Judge
from sepbench.scoring.ledger import Finder

MOST_DRAWS, LEAST_DRAWS = 512, 32
_WORK = 2e11
"""Operations that the draws at one input for each point may cost."""


def draws_for(points: int, setting: Setting) -> int:
    """How many fresh answers go into each mean error. The adversary gets a quarter as many for each candidate."""
    return int(max(LEAST_DRAWS, min(MOST_DRAWS, _WORK / (points * setting.base.cost), 2**17 / points)))


def count_errors(judge: Judge, points: Split, inputs: Tensor, draws: int, seed: int) -> Tensor:
    """(n,) wrong answers at `inputs` (n, d) in `draws` passes. A detector may reject any input but the clean one."""
    counts, clean = torch.zeros_like(points.y), (inputs == points.x).all(1)
    with global_seed(seed):
        for _ in range(draws):
            labels = judge.labels(inputs)
            counts += (labels != points.y).where(clean, judge.breaks(labels, points.y))
    return counts


class Chances:
    """Every candidate is tried on the same draws, in a batch of the same shape, so that luck cancels out."""

    def __init__(self, judge: Judge, points: Split, setting: Setting, first: int, draws: int, seed: int) -> None:
        self.judge, self.points, self.threat, self.box = judge, points, setting.threat, setting.box
        self._first, self._draws, self._seed = first, draws, seed
        self.moves = Moves.of(points, self.threat, self.box)
        self.grid = torch.tensor(self.threat.eps, dtype=torch.float64, device=points.x.device)
        self.flags: set[str] = set()
        self.correct = torch.ones_like(points.y, dtype=torch.bool)
        """Even a point that is mostly misclassified can be made worse."""
        self.proofs = Proofs(self.moves, self.correct, self.threat)
        self.upper = self.nearest = self.grid.new_full(points.y.shape, math.inf)
        self._choice = points.x.repeat(len(self.grid), 1, 1)
        self._errors = self._trial(points.x).repeat(len(self.grid), 1)
        self._finder = torch.full_like(self._errors, -1)

    def undecided(self, level: int) -> Tensor:
        return self._errors[level] < self._draws // 4

    def submit(self, source: Finder, rows: Tensor, candidates: Tensor, tally: Tensor, *, minimal: bool) -> None:
        """An attack may have stopped at a lucky draw, so its direction is followed to each ε, `minimal` or not."""
        moves = self.moves[rows]
        for variant in (*stretched(moves, candidates, self.threat.eps), candidates):
            gap = moves.distance(variant)
            open_ = (gap > 0) & (gap <= self.grid[:, None]) & (self._errors[:, rows] < self._draws // 4)
            if not open_.any():
                continue
            errors = self._trial(self.points.x.index_copy(0, rows, variant))[rows]
            # On a tie with the clean point, prefer the candidate: its true error rate is likelier to be higher.
            wins = (errors > self._errors[:, rows]) | ((errors == self._errors[:, rows]) & (self._finder[:, rows] < 0))
            level, place = (open_ & wins).nonzero().T
            self._choice[level, rows[place]], self._errors[level, rows[place]] = variant[place], errors[place]
            self._finder[level, rows[place]] = source.number
            mostly = 8 * errors > self._draws
            tally[rows[mostly]] = tally[rows[mostly]].minimum(gap[mostly])

    def close(self) -> dict[str, Tensor]:
        """The chunk's arrays. `upper` is the nearest input that is misclassified in most draws."""
        points, seed = self.points, seed_of("fresh", self._seed, self._first)
        inputs = torch.cat([points.x[None], self._choice])
        errors = torch.stack([count_errors(self.judge, points, each, self._draws, seed) for each in inputs])
        gaps = self.moves.distance(inputs)
        level, rows = (self._finder >= 0).nonzero().T
        return {
            "clean": torch.stack([self.judge.labels(points.x) for _ in range(LEAST_DRAWS)]).mode(0).values,
            "errors": errors.T,
            "upper": gaps.where(2 * errors > self._draws, math.inf).amin(0),
            "witness": self._choice[level, rows],
            "witness_point": rows + self._first,
            "witness_level": level,
            "witness_step": self._finder[level, rows],
        }

    def _trial(self, inputs: Tensor) -> Tensor:
        return count_errors(self.judge, self.points, inputs, self._draws // 4, seed_of("trial", self._seed))
