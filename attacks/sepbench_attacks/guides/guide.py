"""Scores that an attack follows, and their gradients in batches of bounded memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from sepbench import Logits, Target
from sepbench_attacks.guides.backward import Softened


class View(NamedTuple):
    """What a guide sees at n inputs."""

    scores: Tensor
    """(n, classes)"""
    gate: Tensor | None = None
    """(n,) positive where a detector accepts the input."""


Loss: TypeAlias = Callable[[View, slice], Tensor]
"""Maps a view of some of the rows of a batch to a value for each, which the attack wants high."""


@dataclass(frozen=True)
class Guide:
    """A way to `look` at inputs, `rows` at a time. Each row is one query of `target`, unless it is a surrogate's.

    Attributes:
        exact: the highest score is the defense's answer.
        smooth: besides, nothing was found to hide or distort the gradient.
        gated: its views show a detector's margin.
        kinked: it has ReLUs or saturating units, whose gradient can be softened.
    """

    target: Target
    look: Callable[[Tensor], View]
    origin: Literal["defense", "base", "surrogate"]
    rows: int
    exact: bool = False
    smooth: bool = False
    gated: bool = False
    kinked: bool = False

    @classmethod
    def plain(cls, logits: Logits) -> Callable[[Tensor], View]:
        """A `look` at scores as they are. They get a copy of the inputs, which they are free to spoil."""
        return lambda x: View(logits(x.clone()))

    def aimed(self, target: int | None) -> "Guide":
        """The guide whose scores are `aimed` at the class `target`."""

        def look(x: Tensor) -> View:
            view = self.look(x)
            return view._replace(scores=_two_way(view.scores, target))

        return self if target is None else replace(self, look=look)

    def logits(self, x: Tensor) -> Tensor:
        self._pay(len(x))
        return self.look(x).scores

    def scores(self, x: Tensor) -> Tensor:
        """(n, classes), with no gradient."""
        with torch.no_grad():
            return torch.cat([self.logits(part).detach().float() for part in x.split(self.rows)]).nan_to_num()

    def climb(self, x: Tensor, loss: Loss, draws: int = 1, softness: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """The loss (n,) at `x` (n, d), its gradient (n, d) and the scores: means over `draws` of a random defense.

        With a `softness`, the gradient is `Softened` by that much.
        """
        parts = []
        for start in range(0, len(x), self.rows):
            rows = slice(start, start + self.rows)
            looks = [self._climb(x[rows], loss, rows, softness) for _ in range(draws)]
            parts.append(looks[0] if draws == 1 else [torch.stack(each).mean(0) for each in zip(*looks, strict=True)])
        value, slope, scores = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return value, slope, scores

    def softened(self, softness: float) -> AbstractContextManager[object]:
        return Softened(softness) if softness and self.kinked else nullcontext()

    def _climb(self, x: Tensor, loss: Loss, rows: slice, softness: float) -> list[Tensor]:
        self._pay(len(x))
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            with self.softened(softness):
                view = self.look(x)
            value = loss(view._replace(scores=view.scores.float()), rows)
            slope = gradient(value, x)
        return [value.detach().float().nan_to_num(-torch.inf), slope, view.scores.detach().float().nan_to_num()]

    def _pay(self, rows: int) -> None:
        if self.origin != "surrogate":
            self.target.spend(rows)


def aimed(logits: Logits, target: int | None) -> Logits:
    """With a `target` class, two scores: the best of all other classes, and the target's.

    An attack that makes the second beat the first is then a targeted attack.
    """
    return lambda x: _two_way(logits(x), target)


def _two_way(scores: Tensor, target: int | None) -> Tensor:
    if target is None:
        return scores
    others = torch.cat([scores[:, :target], scores[:, target + 1 :]], 1)
    return torch.stack([others.amax(1), scores[:, target]], 1)


def gradient(value: Tensor, x: Tensor) -> Tensor:
    """Of the sum of `value`; zero where torch has none, or none that is finite."""
    if not value.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(value.sum(), x, materialize_grads=True)[0].nan_to_num(0, 0, 0)
