"""Linear bounds that know each layer to stay in an ℓ2 ball about its value at x (SDP-CROWN, Chiu et al. 2025).

A ReLU layer with coefficients c on its outputs hands g = slope·c to its inputs, and pays for each neuron

    min over its range of   c·relu(z) − g·z + λ/2·(z − ẑ)² − κ/2·(relu(z) − relu(ẑ))².

λ prices the layer's own movement. Unlike in the paper, that is bounded not by a fixed radius but by the movement of
the layers before it, which are charged κ: so what a ReLU absorbs is not spent again. Any slopes and any λ > κ give a
bound. They are improved by gradient ascent.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.euclidean.stretch import Link, Stretch
from sepbench_defenses.verifiers.graph.nodes import Affine
from sepbench_defenses.verifiers.linear.lines import chord
from sepbench_defenses.verifiers.linear.margins import differences
from sepbench_defenses.verifiers.linear.network import ENTRY, Network
from sepbench_defenses.verifiers.linear.propagation import Bounds
from sepbench_defenses.verifiers.linear.regions import lowest

MAX_STEPS = 300
LOOK = 10
"""Steps between two looks at which pairs are worth going on with."""


def step_work(network: Network) -> float:
    """Of one step for one pair of a region and a rival."""
    return 3 * network.row_work[len(network.nodes) - 1] + 12 * ENTRY * network.neurons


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
    """One ReLU layer in one evaluation: the coefficients, their slopes, λ − κ, and the minimising inputs."""

    coefficients: Tensor
    slopes: Tensor
    excess: Tensor
    inputs: Tensor


class BallDual:
    """The bound on the margins of some pairs of a region `owner` and a `rival`. Tensors have a row for each pair."""

    def __init__(self, stretch: Stretch, bounds: Bounds, owner: Tensor, rival: Tensor) -> None:
        self.bounds, self.owner, self.rival = bounds, owner, rival
        found, eps = stretch.movements(bounds.regions.x), bounds.regions.eps
        self.centre, self.radius = found.values, [each.within(eps).clamp(min=1e-30) for each in found.moved]
        # By Cauchy and Schwarz, (Σ σ·r + e)² ≤ ρ·(Σ σ·r²/ρ_source + e), where ρ = Σ σ·ρ_source + e.
        self.shares = [
            {source: self.radius[at] * gain / self.radius[source] for source, gain in link.anchors.items()}
            for at, link in enumerate(stretch.links)
        ]
        noise = (found.through(Link({}, link.roundings)).within(eps) for link in stretch.links)
        self.noise = [each * radius for each, radius in zip(noise, self.radius, strict=True)]
        self.ends = {at: (bounds.low[at].T.contiguous(), bounds.high[at].T.contiguous()) for at in bounds.low}
        self.rounding = {at: each.T.contiguous() for at, each in bounds.rounding.items()}
        self.slopes = {at: Adam(chord(*ends)[0][owner], 0.2) for at, ends in self.ends.items()}
        self.excess = {at: Adam(self.radius[0].new_full((len(owner),), -3.0), 0.5) for at in self.ends}

    def keep(self, rows: Tensor) -> None:
        self.owner, self.rival = self.owner[rows], self.rival[rows]
        for each in (*self.slopes.values(), *self.excess.values()):
            each.keep(rows)

    def improve(self, step: int) -> Tensor:
        """The present bound on each margin. Then moves the multipliers by their `step`th step."""
        bound, crossed, move = self._backward()
        nodes, owner, regions = self.bounds.network.nodes, self.owner, self.bounds.regions
        # The bound's derivatives by the coefficients on each node, and by its price.
        values, by_price = [regions.x[owner] + move], [-(self.radius[0][owner] ** 2) / 2]
        for at, node in enumerate(nodes[1:-1], 1):
            if isinstance(node, Affine):
                values.append(node(*(values[source] for source in node.sources)).expand(len(owner), -1))
                parts = (share[owner] * by_price[source] for source, share in self.shares[at].items())
                by_price.append(sum(parts, -self.noise[at][owner] / 2))
                continue
            (source,), here = node.sources, crossed[at]
            ahead, outputs = values[source] - here.inputs, here.inputs.relu()
            values.append(outputs.addcmul(here.slopes, ahead))
            by_lambda = (here.inputs - self.centre[source][owner]).square_().sum(1) / 2 + by_price[source]
            by_price.append(by_lambda - outputs.sub_(self.centre[at][owner]).square_().sum(1) / 2)
            self.slopes[at].ascend(ahead.mul_(here.coefficients), step).clamp_(0, 1)
            self.excess[at].ascend(by_lambda * here.excess, step).clamp_(-20, 5)
        return bound

    def _backward(self) -> tuple[Tensor, dict[int, Crossed], Tensor]:
        """The bound, what each layer did, and the step δ that attains it."""
        network, owner, regions = self.bounds.network, self.owner, self.bounds.regions
        last, bound = len(network.nodes) - 1, regions.x.new_zeros(len(owner))
        rows = {last: differences(regions.y[owner], self.rival, network.graph.classes).T}
        price: dict[int, Tensor] = defaultdict(lambda: torch.zeros_like(bound))
        crossed = {}
        for at in range(last, 0, -1):
            node, c = network.nodes[at], rows.pop(at)
            if isinstance(node, Affine):
                bound = bound + c @ node.bias - price[at] * self.noise[at][owner] / 2
                if at in self.rounding:
                    bound -= (c.abs() * self.rounding[at][owner]).sum(1)
                parts = [each.transpose(c) for _, each in node.terms]
                for source, share in self.shares[at].items():
                    price[source] = price[source] + price[at] * share[owner]
            else:
                (source,), slopes = node.sources, self.slopes[at].value
                usual = torch.linalg.vector_norm(c, dim=1).clamp(min=1e-30) / self.radius[source][owner]
                excess, parts = self.excess[at].value.exp() * usual, [c * slopes]
                low, high = (end[owner] for end in self.ends[at])
                paid, z = _least(c, parts[0], price[at], excess, self.centre[source][owner], low, high)
                bound, price[source] = bound + paid, price[source] + price[at] + excess
                crossed[at] = Crossed(c, slopes, excess, z)
            for source, part in zip(node.sources, parts, strict=True):
                rows[source] = rows[source] + part if source in rows else part
        normal = rows.get(0, torch.zeros_like(regions.x[owner]))
        least, move = lowest(normal.T, regions.low[owner].T, regions.high[owner].T, regions.eps, regions.norm)
        bound += least + (normal * regions.x[owner]).sum(1) - price[0] * self.radius[0][owner] ** 2 / 2
        return bound, crossed, move.T


def _least(
    c: Tensor, g: Tensor, kappa: Tensor, excess: Tensor, centre: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum of each neuron's least value, and where that is. Each side of 0 is a convex parabola."""
    kappa, excess, output = kappa[:, None], excess[:, None], centre.relu()
    own, gain = kappa + excess, c - g
    off = (g / own).add_(centre).clamp_(max=0).clamp_(low, high)
    on = ((centre - output).mul_(kappa).sub_(gain).div_(excess)).add_(centre).clamp_(min=0).clamp_(low, high)

    def value(z: Tensor) -> Tensor:
        h = z.relu()
        moved = (z - centre).square_().mul_(own / 2).addcmul_((h - output).square_(), kappa, value=-0.5)
        return moved.addcmul_(c, h).addcmul_(g, z, value=-1)

    at_off, at_on = value(off), value(on)
    return at_off.minimum(at_on).sum(1), off.where(at_off < at_on, on)


def ball_margins(
    stretch: Stretch, bounds: Bounds, owner: Tensor, rival: Tensor, steps: Tensor, *, all_or_none: bool
) -> tuple[Tensor, Tensor]:
    """A lower bound on the margin of each pair, and the steps it took, about `steps[owner]` at most.

    A pair stops once it is positive or rises too slowly to become so. If `all_or_none`, its whole region then stops.
    """
    dual, alive = BallDual(stretch, bounds, owner, rival), torch.arange(len(owner), device=owner.device)
    best = bounds.regions.x.new_full((len(owner),), -math.inf)
    before, taken = best.clone(), torch.zeros_like(best)
    for step in range(1, MAX_STEPS + 1):
        sepbench.checkpoint()
        if not len(alive):
            break
        best[alive] = best[alive].fmax(dual.improve(step).nan_to_num(-math.inf, -math.inf))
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
