"""Branch and bound on ReLUs (Wang et al. 2021), with the domains of many rivals and points in each batch."""

import torch
from torch import Tensor

from sepbench_defenses.verifiers.search.ascent import Schedule, Solved
from sepbench_defenses.verifiers.search.dual import Domains, columns
from sepbench_defenses.verifiers.search.program import Goals, Program
from sepbench_defenses.verifiers.search.search import BATCH, Search, domain_work
from sepbench_defenses.verifiers.search.tightening import tightened

SCHEDULE = Schedule(10, 0.15, 0.03)
AGAIN = Schedule(16, 0.2, 0.03)
STALLS = 8
"""How often a domain with no neuron left to split is given more steps."""


def branch_and_bound(search: Search, program: Program, goals: Goals, domains: Domains) -> None:
    """Split until each region is proved, which leaves it alive, or is broken or given up.

    The newest domains are taken first, a few batches at a time, which bounds the memory.
    """
    program = tightened(search, program, domains.has_cuts)
    work, limit = domain_work(program, domains.has_cuts, SCHEDULE), 4 * max(32, BATCH // len(goals.weight))
    waiting, schedule = [domains], AGAIN
    pending, stalls = search.count(goals.owner[domains.goal]), torch.zeros_like(search.left)
    while waiting:
        domains = Domains.joined([waiting.pop()])
        while waiting and len(domains) + len(waiting[-1]) <= limit:
            domains = Domains.joined([domains, waiting.pop()])
        domains = domains[search.alive[goals.owner[domains.goal]].nonzero()[:, 0]]
        pending -= search.count(goals.owner[domains.goal])
        stalled = torch.zeros_like(pending)
        for solved in search.solve(program, goals, domains, schedule):
            chosen = search.unproved(program, goals, solved)
            owner = goals.owner[solved.domains.goal[chosen]]
            score, neuron = columns(solved.scores, chosen).max(0) if program.neurons else (owner * 0, owner)
            splits = score > 0
            waiting.append(
                Domains.joined([_split(solved, chosen[splits], neuron[splits]), solved.domains[chosen[~splits]]])
            )
            pending += search.count(owner, 1 + splits)
            stalled += search.count(owner, ~splits)
        stalls += stalled > 0
        search.alive &= (pending == 0) | ((pending * work <= search.left) & (stalls <= STALLS))
        waiting, schedule = [each for each in waiting if len(each)], SCHEDULE


def _split(solved: Solved, chosen: Tensor, neuron: Tensor) -> Domains:
    """Both halves of each chosen domain. Each starts with the β that keeps its parent's bound, where one does."""
    halves, at = solved.domains[chosen.repeat(2)], (neuron.repeat(2), torch.arange(2 * len(chosen)).to(chosen))
    positive, slope = solved.positive[neuron, chosen], solved.domains.multiplier[neuron, chosen]
    halves.side[at] = torch.tensor([1, -1]).to(halves.side).repeat_interleave(len(chosen))
    halves.multiplier[at] = torch.cat([positive * (1 - slope), positive * slope])
    return halves
