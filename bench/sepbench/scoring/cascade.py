"""Runs a cascade: each step on the points that are still undecided, and on the audit points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench.contracts.adversary import Cascade, Step, Target
from sepbench.contracts.errors import BudgetExceeded, NotApplicable
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.host.quiet import clock
from sepbench.results.record import StepReport
from sepbench.scoring.ledger import Ledger


@dataclass(frozen=True)
class Campaign:
    """`alone` (steps, sample) holds the level at which each step broke each audit point by itself."""

    reports: tuple[StepReport, ...]
    alone: Tensor
    ran: tuple[Step | None, ...]
    """Each step, or None where it did not apply."""


def counts_by_level(levels: Tensor, size: int) -> tuple[int, ...]:
    return tuple(int((levels <= level).sum()) for level in range(size))


def run_cascade(cascade: Cascade, ledger: Ledger, target: Target, seed: int) -> Campaign:
    sample = ledger.correct & (ledger.correct.cumsum(0) <= cascade.audit)
    suspects = _suspects(ledger, ~sample, cascade.audit // 2)
    reports, alone, ran = [], [], []
    for number, step in enumerate(cascade.steps):
        best = ledger.level.where(~sample, ledger.never)
        tried = torch.zeros_like(sample)
        start, spent, reason, applies = clock(), target.queries, "", True
        wanted = [ledger.undecided(level) | sample | suspects[level] for level in range(ledger.never)]
        levels = [level for level, eps in enumerate(ledger.threat.eps) if eps > 0]
        if step.minimal and levels:
            wanted[-1], levels = torch.stack(wanted)[levels].any(0), levels[-1:]
        for level in levels:
            rows = (wanted[level] & (best > (0 if step.minimal else level))).nonzero()[:, 0]
            if not len(rows):
                continue
            eps = ledger.threat.eps[level]
            try:
                with global_seed(seed_of("attack", seed, step.name, level)):
                    proposed = propose(step, target, ledger.points.x[rows], ledger.points.y[rows], eps)
                    ledger.submit(step, number, rows, proposed, eps, best)
            except NotApplicable as error:
                reason, applies = f"not applicable: {error}", bool(tried.any())
                break
            except BudgetExceeded:
                reason = "ran out of budget before it answered"
                ledger.flags.add(f"over-budget:{step.name}")
            tried[rows] = True
        alone.append(best[sample])
        ran.append(step if applies else None)
        reports.append(
            StepReport(
                name=step.name,
                access=step.access,
                reason=reason,
                tried=int(tried.sum()),
                queries=target.queries - spent,
                seconds=clock() - start,
                alone=counts_by_level(best[sample], ledger.never),
            )
        )
    if not any(ran):
        raise NotApplicable("; ".join(f"{r.name}: {r.reason.removeprefix('not applicable: ')}" for r in reports))
    return Campaign(tuple(reports), torch.stack(alone), tuple(ran))


def propose(step: Step, target: Target, x: Tensor, y: Tensor, eps: float) -> object:
    """Call the attack within its budget, on copies."""
    target.allow(step.budget * len(x))
    try:
        with torch.enable_grad():
            return step.attack(target, x.clone(), y.clone(), eps)
    finally:
        target.allow(math.inf)


def _suspects(ledger: Ledger, among: Tensor, count: int) -> Tensor:
    """(levels, n): the `count` certified points with the most to prove, each at its largest certified level.

    They are those whose certified ε is greatest in proportion to their distance from another class.
    """
    x, y = ledger.points.x, ledger.points.y
    top = ledger.certified.sum(0) - 1
    rows = (among & (top >= 0)).nonzero()[:, 0]
    suspects = torch.zeros_like(ledger.certified)
    if len(rows) and count:
        others = ledger.points[:1024]
        apart = torch.cdist((x[rows] - x[0]).double(), (others.x - x[0]).double())
        apart = apart.masked_fill(y[rows, None] == others.y, math.inf).amin(1)
        boldness = apart.new_tensor(ledger.threat.eps)[top[rows]] / apart
        rows = rows[boldness.argsort(descending=True, stable=True)[:count]]
        suspects[top[rows], rows] = True
    return suspects
