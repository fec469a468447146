"""What a gradient attack maximises. No loss depends on the scale of the scores, and none saturates."""

import math
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from sepbench_attacks.guides.guide import View

Kind: TypeAlias = Literal["ce", "dlr", "margin", "targeted-dlr", "confident", "joint", "rejected", "likely"]
_SHARPNESS = 20.0


@dataclass(frozen=True)
class Aim:
    """A loss for n runs. `rival` (n,) is each one's target class, and `unit` (n,) the typical size of its scores.

    - `ce`: the cross-entropy, as the log-odds of an error, which rises with it and keeps its gradient.
    - `dlr`, `targeted-dlr`: the difference of logits ratio. With too few classes for it, the difference alone.
    - `margin`: the rival's lead over the true class.
    - `confident`: its lead over every other class, which is what most detectors look at.
    - `joint`: the lesser of that lead and the detector's own margin of acceptance.
    - `rejected`: how far the detector is from accepting.
    - `likely`: a smooth count of errors, whose mean over a random defense's draws is about its error rate.
    """

    kind: Kind
    y: Tensor
    rival: Tensor
    unit: Tensor

    def __getitem__(self, rows: Tensor | slice) -> "Aim":
        return replace(self, y=self.y[rows], rival=self.rival[rows], unit=self.unit[rows])

    def __call__(self, view: View, rows: slice) -> Tensor:
        y, rival = self.y[rows, None], self.rival[rows, None]
        scores = view.scores / self.unit[rows, None]
        leads = scores - scores.gather(1, y)
        if self.kind in ("ce", "likely"):
            odds = leads.scatter(1, y, -math.inf).logsumexp(1)
            return odds if self.kind == "ce" else odds.sigmoid()
        if self.kind in ("confident", "joint"):
            lead = _least(scores.gather(1, rival) - scores.scatter(1, rival, -math.inf))
            return lead if view.gate is None or self.kind == "confident" else _least(torch.stack([lead, view.gate], 1))
        if self.kind == "rejected":
            return -view.gate if view.gate is not None else leads[:, 0] * 0
        lead = leads.scatter(1, y, -math.inf).amax(1) if self.kind == "dlr" else leads.gather(1, rival)[:, 0]
        depth = {"dlr": 3, "targeted-dlr": 4}.get(self.kind, math.inf)
        if scores.shape[1] < depth:
            return lead
        top = scores.topk(int(depth)).values
        return lead / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def leads_of(scores: Tensor, y: Tensor) -> Tensor:
    """(n, classes): each class's score less that of `y`, and −∞ for `y` itself."""
    return (scores - scores.gather(1, y[:, None])).scatter_(1, y[:, None], -math.inf)


def _least(values: Tensor) -> Tensor:
    """A minimum along the last axis whose gradient shares among near ties."""
    return -(-_SHARPNESS * values).logsumexp(1) / _SHARPNESS
