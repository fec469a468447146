"""Rounds of growing work: narrow the ranges, then branch."""

from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges import tree
from sepbench_verifiers.methods.hinges.ascent import Schedule, batch_size, batches
from sepbench_verifiers.methods.hinges.dual import Domains
from sepbench_verifiers.methods.hinges.program import Cases, reduce
from sepbench_verifiers.methods.hinges.record import Record, plain_proof
from sepbench_verifiers.methods.hinges.tightening import tighten
from sepbench_verifiers.methods.hinges.tree import Trees
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.pile import STUCK
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.problems import Proved

ROOT = Schedule(16, 0.35, 0.05)


class Search:
    def __init__(self, judge: Judge, bounds: Bounds, found: Margins) -> None:
        self.judge, self.bounds, self.found = judge, bounds, found
        self.record, self.cuts = Record(judge.proofs, len(judge.place)), bounds.regions.norm.is_box
        self.root = torch.full_like(found.clause, -1)
        """For each clause, its latest tree."""

    def start(self) -> Steps[None]:
        low, high = (end.T.contiguous() for end in self.bounds.neurons())
        owner, still = torch.arange(len(self.judge.place)).to(self.root), self.found[~self.found.closed]
        yield from self._reduce(Cases(owner, owner * 0 - 1, owner, low, high), still.clause, still.owner)
        yield from self._plant()

    def steps(self) -> Steps[str]:
        yield from self.start()
        yield from self._grow(self._unstable() / 16)
        yield from self.tighten()
        count = 16
        while self.trees.pile.stack and self.judge.open.any():
            yield from self._grow(count := 2 * count)
        return STUCK

    def _unstable(self) -> float:
        return float(self.program.cases[self.goals.case].unstable.sum(0).double().mean())

    def _reduce(self, cases: Cases, clause: Tensor, case: Tensor) -> Steps[None]:
        used, case = case.unique(return_inverse=True)
        self.program, self.goals = yield from reduce(
            self.bounds, cases[used], self.judge.problems.conditions, clause, case
        )
        self.record.reduced(self.program)

    def _plant(self) -> Steps[None]:
        self.trees = Trees(self.judge, self.record, self.program, self.goals)
        self.root[self.goals.clause] = self.trees.roots
        for goal in batches(self.program, len(self.goals)):
            roots = Domains.whole(self.program, self.goals[goal], self.cuts and self.program.neurons > 0)
            yield from self.trees.expand(replace(roots, goal=goal, node=self.trees.roots[goal]), ROOT)
        self._settle()

    def _grow(self, count: float) -> Steps[None]:
        for domains in self.trees.pile.turn(count, batch_size(self.program)):
            yield from self.trees.expand(domains, tree.SCHEDULE)
            self._settle()

    def tighten(self, leaves: int = 1) -> Steps[None]:
        if not self.judge.open.any():
            return
        pile = self.trees.pile
        self.goals, depth = self.goals[(pile.unfinished & self.judge.open[pile.owner]).nonzero()[:, 0]], 1
        while depth < len(self.program.layers):
            layer, used = self.program.layers[depth], self.goals.case.bincount(minlength=len(self.program.cases)) > 0
            chosen = used.expand(layer.weight.shape[0], -1)
            self.program = yield from tighten(self.program, self.record, depth, chosen, self.cuts, leaves)
            last = self.program.neuron[layer.neurons.stop - 1]
            left = self.program.cases.unstable[self.program.neuron[: layer.neurons.stop]][:, used].any(1)
            if left.double().mean() < 0.8:
                yield from self._reduce(self.program.cases, self.goals.clause, self.goals.case)
            depth = sum(int(self.program.neuron[each.neurons.start] <= last) for each in self.program.layers)
        yield from self._plant()

    def _settle(self) -> None:
        for problem in self.trees.pile.finished():
            proof = None
            if self.record.kept:
                (own,) = (self.found.owner == problem).nonzero().T
                treed = own[~self.found.closed[own]]
                plain = plain_proof(self.bounds, self.found, problem)
                proof = self.record.proof(plain, int(own[0]), treed.cpu().numpy(), self.root[treed].cpu().numpy())
            self.judge.decide(problem, Proved(proof))
