"""A batch of questions for a verifier, and the answers that it may give to each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import torch
from torch import Tensor

from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.problems.regions import Regions

Proof = TypeVar("Proof")


@dataclass(frozen=True)
class Problems:
    """Problem i asks whether some input in `regions[i]` gives outputs that meet its condition.

    A union of boxes is a batch, which holds no counterexample if none of its problems does.
    """

    regions: Regions
    conditions: Conditions

    @classmethod
    def robustness(cls, regions: Regions, labels: Tensor, classes: int, rivals: Tensor | None = None) -> "Problems":
        """Whether another class can reach the label's score; only one of `rivals` (n, classes), if that is given."""
        counted = torch.ones((), dtype=torch.bool, device=labels.device) if rivals is None else rivals
        return cls(regions, Conditions.outscored(labels, counted.expand(len(labels), classes)))

    def __len__(self) -> int:
        return len(self.regions)

    def __getitem__(self, rows: Tensor) -> "Problems":
        """`rows` are positions, and may repeat."""
        place, clause = self.conditions.pairs(rows)
        return Problems(self.regions[rows], replace(self.conditions[clause], owner=place))


@dataclass(frozen=True)
class Proved(Generic[Proof]):
    """There is no counterexample. `proof` is None unless one was asked for and the method gives one."""

    proof: Proof | None = None


@dataclass(frozen=True)
class Refuted:
    counterexample: Tensor
    """(d,), as the `Oracle` returned it."""


@dataclass(frozen=True)
class Unknown:
    reason: str | None = None
    """Why more budget will not help. None if it may."""


Outcome: TypeAlias = Proved[Proof] | Refuted | Unknown

Oracle: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Tries the original model at inputs (k, d), float64, each in the region of its problem (k,) up to rounding.

It is called as `oracle(problem, inputs)`, and returns (k, d): each input as the model was given it, where that is a
counterexample, and a row of NaN elsewhere.
"""
