"""How a baseline chooses a parameter left at `auto`: by certified accuracy on validation points."""

import torch
from torch import Tensor

import sepbench

POINTS = 128


def subsample(x: Tensor, count: int) -> Tensor:
    """The numbers of at most `count` shuffled rows of `x`. Alike for every seed, so no defense turns random."""
    return torch.randperm(len(x), generator=sepbench.generator_for("subsample"))[:count].to(x.device)


def validation_sample(setting: sepbench.Setting) -> sepbench.Split:
    return setting.validation[subsample(setting.validation.x, POINTS)]


def merit(correct: Tensor, radius: Tensor, threat: sepbench.Threat) -> float:
    """The share of points that are `correct` with a `radius` of at least ε, averaged over the threat's ε.

    Clean accuracy counts for a tenth as much, so that it decides where nothing can be certified.
    """
    robust = [float((correct & (radius.clamp(min=0) >= eps)).double().mean()) for eps in threat.eps]
    return sum(robust) / len(robust) + 0.1 * float(correct.double().mean())
