"""A sequential test that a bounded variable has a positive mean.

Where the mean of D ≥ −1 is at most 0, a gambler who stakes a share of their wealth on each D has a fair game at best,
and reaches 1/δ with chance at most δ, however often they look (Ville's inequality). The rarer D is not 0, the smaller
the mean that this can tell.
"""

import math

import torch
from torch import Tensor

STAKES = (0.95, 0.6, 0.3, 0.15, 0.07, 0.035)
"""The wealth is spread evenly over these shares."""


def is_positive(counts: Tensor, values: Tensor, delta: float) -> Tensor:
    """Whether D is shown to have a positive mean, from how often (..., k) it took each of `values` (k,)."""
    gains = torch.log1p(values[:, None] * values.new_tensor(STAKES))
    return (counts @ gains).logsumexp(-1) >= math.log(len(STAKES) / delta)


def is_worth_going_on(counts: Tensor, values: Tensor, delta: float, growth: float, hope: float) -> Tensor:
    """Whether `growth` times the samples could show it, were the mean `hope` standard errors above the one seen."""
    lead = counts @ values / (counts @ values.square()).clamp(min=1e-9).sqrt()
    return (lead + hope) * math.sqrt(growth) > math.sqrt(-2 * math.log(delta))
