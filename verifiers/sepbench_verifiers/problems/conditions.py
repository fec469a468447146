"""What a counterexample's outputs satisfy: an OR of clauses, each an AND of linear inequalities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class Inequality:
    """Σ `weights[j]`·y[j] ≤ `limit`, or < if `strict`."""

    weights: Mapping[int, float]
    limit: float = 0.0
    strict: bool = False


@dataclass(frozen=True)
class Conditions:
    """The c clauses of a batch of problems, in order of `owner`. Outputs y meet a problem's condition if they meet any
    of its clauses, and a clause if they meet all its w rows. Row r of clause i says that its *excess*,

        Σₜ `weight[i, r, t]`·y[`index[i, r, t]`] − `limit[i, r]`,

    is at most 0, or below 0 if `strict[i, r]`. A short clause repeats its last row. Numbers are float64.
    """

    owner: Tensor
    index: Tensor
    weight: Tensor
    limit: Tensor
    strict: Tensor

    @classmethod
    def of(cls, problems: Sequence[Sequence[Sequence[Inequality]]]) -> "Conditions":
        """From each problem's clauses. Every output meets a clause without rows."""
        clauses = [list(clause) or [Inequality({})] for problem in problems for clause in problem]
        width = max(map(len, clauses), default=1)
        rows = [row for clause in clauses for row in clause + clause[-1:] * (width - len(clause))]
        terms = max([1, *(len(row.weights) for row in rows)])
        index = [[*row.weights] + [0] * (terms - len(row.weights)) for row in rows]
        weight = [[*row.weights.values()] + [0.0] * (terms - len(row.weights)) for row in rows]
        return cls(
            torch.tensor([at for at, problem in enumerate(problems) for _ in problem], dtype=torch.int64),
            torch.tensor(index, dtype=torch.int64).view(-1, width, terms),
            torch.tensor(weight, dtype=torch.float64).view(-1, width, terms),
            torch.tensor([row.limit for row in rows], dtype=torch.float64).view(-1, width),
            torch.tensor([row.strict for row in rows], dtype=torch.bool).view(-1, width),
        )

    @classmethod
    def outscored(cls, labels: Tensor, rivals: Tensor) -> "Conditions":
        """One of its `rivals` (n, classes), a mask, scores at least as much as a point's label."""
        owner, rival = rivals.scatter(1, labels[:, None], False).nonzero().T
        weight = torch.tensor([1.0, -1.0], dtype=torch.float64, device=labels.device).expand(len(owner), 1, 2)
        limit = weight.new_zeros(len(owner), 1)
        return cls(owner, torch.stack([labels[owner], rival], 1)[:, None], weight, limit, limit.bool())

    @classmethod
    def highest(cls, targets: Tensor, classes: int) -> "Conditions":
        """No class scores more than a point's class in `targets` (n,)."""
        others = torch.arange(classes - 1, device=targets.device)
        index = torch.stack(torch.broadcast_tensors(others + (others >= targets[:, None]), targets[:, None]), 2)
        weight = torch.tensor([1.0, -1.0], dtype=torch.float64, device=targets.device).expand(index.shape)
        limit = weight.new_zeros(index.shape[:2])
        return cls(torch.arange(len(targets), device=targets.device), index, weight, limit, limit.bool())

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, clauses: Tensor | slice) -> "Conditions":
        return Conditions(*(getattr(self, each.name)[clauses] for each in fields(self)))

    def to(self, device: torch.device | str) -> "Conditions":
        return Conditions(*(getattr(self, each.name).to(device) for each in fields(self)))

    @property
    def width(self) -> int:
        return self.limit.shape[1]

    def pairs(self, problem: Tensor) -> tuple[Tensor, Tensor]:
        """Every clause of every entry of `problem` (k,): the entry's place, and the clause."""
        start, stop = (torch.searchsorted(self.owner.contiguous(), problem + step) for step in (0, 1))
        place = torch.repeat_interleave(stop - start)
        return place, torch.arange(len(place), device=place.device) + (stop - (stop - start).cumsum(0))[place]

    def matrix(self, outputs: int) -> Tensor:
        """(c, w, outputs): the rows' weights, written out."""
        return self.weight.new_zeros(*self.limit.shape, outputs).scatter_add_(2, self.index, self.weight)

    def excess(self, outputs: Tensor) -> Tensor:
        """(c, w), where clause i is asked about `outputs[i]`."""
        picked = outputs.gather(1, self.index.flatten(1)).view(self.index.shape)
        return (picked * self.weight).sum(2) - self.limit

    def margin(self, outputs: Tensor, problem: Tensor) -> Tensor:
        """(k,): how far each of `outputs` (k, m) is from meeting the condition of its `problem`. It has gradients."""
        place, clause = self.pairs(problem)
        worst = self[clause].excess(outputs[place]).amax(1)
        return worst.new_full((len(problem),), math.inf).scatter_reduce(0, place, worst, "amin")

    def met(self, outputs: Tensor, problem: Tensor) -> Tensor:
        """(k,): whether each of `outputs` (k, m) meets the condition of its `problem`."""
        place, clause = self.pairs(problem)
        excess = self[clause].excess(outputs[place].double())
        holds = torch.where(self.strict[clause], excess < 0, excess <= 0).all(1)
        return place[holds].bincount(minlength=len(problem)) > 0
