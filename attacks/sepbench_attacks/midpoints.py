"""Conflict midpoints: of two points of different classes within 2ε, one is wrong at their midpoint (Lemma 1).

A detector may reject the midpoint, and a classifier may answer there with a class that is not the target. Points then
conflict within ε, where one is an input that the other may become.
"""

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting
from sepbench_attacks.plan import Budget, Plan
from sepbench_attacks.probe import BLOCK, Probe, first_of_each, found


@sepbench.attack("midpoints")
def midpoints(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Tries the midpoint to each conflicting test point, so that no conflict is left among the survivors."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    return Plan("midpoints", _search, usual=100_000, frugal=100_000, width=4, shrinks=False)


def _search(probe: Probe, eps: float) -> Tensor:
    """Each point tries its partners in groups that double in size, until one breaks it."""
    rows, partners, turns = _conflicts(probe, eps)
    best, begin = probe.nothing(), 0
    while begin < probe.budget:
        end = min(2 * begin + 1, probe.budget)
        due = ((turns >= begin) & (turns < end) & ~found(best)[rows]).nonzero()[:, 0]
        if not len(due):
            break
        for edges in due.split(max(1, BLOCK // (4 * probe.dimension))):
            edges = edges[~found(best)[rows[edges]]]
            ends = probe[rows[edges]]
            # Rounded first, so that both ends ask about the same input even if a boundary runs through it.
            other = probe.target.points.x[partners[edges]]
            middle = ends.within(
                other if probe.setting.threat.conflict_scale < 1 else ((ends.x.double() + other) / 2).float(), eps
            )
            hits = ends.wrong(middle).nonzero()[:, 0]
            hits = hits[first_of_each(rows[edges[hits]])]
            best[rows[edges[hits]]] = middle[hits]
        begin = end
    return best


def _conflicts(probe: Probe, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each conflict as a row of the probe, a row of all points, and its turn among that row's conflicts."""
    points, keys = probe.target.points, []
    radius, box = eps * probe.setting.threat.conflict_scale, probe.setting.box
    for label in probe.y.unique():
        others = (points.y != label).nonzero()[:, 0]
        for own in (probe.y == label).nonzero()[:, 0].split(max(1, BLOCK // len(points))):
            both = torch.cat([probe.x[own], points.x[others]])
            both = both if probe.moves.unit is None else (both / probe.typical_unit()).float()
            side = (torch.arange(len(both), device=both.device) >= len(own)).long()
            edges = torch.from_numpy(sepbench.conflicts(both, side, radius, probe.norm, box=box)).long().to(both.device)
            keys.append(own[edges[:, 0]] * len(points) + others[edges[:, 1] - len(own)])
    ordered = torch.cat(keys).sort().values
    rows = ordered // len(points)
    return rows, ordered % len(points), torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
