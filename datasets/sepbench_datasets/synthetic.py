"""What the synthetic tasks share: independent splits drawn from one distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

import sepbench
from sepbench import InputError, Split, Task

MAX_VALUES = 250_000_000
"""Over all splits: 1 GB of float32."""

Dimension: TypeAlias = Annotated[int, Field(ge=2, le=10_000)]
Sampler: TypeAlias = Callable[[int, torch.Generator], Split]
"""Draws that many independent labelled points."""


@dataclass(frozen=True)
class Sizes:
    """The rows of each split, for inputs of dimension `d`. Validation has a quarter as many as training."""

    d: int
    test: int
    train: int
    unlabeled: int

    def __post_init__(self) -> None:
        values = self.d * (self.test + self.train + self.validation + self.unlabeled)
        if values > MAX_VALUES:
            raise InputError(f"{values:,} values, and the limit is {MAX_VALUES:,}. Lower d, n, train or unlabeled.")

    @property
    def validation(self) -> int:
        return max(1, self.train // 4)


def stream(generator: torch.Generator, seed: int) -> int:
    """The seed of everything random in a task, from the harness's generator and the `seed` parameter."""
    return sepbench.seed_of(sepbench.draw_seed(generator), seed)


def draw_task(sample: Sampler, sizes: Sizes, seed: int, **details: Any) -> Task:
    """Each split has a stream of its own, so that resizing one leaves the others as they are."""
    train, validation, test, unlabeled = (
        sample(getattr(sizes, name), sepbench.generator_for(seed, name))
        for name in ("train", "validation", "test", "unlabeled")
    )
    return Task(train, validation, test, unlabeled.x, **details)


def coin_flips(count: int, generator: torch.Generator) -> Tensor:
    """(count,) labels, 0 or 1 with equal probability."""
    return torch.randint(2, (count,), generator=generator)


def directions(count: int, d: int, generator: torch.Generator) -> Tensor:
    """(count, d) float32 points, uniform on the unit sphere."""
    x = torch.randn(count, d, generator=generator)
    return x.div_(sepbench.length(x, 2)[:, None])


@dataclass(frozen=True)
class Gap:
    """S(2ε) of two classes of equal mass, outside the range of ε over which they come to meet.

    No two points of different classes are closer than `nearest` in ℓ2, and all the mass can be paired off within
    `paired`. In other norms, both carry over by the equivalence of norms in `d` dimensions.
    """

    nearest: float
    paired: float
    d: int

    def __call__(self, norm: float, eps: float) -> float | None:
        if 2 * eps >= self.paired * sepbench.norm_ratio(2, norm, self.d):
            return 0.5
        return 0.0 if 2 * eps * sepbench.norm_ratio(norm, 2, self.d) < self.nearest else None
