"""Proves one point on one ℓ2 ball with semidefinite programs: one for each rival, tightened in rounds."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepbench_defenses.verifiers.estimators.pipeline import Floats
from sepbench_defenses.verifiers.euclidean.interior import Iterate, iterates, iteration_work
from sepbench_defenses.verifiers.euclidean.lifting import Lifting
from sepbench_defenses.verifiers.euclidean.products import Products
from sepbench_defenses.verifiers.linear.propagation import Bounds

FEWEST = 4
"""Iterations in which an easy rival is settled."""
MAX_PRODUCTS = 4000
"""In one program. Newton's equations then take about a gigabyte."""
HOPELESS = 5
"""No rounds help where the bound lies this many times farther below 0 than the margin that was seen lies above."""


def affordable(neurons: int, dimension: int, rivals: int, budget: float) -> bool:
    """Whether the `budget` suffices for that many undecided neurons, if the rivals are easy."""
    work = iteration_work(1 + min(neurons, dimension) + neurons, 3 * neurons)
    return 3 * neurons < MAX_PRODUCTS and FEWEST * rivals * work <= budget


@dataclass
class SemidefiniteProof:
    """On the one region of `bounds`, with the work `left`. The `step` (d,) is the best attack seen, at `margin`."""

    bounds: Bounds
    left: float
    step: Tensor | None = None
    margin: float = math.inf

    def proves(self, rivals: Tensor, normals: Tensor) -> bool:
        """`normals` (k, d) are the gradients of linear bounds on the margins. The hardest rival should come first."""
        bounds = self.bounds
        neurons = sum(int(((low < 0) & (bounds.high[at] > 0)).sum()) for at, low in bounds.low.items())
        if not (bounds.valid.all() and affordable(neurons, normals.shape[1], len(rivals), self.left)):
            return False
        lifting = Lifting.of(bounds, rivals)
        self.left -= 0.3 * normals.shape[1] * (neurons + 100) ** 2
        return all(
            self._settles(Products.first(lifting, rival, -normal)) for rival, normal in enumerate(normals.cpu().numpy())
        )

    def _settles(self, products: Products) -> bool:
        before = -math.inf
        while True:
            program = products.program
            work, last = iteration_work(len(program.objective), program.left.shape[0]), None
            if program.left.shape[0] > MAX_PRODUCTS or self.left < FEWEST * work:
                return False
            self.left -= work
            for last in iterates(program, products.start()):
                self.left -= work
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
        move = regions.x.new_tensor(step)[None] * regions.eps
        for _ in range(4):
            move = move.clamp(regions.low, regions.high)
            move = move * (regions.eps / torch.linalg.vector_norm(move).clamp(min=1e-100))
        move = move.clamp(regions.low, regions.high)
        scores, label = self.bounds.network.graph(regions.x + move)[0], int(regions.y)
        margin = float(scores[label] - scores[np.arange(len(scores)) != label].max())
        if margin < self.margin:
            self.step, self.margin = move[0], margin
        return self.margin
