"""Presents a target to Foolbox: in coordinates that suit it, under a cap on queries, keeping the best so far."""

import math
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import sepbench
from sepbench_attacks.guides.guide import gradient
from sepbench_attacks.probe import Probe

WIDE = 64.0
"""The bounds given for unbounded data, in units of a frame. They are far beyond the largest ε."""
MARGIN = 1e-3
"""The lead at which Foolbox is told that errors begin, as several attacks only converge to it from below."""


@cache
def load_foolbox() -> None:
    """Import Foolbox, which takes a second, without what its own imports have to say."""
    # GitPython otherwise refuses to load on a machine without git.
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    # Its blur attack, which is not used here, takes `gaussian_filter` from a module that SciPy has deprecated.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import_module("foolbox")


@dataclass(frozen=True)
class Frame:
    """Foolbox sees z in [0, `upper`], which stands for the input `origin` + `unit`·z. The ball is round in z."""

    origin: Tensor | float
    unit: Tensor | float
    upper: float

    @classmethod
    def scaled(cls, probe: Probe, unit: float) -> "Frame":
        """The box in multiples of `unit`, or a wide cube if there is none that two numbers describe."""
        box = probe.setting.box
        if box is None or not box.uniform or probe.moves.unit is not None:
            return cls.wide(probe, unit)
        return cls(box.low, unit, float(box.high - box.low) / unit)

    @classmethod
    def wide(cls, probe: Probe, unit: float) -> "Frame":
        """A cube centred on each point, whose bounds never bind. The model then clips to the box by itself."""
        size = unit * probe.unit.double()
        return cls(probe.x.double() - WIDE * size, size, 2 * WIDE)

    @classmethod
    def unit_cube(cls, probe: Probe, starts: Tensor) -> "Frame":
        """A uniform box as [0, 1]; otherwise a cube around each point that holds its start with room to spare."""
        box = probe.setting.box
        if box is None or not box.uniform or probe.moves.unit is not None:
            half = 4 * probe.unit * ((starts.double() - probe.x) / probe.unit).norm(dim=1, keepdim=True)
            return cls(probe.x - half, 2 * half, 1.0)
        return cls(box.low, box.high - box.low, 1.0)

    @property
    def bounds(self) -> Any:
        from foolbox.types import Bounds

        return Bounds(0.0, self.upper)

    def inward(self, x: Tensor) -> Tensor:
        return ((x.double() - self.origin) / self.unit).clamp(0, self.upper)

    def outward(self, z: Tensor) -> Tensor:
        return self.origin + self.unit * z


class Exhausted(Exception):
    """The model has answered all the queries that it may."""


class Scores:
    """A Foolbox model with two classes, "right" (0) and "wrong" (1), that remembers the best input it was shown.

    `lead` maps inputs (n, d) to (n,), positive at an error. If `minimal`, the best input is the nearest error, and
    the latest input until there is one; otherwise it is the one of the greatest lead.
    """

    def __init__(self, probe: Probe, frame: Frame, lead: Callable[[Tensor], Tensor], *, minimal: bool) -> None:
        self.probe, self.frame, self.bounds, self.best = probe, frame, frame.bounds, probe.nothing()
        self.latest = frame.inward(probe.x)
        self.low, self.high = map(frame.inward, probe.moves.limits)
        self._lead, self._minimal, self._left = lead, minimal, probe.budget
        self._cost = torch.full((len(probe),), math.inf, dtype=torch.float64, device=probe.x.device)

    def __call__(self, z: Any) -> Any:
        lead = self.lead(z.raw)
        return type(z)(torch.stack([torch.full_like(lead, MARGIN), lead], 1))

    def lead(self, z: Tensor) -> Tensor:
        if self._left <= 0:
            raise Exhausted
        self._left, self.latest = self._left - 1, z.detach()
        x = self.frame.outward(z.nan_to_num()).float().clamp(*self.probe.moves.limits)
        given = x.detach().requires_grad_(x.requires_grad)
        lead = self._lead(given.clone())
        self._remember(x.detach(), lead.detach())
        if not x.requires_grad:
            return lead.detach()
        # Foolbox calls `backward`, which would fill `.grad` in the user's module. It gets the tangent plane instead.
        slope = gradient(lead, given)
        return lead.detach() + ((x - x.detach()) * slope * (self.low < self.high)).sum(1)

    def _remember(self, x: Tensor, lead: Tensor) -> None:
        size = self.probe.length(x.double() - self.probe.x).nan_to_num(math.inf, math.inf)
        cost = size.masked_fill(~(lead > 0), math.inf) if self._minimal else -lead
        better = cost <= self._cost
        self.best, self._cost = x.where(better[:, None], self.best), cost.where(better, self._cost)


class Labels:
    """The same two classes from the target's labels alone, with the nearest error as the best input.

    Each point pays for its own queries. Once it has none left, it is told that everything is an error, which
    ends Foolbox's loops for it. An error asked about twice in a row is answered from memory: that is free, and
    satisfies Foolbox's assertions even if the target is random.
    """

    def __init__(self, probe: Probe, frame: Frame, starts: Tensor) -> None:
        self.probe, self.frame, self.bounds, self.best = probe, frame, frame.bounds, starts
        self._known = frame.inward(starts)
        self._left = torch.full_like(probe.y, probe.budget)

    def __call__(self, z: Any) -> Any:
        wrong = self.wrong(z.raw)
        return type(z)(torch.stack([~wrong, wrong], 1).to(z.raw.dtype))

    def wrong(self, z: Tensor) -> Tensor:
        """(n,) verdicts on `z` (n, d)."""
        if not (self._left > 0).any():
            raise Exhausted
        asked = (z != self._known).any(1) & (self._left > 0)
        x = self.probe.valid(self.frame.outward(z.nan_to_num()))
        hit = torch.zeros_like(asked)
        hit[asked] = self.probe.target.fooled(x[asked], self.probe.y[asked])
        self._left -= asked.long()
        self._known = z.where(hit[:, None], self._known)
        self.best = self.probe.nearer(self.best, x.where(hit[:, None], self.best))
        return hit | ~asked

    def sample(self, z: Tensor) -> Tensor:
        """(k, n) verdicts on `z` (k, n, d), in one call of the target, and forgotten at once."""
        asked = self._left >= len(z)
        wrong = asked.new_ones(z.shape[:2])
        wrong[:, asked] = self.probe[asked].wrong(self.probe.valid(self.frame.outward(z))[:, asked])
        self._left = (self._left - len(z)).clamp(min=0)
        return wrong


def launch(attack: Any, model: Scores | Labels, **options: Any) -> Tensor:
    """(n, d): the best inputs seen while a Foolbox `attack` runs to its end, or to the end of the budget."""
    from eagerpy.astensor import astensor

    probe = model.probe
    z = astensor(model.frame.inward(probe.x))
    with sepbench.global_seed(probe.seed), torch.enable_grad(), suppress(Exhausted):
        attack.run(model, z, torch.zeros_like(probe.y), **options)
    return model.best
