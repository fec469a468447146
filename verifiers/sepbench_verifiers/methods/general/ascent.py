"""Linear bounds through any relaxations, whose parameters are improved by Adam (Xu et al. 2021)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Moves, Part, filled, pull
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import CALL, Bounds
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.operators.base import Relaxation
from sepbench_verifiers.operators.maps import Support

MOMENTUM = 0.7


@dataclass(frozen=True)
class Schedule:
    """The rate goes from `first` to `last`."""

    steps: int
    first: float
    last: float
    reach: float | None = None


class Least(NamedTuple):
    """A lower `bound` (g, k), and the move `step` (d, g, k) that attains it.

    For each node that a nonlinear one reads: the coefficients that are `passed` to it, and the `sizes` of those that
    its reader's relaxation was charged with.
    """

    bound: Tensor
    step: Tensor
    passed: dict[int, Tensor]
    sizes: dict[int, Tensor]


@dataclass(frozen=True)
class Relaxed:
    """Some of a network's nonlinear nodes, relaxed in g domains, which lie in the regions `owner`."""

    bounds: Bounds
    owner: Tensor
    relaxations: dict[int, Relaxation]

    @cached_property
    def _single(self) -> Moves:
        return Moves(self.bounds.regions, torch.float32)

    def start(self, count: int) -> dict[int, Tensor]:
        """Good parameters (p, g, `count`), by node."""
        starts = {at: each.start for at, each in self.relaxations.items()}
        return {at: p.detach().float()[..., None].repeat(1, 1, count) for at, p in starts.items() if p is not None}

    def least(self, parts: dict[int, Part], parameters: Mapping[int, Tensor]) -> Least:
        """Of the sum of `parts`. In float64 it allows for rounding, and is a proof."""
        bounds, passed, sizes = self.bounds, {}, {}

        def cross(at: int, columns: Tensor, support: Support) -> tuple[list[Part], Tensor]:
            node = bounds.network.nodes[at]
            columns = filled(columns, support, node.size)
            pulled, added = self.relaxations[at].pull(columns, parameters.get(at))
            for source, each in zip(node.sources, pulled, strict=True):
                passed[source] = each.detach()
                sizes[source] = (columns if node.operator.entrywise else each).detach()
            return [(each, None) for each in pulled], added

        exact = next(iter(parts.values()))[0].dtype == torch.float64
        pulled = pull(bounds.network, parts, cross, bounds.rounding if exact else {}, self.owner)
        normal = filled(pulled.normal, pulled.support, bounds.network.graph.dimension)
        centre = bounds.moves.centre[:, self.owner, None].to(normal.dtype)
        if not exact:
            step = self._single.minimiser(normal.detach(), self.owner)
            return Least((normal * (step + centre)).sum(0) + pulled.constant, step, passed, sizes)
        least, step = bounds.moves.lowest(fixed := normal.detach(), None, self.owner)
        # The last term is 0, and carries the gradient.
        least = least + (fixed * centre).sum(0) + ((normal - fixed) * (step + centre)).sum(0)
        return Least(least + pulled.constant - pulled.rounding, step, passed, sizes)


def pass_work(network: Network, last: int, functions: int) -> float:
    """For one step of `ascend`, on functions of the node `last`."""
    return 2.5 * functions * network.full_work[last] + 4 * CALL * (last + 3)


@dataclass(frozen=True)
class Variable:
    """Its `value` (p, g, k) moves in steps of the rate times `unit`, between `low` and `high`."""

    value: Tensor
    unit: Tensor | float = 1.0
    low: Any = 0.0
    high: Any = 1.0
    """The two ends are both tensors or both numbers."""


def ascend(
    objective: Callable[[], Tensor], variables: Sequence[Variable], schedule: Schedule, work: float
) -> Steps[None]:
    """Raise each bound of `objective()` (g, k), by changing the `variables` in place.

    A schedule with a `reach` aims at 0: a step is shortened so that it promises no more than that many times what is
    missing (Polyak 1969), and the best values are kept.
    """
    if not variables:
        return
    values = [each.value.requires_grad_() for each in variables]
    moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in values]
    best, kept = values[0].new_tensor(-math.inf), [each.detach().clone() for each in values if schedule.reach]
    for step in range(schedule.steps):
        rate: Tensor | float = schedule.first * (schedule.last / schedule.first) ** (step / max(1, schedule.steps - 1))
        with torch.enable_grad():
            bound = objective()
            gradients = torch.autograd.grad(bound.sum(), values, materialize_grads=True) if bound.requires_grad else ()
        moves = []
        promise: Tensor | float = 0
        for each, gradient, (mean, square) in zip(variables, gradients, moments, strict=False):
            mean.lerp_(gradient := gradient.nan_to_num(0, 0, 0), (1 - MOMENTUM) / (1 - MOMENTUM ** (step + 1)))
            square.lerp_(gradient.square().add_(1e-30).clamp_(max=1e30), 1 / (step + 1))
            moves.append(square.rsqrt().mul_(mean).mul_(each.unit))
            if schedule.reach:
                room = (each.value.detach() + rate * moves[-1]).clamp_(each.low, each.high) - each.value.detach()
                promise = promise + (room * gradient).abs_().sum(0)
        with torch.no_grad():
            if schedule.reach:
                for old, new in zip(kept, values, strict=True):
                    torch.where(bound > best, new, old, out=old)
                best = best.fmax(bound)
                rate = rate * (schedule.reach * bound.abs() / promise).nan_to_num(1).clamp(max=1)
            for each, move in zip(variables, moves, strict=False):
                each.value.add_(move.mul_(rate)).clamp_(each.low, each.high)
        yield work
    for value in values:
        value.requires_grad_(False)
    if kept:
        better = objective() > best
        for old, new in zip(kept, values, strict=True):
            torch.where(better, new, old, out=new)
