"""Linear bounds that know each layer to stay in an ℓ2 ball about its value at x (SDP-CROWN, Chiu et al. 2025).

A layer of activations h = f(z) with coefficients c on its outputs hands g = slope·c to its inputs, and pays for each

    min over its range of   c·h − g·z + λ/2·(z − ẑ)² − κ/2·(h − f(ẑ))².

λ prices the layer's own movement. Unlike in the paper, that is bounded not by a fixed radius but by the movement of
the layers before it, which are charged κ: so what an activation absorbs is not spent again. Any slopes give a bound,
and any λ above κ times the square of f's steepest slope. They are improved by gradient ascent.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench_verifiers.methods.euclidean.layers import PIECES, layer_of
from sepbench_verifiers.methods.euclidean.stretch import Link, Stretch
from sepbench_verifiers.methods.margins import TIE, Margins, first_least, margins
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import Bounds, propagate
from sepbench_verifiers.methods.work import Steps, metered
from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.problems.problems import Outcome, Problems, Proved, Unknown

MAX_STEPS = 300
LOOK = 10
"""Steps between two looks at which pairs are worth going on with."""


def step_work(network: Network) -> float:
    """Of one step for one clause."""
    pieces = sum(node.size * (1 if node.operator.hinge else PIECES) for node in network.nonlinear.values())
    return 6 * network.row_work[network.last] + 72 * pieces


def ball_bounds(stretch: Stretch, network: Network, problems: Problems, left: Tensor) -> Steps[list[Outcome[None]]]:
    """For a network whose nonlinear nodes are entrywise. It takes its work from what is `left` (n,)."""
    bounds, work = yield from metered(propagate(network, problems.regions, float(left.max()) / 4))
    found = yield from margins(bounds, problems.conditions)
    found, safe = found[~found.closed], torch.ones_like(left, dtype=torch.bool)
    steps = left.sub_(work / len(left)) / (step_work(network) * found.owner.bincount(minlength=len(left)).clamp(min=1))
    # Most problems that fail do so at their worst clause, so it goes first.
    worst = torch.zeros_like(found.owner, dtype=torch.bool)
    worst[first_least(found.least, found.owner, len(left))] = True
    for turn in (worst, ~worst):
        chosen = found[turn & safe[found.owner]]
        least, taken = yield from ball_margins(stretch, bounds, problems.conditions, chosen, steps, all_or_none=True)
        left.index_add_(0, chosen.owner, taken * -step_work(network))
        safe[chosen.owner[least <= 0]] = False
    return [Proved() if each else Unknown() for each in safe.tolist()]


def mixed_rows(conditions: Conditions, found: Margins, outputs: int) -> tuple[Tensor, Tensor]:
    """The weights (k, outputs) and the limit (k,) of the sum of rows that each of the margins stands for."""
    clauses = conditions[found.clause]
    return (clauses.matrix(outputs) * found.rows[..., None]).sum(1), (clauses.limit * found.rows).sum(1)


@dataclass
class Adam:
    """Numbers with a row for each pair, and the moments of their gradients."""

    value: Tensor
    rate: float
    mean: Tensor = field(init=False)
    square: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.mean, self.square = torch.zeros_like(self.value), torch.zeros_like(self.value)

    def ascend(self, gradient: Tensor, step: int) -> Tensor:
        self.mean.lerp_(gradient, 0.3)
        self.square.lerp_(gradient.square(), 0.05)
        rate = self.rate / (1 + step / 25) * math.sqrt(1 - 0.95**step) / (1 - 0.7**step)
        return self.value.addcdiv_(self.mean, self.square.sqrt().add_(1e-30), value=rate)

    def keep(self, rows: Tensor) -> None:
        self.value, self.mean, self.square = self.value[rows], self.mean[rows], self.square[rows]


@dataclass(frozen=True)
class Crossed:
    """One layer in one evaluation: the coefficients, their slopes, λ less its least value, and the minimisers."""

    coefficients: Tensor
    slopes: Tensor
    excess: Tensor
    inputs: Tensor
    outputs: Tensor


class BallDual:
    """The bound on `weights`·outputs in the regions `owner`. Tensors have a row for each such pair."""

    def __init__(self, stretch: Stretch, bounds: Bounds, owner: Tensor, weights: Tensor) -> None:
        self.bounds, self.owner, self.weights = bounds, owner, weights
        found, eps = stretch.movements(bounds.regions), bounds.regions.eps
        self.centre, self.radius = found.values, [each.within(eps).clamp(min=1e-30) for each in found.moved]
        # By Cauchy and Schwarz, (Σ σ·r + e)² ≤ ρ·(Σ σ·r²/ρ_source + e), where ρ = Σ σ·ρ_source + e.
        self.shares = [
            {source: self.radius[at] * gain / self.radius[source] for source, gain in link.anchors.items()}
            for at, link in enumerate(stretch.links)
        ]
        noise = (found.through(Link({}, link.roundings)).within(eps) for link in stretch.links)
        self.noise = [each * radius for each, radius in zip(noise, self.radius, strict=True)]
        self.layers = {}
        for at, node in bounds.network.nonlinear.items():
            (source,) = node.sources
            self.layers[at] = layer_of(node.operator, bounds.ranges[source], self.centre[source])
        self.rounding = {at: each.T.contiguous() for at, each in bounds.rounding.items()}
        self.slopes = {at: Adam(each.chord[owner], 0.2 * each.steepest) for at, each in self.layers.items()}
        self.excess = {at: Adam(self.radius[0].new_full((len(owner),), -3.0), 0.5) for at in self.layers}

    def keep(self, rows: Tensor) -> None:
        self.owner, self.weights = self.owner[rows], self.weights[rows]
        for each in (*self.slopes.values(), *self.excess.values()):
            each.keep(rows)

    def improve(self, step: int) -> Tensor:
        """The present bound on each margin. Then moves the multipliers by their `step`th step."""
        bound, crossed, move = self._backward()
        nodes, owner, regions = self.bounds.network.nodes, self.owner, self.bounds.regions
        # The bound's derivatives by the coefficients on each node, and by its price.
        values, by_price = [regions.x[owner] + move], [-(self.radius[0][owner] ** 2) / 2]
        for at, node in enumerate(nodes[1:-1], 1):
            if node.operator.affine:
                values.append(node.operator(*(values[source] for source in node.sources)).expand(len(owner), -1))
                parts = (share[owner] * by_price[source] for source, share in self.shares[at].items())
                by_price.append(sum(parts, -self.noise[at][owner] / 2))
                continue
            (source,), here, layer = node.sources, crossed[at], self.layers[at]
            ahead, outputs = values[source] - here.inputs, here.outputs
            values.append(outputs.addcmul(here.slopes, ahead))
            by_lambda = (here.inputs - self.centre[source][owner]).square_().sum(1) / 2 + by_price[source]
            by_price.append(layer.steepest**2 * by_lambda - outputs.sub_(self.centre[at][owner]).square_().sum(1) / 2)
            self.slopes[at].ascend(ahead.mul_(here.coefficients), step).clamp_(*layer.slopes)
            self.excess[at].ascend(by_lambda * here.excess, step).clamp_(-20, 5)
        return bound

    def _backward(self) -> tuple[Tensor, dict[int, Crossed], Tensor]:
        """The bound, what each layer did, and the step δ that attains it."""
        network, owner, regions = self.bounds.network, self.owner, self.bounds.regions[self.owner]
        last, bound = network.last, torch.zeros_like(regions.eps)
        rows = {last: self.weights}
        price: dict[int, Tensor] = defaultdict(lambda: torch.zeros_like(bound))
        crossed = {}
        for at in range(last, 0, -1):
            node, c = network.nodes[at], rows.pop(at)
            if affine := node.operator.affine:
                bound = bound + c @ affine.bias - price[at] * self.noise[at][owner] / 2
                if at in self.rounding:
                    bound -= (c.abs() * self.rounding[at][owner]).sum(1)
                parts = [each.transpose(c) for each in affine.maps]
                for source, share in self.shares[at].items():
                    price[source] = price[source] + price[at] * share[owner]
            else:
                (source,), slopes = node.sources, self.slopes[at].value
                usual = torch.linalg.vector_norm(c, dim=1).clamp(min=1e-30) / self.radius[source][owner]
                excess, parts = self.excess[at].value.exp() * usual, [c * slopes]
                layer = self.layers[at]
                paid, z, h = layer.least(owner, c, parts[0], price[at][:, None], excess[:, None])
                bound, price[source] = bound + paid, price[source] + layer.steepest**2 * price[at] + excess
                crossed[at] = Crossed(c, slopes, excess, z, h)
            for source, part in zip(node.sources, parts, strict=True):
                rows[source] = rows[source] + part if source in rows else part
        normal = rows.get(0, torch.zeros_like(regions.x))
        least, move = regions.lowest(normal)
        bound += least + (normal * regions.x).sum(1) - price[0] * self.radius[0][owner] ** 2 / 2
        return bound, crossed, move


def ball_margins(
    stretch: Stretch, bounds: Bounds, conditions: Conditions, found: Margins, steps: Tensor, *, all_or_none: bool
) -> Steps[tuple[Tensor, Tensor]]:
    """A better lower bound on each of the margins, and the steps it took, about `steps[owner]` at most.

    A margin stops once it is positive or rises too slowly to become so. If `all_or_none`, its whole region then stops.
    """
    if not len(owner := found.owner):
        return found.least, found.least
    weights, limits = mixed_rows(conditions, found, bounds.network.graph.outputs)
    dual, alive = BallDual(stretch, bounds, owner, weights), torch.arange(len(owner), device=owner.device)
    best = bounds.regions.x.new_full((len(owner),), -math.inf)
    before, taken = best.clone(), torch.zeros_like(best)
    for step in range(1, MAX_STEPS + 1):
        if not len(alive):
            break
        yield len(alive) * step_work(bounds.network)
        best[alive] = best[alive].fmax(dual.improve(step).nan_to_num(-math.inf, -math.inf) - limits[alive] - TIE)
        going, taken[alive] = best[alive] <= 0, step
        if step % LOOK == 0:
            left = (steps[dual.owner].clamp(max=MAX_STEPS) - step).clamp(0, 2 * step) / LOOK
            hopeless = going & ((left == 0) | (best[alive] + (best - before)[alive] * left <= 0))
            going &= ~(torch.isin(dual.owner, dual.owner[hopeless]) if all_or_none else hopeless)
            before = best.clone()
        if not going.all():
            alive = alive[going]
            dual.keep(going)
    return best.where(bounds.valid[owner], -math.inf), taken
