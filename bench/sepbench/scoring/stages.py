"""Runs one stage on a chunk's undecided points, and enters its evidence in the ledger."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench.contracts.errors import BudgetExceeded, NotApplicable
from sepbench.contracts.geometry import widened
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.stage import Evidence, Method, Query
from sepbench.contracts.target import Target
from sepbench.host import progress
from sepbench.host.quiet import checkpoint, clock
from sepbench.results.header import StepReport
from sepbench.scoring.candidates import admit, shaped
from sepbench.scoring.chances import Chances
from sepbench.scoring.door import ask_stage
from sepbench.scoring.ledger import Finder, Ledger


@dataclass(eq=False)
class Entrant:
    """A stage of one job, and its work so far. `author` is the plugin that answers for its proofs."""

    method: Method
    source: Finder
    author: str
    claimed: bool = False
    place: str = ""
    """Which chunk it is at, for reports of progress."""
    reason: str = ""
    answered: bool = False
    tried: int = 0
    queries: int = 0
    seconds: float = 0.0
    alone: list[Tensor] = field(default_factory=list)
    """For each chunk: how near to each audit point it found an error by itself."""

    @property
    def is_attack(self) -> bool:
        return self.method.phase == "attack"

    @property
    def declined(self) -> bool:
        """Whether it has said that it does not apply, without ever answering."""
        return bool(self.reason) and not self.answered

    def report(self, grid: tuple[float, ...]) -> StepReport:
        return StepReport(
            name=self.method.name,
            access=self.method.access,
            reason=self.reason,
            tried=self.tried,
            queries=self.queries,
            seconds=self.seconds,
            alone=tuple(sum(int((gaps <= eps).sum()) for gaps in self.alone) for eps in grid),
            budget=self.method.budget,
        )


@dataclass(frozen=True)
class Audit:
    """Points that every attack faces whatever is known: the `sample` (n,) at each ε, `suspects` (levels, n) at one."""

    sample: Tensor
    suspects: Tensor


def run_attack(entrant: Entrant, ledger: Ledger | Chances, target: Target, audit: Audit, seed: int) -> None:
    tally = ledger.upper.where(~audit.sample, math.inf)
    exposed = audit.sample | audit.suspects.any(0)
    wanted = [ledger.undecided(level) | audit.sample | suspects for level, suspects in enumerate(audit.suspects)]
    levels = [level for level, eps in enumerate(ledger.threat.eps) if eps > 0]
    radii = tuple(ledger.threat.eps[level] for level in levels)

    def calls() -> Iterator[tuple[int, Tensor, Query]]:
        grids = [(levels[-1], radii)] if entrant.method.minimal and levels else zip(levels, zip(radii), strict=True)
        for level, grid in grids:
            among = torch.stack([wanted[each] for each in levels]).any(0) if len(grid) > 1 else wanted[level]
            if isinstance(ledger, Ledger):
                among = among & (tally > grid[0])
            else:
                among = among & ledger.undecided(levels[0] if len(grid) > 1 else level)
            lower = ledger.proofs.lower.where(~exposed, 0.0)
            upper = tally if isinstance(ledger, Ledger) else ledger.upper
            for rows, query in queries(entrant.method, ledger, among, lower, upper, grid):
                yield level, rows, query

    _run(entrant, ledger, target, calls(), tally, seed)
    entrant.alone.append(tally[audit.sample])


def run_proof(entrant: Entrant, ledger: Ledger, target: Target, seed: int, *, own: bool = False) -> None:
    """A defense's `own` certificate is asked about every correct point, and a verifier about the undecided ones."""
    proofs, threat = ledger.proofs, ledger.threat
    radii = tuple(filter(None, widened(threat).eps))
    grid = ledger.grid[ledger.grid > 0, None]
    among = ledger.correct if own else ledger.correct & ((proofs.lower < grid) & (grid < ledger.nearest)).any(0)
    if own and not among.any():
        # Even with nothing to certify, one point shows whether there is a method.
        among = torch.arange(len(among), device=among.device) == 0
    calls = queries(entrant.method, ledger, among, proofs.radius, ledger.nearest, radii)
    _run(entrant, ledger, target, ((0, rows, query) for rows, query in calls), ledger.nearest.clone(), seed)


def queries(
    method: Method, ledger: Ledger | Chances, among: Tensor, lower: Tensor, upper: Tensor, radii: tuple[float, ...]
) -> Iterator[tuple[Tensor, Query]]:
    """The points `among` (n,) in bounded chunks, as copies that a stage is free to spoil."""
    if among.any():
        for rows in among.nonzero()[:, 0].split(method.chunk):
            points, norm = ledger.points[rows], ledger.threat.norm
            yield (
                rows,
                Query(
                    points.x,
                    points.y,
                    norm,
                    ledger.box,
                    lower[rows],
                    upper[rows],
                    radii,
                    method.budget,
                    rules=ledger.threat.rules,
                    bounds=points.bounds,
                ),
            )


def call(method: Method, target: Target, query: Query) -> Evidence:
    """The stage's answer. An attack is held to its budget."""
    target.allow(method.budget * len(query) if method.phase == "attack" else math.inf)
    try:
        with torch.enable_grad():
            return ask_stage(method, target, query)
    finally:
        target.allow(math.inf)


def _run(
    entrant: Entrant,
    ledger: Ledger | Chances,
    target: Target,
    calls: Iterator[tuple[int, Tensor, Query]],
    tally: Tensor,
    seed: int,
) -> None:
    method, start, spent, tried = entrant.method, clock(), target.queries, torch.zeros_like(ledger.correct)
    for level, rows, query in () if entrant.declined else calls:
        progress.report(entrant.place + method.name, int(rows[0]), len(tried))
        checkpoint()
        with global_seed(seed_of("attack", seed, method.name, level)):
            try:
                evidence = call(method, target, query)
            except NotApplicable as error:
                entrant.reason = f"not applicable: {error}"
                break
            except BudgetExceeded:
                entrant.reason = "ran out of budget before it answered"
                ledger.flags.add(f"over-budget:{method.name}")
            else:  # What the defense raises while candidates are judged must not excuse the stage.
                _enter(entrant, ledger, rows, query, evidence, tally)
        entrant.answered, tried[rows] = True, True
    entrant.tried += int(tried.sum())
    entrant.queries += target.queries - spent
    entrant.seconds += clock() - start


def _enter(
    entrant: Entrant, ledger: Ledger | Chances, rows: Tensor, query: Query, evidence: Evidence, tally: Tensor
) -> None:
    method, x = entrant.method, ledger.points.x[rows]
    ledger.flags.update(evidence.flags)
    if evidence.radius is not None and not entrant.is_attack and isinstance(ledger, Ledger):
        ledger.proofs.accept(entrant.author, entrant.source.number, rows, evidence)
        ledger.test_proofs()
    if evidence.candidates is None:
        return
    anywhere = method.minimal or not entrant.is_attack
    for candidates in shaped(evidence.candidates, x, method.name):
        kept, valid, overstepped = admit(ledger.moves[rows], candidates, math.inf if anywhere else query.reach)
        if overstepped:
            ledger.flags.add(f"overstep:{method.name}")
        if len(kept):
            ledger.submit(entrant.source, rows[kept], valid, tally, minimal=anywhere)
