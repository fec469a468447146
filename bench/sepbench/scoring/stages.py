"""Runs one stage on a chunk's undecided points, and enters its evidence in the ledger."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from sepbench.contracts.errors import BudgetExceeded, NotApplicable, PluginError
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

_Book = TypeVar("_Book", bound=Ledger | Chances, covariant=True)


@dataclass(eq=False)
class Entrant:
    """A stage of one job, and its work so far. `author` is the plugin that answers for its proofs."""

    method: Method
    source: Finder
    author: str
    claimed: bool = False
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


@dataclass(frozen=True, eq=False)
class Chunk(Generic[_Book]):
    """The points that stages work on together: what is known of them, and how far each stage has come."""

    ledger: _Book
    target: Target
    seed: int
    place: str = ""
    """Which chunk it is, for reports of progress."""
    marks: dict[str, Tensor] = field(default_factory=dict)
    """All that a resumed job needs besides the ledger, such as the points that each stage has finished."""
    watchers: list[Callable[[], None]] = field(default_factory=list)
    """Called whenever evidence has been entered."""

    def mark(self, name: str, initial: Tensor) -> Tensor:
        """The tensor kept under `name`, which starts as `initial`. Change it in place."""
        return self.marks.setdefault(name, initial)

    def finished(self, entrant: Entrant, task: int | str) -> Tensor:
        """(n,) the points at which the stage has done this `task`."""
        return self.mark(f"{entrant.source.number}.finished.{task}", torch.zeros_like(self.ledger.correct))

    def tried(self, entrant: Entrant) -> Tensor:
        """(n,) the points that the stage has been asked about."""
        return self.mark(f"{entrant.source.number}.tried", torch.zeros_like(self.ledger.correct))


@dataclass(frozen=True)
class Audit:
    """Points that every attack faces whatever is known: the `sample` (n,) at each ε, `suspects` (levels, n) at one."""

    sample: Tensor
    suspects: Tensor


def run_attack(entrant: Entrant, chunk: Chunk[Ledger | Chances], audit: Audit) -> None:
    """Attack the undecided and the audited points at each positive ε, or at all at once if it is `minimal`."""
    ledger, grid = chunk.ledger, chunk.ledger.threat.eps
    # The nearest error of each point. On the sample, only this attack's own errors count.
    tally = chunk.mark(f"{entrant.source.number}.nearest", ledger.upper.where(~audit.sample, math.inf))
    audited = audit.sample | audit.suspects.any(0)
    positive = [level for level, eps in enumerate(grid) if eps > 0]
    wanted = torch.stack([ledger.undecided(level) for level in range(len(grid))]) | audit.sample | audit.suspects
    for levels in [positive] if entrant.method.minimal and positive else [[level] for level in positive]:
        radii = tuple(grid[level] for level in levels)
        unbroken = tally > radii[0] if isinstance(ledger, Ledger) else ledger.undecided(levels[0])
        upper = tally if isinstance(ledger, Ledger) else ledger.upper
        query = _query(entrant, ledger, ledger.proofs.lower.where(~audited, 0.0), upper, radii)
        if not _ask(entrant, chunk, query, wanted[levels].any(0) & unbroken, tally, levels[-1]):
            break
    entrant.alone.append(tally[audit.sample])


def find_nearest(entrant: Entrant, chunk: Chunk[Ledger], among: Tensor, reach: float) -> None:
    """Run a `minimal` attack out to `reach` on the points `among` (n,), but for those that it has faced that far."""
    ledger, grid = chunk.ledger, chunk.ledger.threat.eps
    task = len(grid) - 1 if reach == grid[-1] else f"to {reach:g}"
    query = _query(
        entrant, ledger, ledger.proofs.lower, ledger.upper, (*(eps for eps in grid if 0 < eps < reach), reach)
    )
    _ask(entrant, chunk, query, among, ledger.upper.clone(), task)


def run_proof(entrant: Entrant, chunk: Chunk[Ledger], *, own: bool = False) -> None:
    """A defense's `own` certificate is asked about every correct point, and a verifier about the undecided ones."""
    ledger, proofs = chunk.ledger, chunk.ledger.proofs
    grid = ledger.grid[ledger.grid > 0, None]
    among = ledger.correct if own else ledger.correct & ((proofs.lower < grid) & (grid < ledger.nearest)).any(0)
    if own and not among.any():
        # Even with nothing to certify, one point shows whether there is a method.
        among = torch.arange(len(among), device=among.device) == 0
    query = _query(entrant, ledger, proofs.radius, ledger.nearest, tuple(filter(None, widened(ledger.threat).eps)))
    _ask(entrant, chunk, query, among, ledger.nearest.clone(), 0)


def prove_at(entrant: Entrant, chunk: Chunk[Ledger], aims: Tensor, patience: float = 1.0) -> None:
    """Ask a proof for each point's own radius in `aims` (n,), where that is open, with `patience` times its budget."""
    ledger = chunk.ledger
    among = ledger.correct & (ledger.proofs.radius < aims) & (aims < ledger.nearest)
    if entrant.declined or not among.any():
        return
    query = _query(entrant, ledger, ledger.proofs.radius, ledger.nearest, (float(aims[among].max()),))
    query = replace(query, budget=patience * query.budget)
    if entrant.method.pointwise:
        _ask(entrant, chunk, replace(query, aims=aims), among, ledger.nearest.clone())
        return
    for aim in aims[among].unique().tolist():
        if not _ask(entrant, chunk, replace(query, radii=(aim,)), among & (aims == aim), ledger.nearest.clone()):
            return


def call(method: Method, target: Target, query: Query) -> Evidence:
    """The stage's answer. An attack is held to its budget."""
    target.allow(method.budget * len(query) if method.phase == "attack" else math.inf)
    try:
        with torch.enable_grad():
            return ask_stage(method, target, query)
    finally:
        target.allow(math.inf)


def _query(entrant: Entrant, ledger: Ledger | Chances, lower: Tensor, upper: Tensor, radii: tuple[float, ...]) -> Query:
    """About the whole chunk. A stage is given copies of some of its rows, which it is free to spoil."""
    points, places = ledger.points, torch.arange(len(lower), device=lower.device)
    budget = entrant.method.budget
    return Query(
        points.x,
        points.y,
        ledger.threat.norm,
        ledger.box,
        lower,
        upper,
        radii,
        budget,
        places=places,
        rules=ledger.threat.rules,
        bounds=points.bounds,
    )


def _ask(
    entrant: Entrant,
    chunk: Chunk[Ledger | Chances],
    query: Query,
    among: Tensor,
    tally: Tensor,
    task: int | str | None = None,
) -> bool:
    """Put the points `among` (n,) to the stage, a few at a time. Returns False once it says that it does not apply.

    A `task` is done only once at each point, even if the job is interrupted.
    """
    if entrant.declined:
        return False
    method, ledger, target = entrant.method, chunk.ledger, chunk.target
    finished = torch.zeros_like(among) if task is None else chunk.finished(entrant, task)

    def take(asked: Query, rows: Tensor, evidence: Evidence, done: bool) -> None:
        _enter(entrant, ledger, rows, asked, evidence, tally)
        entrant.answered, chunk.tried(entrant)[rows] = True, True
        finished[rows] |= done
        for watcher in chunk.watchers:
            watcher()
        show()

    def hear(asked: Query, rows: Tensor, evidence: Evidence, done: bool) -> None:
        try:
            take(asked, rows, evidence, done)
        except (NotApplicable, BudgetExceeded) as error:  # Raised inside the stage, these would excuse it.
            raise PluginError(f"the defense refused an input ({error}). Answer ABSTAIN instead.") from error

    def show() -> None:
        if task is not None:
            progress.report(chunk.place + method.name, int((among & finished).sum()), int(among.sum()))

    left = (among & ~finished).nonzero()[:, 0]
    for rows in left.split(method.chunk) if len(left) else ():
        show()
        checkpoint()
        start, spent, asked = clock(), target.queries, query[rows]
        with global_seed(seed_of("attack", chunk.seed, method.name, task or 0)):
            try:
                evidence = call(method, target, replace(asked, listener=partial(hear, asked)))
            except NotApplicable as error:
                entrant.reason = f"not applicable: {error}"
                return False
            except BudgetExceeded:
                entrant.reason, evidence = "ran out of budget before it answered", Evidence()
                ledger.flags.add(f"over-budget:{method.name}")
            finally:
                entrant.queries += target.queries - spent
                entrant.seconds += clock() - start
            take(asked, rows, evidence, True)
    return True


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
