"""Rounds of growing work, each of which branches and then narrows the ranges.

While hardly a domain closes, or narrowing still fixes many signs, the ranges are far too wide: all are narrowed,
and the trees start again. Otherwise the trees go on, and the last layers are narrowed for each clause, with that
clause as a constraint.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.ascent import Schedule, ascend, batch_size, batches, domain_work
from sepbench_verifiers.methods.hinges.dual import Domains
from sepbench_verifiers.methods.hinges.program import Cases, Goals, Program, reduce
from sepbench_verifiers.methods.hinges.record import Record, plain_proof
from sepbench_verifiers.methods.hinges.tightening import Constraints, pass_work, tighten
from sepbench_verifiers.methods.hinges.tree import SCHEDULE, Trees
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.pile import STUCK
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.methods.work import Steps, metered
from sepbench_verifiers.problems.problems import Proved

ROOT = Schedule(14, 0.3, 0.04)
THOROUGH, LARGE = replace(SCHEDULE, steps=24, last=0.005), 8000
"""A problem that has needed so many domains is a close call, where better multipliers save more than they cost."""
CLOSING = 0.05
"""Trees are worth keeping if this share of a round's domains closed."""
STEADYING = 0.25
"""Narrowing is worth another try if it fixed the sign of this share of the unstable neurons."""
AFRESH, IN_PLACE = 2.0, 0.2
"""The work of narrowing, in proportion to all the work so far."""
MOST_LEAVES = 1024
STALE = 0.8
"""A program is reduced again once less than this share of its neurons is unstable."""


class Search:
    """Decides the clauses that `found` leaves open."""

    program: Program
    goals: Goals

    def __init__(self, judge: Judge, bounds: Bounds, found: Margins) -> None:
        self.judge, self.bounds, self.found = judge, bounds, found
        self.record, self.hull = Record(judge.proofs, len(judge.place)), bounds.regions.norm.is_box
        self.root = torch.full_like(found.clause, -1)
        """For each clause, its latest tree."""
        self.steadied = 0.0
        """The share of the unstable neurons whose sign the last `narrow` fixed."""
        self.leaves: dict[int, int] = {}
        """By depth: the size of the trees with which the layer was last narrowed for each clause."""

    def steps(self) -> Steps[str]:
        """Returns why it can go no further."""
        _, spent = yield from metered(self.start())
        if self._going:
            # A few splits often do, for far less than narrowing every range.
            yield from self._grow(sum(self._passes()) / 16)
            spent += (yield from metered(self.narrow()))[1]
        share = 0.3
        while self._going:
            bounded, closed = self.trees.bounded, self.trees.closed
            spent += (yield from metered(self._grow(share * spent)))[1]
            closing = self.trees.closed - closed >= CLOSING * (self.trees.bounded - bounded)
            hopeless = not closing and self.trees.bounded > 8 * batch_size(self.program)
            afresh = len(self.program.layers) > 1 and (hopeless or self.steadied > STEADYING)
            step = self.narrow(AFRESH * spent) if afresh else self._constrain(IN_PLACE * spent * closing)
            spent, share = spent + (yield from metered(step))[1], 0.3 if afresh else 1.0
        return STUCK

    def start(self) -> Steps[None]:
        low, high = (end.T.contiguous() for end in self.bounds.neurons())
        owner, still = torch.arange(len(self.judge.place)).to(self.root), self.found[~self.found.closed]
        yield from self._reduce(Cases(owner, owner * 0 - 1, owner, low, high), still.clause, still.owner)
        yield from self._plant()

    def narrow(self, work: float = 0) -> Steps[None]:
        """Narrow every layer in turn, each with an equal part of the `work` but at least once, and start new trees."""
        if not self._going or len(self.program.layers) < 2:
            return
        self.goals, depth, each = self.goals[self._live.nonzero()[:, 0]], 1, work / (len(self.program.layers) - 1)
        before = self._unstable()
        while depth < len(self.program.layers):
            used = self.goals.case.bincount(minlength=len(self.program.cases)) > 0
            leaves = _leaves(each, pass_work(self.program, depth, used, self.hull, False))
            self.program = yield from tighten(self.program, self.record, depth, used, self.hull, max(1, leaves))
            done = self.program.neuron[: self.program.layers[depth].neurons.stop]
            if self.program.cases.unstable[done][:, used].any(1).double().mean() < STALE:
                yield from self._reduce(self.program.cases, self.goals.clause, self.goals.case)
            stop = next(span.stop for span in self.bounds.network.spans.values() if span.stop > done[-1])
            depth = max(1, sum(int(self.program.neuron[layer.neurons.start] < stop) for layer in self.program.layers))
        self.steadied = 1 - self._unstable() / max(1, before)
        yield from self._plant()

    @property
    def _live(self) -> Tensor:
        """(goals,): those that have open domains, in a problem that is undecided."""
        return self.trees.pile.unfinished & self.judge.open[self.trees.pile.owner]

    @property
    def _going(self) -> bool:
        return bool((self._live & (self.trees.pile.waiting > 0)).any())

    @property
    def _cuts(self) -> bool:
        """Cuts from a ReLU's hull need the corners of the box to be valid inputs."""
        return self.hull and self.program.neurons > 0

    def _unstable(self) -> int:
        return int(self.program.cases.unstable.sum(0)[self.goals.case].sum())

    def _passes(self) -> list[float]:
        used = self.goals.case[self._live].bincount(minlength=len(self.program.cases)) > 0
        return [pass_work(self.program, depth, used, self.hull, False) for depth in range(1, len(self.program.layers))]

    def _reduce(self, cases: Cases, clause: Tensor, case: Tensor) -> Steps[None]:
        used, case = case.unique(return_inverse=True)
        conditions = self.judge.problems.conditions
        self.program, self.goals = yield from reduce(self.bounds, cases[used], conditions, clause, case)
        self.record.reduced(self.program)

    def _plant(self) -> Steps[None]:
        self.trees, self.leaves = Trees(self.judge, self.record, self.program, self.goals), {}
        self.root[self.goals.clause] = self.trees.roots
        for goal in batches(self.program, len(self.goals)):
            roots = Domains.whole(self.program, self.goals[goal], self._cuts)
            yield from self.trees.expand(replace(roots, goal=goal, node=self.trees.roots[goal]), ROOT)
        self._settle()

    def _grow(self, work: float) -> Steps[None]:
        schedule = THOROUGH if self.trees.bounded > LARGE * len(self.judge.place) else SCHEDULE
        count = work / domain_work(self.program, self._cuts, schedule) / int(self.judge.open.sum())
        for domains in self.trees.pile.turn(max(2, count), batch_size(self.program)):
            yield from self.trees.expand(domains, schedule)
            self._settle()

    def _constrain(self, work: float) -> Steps[None]:
        """Narrow the layers that `work` pays for, the last ones first, where that goes well beyond last time."""
        live, plan = self._live, {}
        program = replace(self.program, cases=replace(self.program.cases[self.goals.case], clause=self.goals.clause))
        for depth in reversed(range(len(program.layers))) if self._going else ():
            leaves = _leaves(work := work / 2, pass_work(program, depth, live, self.hull, True))
            if leaves > 3 * self.leaves.get(depth, 0):
                plan[depth] = self.leaves[depth] = leaves
        if not plan:
            return
        goals = replace(self.goals, case=torch.arange(len(self.goals)).to(self.root))
        for depth in sorted(plan):
            parts = []
            for goal in batches(program, len(goals)):
                roots = replace(Domains.whole(program, goals[goal], self._cuts), goal=goal)
                parts.append((yield from ascend(program, goals, roots, ROOT)))
            given = Constraints(
                goals, Domains.joined([each.domains for each in parts]), torch.cat([each.bound for each in parts])
            )
            program = yield from tighten(program, self.record, depth, live, self._cuts, plan[depth], given)
        self.program, self.goals = self.trees.program, self.trees.goals = program, goals

    def _settle(self) -> None:
        for problem in self.trees.pile.finished():
            proof = None
            if self.record.kept:
                (own,) = (self.found.owner == problem).nonzero().T
                treed = own[~self.found.closed[own]]
                plain = plain_proof(self.bounds, self.found, problem)
                proof = self.record.proof(plain, int(own[0]), treed.cpu().numpy(), self.root[treed].cpu().numpy())
            self.judge.decide(problem, Proved(proof))


def _leaves(work: float, each: float) -> int:
    return min(MOST_LEAVES, int(work / each)) if each else 0
