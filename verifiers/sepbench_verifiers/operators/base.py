"""What an operator provides. A method asks for these, never for an operator's kind.

Values and ranges are flat, (n, size). An operator has a formula, and the model computes it
in floating point, so the model's value may differ from the formula's by `rounding`. Intervals and relaxations hold for
the model's value, when they are worked out in float64. Gradients flow through them, to the ranges and the parameters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

if TYPE_CHECKING:
    from sepbench_verifiers.operators.affine import Affine

UNIT = 2.0**-24
"""The relative error of one rounding to float32."""
FINE_UNIT = 2.0**-40
"""Stands for `UNIT` where the model rounds to float64, or not at all. It covers our own arithmetic too."""
UNDERFLOW = 1e-30
LARGEST = 1e30
"""Beyond this, float32 might overflow. Nothing is proved where a node's range reaches it, or is NaN."""


class Range(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def magnitude(self) -> Tensor:
        return self.high.maximum(-self.low)

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def width(self) -> Tensor:
        return self.high - self.low

    def widened(self, error: Tensor | float) -> "Range":
        return Range(self.low - error, self.high + error)


class Relaxation(Protocol):
    """Linear bounds on an operator in n domains, each of which has its own ranges for the inputs."""

    @property
    def start(self) -> Tensor | None:
        """(p, n): good parameters, from which to optimise. None if there are none."""

    def pull(self, columns: Tensor, parameters: Tensor | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        """For k linear functions in each domain, `columns` (outputs, n, k): columns gᵢ (size of input i, n, k) and a
        constant c (n, k), with `columns`·output ≥ Σ gᵢ·inputᵢ + c.

        It holds for any `parameters` (p, n, k or 1) in [0, 1]. The result has the type of the columns.
        """


Add: TypeAlias = Callable[..., int]
"""`add(operator, *sources)` appends a node to a graph, and returns its number."""


class Operator(ABC):
    """What is None or False here is not provided, and a method cannot assume it."""

    @property
    @abstractmethod
    def inputs(self) -> tuple[int, ...]:
        """The size of each input."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @abstractmethod
    def __call__(self, *inputs: Tensor) -> Tensor:
        """The formula."""

    @abstractmethod
    def rounding(self, *ranges: Range) -> Tensor:
        """How far the model may put each output from the formula, while the inputs are in their `ranges`."""

    @abstractmethod
    def interval(self, *ranges: Range) -> Range:
        """Holds the model's outputs. It is not finite where an input may leave the formula's domain."""

    @classmethod
    @abstractmethod
    def examples(cls) -> Iterator["Operator"]:
        """Small instances. The tests check every guarantee on each, for every subclass that exists."""

    @property
    def affine(self) -> "Affine | None":
        """The formula as maps and a bias."""
        return None

    @property
    def hinge(self) -> bool:
        """Whether the output is max(input, 0), exactly."""
        return False

    @property
    def entrywise(self) -> bool:
        """Whether output j reads only entry j of each input, and `relax` gives `Planes`."""
        return False

    @property
    def lipschitz(self) -> float | None:
        """The most that the formula stretches ℓ2 distances, for an operator of one input that is not affine."""
        return None

    @property
    def rounding_growth(self) -> float:
        """Given with `lipschitz`: in ℓ2, the rounding at z + δ is at most that at z plus this times ‖δ‖."""
        return 0.0

    def lower(self, add: Add, *sources: int, reference: tuple[Tensor, ...]) -> int:
        """Add nodes with the same formula and no less rounding, each of them affine or with a `relax`.

        Returns the last. `reference` holds typical inputs (size,), which may guide a choice among such rewrites.
        """
        return add(self, *sources)

    def relax(self, *ranges: Range) -> Relaxation:
        """For ranges (n, size). The heavy work is done here, once, and `pull` is cheap."""
        raise NotImplementedError

    def split(self, *ranges: Range) -> tuple[Tensor, ...]:
        """For each entry of each input, the point at which to cut its range. NaN where a tighter range is no gain."""
        return tuple(each.middle.where(each.low < each.high, torch.nan) for each in ranges)


def gamma(steps: float, unit: float) -> float:
    """The relative error after `steps` roundings (Higham 2002). It is infinite where the error could reach 100%."""
    return steps * unit / (1 - steps * unit) if steps * unit < 0.5 else math.inf
