"""Decides problems on ℓ2 balls with semidefinite programs: one for each clause, tightened in rounds."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.methods.euclidean.balls import ball_margins, mixed_rows, step_work
from sepbench_verifiers.methods.euclidean.interior import Iterate, iterates, iteration_work
from sepbench_verifiers.methods.euclidean.lifting import Lifting, step_unit
from sepbench_verifiers.methods.euclidean.products import Products
from sepbench_verifiers.methods.euclidean.stretch import Stretch
from sepbench_verifiers.methods.margins import Margins, margins
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import Bounds, propagate
from sepbench_verifiers.methods.work import Steps, metered
from sepbench_verifiers.problems.problems import Oracle, Outcome, Problems, Proved, Refuted, Unknown

FEWEST = 4
"""Iterations in which an easy clause is settled."""
MAX_PRODUCTS = 4000
"""In one program. Newton's equations then take about a gigabyte."""
HOPELESS = 5
"""No rounds help where the bound lies this many times farther below 0 than the margin that was seen lies above."""


def affordable(neurons: int, dimension: int, clauses: int, budget: float) -> bool:
    """Whether the `budget` suffices for that many undecided neurons, if the clauses are easy."""
    work = iteration_work(1 + min(neurons, dimension) + neurons, 3 * neurons)
    return 3 * neurons < MAX_PRODUCTS and FEWEST * clauses * work <= budget


def semidefinite_bounds(
    stretch: Stretch, network: Network, problems: Problems, oracle: Oracle, left: Tensor
) -> Steps[list[Outcome[None]]]:
    """For a network of ReLUs, on the clauses that ball bounds leave open. Its work comes off what is `left` (n,)."""
    bounds, work = yield from metered(propagate(network, problems.regions, float(left.max()) / 4))
    found = yield from margins(bounds, problems.conditions)
    found, steps = found[~found.closed], left / (4 * step_work(network) * network.graph.outputs)
    least, taken = yield from ball_margins(stretch, bounds, problems.conditions, found, steps, all_or_none=False)
    left.sub_(work / len(left)).index_add_(0, found.owner, taken * -step_work(network))
    hardest = found[least.argsort(stable=True)[: int((least <= 0).sum())]]
    outcomes: list[Outcome[None]] = [Proved()] * len(problems)
    for row in hardest.owner.unique()[:, None]:
        attempt, own = _Attempt(bounds[row], problems[row], float(left[row])), hardest[hardest.owner == row]
        proved = yield from attempt.proves(own, *mixed_rows(problems.conditions, own, network.graph.outputs))
        left[row], outcomes[int(row)] = attempt.left, Proved() if proved else Unknown()
        if attempt.best is not None and attempt.margin <= 0 and not (x := oracle(row, attempt.best)[0]).isnan().any():
            outcomes[int(row)] = Refuted(x)
    return outcomes


@dataclass
class _Attempt:
    """On one `problem`, with the work `left`. `best` (1, d) is the best attack seen, at `margin`."""

    bounds: Bounds
    problem: Problems
    left: float
    best: Tensor | None = None
    margin: float = math.inf

    def proves(self, found: Margins, weights: Tensor, limits: Tensor) -> Steps[bool]:
        """The hardest clause should come first."""
        bounds, (low, high), dimension = self.bounds, self.bounds.neurons(), found.normal.shape[1]
        neurons = int(((low < 0) & (high > 0)).sum())
        suited = bounds.regions.norm <= 2 and bounds.network.is_piecewise_linear
        if not (suited and bounds.valid.all() and affordable(neurons, dimension, len(found), self.left)):
            return False
        lifting = Lifting.of(bounds, weights, limits)
        yield self._spend(0.3 * dimension * (neurons + 100) ** 2)
        for clause, normal in enumerate((found.normal * step_unit(bounds.regions)).cpu().numpy()):
            if not (yield from self._settles(Products.first(lifting, clause, -normal))):
                return False
        return True

    def _spend(self, work: float) -> float:
        self.left -= work
        return work

    def _settles(self, products: Products) -> Steps[bool]:
        before = -math.inf
        while True:
            program = products.program
            work, last = iteration_work(len(program.objective), program.left.shape[0]), None
            if program.left.shape[0] > MAX_PRODUCTS or self.left < FEWEST * work:
                return False
            yield self._spend(work)
            for last in iterates(program, products.start()):
                yield self._spend(work)
                if last.prices[0] > 0 and program.bound(last.prices) > 0:
                    return True
                if self.left < work or self._try(products.step(last)) <= 0:
                    return False
                if self._is_hopeless(last, products) or last.value + last.miss < 0.6 * last.prices[0]:
                    break
            if last is None or self._is_hopeless(last, products):
                return False
            # The bound cannot have passed what the primal solution shows, and later rounds gain less than earlier ones.
            bound = (last.prices[0] + last.value) / 2
            if bound + 2 * (bound - before) < 0 or bound >= 0:
                return False
            products, before = products.tightened(last), bound

    def _is_hopeless(self, solution: Iterate, products: Products) -> bool:
        # A near miss may be the fault of the box's faces alone, which the next round mends.
        return -(solution.value + solution.miss) > HOPELESS * self.margin / products.scale + 0.02

    def _try(self, step: Floats) -> float:
        """The least margin so far, after trying a step in units of ε, stretched to the ball's surface."""
        regions = self.bounds.regions
        move = regions.x.new_tensor(step)[None] * step_unit(regions)
        for _ in range(4):
            move = move.clamp(regions.low, regions.high)
            move = move * (regions.eps / regions.length(move).clamp(min=1e-100))
        x = regions.x + move.clamp(regions.low, regions.high)
        margin = float(self.problem.conditions.margin(self.bounds.network.graph(x), x.new_zeros(1, dtype=torch.int64)))
        if margin < self.margin:
            self.best, self.margin = x, margin
        return self.margin
