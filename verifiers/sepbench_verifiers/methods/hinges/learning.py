"""Cuts learned from closed branches (Zhou et al. 2024).

A leaf's bound often survives without some of the splits above it. The splits that it needs cannot all hold at a
counterexample: any other domain that has them all is closed, and one that has all but one must take the other side.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.dual import Domains, Dual
from sepbench_verifiers.methods.hinges.program import Program
from sepbench_verifiers.methods.hinges.record import Record

MOST = 1024
"""Cuts that are remembered, the newest."""
ROUNDS = 3


def needed(dual: Dual, side: Tensor, slack: Tensor) -> Tensor:
    """`side`, without the splits that each bound can lose for less than its `slack`, the cheapest first."""
    neuron, domain = side.nonzero().T
    loss = dual.losses(neuron, domain)
    order = loss.argsort()
    order = order[domain[order].argsort(stable=True)]
    neuron, domain, counts = neuron[order], domain[order], domain.bincount(minlength=len(slack))
    # In units of the slack, and capped, so that one running sum serves all domains.
    total = (loss[order] / slack[domain]).nan_to_num(1).clamp(0, 1).cumsum(0)
    before = torch.nn.functional.pad(total, (1, 0))[counts.cumsum(0) - counts]
    dropped = total - before[domain] < 0.99
    return side.index_put((neuron[dropped], domain[dropped]), side.new_zeros(()))


@dataclass(frozen=True)
class Cuts:
    """Cut i is the `leaf[i]` of a `goal[i]`, and has `size[i]` splits. Its `neuron`s and their `side`s are listed."""

    goal: Tensor
    leaf: Tensor
    size: Tensor
    neuron: Tensor
    side: Tensor

    @classmethod
    def none(cls, device: torch.device) -> "Cuts":
        empty = torch.zeros(0, dtype=torch.int64, device=device)
        return cls(empty, empty, empty, empty, empty.float())

    def work(self, count: int) -> float:
        return 2e5 + count * (0.1 * len(self.neuron) + 2 * len(self.goal))

    def learned(self, goal: Tensor, leaf: Tensor, side: Tensor) -> "Cuts":
        """With the cuts whose splits are the columns of `side`."""
        domain, neuron = side.T.nonzero().T
        new = (goal, leaf, domain.bincount(minlength=len(goal)), neuron, side[neuron, domain].float())
        old = (self.goal, self.leaf, self.size, self.neuron, self.side)
        goal, leaf, size, neuron, side = map(torch.cat, zip(old, new, strict=True))
        start = int(size[:-MOST].sum())
        return Cuts(goal[-MOST:], leaf[-MOST:], size[-MOST:], neuron[start:], side[start:])

    def applied(self, program: Program, domains: Domains, record: Record) -> Domains:
        """The `domains` that no cut closes, with the splits that the cuts imply. They are changed in place."""
        starts = self.size.cumsum(0) - self.size
        for turn in range(ROUNDS + 1) if len(self.goal) else ():
            agreeing = torch.embedding_bag(domains.side.float(), self.neuron, starts, per_sample_weights=self.side)[0]
            # A split on the other side counts as two that are lacking.
            lacking = (self.size[:, None] - agreeing).add_(
                (self.goal[:, None].float() - domains.goal.float()).abs_(), alpha=2
            )
            (near,) = (lacking.amin(0) <= (turn < ROUNDS)).nonzero().T
            if not len(near):
                break
            least, cut = lacking[:, near].min(0)
            closed, forced, reason = near[least == 0], near[least == 1], cut[least == 1]
            record.close(domains.node[closed], self.leaf[cut[least == 0]])
            place = torch.repeat_interleave(self.size[reason])
            listed = (
                torch.arange(len(place)).to(place)
                + (starts[reason] + self.size[reason] - self.size[reason].cumsum(0))[place]
            )
            listed = listed[domains.side[self.neuron[listed], forced[place]] == 0]
            neuron, side = self.neuron[listed], self.side[listed]
            negative, positive = record.split(program, domains.node[forced], neuron).view(2, -1)
            record.close(positive.where(side > 0, negative), self.leaf[reason])
            domains = replace(domains, node=domains.node.index_put((forced,), negative.where(side > 0, positive)))
            domains.side[neuron, forced], domains.multiplier[neuron, forced] = -side.to(torch.int8), 0
            if len(closed):
                domains = domains[torch.ones_like(domains.goal).index_fill_(0, closed, 0).nonzero()[:, 0]]
            if not len(domains):
                break
        return domains
