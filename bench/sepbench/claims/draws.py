"""Independent draws of a partition defense, reached through the registry and the optional protocols."""

from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.errors import PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Certifier, Measured, Partitioned, Redrawable
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.task import Task
from sepbench.keeping.built import build


@runtime_checkable
class Draw(Partitioned, Redrawable, Certifier, Measured, Protocol):
    """A classifier that offers all that the experiments ask of a partition."""

    def __call__(self, x: Tensor) -> Tensor: ...


def draws_of(classifier: object, count: int, *name: int | str) -> Iterator[Draw]:
    """`count` fresh draws of a defense. The same `name` gives the same draws."""
    if not isinstance(classifier, Redrawable):
        raise PluginError("the claims need a partition defense that can be redrawn.")
    for number in range(count):
        draw = classifier.redraw(generator_for("claims", *name, number))
        if not isinstance(draw, Draw):
            raise PluginError("the claims need a partition defense that offers cells, certificates and statistics.")
        yield draw


def partitions(task: Task, spec: str, count: int, *name: int | str, lazy: bool = False) -> Iterator[Draw]:
    """Draws for their cells alone: the base model is a constant, so that nothing is trained."""
    constant = Model(lambda x: torch.zeros(len(x), dtype=torch.int64), task.classes)
    return draws_of(build(task, spec, model=constant, oblivious=lazy).classifier, count, spec, task.dimension, *name)


def paddings(task: Task, spec: str, count: int, points: int, *name: int | str) -> NDArray[np.float64]:
    """(count, points) ℓ2 distances to a cell's edge, from unlabeled points, which ball carving's net covers."""
    generator = generator_for("claims", "points")
    rows = torch.randint(len(task.unlabeled), (count, points), generator=generator)
    drawn = partitions(task, spec, count, *name)
    return np.stack([draw.padding(task.unlabeled[own], 2).numpy() for draw, own in zip(drawn, rows, strict=True)])


def cube_cut(radius: float, d: int) -> float:
    """The probability that cubes of diameter 1 cut a ball: 1 − (1 − 2r√d)^d, from Lemma 3's proof."""
    return 1 - max(0.0, 1 - 2 * radius * float(np.sqrt(d))) ** d
