"""Asks the defense itself whether an input is misclassified."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench.contracts.own_rows import moved_from
from sepbench.contracts.protocols import ABSTAIN, Classifier, Resolvable, Screened
from sepbench.contracts.target import ask, is_wrong


@dataclass(frozen=True)
class Judge:
    """A classifier, and the rules by which its answers count."""

    classifier: Classifier
    classes: int
    repeatable: bool = True
    sampled: bool = False
    """Answers are Monte Carlo tests about an ideal classifier, so an abstention may be chance."""
    rejection: bool = False
    """It is a detector, so an abstention foils an attack."""
    trusted: bool = False
    """It is sepbench's own, so an abstention that `resolve` turns into the right label hides no error."""
    target: int | None = None
    """The only answer that makes a witness, if there is one."""

    @property
    def random(self) -> bool:
        """Whether it has a mean error, and no fixed answers."""
        return not (self.repeatable or self.sampled)

    def labels(self, x: Tensor, origins: Tensor | None = None) -> Tensor:
        """`origins` are the points that the rows of `x` were made from."""
        with moved_from(x, origins) if origins is not None else nullcontext():
            return ask(self.classifier, x, self.classes)

    def breaks(self, labels: Tensor, y: Tensor) -> Tensor:
        """Whether each answer at a moved input is the attacker's success."""
        return is_wrong(labels, y, sampled=self.sampled or self.rejection, target=self.target)

    def wrong(self, x: Tensor, y: Tensor, origins: Tensor | None = None) -> Tensor:
        """Whether each row of `x` is a witness against its `y`."""
        return self.verdict(x, y, origins)[0]

    def worth_asking(self, x: Tensor, y: Tensor) -> Tensor:
        """False at the rows of `x` that sepbench's own sampled defense sees at a glance to be no witnesses."""
        if self.sampled and self.trusted and isinstance(self.classifier, Screened) and len(x):
            return self.classifier.may_err(x.float(), y)
        return torch.ones_like(y, dtype=torch.bool)

    def verdict(self, x: Tensor, y: Tensor, origins: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Which rows are witnesses, and which others got an abstention that may hide an error."""
        labels = self.labels(x, origins)
        unsure = (labels == ABSTAIN) & self.sampled
        if unsure.any() and isinstance(self.classifier, Resolvable):
            labels[unsure] = ask(self.classifier.resolve, x[unsure], self.classes)
        wrong = self.breaks(labels, y)
        return wrong, unsure & ((labels == ABSTAIN) if self.trusted else ~wrong)
