"""Attacks and verifiers are stages of one kind: each is shown undecided points, and answers with evidence.

The harness runs quick bounds, then attacks, then searches for proofs, each on the points that are still undecided.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeAlias, runtime_checkable

from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.moves import Moves
from sepbench.contracts.proofs import Proofs
from sepbench.contracts.rules import PLAIN, Rules
from sepbench.contracts.target import Target
from sepbench_verifiers.problems.norms import Norm
from sepbench_verifiers.problems.regions import Regions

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
    aims: Tensor | None = None
    """(n,) float64, only for a `pointwise` method: each point's own radius to decide. `radii` is then the largest."""
    places: Tensor | None = None
    listener: "Callable[[Tensor, Evidence, bool], None] | None" = None
    """With `places`, the harness's end of `report`."""
    rules: Rules = PLAIN
    """Plain, unless the method is `aware`. Radii and distances are then in their units."""
    bounds: Tensor | None = None
    """(n, 2, d): the ends of each point's own box, if the `rules` have them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "norm", Norm(self.norm))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Query":
        each = {name: getattr(self, name) for name in ("x", "y", "lower", "upper", "aims", "places", "bounds")}
        return replace(self, **{name: value[rows] for name, value in each.items() if value is not None})

    @property
    def moves(self) -> Moves:
        """What the adversary may do to these points."""
        return Moves(self.x, self.norm, self.box, self.rules, self.bounds)

    def regions(self, eps: float | Tensor) -> Regions:
        """The sets that a proof at `eps`, a number or (n,), must cover."""
        return self.moves.regions(eps)

    @property
    def target(self) -> int | None:
        """The only answer that counts as an error, if there is one. No point of the query has this label."""
        return self.rules.target

    @property
    def goals(self) -> Tensor:
        """(k, n) float64: the radii to decide at each point, ascending. They are `aims`, or else `radii`."""
        if self.aims is not None:
            return self.aims[None]
        return self.lower.new_tensor(self.radii)[:, None].expand(-1, len(self))

    def report(self, evidence: "Evidence", *, finished: bool = True) -> None:
        """Hand in evidence about these points before the stage returns, as in `query[rows].report(…)`.

        It shows in the progress, and outlives a kill. A job that resumes does not ask again about `finished` points.
        """
        if self.listener and self.places is not None:
            self.listener(self.places, evidence, finished)

    @property
    def reach(self) -> float:
        """The largest radius."""
        return self.radii[-1]

    def open(self, radius: float | Tensor) -> Tensor:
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
    A `pointwise` proof reads `Query.goals`, so that one call can ask for another radius at each point.
    An `aware` method honours `Query.moves` and `Query.target`. Any other is asked about a plain ball around them.
    A run with `--proofs` calls `proofs` last, with the certified points and their radii as `Query.aims`.
    """

    name: str
    stage: Stage
    phase: Phase = "dear proof"
    access: Access = "white-box"
    minimal: bool = False
    budget: float = DEFAULT_BUDGET
    chunk: int = 1024
    pointwise: bool = False
    aware: bool = False
    proofs: Callable[[Target, Query], Proofs] | None = None


@runtime_checkable
class Provable(Protocol):
    def proofs(self, query: Query) -> Proofs:
        """Write out a defense's own certificate, as `Method.proofs` does a verifier's."""
