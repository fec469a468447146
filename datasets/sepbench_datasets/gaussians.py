"""Two Gaussians, whose S(2ε) is known in every norm."""

import math
from functools import partial

import torch

import sepbench
from sepbench import Count, Natural, Positive, Split, Task
from sepbench_datasets.synthetic import Sizes, coin_flips, draw_task, stream


@sepbench.dataset("gaussians")
def gaussians(
    generator: torch.Generator,
    *,
    d: Count = 2,
    mean: Positive = 1.0,
    sigma: Positive = 0.35,
    n: Count = 2000,
    train: Count = 4000,
    unlabeled: Count = 20_000,
    seed: Natural = 0,
) -> Task:
    """Two overlapping Gaussians, N(±μ, σ²I), with equal priors.

    μ has ℓ2 length `mean` and lies on the main diagonal, so that no grid is aligned with the best boundary.
    """

    def sample(count: int, draws: torch.Generator) -> Split:
        y = coin_flips(count, draws)
        noise = torch.randn(count, d, generator=draws).mul_(sigma)
        return Split(noise.add_((2 * y[:, None] - 1) * (mean / math.sqrt(d))), y)

    return draw_task(
        sample,
        Sizes(d, n, train, unlabeled),
        stream(generator, seed),
        class_names=("-1", "+1"),
        closed_form=partial(separation, d, mean, sigma),
    )


def separation(d: int, mean: float, sigma: float, norm: float, eps: float) -> float:
    """S(2ε) = Φ(−min ‖μ − z‖₂ / σ) over ‖z‖p ≤ ε (Bhagoji et al. 2019). By symmetry, z lies along μ."""
    margin = max(0.0, mean - eps * d ** (1 / 2 - 1 / norm))
    return math.erfc(margin / sigma / math.sqrt(2)) / 2
