"""Which rival classes the gradients make most promising."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench import Logits
from sepbench_attacks.guides.choice import Source, guides
from sepbench_attacks.guides.guide import Guide
from sepbench_attacks.plan import thrift
from sepbench_attacks.probe import Probe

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
    unit: Tensor
    """(n,) the typical size of a point's scores."""

    def __getitem__(self, rows: Tensor) -> "Rivals":
        return Rivals(self.classes[:, rows], self.lead[:, rows], self.slope[:, rows], self.unit[rows])

    def best(self, probe: Probe, eps: float, count: int) -> "Rivals":
        """The `count` that a move of ε helps most, best first; repeated if there are fewer."""
        gain = (self.slope * probe.steepest(self.slope, eps)).sum(-1)
        order = (-self.lead / gain).nan_to_num(math.inf).argsort(dim=0, stable=True)
        order = order[torch.arange(count, device=order.device) % len(order)]
        rows = torch.arange(len(probe), device=order.device)
        return Rivals(self.classes[order, rows], self.lead[order, rows], self.slope[order, rows], self.unit)


def linearise(logits: Logits, x: Tensor, y: Tensor, classes: Tensor | None = None, most: int = MAX_RIVALS) -> Rivals:
    """One forward pass, and a backward pass per rival: `classes` (n, k), or else the `most` of highest scores.

    Scores that torch cannot differentiate have slope 0.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        scores = logits(x.clone()).float()
        if classes is None:
            others = scores.detach().nan_to_num().scatter(1, y[:, None], -math.inf)
            classes = others.argsort(dim=1, descending=True, stable=True)[:, : min(most, scores.shape[1] - 1)]
        lead = (scores.gather(1, classes) - scores.gather(1, y[:, None])).T
        slope = x.new_zeros(len(lead), *x.shape)
        for row, total in enumerate(lead.sum(1) if lead.requires_grad else ()):
            slope[row] = torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)[0]
    lead, slope = (each.detach().double().nan_to_num(0, 0, 0) for each in (lead, slope))
    return Rivals(classes.T, lead, slope, unit_of(scores.detach().nan_to_num()))


def likeliest(probe: Probe, guide: Guide, eps: float, count: int, softness: float = 0.0) -> Rivals:
    """The `count` most promising rivals of each point, at one query a point. A costly model is asked about fewer."""
    most = max(count, round(MAX_RIVALS * thrift(probe.setting)))

    def logits(x: Tensor) -> Tensor:
        with guide.softened(softness):
            return guide.logits(x)

    parts = [probe[at : at + guide.rows] for at in range(0, len(probe), guide.rows)]
    rivals = [linearise(logits, part.x, part.own, most=most).best(part, eps, count) for part in parts]
    classes, lead, slope = (torch.cat([getattr(r, name) for r in rivals], 1) for name in ("classes", "lead", "slope"))
    return Rivals(classes, lead, slope, torch.cat([each.unit for each in rivals]))


def first_steps(probe: Probe, guide: Guide, eps: float, count: int) -> tuple[Tensor, Tensor]:
    """(k, n) the `count` likeliest rivals, and (k, n, d) the inputs that would help each most if scores were linear."""
    rivals = likeliest(probe, guide, eps, count)
    return rivals.classes, probe.x + probe.steepest(rivals.slope, eps).float()


def linearised(probe: Probe, source: Source) -> Iterator[tuple[Tensor, Logits, Rivals]]:
    """Rows of the probe, each with the first scores whose gradient there is not zero. Up to 2 queries a point.

    Raises:
        NotApplicable: if `source` has no gradient at all.
    """
    rows = torch.arange(len(probe), device=probe.x.device)
    for guide in guides(probe.target, probe.setting, source)[: min(2, probe.budget)]:
        rivals = linearise(guide.logits, probe.x[rows], probe.own[rows])
        alive = (rivals.slope != 0).any(2).any(0)
        if alive.any():
            yield rows[alive], guide.logits, rivals[alive]
        rows = rows[~alive]
        if not len(rows):
            return


def unit_of(scores: Tensor) -> Tensor:
    """(n,): a quarter of the spread of the ten highest scores, which is about 1 for a network as it is trained."""
    top = scores.topk(min(10, scores.shape[1])).values
    spread = (top[:, 0] - top[:, len(top[0]) // 2]) / 4
    return spread.where(spread > 0, 1.0)
