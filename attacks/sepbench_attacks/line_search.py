"""Searches along the lines from a point to data of other classes."""

import math

import torch
from torch import Tensor

import sepbench
from sepbench import Method, Setting, Split
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import BLOCK, Probe, found, pick

POOL = 2048
"""How many test points, and as many training points, serve as destinations."""
_MAX_LINES = 64


@sepbench.attack("line-search")
def line_search(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Walks toward data of other classes, near and far, and bisects at the first wrong answer."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    usual, frugal = by_dimension(setting, 300, 300, 140), by_dimension(setting, 60, 40, 16)
    return Plan("line-search", _search, usual, frugal, minimal=True)


def pool(probe: Probe) -> Split:
    """The labelled data that an attack knows; of large inputs, less."""
    count = max(8, min(POOL, BLOCK // probe.dimension))
    parts = probe.target.points[:count], probe.setting.train[:count]
    return Split(torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts]))


def destinations(probe: Probe, count: int, *, own: bool = False) -> Tensor:
    """(count, n, d) data of other classes, or of each point's `own`: the nearest in ℓ2, then ever more distant.

    Under a target class, the others are its data alone. Features that a point may not move keep its values.
    """
    data = pool(probe)
    centre = data.x[0].double()
    barred, unit = (probe.y[:, None] == data.y) != own, probe.typical_unit()
    if not own and (target := probe.moves.rules.target) is not None:
        barred |= data.y != target
    apart = torch.cdist((probe.x - centre) / unit, (data.x - centre) / unit)
    order = apart.masked_fill(barred, math.inf).argsort(dim=1, stable=True)
    last = ((~barred).sum(1, keepdim=True) - 1).clamp(min=0)
    turn = torch.arange(count, device=probe.x.device)
    ranks = turn + ((last + 1) ** (turn / count).square()).long() - 1
    return probe.valid(data.x[order.gather(1, torch.minimum(ranks, last)).T])


def starting_points(probe: Probe, count: int = 1) -> tuple[Tensor, int]:
    """(count, n, d) errors near the boundary at any distance, or NaN; and their cost, a sixth of the budget or so.

    Data of other classes comes first; where the target gets none of it wrong, noise of growing size does. The
    nearest error is first, and those with an answer not yet seen go before the rest.
    """
    starts = probe.nothing().repeat(count, 1, 1)
    if probe.budget < 3:
        return starts, 0
    lines, steps = max(1, min(24, probe.budget // 54)), min(6, probe.budget // 4)
    ends = destinations(probe, lines)
    wrong = probe.wrong(ends)
    lost = ~wrong.any(0)
    if lost.any():
        sizes = probe.setting.threat.reach * torch.logspace(3, 0, lines, device=ends.device)
        noise = (sizes[:, None] * probe.normal(lines, "starts"))[:, None]
        ends[:, lost] = probe[lost].valid(probe.x[lost] + noise * probe.unit[lost])
        wrong[:, lost] = probe[lost].wrong(ends[:, lost])
    line, row = wrong.nonzero().T
    ends[line, row] = probe[row].bisect(ends[line, row], steps)
    answers = torch.zeros_like(wrong, dtype=torch.int64)
    if count > 1:
        answers[line, row] = probe.target(ends[line, row])
    cost = probe.distance(ends).masked_fill(~wrong, math.inf)
    for start in starts:
        least, index = cost.min(0)
        start.copy_(pick(ends, index).masked_fill(least.isinf()[:, None], math.nan))
        cost = cost.scatter(0, index[None], math.inf) * torch.where(answers == pick(answers, index), 2, 1)
    return starts, lines * (3 + steps)


def _search(probe: Probe, eps: float) -> Tensor:
    steps = min(8, probe.budget // 8)
    lines = min(_MAX_LINES, math.isqrt(2 * (probe.budget - steps)), probe.budget)
    stops = (probe.budget - steps) // lines
    scored = probe.radii(eps)[-stops:]
    between = stops - len(scored)
    radii = sorted({*scored, *(eps * (stop + 0.5) / between for stop in range(between))})

    toward = destinations(probe, lines) - probe.x
    # Straight lines waste the corners of an ℓ∞ ball, and the tips of an ℓ1 ball.
    toward[1::2] = probe.steepest(toward[1::2] / probe.unit.square(), eps)
    toward /= probe.length(toward)[..., None].clamp(min=1e-30)

    best = probe.nothing()
    for radius in radii:
        rows = (~found(best)).nonzero()[:, 0]
        if not len(rows):
            break
        best[rows] = probe[rows].first(probe[rows].valid(probe.x[rows] + radius * (1 - 1e-6) * toward[:, rows]))
    rows = found(best)
    best[rows] = probe[rows].bisect(best[rows], steps)
    return best
