"""Branch and bound on ReLUs (Wang et al. 2021), with the domains of many rivals and points in each batch."""

import torch
from torch import Tensor
from torch.nn import functional

import sepbench
from sepbench_defenses.verifiers.search.ascent import Schedule, Solved
from sepbench_defenses.verifiers.search.dual import Domains, columns
from sepbench_defenses.verifiers.search.program import Goals, Program
from sepbench_defenses.verifiers.search.search import Search, Waiting, batch_size, domain_work
from sepbench_defenses.verifiers.search.tightening import tightened

SCHEDULE = Schedule(10, 0.15, 0.03)
AGAIN = Schedule(16, 0.2, 0.03)
"""For the first domains, whose ranges have just been narrowed."""
STALLS = 8
"""How often a domain with no neuron left to split is given more steps."""
HOPE = 3.0
"""A region is given up when its tree seems to need this many times the work that it has left."""
FIRST_HOPE = 100.0
"""The same before its ranges are narrowed, which may shrink the tree by far."""


def branch_and_bound(search: Search, program: Program, goals: Goals, roots: Waiting) -> None:
    """Split until each region is proved, which leaves it alive, or is broken or given up.

    The newest domains are taken first, a few batches at a time, which bounds the memory.
    """
    cuts, limit = roots.domains.has_cuts, 4 * batch_size(goals)
    work = domain_work(program, cuts, SCHEDULE)

    def hopeful(stack: list[Waiting], hope: float) -> Tensor:
        owner = goals.owner[torch.cat([each.domains.goal for each in stack])]
        needed = search.count(owner, torch.cat([each.leaves for each in stack]).div(hope).clamp(min=1))
        return needed * work <= search.left.clamp(min=0)

    stack, schedule, stalls = [roots], AGAIN, torch.zeros_like(search.left)
    search.alive &= hopeful(stack, FIRST_HOPE)
    program = tightened(search, program, cuts)
    while stack:
        sepbench.checkpoint()
        parts = [stack.pop().domains]
        while stack and sum(map(len, parts)) + len(stack[-1].domains) <= limit:
            parts.append(stack.pop().domains)
        domains = Domains.joined(parts)
        domains = domains[search.alive[goals.owner[domains.goal]].nonzero()[:, 0]]
        stalled = torch.zeros_like(stalls)
        for solved in search.solve(program, goals, domains, schedule):
            if len(chosen := search.unproved(program, goals, solved)):
                # The row of zeros stands for no neuron.
                score, neuron = functional.pad(columns(solved.scores, chosen), (0, 0, 0, 1)).max(0)
                split, whole = chosen[score > 0], chosen[~(score > 0)]
                halves = _split(solved, split, neuron[score > 0])
                leaves = torch.cat([solved.leaves(split).repeat(2) / 2, solved.leaves(whole)])
                stack.append(Waiting(Domains.joined([halves, solved.domains[whole]]) if len(whole) else halves, leaves))
                stalled += search.count(goals.owner[solved.domains.goal[whole]])
        stalls, schedule = stalls + (stalled > 0), SCHEDULE
        if stack:
            search.alive &= hopeful(stack, HOPE) & (stalls <= STALLS)


def _split(solved: Solved, chosen: Tensor, neuron: Tensor) -> Domains:
    """Both halves of each chosen domain. Each starts with the β that keeps its parent's bound, where one does."""
    halves, at = solved.domains[chosen.repeat(2)], (neuron.repeat(2), torch.arange(2 * len(chosen)).to(chosen))
    positive, slope = solved.positive[neuron, chosen], solved.domains.multiplier[neuron, chosen]
    halves.side[at] = torch.tensor([1, -1]).to(halves.side).repeat_interleave(len(chosen))
    halves.multiplier[at] = torch.cat([positive * (1 - slope), positive * slope])
    return halves
