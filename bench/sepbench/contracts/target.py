"""The defended classifier, as attacks and verifiers see it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sepbench.contracts.errors import BudgetExceeded, NotApplicable, PluginError
from sepbench.contracts.geometry import Threat, widened
from sepbench.contracts.model import Model, batch_rows, checked_labels
from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import ABSTAIN, Aware, Classifier, Differentiable, Logits, Sampled, Searchable
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split
from sepbench.host.quiet import checkpoint


class Target:
    """The defended classifier as a stage sees it: every row of every call counts as one query.

    Attributes:
        classifier: the defense itself, for its optional protocols.
        points: the points under evaluation, with their labels. Of very large inputs, those of the present chunk.
        logits: the defense's differentiable surrogate, or None.
        transfer: the base model's logits, or None.
        model: the `Model` whose answers are exactly the defense's, if the harness knows of one. A verifier reads
            its `source`.
        sampled: whether answers are Monte Carlo tests about an ideal classifier.
        random: whether the same input gets different answers. Such a defense is scored by its mean error, so one
            wrong answer means little: an attack should propose the input at which errors are most likely.
        rejection: whether the defense is a detector, so that an attack on which it abstains has failed.
        recovered: differentiable scores that an attack has found inside the defense, or None. The harness judges by
            them whether a gradient reached the row.
        settled: whether every point of the row is broken or proved at each ε, and on no outsider's word. An attack is
            then only an audit.
        notes: what stages have learnt about this defense and keep for their later calls, under keys of their own.
    """

    def __init__(
        self,
        classifier: Classifier,
        setting: Setting,
        points: Split,
        *,
        model: Model | None = None,
        random: bool = False,
    ) -> None:
        self.classifier = classifier
        self.points = points
        self.model = classifier if type(classifier) is Model else model
        self.queries = 0
        self._limit = math.inf
        self._classes, self._setting = setting.classes, setting
        self.sampled = isinstance(classifier, Sampled)
        self.random = random
        self.rejection = setting.threat.rejection == "allowed"
        self.recovered: Logits | None = None
        self.settled = False
        self.notes: dict[object, Any] = {}
        self._answer = classifier.stand_in() if isinstance(classifier, Sampled) else classifier
        self._answer = self.model.estimate if self._answer is self.model else self._answer
        self.logits = self._metered(classifier.logits if isinstance(classifier, Differentiable) else None)
        self.transfer = self._metered(setting.base.logits)

    def __call__(self, x: Tensor) -> Tensor:
        """Labels for (n, d) inputs. A `Sampled` defense answers through its stand-in."""
        self.spend(len(x))
        try:
            return ask(self._answer, x, self._classes)
        except (NotApplicable, BudgetExceeded) as error:  # Passed on, these would excuse the attack, and keep the row.
            raise PluginError(f"the defense refused an input ({error}). Answer ABSTAIN instead.") from error

    def fooled(self, x: Tensor, y: Tensor) -> Tensor:
        """Whether each row of `x` (..., d) gets an answer that would make it a witness against `y` (...)."""
        answers = self(x.reshape(-1, x.shape[-1])).view(x.shape[:-1])
        return self.breaks(answers, y)

    def breaks(self, answers: Tensor, y: Tensor) -> Tensor:
        """Whether `answers` are errors on points of label `y`. To abstain is one, unless `sampled` or `rejection`.

        Under a target class, only that answer is an error.
        """
        return is_wrong(answers, y, sampled=self.sampled or self.rejection, target=self._setting.threat.rules.target)

    def candidates(self, x: Tensor, y: Tensor, bounds: Tensor | None = None) -> Tensor:
        """What a `Searchable` defense offers, under the very threat that its certificate was asked for.

        `bounds` are those of `Query`.
        """
        setting, threat = self._setting, self._setting.threat
        if isinstance(self.classifier, Aware) and not threat.rules.plain:
            threat = replace(_as_proved(threat), rules=threat.rules.for_witnesses)
            moves = Moves(x.clone(), threat.norm, setting.box, threat.rules, bounds)
            return self.classifier.search_within(moves, y.clone(), threat)[1]
        if not isinstance(self.classifier, Searchable):
            raise NotApplicable("the defense offers no `candidates`; use a gradient or a decision-based attack")
        return self.classifier.candidates(x.clone(), y.clone(), _as_proved(setting.for_defense().threat))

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


def _as_proved(threat: Threat) -> Threat:
    return replace(threat, eps=tuple(filter(None, widened(threat).eps)) or (0.0,))


def ask(classifier: Classifier, x: Tensor, classes: int) -> Tensor:
    """A defense's checked labels for `x`, asked in bounded batches of copies that it is free to spoil."""
    labels = torch.empty(len(x), dtype=torch.int64, device=x.device)
    rows = 4 * batch_rows(x.shape[1])
    for start in range(0, len(x), rows):
        checkpoint()
        part = x[start : start + rows].detach().to(torch.float32, copy=True)
        labels[start : start + rows] = checked_labels(classifier(part), part, classes, "the defense")
    return labels


def is_wrong(answer: Tensor, y: Tensor, *, sampled: bool, target: int | None = None) -> Tensor:
    """Whether `answer` breaks a point of label `y`. Where `sampled`, an abstention does not; nor any but a `target`."""
    if target is not None:
        return (answer == target) & (y != target)
    return (answer != y) & (answer != ABSTAIN) if sampled else answer != y
