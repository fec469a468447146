"""Foolbox's gradient attacks, on the defense's surrogate or transferred from the base model.

Each point is attacked once per rival class, as a problem of two classes whose score is the rival's lead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import sepbench
from sepbench import Logits, Method, Setting
from sepbench_attacks.foolbox.adapter import Frame, Scores, launch, load_foolbox
from sepbench_attacks.gradients import MAX_RIVALS, Rivals, linearised
from sepbench_attacks.guides.choice import Source
from sepbench_attacks.plan import Budget, Plan, by_dimension, require_norm
from sepbench_attacks.probe import Probe
from sepbench_attacks.random_search import scatter
from sepbench_verifiers.problems.norms import L1, L2, LINF

_CONSTANTS = 5
"""How many weights of the lead against the distance the penalty methods try."""


@dataclass(frozen=True)
class Duels:
    """A probe with each point repeated once per run, and that run's rival."""

    probe: Probe
    logits: Logits
    rivals: Rivals
    eps: float

    def model(self, *, minimal: bool = True, frame: Callable[[Probe, float], Frame] = Frame.scaled) -> Scores:
        """Lengths are in units of ε and leads start at −1, so that no attack's constants depend on a scale."""
        pair = torch.stack([self.probe.own, self.rivals.classes.flatten()], 1)
        floor = (
            1e-3 * self.eps * (self.rivals.slope.flatten(0, 1) * self.probe.unit).norm(dim=-1).view_as(self.rivals.lead)
        )
        scale = torch.maximum(self.rivals.lead.abs(), floor).flatten().clamp(min=1e-30)

        def lead(x: Tensor) -> Tensor:
            return self.logits(x).gather(1, pair).double().diff()[:, 0] / scale

        return Scores(self.probe, frame(self.probe, self.eps), lead, minimal=minimal)


Run: TypeAlias = Callable[[Duels], Tensor]


def _search(run: Run, source: Source, length: int, probe: Probe, eps: float) -> Tensor:
    """(runs, n, d): as many runs of about `length` queries as the budget allows, one at least."""
    load_foolbox()
    runs = max(1, min(MAX_RIVALS, probe.budget // length))
    candidates = probe.nothing().repeat(runs, 1, 1)
    for rows, logits, rivals in linearised(probe, source):
        repeated = replace(probe[rows.repeat(runs)], budget=max(0, probe.budget - 2) // runs)
        duels = Duels(repeated, logits, rivals.best(probe[rows], eps, runs), eps)
        candidates[:, rows] = run(duels).view(runs, len(rows), -1)
    return candidates


@sepbench.attack("pgd", library="Foolbox")
def pgd(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's projected gradient descent in ℓ1, ℓ2 or ℓ∞, toward each of the most promising classes."""
    usual, frugal = by_dimension(setting, 60, 80, 40), by_dimension(setting, 12, 12, 10)
    return Plan("pgd", partial(_search, _pgd, gradients, 20), usual, frugal, "gradient", width=16).step(setting, budget)


def _pgd(duels: Duels) -> Tensor:
    """A rival's first run starts at the best point of its linearisation, and later ones at random."""
    from sepbench_attacks.foolbox import mended

    probe, eps, slope = duels.probe, duels.eps, duels.rivals.slope
    x = probe.x.view(slope.shape)
    moves = probe.steepest(slope.flatten(0, 1), eps).view_as(slope)
    distinct = min(len(slope), probe.rivals)
    random = scatter(len(slope), probe.dimension, probe.norm, probe.generator(repr(eps))).to(x.device)
    moves[distinct:] = eps * random[distinct:, None] * probe.unit.view(*slope.shape[:2], -1)[distinct:]
    starts = probe.within((x + moves).flatten(0, 1), eps)
    if probe.budget < 2:
        return starts
    model = duels.model(minimal=False)
    return probe.within(launch(mended.pgd(model, starts), model, epsilon=1.0), eps)


@sepbench.attack("fmn", library="Foolbox")
def fmn(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's fast minimum-norm attack in ℓ1, ℓ2 or ℓ∞ (Pintor et al. 2021)."""
    usual, frugal = by_dimension(setting, 120, 120, 60), by_dimension(setting, 20, 20, 12)
    plan = Plan("fmn", partial(_search, _fmn, gradients, 40), usual, frugal, "gradient", minimal=True, width=16)
    return plan.step(setting, budget)


def _fmn(duels: Duels) -> Tensor:
    from sepbench_attacks.foolbox import mended

    model = duels.model()
    return launch(mended.fmn(model), model)


def _classic(name: str, run: Run, length: int, setting: Setting, budget: Budget, source: Source) -> Method:
    """By default, one run of `length` queries for each of up to three rivals."""
    usual = length * min(3, setting.classes - 1)
    plan = Plan(name, partial(_search, run, source, length), usual, length // 2, "gradient", minimal=True, width=16)
    return plan.step(setting, budget)


@sepbench.attack("ddn", library="Foolbox")
def ddn(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's decoupled direction and norm attack in ℓ2 (Rony et al. 2019)."""
    require_norm(setting, L2, instead="fmn")

    def run(duels: Duels) -> Tensor:
        from foolbox.attacks.ddn import DDNAttack

        return launch(DDNAttack(init_epsilon=0.5, steps=duels.probe.budget), duels.model())

    return _classic("ddn", run, 100, setting, budget, gradients)


@sepbench.attack("deepfool", library="Foolbox")
def deepfool(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's DeepFool in ℓ2 or ℓ∞ (Moosavi-Dezfooli et al. 2016)."""
    require_norm(setting, L2, LINF, instead="fmn")

    def run(duels: Duels) -> Tensor:
        from foolbox.attacks.deepfool import L2DeepFoolAttack, LinfDeepFoolAttack

        kind = {L2: L2DeepFoolAttack, LINF: LinfDeepFoolAttack}[duels.probe.norm]
        return launch(kind(steps=duels.probe.budget, overshoot=0.002), duels.model())

    return _classic("deepfool", run, 50, setting, budget, gradients)


@sepbench.attack("carlini-wagner", library="Foolbox")
def carlini_wagner(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's Carlini–Wagner attack in ℓ2 (Carlini and Wagner 2017)."""
    require_norm(setting, L2, instead="fmn")

    def run(duels: Duels) -> Tensor:
        from foolbox.attacks.carlini_wagner import L2CarliniWagnerAttack

        # The optimiser works on the inverse tanh of the frame, where a feature that starts on a bound is stuck.
        model = duels.model(frame=Frame.wide)
        stepsize = 0.2 / math.sqrt(duels.probe.dimension) / model.frame.upper
        steps = max(1, duels.probe.budget // _CONSTANTS)
        return launch(L2CarliniWagnerAttack(_CONSTANTS, steps, stepsize, initial_const=1, abort_early=False), model)

    return _classic("carlini-wagner", run, 500, setting, budget, gradients)


@sepbench.attack("ead", library="Foolbox")
def ead(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto") -> Method:
    """Foolbox's elastic-net attack in ℓ1 (Chen et al. 2018)."""
    require_norm(setting, L1, instead="fmn")

    def run(duels: Duels) -> Tensor:
        from foolbox.attacks.ead import EADAttack

        steps = max(1, duels.probe.budget // (2 * _CONSTANTS))
        attack = EADAttack(
            _CONSTANTS, steps, 0.002, initial_const=20, regularization=0.02, decision_rule="L1", abort_early=False
        )
        return launch(attack, duels.model())

    return _classic("ead", run, 1000, setting, budget, gradients)
