"""The one door to the methods: it chooses among them, and shares out the work."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.graph.graph import Graph
from sepbench_verifiers.methods.general.search import search
from sepbench_verifiers.methods.hinges.program import TooLarge
from sepbench_verifiers.methods.hinges.record import plain_proof
from sepbench_verifiers.methods.hinges.search import Search
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins, first_least, margins, regions_at_once
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.proofs import Proof
from sepbench_verifiers.methods.propagation import Bounds, propagate
from sepbench_verifiers.methods.splitting import split_inputs
from sepbench_verifiers.methods.work import SECOND, Steps
from sepbench_verifiers.problems.problems import Oracle, Outcome, Problems, Proved, Unknown

SMALL = 256
"""Problems are searched together, in shared batches, where the network has at most this many ReLUs, or four
times as many neurons if some are curved."""
GROUP = 128
FEW, SEVERAL = 10, 24
"""Where so few features move, the input is split first. Where several do, that is tried beside the rest."""
GROWTH = 16
"""Of the work that a problem may have had, from one round to the next."""
PAUSED = 4
"""Searches that are kept in memory between their turns. The others start again."""
UNBOUNDED = "the network might overflow here, or leave the domain of an operator"

Progress = Callable[[Sequence[Outcome[Proof]]], None]
Searcher = Callable[[Judge, Bounds, Margins], Steps[str]]
"""Decides the clauses that linear bounds leave open. Returns why it can go no further."""


@dataclass(eq=False)
class _Group:
    """Some `problems` that are searched together, and the work that each of the undecided ones has had."""

    problems: Tensor
    steps: Steps[str] | None = None
    spent: float = 0.0
    ended: bool = False


class Verifier:
    """Decides `problems` about a graph. With `proofs`, an answer holds its proof where the method gives one.

    Without a deadline, the outcomes depend on the budget alone. A `searcher` replaces the choice of methods.
    """

    def __init__(
        self,
        graph: Graph | Network,
        problems: Problems,
        oracle: Oracle,
        *,
        proofs: bool = False,
        searcher: Searcher | None = None,
    ) -> None:
        self._searcher = searcher
        network = graph if isinstance(graph, Network) else Network.of(graph)
        place = torch.arange(len(problems), device=problems.regions.x.device)
        self.outcomes: list[Outcome[Proof]] = [Unknown()] * len(problems)
        self._judge = Judge(network, problems, oracle, proofs, place, self.outcomes, place >= 0, [])
        together = network.neurons <= SMALL * (1 if network.is_piecewise_linear else 4) or _moving(problems) <= FEW
        size = min(GROUP, regions_at_once(network)) if together else 1
        self._groups = [_Group(rows) for rows in place.split(size) if len(rows)]
        self._paused: deque[_Group] = deque()
        self._limit = SECOND / 8

    def run(
        self,
        budget: float = math.inf,
        deadline: float | None = None,
        progress: Progress | None = None,
        *,
        until_refuted: bool = False,
    ) -> list[Outcome[Proof]]:
        """Go on until each problem is decided or has had `budget` work in all, or until `deadline` (`time.monotonic`).

        Easy problems go first. `progress` is called after every short step. Another call continues the search.
        """
        undecided = self._judge.undecided
        while groups := [g for g in self._groups if not g.ended and g.spent < budget and undecided[g.problems].any()]:
            # A round that would leave little of the budget is joined to the last.
            limit = budget if 4 * self._limit > budget or len(groups) == 1 else self._limit
            # Paused searches go first, before those that start again push them out of memory.
            for group in sorted(groups, key=lambda each: each.steps is None):
                while not group.ended and group.spent < limit and (count := int(undecided[group.problems].sum())):
                    if (deadline is not None and time.monotonic() >= deadline) or (
                        until_refuted and self._judge.refuted
                    ):
                        return list(self.outcomes)
                    self._step(group, count)
                    if progress:
                        progress(self.outcomes)
                if not undecided[group.problems].any():
                    group.steps = None
            self._limit *= GROWTH if limit < budget else 1
        return list(self.outcomes)

    def _step(self, group: _Group, count: int) -> None:
        if group.steps is None:
            rows = group.problems[self._judge.undecided[group.problems]]
            group.steps, group.spent = _decide(self._judge[rows], self._searcher), 0.0
            self._paused = deque([*(each for each in self._paused if each.steps), group])
            if len(self._paused) > PAUSED:
                self._paused.popleft().steps = None
        try:
            with torch.no_grad():
                group.spent += next(group.steps) / count
        except StopIteration as end:
            group.steps, group.ended = None, True
            for at in group.problems[self._judge.undecided[group.problems]].tolist():
                self.outcomes[at] = Unknown(end.value)


def _moving(problems: Problems) -> int:
    """The most features that move in one region."""
    return max((problems.regions.high > problems.regions.low).sum(1).tolist(), default=0)


def _decide(judge: Judge, searcher: Searcher | None) -> Steps[str]:
    """Linear bounds, and then the searches that suit the problems. Returns why it can go no further."""
    network, problems = judge.network, judge.problems
    bounds = yield from propagate(network, problems.regions)
    found = yield from margins(bounds, problems.conditions)
    still = found[~found.closed]
    for problem in (still.owner.bincount(minlength=len(problems)) == 0).nonzero()[:, 0].tolist():
        written = judge.proofs and network.has_neurons
        judge.decide(problem, Proved(plain_proof(bounds, found, problem) if written else None))
    worst = still[first_least(still.least, still.owner, len(problems))]
    yield from judge.probe(worst.owner, problems.regions.x[worst.owner] + worst.step)

    searches, moving = [], _moving(problems)
    if len(rows := (judge.open & bounds.valid).nonzero()[:, 0]):
        if len(rows) < len(problems):
            bounds, found = bounds[rows], found.of(problems.conditions, rows)
        searches.append((1.0, (searcher or _branch)(judge[rows], bounds, found)))
    if not searcher and 0 < moving <= SEVERAL and judge.open.any():
        searches.append((8.0 if moving <= FEW else 1 / 8, split_inputs(judge[judge.open.nonzero()[:, 0]])))
    return (yield from _in_turn(searches))


def _branch(judge: Judge, bounds: Bounds, found: Margins) -> Steps[str]:
    if judge.network.is_piecewise_linear:
        try:
            return (yield from Search(judge, bounds, found).steps())
        except TooLarge:
            pass
    return (yield from search(judge, bounds, found))


def _in_turn(searches: list[tuple[float, Steps[str]]]) -> Steps[str]:
    """Each search has work in proportion to its weight, until all have ended."""
    used, reason = dict.fromkeys(range(len(searches)), 0.0), UNBOUNDED
    while used:
        at = min(used, key=used.__getitem__)
        try:
            work = next(searches[at][1])
        except StopIteration as end:
            reason = end.value
            del used[at]
        else:
            used[at] += work / searches[at][0]
            yield work
    return reason
