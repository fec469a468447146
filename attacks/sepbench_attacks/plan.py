"""Turns a search into a `Method`, and decides how many queries it gets. The clock never has a say."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

import sepbench
from sepbench import Auto, Count, Evidence, Method, NotApplicable, Partitioned, Query, Setting, Target
from sepbench_attacks.probe import BLOCK, Probe
from sepbench_verifiers.problems.norms import Norm

_MAX_POINTS = 1024
_CHEAP = 2e7
"""The operations for one input up to which a model gets the whole of each default budget."""

Budget: TypeAlias = Count | Auto
Search: TypeAlias = Callable[[Probe, float], Tensor]
"""Maps a probe and ε > 0 to candidates (n, d) or (k, n, d), within the probe's budget."""


@dataclass(frozen=True)
class Plan:
    """An attack and its queries per point and call: `usual`, or `frugal` where a query is costly (0: not at all).

    `width` is how many candidates per point the search holds at once, which sets how many points go together.
    If it `shrinks`, its default budget falls with the `thrift` of a costly model. `needed` raises `NotApplicable` where
    the attack would be a waste.
    """

    name: str
    search: Search
    usual: int
    frugal: int
    access: Literal["gradient", "black-box"] = "black-box"
    minimal: bool = False
    width: int = 64
    shrinks: bool = True
    needed: Callable[[Probe], None] = lambda probe: None

    def step(self, setting: Setting, budget: Budget = "auto", effort: float = 1.0) -> Method:
        """The attack under an explicit `budget`, or else under `effort` times its own."""
        scale = effort * (thrift(setting) if self.shrinks else 1)
        usual, frugal = (math.ceil(scale * each) if budget == "auto" else budget for each in (self.usual, self.frugal))
        seed = sepbench.seed_of(setting.generator.initial_seed(), self.name)

        def attack(target: Target, query: Query) -> Evidence:
            costly = target.sampled or (self.access == "black-box" and _has_tiny_cells(target, setting))
            moves = replace(query.moves, x=query.x.detach(), rules=query.rules.for_witnesses)
            probe = Probe(target, setting, moves, query.y.long(), frugal if costly else usual, seed)
            self.needed(probe)
            if not probe.budget:
                raise NotApplicable("it needs more queries than this costly defense is given by default; set `budget`")
            if not len(probe) or query.reach == 0:
                return Evidence(candidates=probe.nothing())
            rows = max(1, min(_MAX_POINTS, BLOCK // (self.width * probe.dimension)))
            parts = [self.search(probe[at : at + rows], query.reach) for at in range(0, len(probe), rows)]
            return Evidence(candidates=torch.cat(parts, -2))

        return Method(self.name, attack, "attack", self.access, self.minimal, usual, aware=True)


def thrift(setting: Setting) -> float:
    """The share of a default budget that the base model's counted cost allows: 1/20 for ResNet-50."""
    return min(1.0, math.sqrt(_CHEAP / max(1.0, setting.base.cost)))


def only_if_steady(probe: Probe) -> None:
    if probe.target.random:
        raise NotApplicable("the defense is random, so one answer says little; use apgd")


def _has_tiny_cells(target: Target, setting: Setting) -> bool:
    """Whether most queries land in a cell of their own, so that each pays for a whole vote."""
    if setting.dimension <= 4 or not isinstance(target.classifier, Partitioned):
        return False
    offsets = sepbench.sample_ball(32, setting.dimension, setting.threat.norm, sepbench.generator_for("cells"))
    x = (target.points.x[:4, None] + setting.for_defense().threat.reach * offsets.to(target.points.x)).flatten(0, 1)
    return len(target.classifier.cells(x).unique()) > 0.5 * len(x)


def by_dimension(setting: Setting, low: int, middle: int, high: int) -> int:
    """A figure for inputs of up to 4, up to 128, or more dimensions, where a query costs far more."""
    return low if setting.dimension <= 4 else middle if setting.dimension <= 128 else high


def require_norm(setting: Setting, *norms: Norm, instead: str) -> None:
    if setting.threat.norm not in norms:
        names = " and ".join(norm.symbol for norm in norms)
        raise NotApplicable(f"it works in {names} only; use {instead}")
