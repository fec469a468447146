"""What reading a model gives: the user's own way to call it, and what it says of itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from sepbench.adapters.readings import Reading

Form: TypeAlias = Literal["tensor", "array", "frame"]


@dataclass(frozen=True)
class Translation:
    """A torch module that should give the original's outputs, or, for one that gives labels, a score for each class.

    It serves gradients and proofs, and decides nothing.
    """

    module: nn.Module
    approximate: bool = False
    """Whether it is known to be good for gradients only."""
    inner: Callable[[Tensor], list[tuple[Tensor, Tensor]]] | None = None
    """From the model's input to the values before its saturating last layers: the module's, and the original's."""


@dataclass(frozen=True)
class Original:
    """`answer` is the user's own model. It decides every clean point and every witness."""

    answer: Callable[[Any], Any]
    forms: tuple[Form, ...] = ("tensor",)
    """What it may take, likeliest first."""
    dtype: torch.dtype | None = None
    """That of its weights, if it has any."""
    translations: tuple[Translation, ...] = ()
    """The first that agrees with it is used."""
    untranslated: str = ""
    """Why it has none, as a clause, where its user would expect one."""
    classes: tuple[str, ...] = ()
    """Its own names for its classes, in its order."""
    labels: bool = False
    """Whether it is known to answer with labels: with its `classes`, if it has any."""
    numbered: bool = False
    """Whether those are only places among its scores, and not the labels that it was fitted on."""
    scores: tuple[Callable[[Any], Any], ...] = ()
    """For one that gives labels, what may give a score for each of its classes. The first that does is used."""
    columns: tuple[str, ...] = ()
    """The names of the columns that it was fitted on."""
    width: int | None = None
    """How many columns it was fitted on."""
    estimator: Any = None
    """The library's own object, for the verifiers of trees and linear models."""
    reading: Reading = field(default_factory=Reading)
    """What its kind settles."""
    operations: float | None = None
    """A guess at what one input costs outside torch."""
