"""Rounds of growing work: narrow the ranges, then branch."""

import torch

from sepbench_verifiers.methods.general.ascent import Schedule, pass_work
from sepbench_verifiers.methods.general.tightening import full_work, tightened
from sepbench_verifiers.methods.general.tree import Trees
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.pile import STUCK
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.methods.work import SECOND, Steps
from sepbench_verifiers.problems.problems import Proved

ROOT = Schedule(20, 0.25, 0.03)
BRANCH = Schedule(6, 0.1, 0.03)
FIRST = SECOND
"""The most that the first narrowing may cost, for one problem."""
GROWTH = 4


def search(judge: Judge, bounds: Bounds, found: Margins) -> Steps[str]:
    """Decides the clauses that `found` leaves open. Returns why it can go no further."""
    network, clauses, share = bounds.network, judge.problems.conditions[found.clause[~found.closed]], 0.0

    def settle() -> None:
        for problem in trees.pile.finished():
            judge.decide(problem, Proved())

    while True:
        trees = Trees(judge, bounds, clauses)
        worth = torch.zeros_like(trees.whole.low)
        for goal in torch.arange(len(clauses)).to(clauses.owner).split(trees.batch):
            bound, scores = yield from trees.expand(trees.roots(goal), ROOT)
            worth.index_add_(0, clauses.owner[goal], scores * (bound <= 0)[:, None])
        settle()
        cost = full_work(bounds, trees.by_node(worth))
        if share >= 1 or not cost:
            break
        count = (
            max(share * cost, FIRST / 64)
            / (BRANCH.steps + 6)
            / pass_work(network, network.last, trees.batch)
            * trees.batch
        )
        for domains in trees.pile.turn(count, trees.batch) if share else ():
            yield from trees.expand(domains, BRANCH)
            settle()
        share = max(GROWTH * share, FIRST / cost)
        share = 1.0 if share > 0.6 else share
        if not len(clauses := clauses[trees.pile.unfinished & judge.open[clauses.owner]]):
            break
        narrower = yield from tightened(bounds, trees.by_node(worth), share)
        bounds = narrower if narrower.valid.all() else bounds
    for domains in trees.pile.turns(trees.batch):
        yield from trees.expand(domains, BRANCH)
        settle()
    return STUCK
