"""What conflicts between test points prove without a witness."""

import math

import torch
from torch import Tensor

from sepbench.contracts.task import Split
from sepbench.separation.cover import vertex_cover
from sepbench.separation.graph import conflicts


def conflicting_rows(points: Split, among: Tensor, eps: float, norm: float) -> Tensor:
    """(m, 2) rows of conflicting pairs with both points `among` (n,)."""
    rows = among.nonzero()[:, 0]
    edges = conflicts(points.x[rows], points.y[rows], eps, norm)
    return rows[torch.from_numpy(edges).to(rows.device, torch.int64)]


def implied(points: Split, broken: Tensor, eps: float, norm: float) -> int:
    """How many of the surviving points must be breakable too.

    Of two conflicting points one is wrong at their midpoint, so the breakable survivors cover the conflicts
    among survivors. Counting them keeps `adv_risk ≥ separation` where abstention hides the witness, or where
    float32 has no point midway between two balls that only touch.
    """
    survivors = points[~broken]
    return math.ceil(vertex_cover(conflicts(survivors.x, survivors.y, eps, norm), len(survivors)).lower)
