"""One search for proofs and errors on some regions: its program, its accounts, and what it has found."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.linear.margins import first_least
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.search.ascent import Schedule, Solved, ascend, proved
from sepbench_defenses.verifiers.search.dual import Domains, columns
from sepbench_defenses.verifiers.search.program import Goals, Program

BATCH = 2**18
"""Variables, over all the domains that are bounded together."""
LAYER_WORK = 1.5e5
"""What one step costs for each layer, however few its domains."""
TIE = 1e-11
"""A margin must exceed this, which is more than float64 loses in working it out."""


@dataclass(frozen=True)
class Waiting:
    """Open domains, and for each a guess at how many its proof will take."""

    domains: Domains
    leaves: Tensor


@dataclass(eq=False)
class Search:
    """For each of n `regions`: the work `left`, whether it is still `alive`, and an error in `candidates`, or NaN.

    Regions that share a program share the overhead of each step, and are not charged for it.
    """

    model: sepbench.Classifier
    regions: Regions
    box: sepbench.Box | None
    left: Tensor
    shared: bool

    def __post_init__(self) -> None:
        self.alive = torch.ones_like(self.left, dtype=torch.bool)
        self.candidates = torch.full_like(self.regions.x, math.nan, dtype=torch.float32)

    @property
    def broken(self) -> Tensor:
        return ~self.candidates[:, 0].isnan()

    def count(self, owner: Tensor, weights: Tensor | None = None) -> Tensor:
        """(n,): how often each region is an `owner`, or the sum of its `weights`."""
        weights = torch.ones_like(owner) if weights is None else weights
        return torch.zeros_like(self.left).index_add_(0, owner, weights.double())

    def solve(self, program: Program, goals: Goals, domains: Domains, schedule: Schedule) -> Iterator[Solved]:
        """Bound `domains` in batches, and charge for it."""
        batches = math.ceil(len(domains) / batch_size(goals))
        for chosen in torch.arange(len(domains), device=self.left.device).tensor_split(max(1, batches)):
            batch = domains[chosen] if batches > 1 else domains
            if len(batch):
                self.left -= self.count(goals.owner[batch.goal]) * domain_work(program, batch.has_cuts, schedule)
                self.left -= 0 if self.shared else LAYER_WORK * (len(program.layers) + 1) * (schedule.steps + 2)
                yield ascend(program, goals, batch, schedule)

    def unproved(self, program: Program, goals: Goals, solved: Solved) -> Tensor:
        """The domains of `solved` whose margin is not proved positive. The model is tried at the worst of them."""
        still = ~(solved.bound > 0)
        if len(hopeful := (~still).nonzero()[:, 0]):
            still[hopeful] = ~(proved(program, goals, solved.domains[hopeful]) > TIE)
        chosen = still.nonzero()[:, 0]
        owner = goals.owner[solved.domains.goal[chosen]]
        inputs = columns(solved.inputs, chosen).T
        worst = first_least(solved.bound[chosen], owner, len(self.left))
        self.probe(owner[worst], program.origin + inputs[worst])
        return chosen[self.alive[owner]]

    def narrow(self, program: Program, goals: Goals, domains: Domains, schedule: Schedule) -> Waiting:
        """Those of `domains` that `schedule` does not prove, with better multipliers."""
        parts, leaves = [], []
        for solved in self.solve(program, goals, domains, schedule):
            chosen = self.unproved(program, goals, solved)
            parts.append(solved.domains[chosen])
            leaves.append(solved.leaves(chosen))
        return Waiting(Domains.joined(parts), torch.cat(leaves))

    def probe(self, owner: Tensor, inputs: Tensor) -> None:
        """Try the model at one input for each `owner`."""
        regions = self.regions[owner]
        # The radius is a hair above the ε at which an error counts.
        probes = sepbench.shrink(regions.x.float(), inputs, regions.eps * (1 - 2.5e-4), regions.norm, self.box)
        wrong = (self.model(probes) != regions.y) & ~self.broken[owner]
        self.candidates[owner[wrong]], self.alive[owner[wrong]] = probes[wrong], False


def batch_size(goals: Goals) -> int:
    return max(32, BATCH // len(goals.weight))


def domain_work(program: Program, cuts: bool, schedule: Schedule) -> float:
    """For one domain: the steps of `schedule`, and as much as four more to set it up and to check it."""
    entries = sum(layer.weight.entries for layer in program.layers)
    inputs = program.dimension * (1 if program.regions.norm == math.inf else 4)
    return (0.06 * entries + 7 * program.neurons + 2 * inputs) * (2.2 if cuts else 1) * (schedule.steps + 4)
