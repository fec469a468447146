"""What an attack plugin returns. Attacks propose; the harness alone judges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from sepbench.contracts.protocols import Classifier
from sepbench.contracts.stage import DEFAULT_BUDGET, Access, Evidence, Method, Query
from sepbench.contracts.target import Target

Attack: TypeAlias = Callable[[Target, Tensor, Tensor, float], Tensor]
"""Maps (target, x, y, ε) to candidates (n, d) or (k, n, d). A row of NaN stands for no candidate.

It may raise `NotApplicable`, which is recorded with its reason.
"""


@dataclass(frozen=True)
class Step:
    """An attack, and what the harness needs to know to run it.

    A fixed-budget attack is called at each ε and must stay within it. A `minimal` one is called once, with the
    largest ε, and returns the nearest error it finds at any distance: the harness measures the candidate, and
    also tries its direction at each ε. `budget` is in queries per point and call; an attack that lets
    `BudgetExceeded` escape forfeits that call's candidates.
    """

    name: str
    attack: Attack
    access: Access = "black-box"
    minimal: bool = False
    budget: int = DEFAULT_BUDGET

    def method(self) -> Method:
        """The same attack as a stage."""

        def stage(target: Target, query: Query) -> Evidence:
            return Evidence(candidates=self.attack(target, query.x, query.y, query.reach))

        return Method(self.name, stage, "attack", self.access, self.minimal, self.budget)


@dataclass(frozen=True)
class Cascade:
    """Steps to run in order, each on the points that are neither broken nor certified.

    Every step also attacks the first `audit` correctly classified points, whatever is known about them, and
    half as many of the certified points nearest to another class. That tests the certificate, and shows what
    each step finds on its own. On a costly model the harness audits fewer points.
    """

    steps: tuple[Step | Method, ...]
    audit: int = 32


Player: TypeAlias = Callable[[int, Classifier], None]
"""Plays point number i against a secret draw of the defense, through a classifier that answers k rows."""


@dataclass(frozen=True)
class Oblivious:
    """An adversary that never sees the random bits of the defense, which are redrawn every `k` queries.

    `prepare(draw, x, y, ε)` does its homework on copies of its own, `draw(generator)`, and returns a
    `Player`. A point is broken when one of its k queries is within ε and gets a wrong answer.
    """

    k: int
    prepare: Callable[[Callable[[torch.Generator], Target], Tensor, Tensor, float], Player]
