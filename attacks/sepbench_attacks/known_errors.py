"""Heads for labelled data that the classifier gets wrong. Such a pocket may be far too small to find by search."""

import math

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.line_search import POOL, pool
from sepbench_attacks.plan import Budget, Plan
from sepbench_attacks.probe import Probe, found

_NEAREST = 2
_STEPS = 8


@sepbench.attack("known-errors")
def known_errors(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Walks toward the nearest labelled data that the classifier gets wrong, and bisects."""
    return plan().step(setting, budget)


def plan() -> Plan:
    """The look at the data is shared by all points of a call, so a point costs far less than its budget."""
    return Plan("known-errors", _search, POOL, POOL // 4, minimal=True, width=_NEAREST)


def _search(probe: Probe, eps: float) -> Tensor:
    steps = min(_STEPS, probe.budget // (4 * _NEAREST))
    data = pool(probe)[: probe.budget - steps * _NEAREST]
    answers = probe.target(data.x)
    errors = probe.target.breaks(answers, data.y)
    if not errors.any():
        return probe.nothing()
    places, answers = data.x[errors], answers[errors]
    unit = probe.typical_unit()
    apart = torch.cdist(probe.x / unit, places / unit, p=probe.norm)
    apart, nearest = apart.masked_fill(answers == probe.y[:, None], math.inf).sort(dim=1, stable=True)
    ends = probe.valid(places[nearest[:, :_NEAREST].T])
    ends = ends.masked_fill(apart[:, :_NEAREST].T.isinf()[..., None], math.nan)
    line, row = found(ends).nonzero().T
    ends[line, row] = probe[row].bisect(ends[line, row], steps)
    return ends
