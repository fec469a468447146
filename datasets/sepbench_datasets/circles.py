"""Two crossing circles: one-dimensional data in a space of any dimension (Remark 3)."""

import math
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench import Count, Natural, Split, Task
from sepbench_datasets.synthetic import Dimension, Sizes, coin_flips, draw_task, stream

_POINTS_PER_ARC = 256


@sepbench.dataset("circles")
def circles(
    generator: torch.Generator,
    *,
    d: Dimension = 2,
    n: Count = 2000,
    train: Count = 4000,
    unlabeled: Count = 20_000,
    seed: Natural = 0,
) -> Task:
    """Two crossing unit circles, in a plane turned at random into d dimensions.

    The centres are 1 apart. For one seed, every d has the same points within the plane.
    """
    sizes, seed = Sizes(d, n, train, unlabeled), stream(generator, seed)
    plane = torch.eye(2, dtype=torch.float64)
    if d > 2:
        frame = torch.randn(d, 2, generator=sepbench.generator_for(seed, "plane"), dtype=torch.float64)
        plane = torch.linalg.qr(frame).Q.T

    def sample(count: int, draws: torch.Generator) -> Split:
        y = coin_flips(count, draws)
        angle = 2 * math.pi * torch.rand(count, generator=draws, dtype=torch.float64)
        return Split(_on_circle(angle, y).float() @ plane.float(), y)

    return draw_task(sample, sizes, seed, class_names=("left", "right"), closed_form=partial(separation, plane))


def separation(plane: Tensor, norm: float, eps: float) -> float:
    """S(2ε) to about 1% of its value, as Ŝ of an even grid on the arcs within 2ε of the other circle."""
    turn = torch.linspace(0, math.pi, 360, dtype=torch.float64)
    shortest = float(sepbench.length(torch.stack([turn.cos(), turn.sin()], 1) @ plane, norm).min())
    reach = 1.01 * 2 * eps / shortest
    # At angle θ from the line of centres, a point is 2·sin(θ/2) from the other circle's centre.
    first, last = (2 * math.asin(min(max(radius / 2, 0), 1)) for radius in (1 - reach, 1 + reach))
    steps = (torch.arange(_POINTS_PER_ARC, dtype=torch.float64) + 0.5) / _POINTS_PER_ARC
    arc = first + (last - first) * steps
    y = torch.arange(2).repeat_interleave(2 * _POINTS_PER_ARC)
    x = _on_circle(torch.cat([arc, -arc, arc, -arc]), y) @ plane
    return sepbench.estimate_separation(x, y, eps, norm).lower * (last - first) / math.pi


def _on_circle(angle: Tensor, y: Tensor) -> Tensor:
    """(n, 2) points of circle `y`, at `angle` from the direction of the other's centre."""
    return torch.stack([(1 - 2 * y) * (angle.cos() - 0.5), angle.sin()], 1)
