"""What plugins are given. Neither object holds a test point."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from sepbench.contracts.box import Box
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.rules import PLAIN
from sepbench.contracts.task import Split, Task

Fit: TypeAlias = Callable[[nn.Module, Callable[[torch.Generator], object]], None]

LATER = "added later"
_T = TypeVar("_T")
Later: TypeAlias = Annotated[_T, LATER]
"""Marks a parameter that a released model plugin gains, as in `ibp: Later[float] = 0.0`.

A model's seed follows its parameters. At its default this one is left out, so older specs train the same weights.
"""


def _fit_unstored(module: nn.Module, train: Callable[[torch.Generator], object]) -> None:
    train(torch.default_generator)


def _adapt_nothing(model: nn.Module | Classifier, **_: object) -> nn.Module | Classifier:
    return model


@dataclass(frozen=True)
class Setting:
    """The first argument of a defense, attack or verifier. Tensors are on `device`; `generator` is on the CPU."""

    base: Model
    train: Split
    unlabeled: Tensor
    validation: Split
    threat: Threat
    box: Box | None
    classes: int
    """How many labels there are: the data's classes, then any others that the base model has."""
    shape: tuple[int, ...]
    generator: torch.Generator
    fit: Fit = _fit_unstored
    """As `Training.fit`: a defense that trains a module through it keeps the weights with the results."""

    @classmethod
    def of(cls, task: Task, base: Model, threat: Threat, generator: torch.Generator) -> "Setting":
        shape = task.shape or (task.dimension,)
        base.measure((task.train or task.test).x)
        return cls(
            base,
            task.train,
            task.unlabeled,
            task.validation,
            replace(threat, rules=task.rules.among(base.adapted.class_names or task.class_names)),
            task.box,
            max(task.classes, base.classes),
            shape,
            generator,
        )

    def moves(self, x: Tensor) -> Moves:
        """What the adversary may do to the inputs `x`, had they no box of their own. See `Query.moves`."""
        return Moves(x, self.threat.norm, self.box, self.threat.rules)

    def for_defense(self) -> "Setting":
        """With the plain threat that a defense prepares for: a ball that contains a typical point's allowed inputs."""
        threat, scale = self.threat, 1.0
        if threat.rules.unit and len(self.train):
            scale = float(self.moves(self.train.x[:1024]).widest.median())
        return replace(self, threat=replace(threat, eps=tuple(eps * scale for eps in threat.eps), rules=PLAIN))

    @property
    def dimension(self) -> int:
        return self.train.x.shape[1]

    @property
    def device(self) -> torch.device:
        return self.train.x.device


@dataclass(frozen=True)
class Training:
    """The first argument of a model plugin. Tensors are on `device`; `generator` is on the CPU."""

    train: Split
    validation: Split
    box: Box | None
    class_names: tuple[str, ...]
    shape: tuple[int, ...]
    generator: torch.Generator
    own_model: Classifier | None
    fit: Fit
    """`fit(module, train)` calls `train(generator)` and stores the module's weights with the results.

    Where stored weights exist, on resuming or verifying, it loads them in place of training.
    """
    model: Callable[[str], Model]
    """Builds another model from its spec, for a plugin that wraps one. See `ModelSpec`."""
    adapt: Callable[..., nn.Module | Classifier] = _adapt_nothing
    """`adapt(model, who=, weights=, classes=, scaled=)` fits a model that was trained elsewhere to this data.

    `model` is a module, an estimator, a function, or the `Path` of a saved one. docs/your-model.md has the rules.
    """

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def dimension(self) -> int:
        return self.train.x.shape[1]

    @property
    def device(self) -> torch.device:
        return self.train.x.device
