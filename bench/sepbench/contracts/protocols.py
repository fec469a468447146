"""What a classifier must do, and the optional protocols through which it can offer more.

Inputs are flat float32 batches of shape (n, d), images too. Labels are int64 in `range(classes)`.
Answers are on the device of the input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves

ABSTAIN = -1
"""The label for "no answer". It counts as an error."""

Classifier: TypeAlias = Callable[[Tensor], Tensor]
"""Maps (n, d) inputs to (n,) integer labels, `ABSTAIN` among them."""

Logits: TypeAlias = Callable[[Tensor], Tensor]
"""Maps (n, d) inputs to (n, classes) scores that torch can differentiate."""


@dataclass(frozen=True)
class Certificate:
    """The classifier answers `y[i]` at every valid input closer to `x[i]` than `radius[i]`.

    `radius` is (n,) float64, and 0 where nothing is proven. Each claim may be false with probability
    `alpha`; with `alpha == 0`, a witness against it is a hard error.
    """

    radius: Tensor
    alpha: float = 0.0


@runtime_checkable
class Certifier(Protocol):
    def certify(self, x: Tensor, y: Tensor, threat: Threat) -> Certificate | None:
        """Prove what can be proven, or return None if there is no method for this norm.

        Only the radii in `threat.eps` are scored, and a radius equal to one of them counts for it.
        """


@runtime_checkable
class Differentiable(Protocol):
    def logits(self, x: Tensor) -> Tensor:
        """(n, classes) scores whose gradient guides attacks. They need only resemble the classifier."""


@runtime_checkable
class Searchable(Protocol):
    def candidates(self, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """(n, d) or (k, n, d) inputs, as near to `x` as possible, likely not to be labelled `y`.

        A row of NaN stands for no candidate. The harness rechecks each one.
        """


@runtime_checkable
class Aware(Protocol):
    """A defense whose search knows units, whole numbers, one-way features, a box for each point and a target class.

    Without this, `certify` and `candidates` are asked about a plain ball that contains all the allowed inputs.
    """

    def search_within(self, moves: Moves, y: Tensor, threat: Threat) -> tuple[Certificate, Tensor]:
        """What `certify` and `candidates` give, for the inputs `moves` and the errors that `threat.rules` count."""


@runtime_checkable
class Sampled(Protocol):
    """Answers are Monte Carlo tests about an ideal classifier, so an abstention is no witness."""

    def stand_in(self) -> Classifier:
        """A cheap deterministic copy for attacks to query, with frozen noise of its own."""


@runtime_checkable
class Resolvable(Protocol):
    """A `Sampled` defense that can look harder at its ideal classifier than its usual answer does."""

    def resolve(self, x: Tensor) -> Tensor:
        """(n,) the ideal classifier's labels, each wrong with chance at most α, or `ABSTAIN` where it cannot tell.

        The harness asks only about inputs on which the defense abstained.
        """


@runtime_checkable
class Screened(Protocol):
    """A built-in `Sampled` defense that can tell cheaply which candidates are not worth its full tests."""

    def may_err(self, x: Tensor, y: Tensor) -> Tensor:
        """(n,) false where the answer is very unlikely to be anything but `y`, even an abstention."""


@runtime_checkable
class Redrawable(Protocol):
    def redraw(self, generator: torch.Generator) -> Classifier:
        """The same defense with independent random bits, which depend on `generator` alone."""


@runtime_checkable
class Partitioned(Protocol):
    def cells(self, x: Tensor) -> Tensor:
        """(n,) int64 ids, equal within one call exactly when two rows share a cell; −1 outside all cells."""

    def padding(self, x: Tensor, norm: float) -> Tensor:
        """(n,) float64: a smaller ℓp ball around each row stays in its cell. The paper's certificate."""


@runtime_checkable
class Tuned(Protocol):
    def chosen(self) -> Mapping[str, float | int | str]:
        """The values given to parameters that were left at `auto`."""


@runtime_checkable
class Measured(Protocol):
    def statistics(self, x: Tensor) -> Mapping[str, float]:
        """Figures worth recording about the classifier on the clean points `x`."""
