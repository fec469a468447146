"""Foolbox's gradient attacks, on the defense's surrogate or transferred from the base model.

Each point is attacked once per rival class, as a problem of two classes whose score is the rival's lead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import sepbench
from sepbench import Logits, Setting, Step
from sepbench_attacks.foolbox.adapter import Frame, Model
from sepbench_attacks.gradients import MAX_RIVALS, Rivals, Source, guides
from sepbench_attacks.probe import Budget, Plan, Probe, by_dimension
from sepbench_attacks.random_search import scatter
from sepbench_attacks.steepest import steepest

_MARGIN = 1e-3
"""How far past the boundary minimal attacks aim, as a share of the lead that they have to make up."""


@dataclass(frozen=True)
class Duels:
    """A probe with each point repeated once per run, and that run's rival."""

    probe: Probe
    logits: Logits
    rivals: Rivals
    eps: float

    def model(self, unit: float, *, minimal: bool) -> Model:
        """Scores are scaled to start at −1, so that no attack's constants depend on the size of the logits."""
        pair = torch.stack([self.probe.y, self.rivals.classes.flatten()], 1)
        floor = 1e-3 * self.eps * self.rivals.slope.norm(dim=-1)
        scale = torch.maximum(self.rivals.lead.abs(), floor).flatten().clamp(min=1e-30)

        def lead(x: Tensor) -> Tensor:
            return self.logits(x).gather(1, pair).double().diff()[:, 0] / scale

        return Model(self.probe, Frame.scaled(self.probe, unit), lead, minimal=minimal, margin=_MARGIN)


Run: TypeAlias = Callable[[Duels], Tensor]


def _search(run: Run, source: Source, length: int, probe: Probe, eps: float) -> Tensor:
    """(runs, n, d): as many runs of about `length` queries as the budget allows, one at least."""
    runs = max(1, min(MAX_RIVALS, probe.budget // length))
    candidates = probe.nothing().repeat(runs, 1, 1)
    for rows, logits, rivals in guides(probe, source):
        repeated = replace(probe[rows.repeat(runs)], budget=(probe.budget - 2) // runs)
        duels = Duels(repeated, logits, rivals.best(probe[rows], eps, runs), eps)
        candidates[:, rows] = run(duels).view(runs, len(rows), -1)
    return candidates


@sepbench.attack("pgd")
def pgd(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Step:
    """Foolbox's projected gradient descent in ℓ1, ℓ2 or ℓ∞, toward each of the most promising classes."""
    return pgd_plan(setting, gradients).step(setting, budget)


def pgd_plan(setting: Setting, source: Source = "auto") -> Plan:
    usual, sampled = by_dimension(setting, 60, 80, 40), by_dimension(setting, 12, 12, 10)
    return Plan("pgd", partial(_search, _pgd, source, 20), usual, sampled, "gradient", width=16)


def _pgd(duels: Duels) -> Tensor:
    """A rival's first run starts at the best point of its linearisation, and later ones at random."""
    from sepbench_attacks.foolbox import mended

    probe, eps, slope = duels.probe, duels.eps, duels.rivals.slope
    x = probe.x.view(slope.shape)
    moves = steepest(x, slope, eps, probe.norm, probe.setting.box)
    distinct = min(len(slope), probe.setting.classes - 1)
    random = scatter(len(slope), probe.dimension, probe.norm, probe.generator(repr(eps))).to(x.device)
    moves[distinct:] = eps * random[distinct:, None]
    starts = probe.within((x + moves).flatten(0, 1), eps)
    if probe.budget < 2:
        return starts
    model = duels.model(eps, minimal=False)
    attack = mended.pgd(probe.norm, model.frame.inward(starts), probe.budget - 1)
    return probe.within(model.suffer(attack, epsilon=1.0), eps)
