"""What every parameter left at `auto` minimises on validation points: the certified risk, by which rows are ranked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import sepbench

POINTS = 200
BEYOND_USE = 0.1
"""The weight of risk in excess of a constant answer's."""
CLEAN = 0.01
"""The weight of the clean risk, which breaks ties."""


@dataclass(frozen=True)
class Objective:
    """The validation `points`, and the risk at any ε of always answering the commonest class, `constant`."""

    points: sepbench.Split
    eps: tuple[float, ...]
    constant: float

    @classmethod
    def of(cls, setting: sepbench.Setting, parameter: str) -> "Objective":
        validation = setting.validation
        if not len(validation):
            raise sepbench.NotApplicable(f"{parameter}=auto needs validation data, and there is none. Give a value.")
        constant = 1 - int(validation.y.bincount().max()) / len(validation)
        return cls(validation[subsample(validation.x, POINTS)], setting.threat.eps, constant)

    def losses(self, correct: Tensor, radius: Tensor) -> NDArray[np.float64]:
        """(n, 1 + levels of ε): 1 where a point is not `correct`, and then where it is not certified at each ε."""
        certified = radius.clamp(min=0)[:, None] >= radius.new_tensor([0.0, *self.eps])
        return (~(certified & correct[:, None])).double().cpu().numpy()

    def score(self, losses: NDArray[np.floating[Any]]) -> float:
        """The certified risk, averaged over the levels of ε. Less is better.

        At an ε where nothing beats a constant answer, it matters little by how much a candidate loses. Counted in
        full, one hopeless ε would make a constant classifier win the whole grid.
        """
        clean, risks = losses[:, 0].mean(), losses[:, 1:].mean(0)
        excess = (risks - self.constant).clip(min=0)
        return float((risks - (1 - BEYOND_USE) * excess).mean() + CLEAN * clean)

    def __call__(self, correct: Tensor, radius: Tensor) -> float:
        """The score of a classifier that is `correct` (n,) on the points, with a proven `radius` (n,)."""
        return self.score(self.losses(correct, radius))


def subsample(x: Tensor, count: int) -> Tensor:
    """The numbers of at most `count` shuffled rows of `x`. Alike for every seed, so no defense turns random."""
    return torch.randperm(len(x), generator=sepbench.generator_for("subsample"))[:count].to(x.device)


def require_data(rows: int, kind: str) -> None:
    """Refuse a task that has test points alone."""
    if not rows:
        raise sepbench.NotApplicable(f"it needs {kind} data, and the dataset has test points alone.")
