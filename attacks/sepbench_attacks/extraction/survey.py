"""Finds places where the label changes, and fits a linear model through them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench import Logits
from sepbench_attacks.line_search import pool
from sepbench_attacks.probe import Probe

BISECTIONS = 14
_WIDENINGS = (1.0, 8.0, 64.0)
COST = BISECTIONS + len(_WIDENINGS)
"""The most queries that one crossing takes."""


@dataclass(frozen=True)
class Crossings:
    """m short segments, each with different labels at its two ends."""

    ends: Tensor
    """(2, m, d)"""
    labels: Tensor
    """(2, m)"""
    spread: float
    """The size of the noise that took data to the segments, per feature."""


def bisect(probe: Probe, ends: Tensor, labels: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Halve segments `ends` (2, m, d) `steps` times, keeping the `labels` (2, m) at their ends different."""
    (near, far), (own, other) = ends, labels
    for _ in range(steps):
        middle = torch.lerp(near, far, 0.5)
        answer = probe.target(middle)
        same = answer == own
        near, far, other = (
            middle.where(same[:, None], near),
            far.where(same[:, None], middle),
            other.where(same, answer),
        )
    return torch.stack([near, far]), torch.stack([own, other])


def widest(probe: Probe) -> float:
    """The widest range of a feature; infinite without a box."""
    if probe.setting.box is None:
        return math.inf
    low, high = probe.setting.box.ends(probe.x)
    return float((high - low).max())


def find_crossings(probe: Probe, count: int) -> Crossings | None:
    """Crossings between noisy data, with every label equally likely; None if only one label shows.

    They depend on the data as a whole, and not on the probe's own points.
    """
    data, generator = pool(probe).x, probe.generator("crossings")
    centres = data[torch.randint(len(data), (count,), generator=generator).to(data.device)]
    noise = probe.normal(count, "cloud") * torch.linspace(0.1, 1, count, device=data.device)[:, None]
    for widening in _WIDENINGS:
        spread = widening * max(float(data.std(0, correction=0).median()), probe.setting.threat.reach)
        spread = min(spread, widening * widest(probe) / 2)
        cloud = probe.in_range(centres + spread * noise)
        labels = probe.target(cloud)
        sizes = labels.unique(return_counts=True)[1].cpu()
        if len(sizes) > 1 and sizes.max() < 0.98 * count:
            break
    if len(sizes) < 2:
        return None
    one = torch.randint(len(sizes), (count,), generator=generator)
    groups = torch.stack([one, (one + torch.randint(1, len(sizes), (count,), generator=generator)) % len(sizes)])
    places = (sizes.cumsum(0) - sizes)[groups] + torch.randint(2**31, (2, count), generator=generator) % sizes[groups]
    rows = labels.argsort(stable=True)[places.to(data.device)]
    return Crossings(*bisect(probe, cloud[rows], labels[rows], BISECTIONS), spread)


def fit_linear(ends: Tensor, labels: Tensor, classes: int) -> Logits | None:
    """Linear scores s whose ties pass through the crossings; None if those between real classes do not fix them.

    Minimises Σ (s_a − s_b)² at the middles of crossings from label a to label b, which fixes s up to a factor.
    The constraint that s_a − s_b falls along the segments fixes the factor and its sign.
    """
    real = (labels >= 0).all(0)
    ends, labels = ends[:, real].double(), labels[:, real]
    if labels.shape[1] <= ends.shape[2]:
        return None
    middle = ends.mean(0)
    centre, scale = middle.mean(0), middle.std(0)
    scale = scale.clamp(min=1e-3 * float(scale.median()) + 1e-30)
    size = len(centre) + 1
    inputs = torch.nn.functional.pad((middle - centre) / scale, (0, 1), value=1.0)
    falls = torch.nn.functional.pad(torch.nn.functional.normalize((ends[0] - ends[1]) / scale, dim=1), (0, 1))
    gram, pull = inputs.new_zeros(classes, size, classes, size), inputs.new_zeros(classes, size)
    pull.index_add_(0, labels[0], falls).index_add_(0, labels[1], -falls)
    pairs = labels.amin(0) * classes + labels.amax(0)
    for pair in pairs.unique().tolist():
        a, b = divmod(pair, classes)
        block = inputs[pairs == pair].T @ inputs[pairs == pair]
        for row, column, sign in ((a, a, 1), (b, b, 1), (a, b, -1), (b, a, -1)):
            gram[row, :, column] += sign * block
    # Scores matter only by their differences, so the first class that was seen keeps a score of 0.
    seen = labels.unique()
    free = seen[1:]
    system = gram[free][:, :, free].reshape(len(free) * size, -1)
    system.diagonal().add_(1e-9 * len(inputs))
    weights = torch.zeros_like(pull)
    solution, singular = torch.linalg.solve_ex(system, pull[free].flatten())
    if singular:
        return None
    weights[free] = solution.view(-1, size)
    weights /= weights.abs().max().clamp(min=1e-300)
    bias = torch.full_like(weights[:, -1], -1e9).index_copy_(0, seen, weights[seen, -1])
    return lambda x: (x.double() - centre) / scale @ weights[:, :-1].T + bias
