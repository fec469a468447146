"""Narrows each point's own bracket, with no ε to aim at: the radius proved goes up, and the nearest error comes in.

Minimal attacks give the upper ends. Then, in rounds, each of the widest brackets is put to the proofs at one radius.
That radius is proved, refuted by an error, or left open; the next one lies below the least that was left open.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sepbench.host import progress
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.provers import Provers
from sepbench.scoring.stages import Chunk, Entrant, find_nearest, prove_at

CLOSED = 1.005
"""A bracket is closed when upper / lower is at most this."""
_STRIDE = 4.0
"""The factor by which a search moves while one of its ends is missing."""
_FARTHEST = _STRIDE**3
"""How many times the largest ε of the grid errors are looked for, and radii proved."""
_BOUNDS, _SEARCHES = 12, 4
"""The radii that quick bounds and searches are asked for, on average for each point."""
_ROUND = 32
"""A round takes the wider half of the brackets, and at least this many."""


def attack_everywhere(attacks: Sequence[Entrant], chunk: Chunk[Ledger]) -> None:
    """Look for the nearest error of every point, also where no ε of the grid is in doubt or holds an error."""
    ledger, reach = chunk.ledger, chunk.ledger.threat.reach
    while reach <= _FARTHEST * ledger.threat.reach:
        for attack in attacks:
            wanted = (
                ledger.upper.isinf() if reach > ledger.threat.reach else ledger.upper > CLOSED * ledger.proofs.lower
            )
            if attack.method.minimal:
                find_nearest(attack, chunk, ledger.correct & wanted & (ledger.proofs.lower < reach), reach)
        reach *= _STRIDE


def narrow(provers: Provers, chunk: Chunk[Ledger], *, search: bool) -> None:
    """With quick bounds, or else with searches, until no bracket can gain much or the rounds are used up."""
    ledger, name = chunk.ledger, "searches" if search else "bounds"
    if provers.own and not search and ledger.proofs.alpha == 0:
        # A defense's certificate gives its best radius below the one asked for. A sampled one must not try twice.
        prove_at(provers.own, chunk, _just_under(ledger).where(ledger.nearest > CLOSED * ledger.proofs.lower, 0.0))
    ceiling = chunk.mark(f"{name}.ceiling", torch.full_like(ledger.upper, math.inf))
    asked = chunk.mark(f"{name}.asked", torch.zeros_like(ledger.points.y))
    allowed = (_SEARCHES if search else _BOUNDS) * int(ledger.correct.sum())
    entrants = provers.searches if search else provers.bounds
    while not ledger.proofs.alpha and any(not each.declined for each in entrants) and asked.sum() < allowed:
        rows = _widest(ledger, ceiling, 1 / 4 if search else 1 / 16)[: allowed - int(asked.sum())]
        if not len(rows):
            break
        progress.report(f"{chunk.place}narrowing by {name}", int(asked.sum()), allowed)
        aims = torch.zeros_like(ceiling)
        aims[rows] = _aims(ledger, ceiling, asked)[rows]
        for entrant in entrants:
            prove_at(entrant, chunk, aims)
        ledger.tighten()
        left_open = (ledger.proofs.radius < aims) & (aims < ledger.nearest)
        ceiling[left_open] = aims[left_open]
        asked[rows] += 1


def _widest(ledger: Ledger, ceiling: Tensor, worth: float) -> Tensor:
    """The rows for the next round. What can still be gained must be `worth` that share of a bracket's log width."""
    reach = ledger.threat.reach
    lower = ledger.proofs.lower.clamp(min=reach / _FARTHEST**3)
    width, gain = ledger.nearest / lower, ceiling.minimum(ledger.nearest).clamp(max=_FARTHEST * reach) / lower
    rows = (ledger.correct & (gain > (width.clamp(max=_STRIDE) ** worth).clamp(min=CLOSED))).nonzero()[:, 0]
    return rows[width[rows].argsort(descending=True, stable=True)][: max(_ROUND, len(rows) // 2)]


def _aims(ledger: Ledger, ceiling: Tensor, asked: Tensor) -> Tensor:
    """(n,) the geometric middle of what is open. Once that has been decided, the very top is tried."""
    lower, top = ledger.proofs.lower, ceiling.minimum(ledger.nearest)
    middle = (lower * top).sqrt().where(lower > 0, top / _STRIDE)
    unbounded = (_STRIDE * lower).where(lower > 0, ledger.threat.reach / _STRIDE)
    hopeful = (asked == 1) & ceiling.isinf() & (lower > 0)
    return _just_under(ledger).where(hopeful, middle).where(top.isfinite(), unbounded)


def _just_under(ledger: Ledger) -> Tensor:
    """(n,) a radius that closes the bracket if it is proved."""
    return ledger.nearest.div(CLOSED**0.8).clamp(max=_FARTHEST * ledger.threat.reach)
