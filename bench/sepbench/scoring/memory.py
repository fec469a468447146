"""Catches a defense whose answers depend on what it was asked or shown before.

A defense that remembers can answer each adversarial example as it answered the clean point. Three tests expose that:
inputs asked early are asked again later; an untouched copy is asked what the defense was asked; and the base model's
adversarial examples are asked before any clean point, so that a memory holds the wrong answers. They are made against
mistakes and ordinary tricks. A plugin has the rights of its user, and one that sets out to deceive them can.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from sepbench.contracts.geometry import shrink
from sepbench.contracts.model import Model
from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.setting import Setting
from sepbench.contracts.steps import steepest
from sepbench.contracts.target import ask
from sepbench.contracts.task import Split
from sepbench.scoring.ascent import highest_loss
from sepbench.scoring.diagnostics import FINE, PROBES, differ, straddle
from sepbench.scoring.snapshot import Snapshot
from sepbench.scoring.work import affordable

_STEPS = 5
_LANDMARKS = 512


class Stateful(Exception):
    """The defense's answers changed when it was shown the test points' labels."""


class Watch:
    """Made before the classifier has been asked anything. `build` makes it anew, should it refuse to be copied."""

    def __init__(self, classifier: Classifier, setting: Setting, build: Callable[[], Classifier]) -> None:
        self.classifier, self._setting, self._build = classifier, setting, build
        self.snapshot = Snapshot.of(classifier, setting)
        self.sampled = False
        """Whether answers are Monte Carlo tests, which may differ a little by chance."""
        self._heard: list[tuple[Tensor, Tensor]] = []

    def prime(self, points: Split) -> Tensor:
        """Ask the classifier about the base model's errors near `points`, and return them: (n, d), NaN for none."""
        with self._untouched() as (_, base):
            errors = _base_errors(base, self._setting, points)
        self.listen(errors[errors.isfinite().all(1)])
        return errors

    def listen(self, x: Tensor) -> None:
        """Keep the answers for `x`, to ask again."""
        self._heard.append((x, self._ask(x)))

    def changed(self) -> bool:
        """Whether the answers that were listened to are now others."""
        return any(differ(self._ask(x), y, sampled=self.sampled) for x, y in self._heard)

    def depends_on_order(self, x: Tensor) -> bool:
        """Whether a copy draws the boundaries between the rows of `x` elsewhere than the classifier has."""
        x = x[: max(2, affordable(PROBES // 4 if self.sampled else PROBES, self._setting))]
        sides = straddle(self.classifier, x, self._setting.classes, FINE)
        for side in sides:
            self.listen(side)
        return self.differs_from_a_copy(*sides)

    def differs_from_a_copy(self, *batches: Tensor) -> bool:
        """Both get the very same batches, so that rounding cannot tell them apart."""
        with self._untouched() as (copy, _):
            answers = [ask(copy, x, self._setting.classes) for x in batches]
        return any(differ(self._ask(x), y, sampled=self.sampled) for x, y in zip(batches, answers, strict=True))

    def _ask(self, x: Tensor) -> Tensor:
        return ask(self.classifier, x, self._setting.classes)

    def _untouched(self) -> AbstractContextManager[tuple[Classifier, Model]]:
        return self.snapshot.revived() if self.snapshot else nullcontext((self._build(), self._setting.base))


def _base_errors(base: Model, setting: Setting, points: Split) -> Tensor:
    """A quick search at each ε in turn, along the base model's gradient and toward other classes' training data."""
    errors, norm, box = torch.full_like(points.x, torch.nan), setting.threat.norm, setting.box
    landmarks = setting.train[: max(0, min(_LANDMARKS, 2**23 // setting.dimension))]
    for eps in filter(None, setting.threat.eps):
        rows = errors[:, 0].isnan().nonzero()[:, 0]
        if not len(rows):
            break
        x, y = points.x[rows], points.y[rows]
        tries = [] if base.logits is None else [highest_loss(base.logits, Moves(x, norm, box), y, x, eps, _STEPS)]
        if len(landmarks):
            apart = torch.cdist(x, landmarks.x).masked_fill(y[:, None] == landmarks.y, torch.inf)
            tries.append(x + steepest(x, landmarks.x[apart.argmin(1)] - x, eps, norm, box))
        for moved in tries:
            moved = shrink(x, moved, eps, norm, box)
            hit = base(moved) != y
            errors[rows[hit]] = moved[hit]
    return errors
