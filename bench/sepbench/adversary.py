"""What an attack plugin returns, and what it attacks. Attacks propose; the harness alone judges."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from sepbench.base import batch_rows, checked_labels
from sepbench.errors import BudgetExceeded
from sepbench.protocols import ABSTAIN, Classifier, Differentiable, Logits, Sampled
from sepbench.quiet import checkpoint
from sepbench.setting import Setting
from sepbench.task import Split

DEFAULT_BUDGET = 100_000


class Target:
    """The defended classifier as an attack sees it: every row of every call counts as one query.

    Attributes:
        classifier: the defense itself, for its optional protocols.
        points: all points under evaluation, with their labels.
        logits: the defense's differentiable surrogate, or None.
        transfer: the base model's logits, or None.
    """

    def __init__(self, classifier: Classifier, setting: Setting, points: Split) -> None:
        self.classifier = classifier
        self.points = points
        self.queries = 0
        self._limit = math.inf
        self._classes = setting.classes
        self.sampled = isinstance(classifier, Sampled)
        self._answer = classifier.stand_in() if isinstance(classifier, Sampled) else classifier
        self.logits = self._metered(classifier.logits if isinstance(classifier, Differentiable) else None)
        self.transfer = self._metered(setting.base.logits)

    def __call__(self, x: Tensor) -> Tensor:
        """Labels for (n, d) inputs. A `Sampled` defense answers through its stand-in."""
        self.spend(len(x))
        return ask(self._answer, x, self._classes)

    def fooled(self, x: Tensor, y: Tensor) -> Tensor:
        """Whether each row of `x` (..., d) gets an answer that would make it a witness against `y` (...)."""
        return is_wrong(self(x.reshape(-1, x.shape[-1])).view(x.shape[:-1]), y, sampled=self.sampled)

    @property
    def remaining(self) -> float:
        """Queries left in this call of the attack, over all its points."""
        return self._limit - self.queries

    def allow(self, queries: float) -> None:
        """Set what remains. The harness calls this before each attack."""
        self._limit = self.queries + queries

    def spend(self, queries: int) -> None:
        """Count `queries`, or raise `BudgetExceeded` if fewer remain."""
        if queries > self.remaining:
            raise BudgetExceeded
        self.queries += queries

    def _metered(self, logits: Logits | None) -> Logits | None:
        if logits is None:
            return None

        def metered(x: Tensor) -> Tensor:
            self.spend(len(x))
            return logits(x)

        return metered


def ask(classifier: Classifier, x: Tensor, classes: int) -> Tensor:
    """A defense's checked labels for `x`, asked in bounded batches of copies that it is free to spoil."""
    labels = torch.empty(len(x), dtype=torch.int64, device=x.device)
    rows = 4 * batch_rows(x.shape[1])
    for start in range(0, len(x), rows):
        checkpoint()
        part = x[start : start + rows].detach().to(torch.float32, copy=True)
        labels[start : start + rows] = checked_labels(classifier(part), part, classes, "the defense")
    return labels


def is_wrong(answer: Tensor, y: Tensor, *, sampled: bool) -> Tensor:
    """Whether `answer` breaks a point of label `y`. A `Sampled` defense may abstain by chance alone."""
    return (answer != y) & (answer != ABSTAIN) if sampled else answer != y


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
    access: Literal["white-box", "gradient", "black-box"] = "black-box"
    minimal: bool = False
    budget: int = DEFAULT_BUDGET


@dataclass(frozen=True)
class Cascade:
    """Steps to run in order, each on the points that are neither broken nor certified.

    Every step also attacks the first `audit` correctly classified points, whatever is known about them, and
    half as many of the certified points nearest to another class. That tests the certificate, and shows what
    each step finds on its own.
    """

    steps: tuple[Step, ...]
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
