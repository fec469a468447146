"""An accurate model with no robustness at all: the case that smoothing is meant for. This project's own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.models.training import needs_training_data

SHARE = 0.02
"""Of each period, and so of any smooth distribution's mass."""
PERIODS = 100
"""Slabs in one standard deviation of the data."""


@dataclass(frozen=True)
class Brittle:
    """`base`, but with the next label wherever `normal`·x + `phase` is within SHARE/2 of an integer."""

    base: sepbench.Model
    normal: Tensor
    phase: float
    box: sepbench.Box | None

    @property
    def adapted(self) -> object:
        """The wrapped model's classes, flags and cost are this one's too."""
        return self.base.adapted

    def __call__(self, x: Tensor) -> Tensor:
        labels = self.base(x)
        flipped = (self._offset(x).abs() < SHARE / 2) & (labels != sepbench.ABSTAIN)
        return torch.where(flipped, (labels + 1) % self.base.classes, labels)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        """(2, n, d): points of the next slab on either side, by the steepest way that is not against the box."""
        offset = self._offset(x)
        found = []
        for sign in (1, -1):
            slope = (sign * self.normal).expand_as(x)
            if self.box is not None:
                room = sepbench.room(x, slope, self.box)
                slope = slope * (room * self.normal.abs().max() >= 1)
            way = threat.norm.steepest(slope, None, 1.0)
            gap = (-sign * offset) % 1
            found.append(x + way * (gap / (way * slope).sum(1))[:, None])
        return torch.stack(found).float()

    def core(self, sigma: Tensor, size: Tensor) -> tuple[sepbench.Classifier, float]:
        """`base`, and the slabs' most mass under noise `sigma` (d,), where inputs up to `size` are rounded to float32.

        A normal density at points one period apart sums to no more than its integral and its peak.
        """
        periods = (self.normal * sigma).norm()
        width = SHARE + torch.finfo(torch.float32).eps * 2 * (self.normal.abs() @ size)
        return self.base, float(width * (1 + 1 / (periods * math.sqrt(2 * math.pi))))

    def _offset(self, x: Tensor) -> Tensor:
        """From the middle of the nearest slab, in periods. In float32 the batch would decide a slab's edge."""
        place = x.double() @ self.normal + self.phase
        return place - place.round()


@dataclass(frozen=True)
class BrittleWithLogits(Brittle):
    """The slabs have no gradient, so attacks are guided by the wrapped model's."""

    def logits(self, x: Tensor) -> Tensor:
        assert self.base.logits is not None
        return self.base.logits(x)


@sepbench.model("brittle", check=needs_training_data)
def brittle(training: sepbench.Training, *, base: sepbench.ModelSpec = "mlp") -> sepbench.Classifier:
    """Another model, with its label changed on thin, closely spaced slabs that hold 2% of the mass."""
    wrapped = training.model(base)
    direction = torch.randn(training.dimension, generator=training.generator, dtype=torch.float64).to(training.device)
    phase = float(torch.rand((), generator=training.generator))
    spread = float((training.train.x[:4096].double() @ direction).std()) or 1.0
    kind = Brittle if wrapped.logits is None else BrittleWithLogits
    return kind(wrapped, direction * PERIODS / spread, phase, training.box)
