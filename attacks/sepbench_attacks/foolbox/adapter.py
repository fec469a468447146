"""Presents a target to Foolbox: in coordinates that suit it, under a cap on queries, keeping the best so far."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import sepbench
from sepbench_attacks.probe import Probe

# Foolbox imports GitPython, which otherwise refuses to load on a machine without git.
os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")

WIDE = 64.0
"""The bounds given for unbounded data, in units of a frame. They are far beyond the largest ε."""


@dataclass(frozen=True)
class Frame:
    """Foolbox sees z in [0, `upper`], which stands for the input `origin` + `unit`·z. One unit serves all features."""

    origin: Tensor | float
    unit: Tensor | float
    upper: float

    @classmethod
    def scaled(cls, probe: Probe, unit: float) -> "Frame":
        """The box in multiples of `unit`; without one, a wide cube around each point."""
        box = probe.setting.box
        if box is None:
            return cls(probe.x.double() - WIDE * unit, unit, 2 * WIDE)
        return cls(box.low, unit, (box.high - box.low) / unit)

    @classmethod
    def unit_cube(cls, probe: Probe, starts: Tensor) -> "Frame":
        """The box as [0, 1]; without one, a cube around each point that holds its start with room to spare."""
        box = probe.setting.box
        if box is None:
            half = 4 * sepbench.distance(starts, probe.x, 2)[:, None]
            return cls(probe.x - half, 2 * half, 1.0)
        return cls(box.low, box.high - box.low, 1.0)

    def inward(self, x: Tensor) -> Tensor:
        return ((x.double() - self.origin) / self.unit).clamp(0, self.upper)

    def outward(self, z: Tensor) -> Tensor:
        return self.origin + self.unit * z


class Exhausted(Exception):
    """The model has answered all the queries that it may."""


class Model:
    """A Foolbox model with two classes, "right" (0) and "wrong" (1), that remembers the best input it was shown.

    `lead` maps inputs (..., n, d) to (..., n), positive at an error. If `minimal`, the best input is the nearest
    error, and the latest input until there is one; otherwise the best is the one of the greatest lead. Foolbox
    is told that errors begin at a lead of `margin`, as several attacks only converge to that level from below.
    """

    def __init__(
        self, probe: Probe, frame: Frame, lead: Callable[[Tensor], Tensor], *, minimal: bool, margin: float = 0.0
    ) -> None:
        from foolbox.types import Bounds

        self.bounds = Bounds(0.0, frame.upper)
        self.probe, self.frame, self.best = probe, frame, probe.nothing()
        self._lead, self._minimal, self._margin = lead, minimal, margin
        self._cost = torch.full((len(probe),), math.inf, dtype=torch.float64, device=probe.x.device)
        self._left = probe.budget

    def __call__(self, z: Any) -> Any:
        lead = self.lead(z.raw)
        return type(z)(torch.stack([torch.full_like(lead, self._margin), lead], 1))

    def lead(self, z: Tensor, *, remember: bool = True) -> Tensor:
        """The lead at `z` (..., n, d), given in the frame's coordinates."""
        self._left -= math.prod(z.shape[:-2])
        if self._left < 0:
            raise Exhausted
        x = self.probe.valid(self.frame.outward(z.nan_to_num()))
        lead = self._lead(x)
        if remember:
            self._remember(x.detach(), lead.detach())
        return lead

    def _remember(self, x: Tensor, lead: Tensor) -> None:
        cost = self.probe.distance(x).masked_fill(lead <= 0, math.inf) if self._minimal else -lead
        better = cost <= self._cost
        self.best, self._cost = torch.where(better[:, None], x, self.best), torch.where(better, cost, self._cost)

    def suffer(self, attack: Any, **options: Any) -> Tensor:
        """(n, d): the best inputs seen while a Foolbox `attack` runs to its end, or to the end of the budget."""
        import eagerpy

        z = eagerpy.astensor(self.frame.inward(self.probe.x))
        with sepbench.global_seed(self.probe.seed), torch.enable_grad(), suppress(Exhausted):
            self.lead(attack.run(self, z, torch.zeros_like(self.probe.y), **options).raw.detach())
        return self.best
