"""Where gradients come from, and which rival classes they make most promising."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from sepbench import Logits, NotApplicable, steepest
from sepbench_attacks.probe import Probe

Source: TypeAlias = Literal["auto", "defense", "base"]
MAX_RIVALS = 9
"""How many classes, those with the highest scores, are linearised."""


@dataclass(frozen=True)
class Rivals:
    """For each point, k classes with the linearised lead of each over the true class."""

    classes: Tensor
    """(k, n) labels."""
    lead: Tensor
    """(k, n) the rival's score less the true class's: negative where the point is classified correctly."""
    slope: Tensor
    """(k, n, d) the gradient of `lead`."""

    def __getitem__(self, rows: Tensor) -> "Rivals":
        return Rivals(self.classes[:, rows], self.lead[:, rows], self.slope[:, rows])

    def best(self, probe: Probe, eps: float, count: int) -> "Rivals":
        """The `count` that a move of ε helps most, best first; repeated if there are fewer."""
        gain = (self.slope * steepest(probe.x, self.slope, eps, probe.norm, probe.setting.box)).sum(-1)
        order = (-self.lead / gain).nan_to_num(math.inf).argsort(dim=0, stable=True)
        order = order[torch.arange(count, device=order.device) % len(order)]
        rows = torch.arange(len(probe), device=order.device)
        return Rivals(self.classes[order, rows], self.lead[order, rows], self.slope[order, rows])


def linearise(logits: Logits, x: Tensor, y: Tensor, classes: Tensor | None = None) -> Rivals:
    """One forward pass, and a backward pass per rival: `classes` (n, k), or else those of the highest scores.

    Scores that torch cannot differentiate have slope 0.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        scores = logits(x.clone()).float()
        if classes is None:
            others = scores.detach().nan_to_num().scatter(1, y[:, None], -math.inf)
            classes = others.argsort(dim=1, descending=True, stable=True)[:, : min(MAX_RIVALS, scores.shape[1] - 1)]
        lead = (scores.gather(1, classes) - scores.gather(1, y[:, None])).T
        slope = x.new_zeros(len(lead), *x.shape)
        for row, total in enumerate(lead.sum(1) if lead.requires_grad else ()):
            slope[row] = torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)[0]
    return Rivals(classes.T, lead.detach().double().nan_to_num(0, 0, 0), slope.double().nan_to_num(0, 0, 0))


def guides(probe: Probe, source: Source) -> Iterator[tuple[Tensor, Logits, Rivals]]:
    """Rows of the probe, each with the first scores whose gradient there is not zero. Up to 2 queries a point.

    Raises:
        NotApplicable: if `source` offers no scores at all.
    """
    offered = {"defense": probe.target.logits, "base": probe.target.transfer}
    usable = [logits for name, logits in offered.items() if logits is not None and source in ("auto", name)]
    if not usable:
        lacking = {"auto": "neither the defense nor the base model has", "defense": "the defense has no"}
        raise NotApplicable(f"{lacking.get(source, 'the base model has no')} logits; use a decision-based attack")
    rows = torch.arange(len(probe), device=probe.x.device)
    for logits in usable[: probe.budget]:
        rivals = linearise(logits, probe.x[rows], probe.y[rows])
        alive = (rivals.slope != 0).any(2).any(0)
        if alive.any():
            yield rows[alive], logits, rivals[alive]
        rows = rows[~alive]
        if not len(rows):
            return
