"""What every parameter left at `auto` minimises on validation data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import sepbench

BEYOND_USE = 0.1
"""The weight of risk in excess of a constant answer's."""


def constant_risk(setting: sepbench.Setting) -> float:
    """The risk, at any ε, of always answering the commonest class."""
    return 1 - int(setting.validation.y.bincount().max()) / len(setting.validation)


def grid_risk(losses: NDArray[np.floating[Any]], constant: float) -> float:
    """The mean over the levels of ε of the risk in `losses` (points, levels).

    At an ε where nothing beats a `constant` answer, it matters little by how much a candidate loses. Counted in
    full, one hopeless ε would make a constant classifier win the whole grid.
    """
    risks = losses.mean(0)
    return float((np.minimum(risks, constant) + BEYOND_USE * (risks - constant).clip(min=0)).mean())
