"""Asks the defense itself whether an input is misclassified."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench.contracts.adversary import ask, is_wrong
from sepbench.contracts.protocols import Classifier, Sampled

VOTES = 9


@dataclass(frozen=True)
class Judge:
    """A classifier that is not `repeatable` is judged on its most frequent answer, never on one pass."""

    classifier: Classifier
    classes: int
    repeatable: bool = True

    @property
    def sampled(self) -> bool:
        return isinstance(self.classifier, Sampled)

    def labels(self, x: Tensor) -> Tensor:
        if self.repeatable or self.sampled or not len(x):
            return ask(self.classifier, x, self.classes)
        return torch.stack([ask(self.classifier, x, self.classes) for _ in range(VOTES)]).mode(0).values

    def wrong(self, x: Tensor, y: Tensor) -> Tensor:
        return is_wrong(self.labels(x), y, sampled=self.sampled)
