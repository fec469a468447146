"""Branch and bound on ReLUs (Wang et al. 2021), with the domains of many clauses and points in each batch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.ascent import Schedule, Solved, ascend, step_work
from sepbench_verifiers.methods.hinges.descent import descend
from sepbench_verifiers.methods.hinges.dual import Domains, Dual, columns
from sepbench_verifiers.methods.hinges.learning import Cuts, needed
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.hinges.record import Record
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import TIE, first_least
from sepbench_verifiers.methods.pile import Pile
from sepbench_verifiers.methods.work import Steps

SCHEDULE = Schedule(7, 0.07, 0.012, beta=5, share=8, aim=2.5, rows=6, paced=True)
PATIENT = Schedule(40, 0.2, 0.004, beta=5, rows=6)
PROBING = 4
"""Batches from one look for a counterexample to the next."""
LEVELS, SPARE = 3, 4
"""A domain is split at most so often at once, while a step's fixed cost is so many times that of the parts."""
STALLS = 4
"""How often a domain with no neuron left to split is given more steps."""


class Trees:
    """A tree for each of the `goals`."""

    def __init__(self, judge: Judge, record: Record, program: Program, goals: Goals) -> None:
        self.judge, self.record, self.program, self.goals = judge, record, program, goals
        self.pile: Pile[Domains] = Pile(judge, program.cases.owner[goals.case])
        self.cuts, self.stalls = Cuts.none(goals.case.device), torch.zeros_like(goals.case)
        self.roots, self.batches, self.bounded, self.closed = record.roots(goals.case), 0, 0, 0

    def expand(self, domains: Domains, schedule: Schedule) -> Steps[None]:
        """Bound a batch of domains, and put the halves of those that stay open on the pile."""
        if len(self.cuts.goal):
            yield self.cuts.work(len(domains))
            if not len(domains := self.cuts.applied(self.program, domains, self.record)):
                return
        solved = yield from ascend(self.program, self.goals, domains, schedule)
        still = yield from self.unproved(solved, probing=self.batches % PROBING == 0)
        self.bounded, self.closed = self.bounded + len(domains), self.closed + len(domains) - len(still)
        self.batches += 1
        if len(whole := self.branch(solved, still)):
            # With every sign fixed the bound is exact, once the multipliers are good enough.
            solved = yield from ascend(self.program, self.goals, solved.domains[whole], PATIENT)
            still = yield from self.unproved(solved, probing=True)
            goal = solved.domains.goal[still]
            self.stalls[goal] += 1
            self.pile.stuck |= self.stalls > STALLS
            self.pile.push(solved.domains[still[~self.pile.stuck[goal]]])

    def unproved(self, solved: Solved, *, probing: bool) -> Steps[Tensor]:
        """Close the domains of `solved` whose bound is positive in float64, and return the places of the others."""
        program, goals, still = self.program, self.goals, ~(solved.bound > 0)
        if len(hopeful := (~still).nonzero()[:, 0]):
            domains = self.record.rounded(solved.domains[hopeful])
            dual = Dual(program, goals, domains, torch.float64)
            dual.backward()
            slack = dual.bound() - TIE
            still[hopeful] = ~(slack > 0)
            (closed,) = (slack > 0).nonzero().T
            side = columns(needed(dual, domains.side, slack), closed)
            domains = domains if len(closed) == len(domains) else domains[closed]
            leaf = self.record.leaves_of(program, goals, domains, side)
            self.record.close(domains.node, leaf)
            if len(shorter := (side - domains.side).abs().amax(0).nonzero()[:, 0] if len(side) else closed[:0]):
                self.cuts = self.cuts.learned(domains.goal[shorter], leaf[shorter], columns(side, shorter))
            yield 2 * step_work(program, domains.has_cuts, len(hopeful))
        chosen = still.nonzero()[:, 0]
        if len(chosen) and probing:
            goal = solved.domains.goal[chosen]
            least, inputs = yield from descend(program, goals[goal], columns(solved.inputs, chosen))
            worst = first_least(least, goal, len(goals))
            worst = worst[least[worst] <= 0]
            inputs = program.inputs(goals.case[goal[worst]], columns(inputs, worst))
            yield from self.judge.probe(self.pile.owner[goal[worst]], inputs)
        return chosen

    def branch(self, solved: Solved, chosen: Tensor) -> Tensor:
        """Pile up the halves of the `chosen` domains. Returns those that have no neuron left to split."""
        neuron = solved.best(chosen)
        whole, chosen, neuron = chosen[neuron < 0], chosen[neuron >= 0], neuron[neuron >= 0]
        if not len(chosen):
            return whole
        # Where a step costs the same for a few more domains, the next best neurons are split at once too.
        fixed, one = (step_work(self.program, False, count) for count in (0, 1))
        room = fixed / (one - fixed) / SPARE / (len(chosen) + int(self.pile.waiting.sum()))
        scores, parts, place = columns(solved.scores, chosen), solved.domains, chosen
        for level in range(max(1, min(LEVELS, int(math.log2(room))))):
            if level:
                score, neuron = scores.scatter_(0, neuron[None], 0).max(0)
                if not (score > 0).all():
                    break
                place = torch.arange(len(parts)).to(chosen)
            each, positive = neuron.repeat(2**level), solved.positive[neuron, chosen].repeat(2**level)
            node = self.record.split(self.program, parts.node[place], each)
            parts = replace(parts.halves(place, each, positive), node=node)
        self.pile.push(parts)
        return whole
