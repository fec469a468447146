"""Rounds of growing work: narrow the ranges, then branch."""

import torch

from sepbench_verifiers.methods.general.ascent import Schedule, pass_work
from sepbench_verifiers.methods.general.record import Record
from sepbench_verifiers.methods.general.tightening import full_work, tightened
from sepbench_verifiers.methods.general.tree import Trees
from sepbench_verifiers.methods.hinges.record import plain_proof
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.pile import STUCK
from sepbench_verifiers.methods.propagation import Bounds, entry_work
from sepbench_verifiers.methods.work import SECOND, Steps
from sepbench_verifiers.problems.problems import Proved

ROOT = Schedule(20, 0.25, 0.03)
BRANCH = Schedule(12, 0.3, 0.05, reach=3)
FIRST = SECOND
"""The most that the first narrowing may cost, for one problem."""
GROWTH = 4
FEWEST = 64
"""A turn of branching with fewer domains than this is skipped."""


def search(judge: Judge, bounds: Bounds, found: Margins) -> Steps[str]:
    """Decides the clauses that `found` leaves open. Returns why it can go no further."""
    network, chosen, share = bounds.network, found.clause[~found.closed], 0.0
    conditions, record = judge.problems.conditions, Record(network, judge.proofs and network.has_neurons)
    numbers = chosen - torch.searchsorted(conditions.owner, conditions.owner[chosen])
    clauses, first = conditions[chosen], bounds
    plain = sum(2 * network.nodes[at].size * entry_work(network, at) for at in network.read)

    def settle() -> None:
        for problem in trees.pile.finished():
            judge.decide(
                problem, Proved(record.proof(plain_proof(first, found, problem), problem) if record.kept else None)
            )

    while True:
        trees = Trees(judge, bounds, clauses, numbers, record)
        worth = torch.zeros_like(trees.whole.low)
        for goal in torch.arange(len(clauses)).to(clauses.owner).split(trees.batch):
            bound, scores = yield from trees.expand(trees.roots(goal), ROOT)
            worth.index_add_(0, clauses.owner[goal], scores * (bound <= 0)[:, None])
        settle()
        cost = full_work(bounds, trees.by_node(worth))
        if share >= 1 or not cost:
            break
        # Branching gets as much work as the ranges that it starts from took.
        each = (BRANCH.steps + 6) * pass_work(network, network.last, trees.batch) / trees.batch
        for domains in trees.pile.turn(count, trees.batch) if (count := (plain + share * cost) / each) > FEWEST else ():
            yield from trees.expand(domains, BRANCH)
            settle()
        share = max(GROWTH * share, max(FIRST, plain) / cost)
        share = 1.0 if share > 0.6 else share
        if not (left := trees.pile.unfinished & judge.open[clauses.owner]).any():
            break
        clauses, numbers = clauses[left], numbers[left]
        narrower = yield from tightened(bounds, trees.by_node(worth), share, record)
        bounds = narrower if narrower.valid.all() else bounds
    for domains in trees.pile.turns(trees.batch):
        yield from trees.expand(domains, BRANCH)
        settle()
    return STUCK
