"""Attacks and verifiers are stages of one kind: each is shown undecided points, and answers with evidence.

The harness runs cheap proofs, then attacks, then dear proofs, each on the points that are still undecided.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.target import Target
from sepbench_verifiers.problems.norms import Norm

DEFAULT_BUDGET = 100_000
Access: TypeAlias = Literal["white-box", "gradient", "black-box"]
Phase: TypeAlias = Literal["cheap proof", "attack", "dear proof"]


@dataclass(frozen=True)
class Query:
    """One bounded chunk of correctly classified points, and what is known of them. A stage may write to its tensors."""

    x: Tensor
    """(n, d) float32."""
    y: Tensor
    """(n,) int64."""
    norm: Norm
    box: Box | None
    lower: Tensor
    """(n,) float64: the radius proved so far, or 0."""
    upper: Tensor
    """(n,) float64: the distance to the nearest error found so far, or infinity."""
    radii: tuple[float, ...]
    """The positive radii to decide, ascending. Evidence at any other radius is kept too."""
    budget: float
    """The `Method`'s budget for each point: queries for an attack, and its own unit of counted work for a proof."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", Norm(self.norm))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Query":
        return replace(self, x=self.x[rows], y=self.y[rows], lower=self.lower[rows], upper=self.upper[rows])

    @property
    def reach(self) -> float:
        """The largest radius."""
        return self.radii[-1]

    def open(self, radius: float) -> Tensor:
        """(n,) the points that are neither proved safe nor broken at `radius`."""
        return (self.lower < radius) & (radius < self.upper)


@dataclass(frozen=True)
class Evidence:
    """What a stage found: proofs, likely errors, or both."""

    radius: Tensor | None = None
    """(n,): the classifier answers `y[i]` at every valid input within `radius[i]` of `x[i]`; 0 proves nothing.

    Where rejection is allowed, it may also abstain there. A radius equal to one of the query's counts for it.
    """
    alpha: float = 0.0
    """The chance that any one radius is false. With 0, an error inside a radius is a false certificate."""
    candidates: Tensor | None = None
    """(n, d) or (k, n, d) inputs likely to be misclassified; a row of NaN stands for none. Each is rechecked."""
    flags: tuple[str, ...] = ()
    """Reasons to doubt the row, which every table then shows."""


Stage: TypeAlias = Callable[[Target, Query], Evidence]
"""An attack or a verifier. It may raise `NotApplicable`, which is recorded with its reason."""


@dataclass(frozen=True)
class Method:
    """A stage, and what the harness needs to know to run it.

    An attack that is not `minimal` is called once for each ε, with that radius alone, and must stay within it. A
    `minimal` attack and a proof are called with all the radii, and their candidates may lie at any distance.
    `budget` is for each point and call; the harness holds an attack to it. `chunk` caps the points of a call.
    """

    name: str
    stage: Stage
    phase: Phase = "dear proof"
    access: Access = "white-box"
    minimal: bool = False
    budget: float = DEFAULT_BUDGET
    chunk: int = 1024
