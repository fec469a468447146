"""Problems about outputs that are linear in the move, so that each row of a clause is a half-space.

The distance to one half-space has a closed form. For several at once, or among whole numbers, a search decides.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.methods.margins import first_least
from sepbench_verifiers.methods.separable import Rows, Space
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.problems import Outcome, Problems, Proved, Refuted, Unknown
from sepbench_verifiers.problems.regions import Regions


@dataclass(frozen=True)
class Halfspaces:
    """After a move δ, the rows of clause i have the excess `gap[i]` + `normal[i]`·δ, give or take `error[i]`."""

    owner: Tensor
    normal: Tensor
    gap: Tensor
    error: Tensor

    @classmethod
    def of(cls, problems: Problems, weight: Floats, outputs: Floats, error: Floats) -> "Halfspaces":
        """For `outputs` (n, m) at the centres that change by `weight`·δ, give or take `error` (n, m)."""
        conditions, tensor = problems.conditions, problems.regions.x.new_tensor
        rows, owner = conditions.matrix(len(weight)), conditions.owner
        allowance = (rows.abs() @ tensor(error)[owner, :, None])[..., 0]
        return cls(owner, rows @ tensor(weight), conditions.excess(tensor(outputs)[owner]), allowance)

    def __getitem__(self, clauses: Tensor) -> "Halfspaces":
        return Halfspaces(self.owner[clauses], self.normal[clauses], self.gap[clauses], self.error[clauses])

    def nearest(self, regions: Regions) -> tuple[Tensor, Tensor, Tensor]:
        """For problems that each have a clause: a radius without a counterexample, a move of that length toward the
        half-space that ends it, and a move just into that. It is exact for clauses of one row over the reals.
        """
        count, width = self.gap.shape
        normal, gap, error = -self.normal.flatten(0, 1), self.gap.flatten(), self.error.flatten()
        short, distance = regions[self.owner.repeat_interleave(width)].step_into(normal, gap - error)
        farthest = distance.nan_to_num(0, math.inf).view(count, width).max(1)
        clause = first_least(farthest.values, self.owner, len(regions))
        row = clause * width + farthest.indices[clause]
        past, _ = regions.step_into(normal[row], (gap + error)[row])
        return (farthest.values[clause] * (1 - 1e-12)).minimum(regions.eps), short[row], past

    def decide(self, region: Regions) -> Steps[Outcome[None]]:
        """Whether any of these clauses is met in one region."""
        outcome: Outcome[None] = Proved()
        for clause in zip(*(each.cpu().numpy() for each in (self.gap, self.normal, self.error)), strict=True):
            found = yield from Rows(Space(region), *clause).decide()
            if isinstance(found, Refuted):
                return found
            outcome = found if isinstance(found, Unknown) else outcome
        return outcome
