"""Concentric spheres: separable by a known margin, and of full intrinsic dimension."""

import torch

import sepbench
from sepbench import Count, Natural, Split, Task
from sepbench_datasets.synthetic import Dimension, Gap, Sizes, coin_flips, directions, draw_task, stream

GAP = 0.3


@sepbench.dataset("spheres")
def spheres(
    generator: torch.Generator,
    *,
    d: Dimension = 2,
    n: Count = 2000,
    train: Count = 4000,
    unlabeled: Count = 20_000,
    seed: Natural = 0,
) -> Task:
    """Two concentric spheres, of radii 1 and 1.3."""

    def sample(count: int, draws: torch.Generator) -> Split:
        y = coin_flips(count, draws)
        return Split(directions(count, d, draws).mul_(1 + GAP * y[:, None]), y)

    return draw_task(
        sample,
        Sizes(d, n, train, unlabeled),
        stream(generator, seed),
        class_names=("inner", "outer"),
        closed_form=Gap(GAP, GAP, d),
    )
