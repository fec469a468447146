"""Certificates for networks by linear bound propagation: CROWN (Zhang et al. 2018), with slopes optimised as by
Xu et al. (2021). Without a ReLU the bound is exact.

Bounds hold for the float32 forward pass: each neuron may be off by its worst-case rounding error.
"""

import math
from dataclasses import dataclass, replace
from types import EllipsisType

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.findings import Findings, room_around
from sepbench_defenses.baselines.halfspace import step_into
from sepbench_defenses.baselines.network import UNIT, Cone, Network
from sepbench_defenses.baselines.splitting import MAX_DIMENSION, Regions

BLOCK = 2**18
"""Coefficients held at once."""
SLOPE_STEPS = (0.5, 0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05)


@dataclass(frozen=True)
class Relaxation:
    """One layer on each of n regions: `below`·z ≤ output ≤ `above`·z + `lift`, and z is within `rounding`.

    All are (n, 1, width). The lower line holds for any slope in [0, 1] where `lift` is positive.
    """

    below: Tensor
    above: Tensor
    lift: Tensor
    rounding: Tensor

    @classmethod
    def of_relu(cls, low: Tensor, high: Tensor, rounding: Tensor) -> "Relaxation":
        above = torch.where(low >= 0, 1.0, high.clamp(min=0) / (high - low).clamp(min=1e-300))
        lift = above * (-low).clamp(min=0)
        return cls((above > 0.5).double()[:, None], above[:, None], lift[:, None], rounding[:, None])

    @classmethod
    def of_identity(cls, rounding: Tensor) -> "Relaxation":
        one = torch.ones_like(rounding)[:, None]
        return cls(one, one, one - 1, rounding[:, None])

    def __getitem__(self, rows: Tensor | tuple[EllipsisType, Tensor | slice]) -> "Relaxation":
        return Relaxation(self.below[rows], self.above[rows], self.lift[rows], self.rounding[rows])


def search_linear(
    network: Network, box: sepbench.Box | None, x: Tensor, y: Tensor, threat: sepbench.Threat
) -> Findings:
    """For a network without ReLUs: the distance to the nearest error, up to the largest ε, and that error."""
    found, reach = Findings.empty(x), threat.reach
    for rows in torch.arange(len(x), device=x.device).split(_regions_at_once(network)):
        sepbench.checkpoint()
        regions = Regions.around(x[rows], y[rows], reach, threat.norm, box)
        relaxed = _relax(network, regions)
        owner, rival = _rivals(network, regions.y)
        pairs = regions[owner]
        normal, margin = _margin(network, [each[owner] for each in relaxed], pairs, rival)
        _, distance = step_into(-normal, margin, pairs.low, pairs.high, threat.norm)
        radius, nearest = distance.view(len(rows), -1).min(1)
        found.radius[rows] = radius.clamp(max=reach)

        # The candidate lies as far beyond the exact boundary as the certificate stops short of it.
        pick = torch.arange(len(rows), device=x.device) * (len(owner) // len(rows)) + nearest
        exact = [Relaxation.of_identity(torch.zeros_like(each.rounding[:, 0])) for each in relaxed]
        normal, true_margin = _margin(network, exact, regions, rival[pick])
        stored = 2 * UNIT * (normal.abs() * (regions.x.abs() + reach)).sum(1)
        low, high = room_around(regions.x, 2 * reach, box)
        step, _ = step_into(-normal, 2 * true_margin - margin[pick] + stored, low, high, threat.norm)
        found.candidate[rows] = torch.where(radius[:, None] <= reach, regions.x + step, math.nan).float()
    return found


def bound_network(network: Network, regions: Regions) -> tuple[Tensor, Tensor]:
    """A `Bound` for a ReLU network."""
    size = _regions_at_once(network)
    parts = [_bound(network, regions[start : start + size]) for start in range(0, len(regions), size)]
    return torch.cat([safe for safe, _ in parts]), torch.cat([step for _, step in parts])


def _regions_at_once(network: Network) -> int:
    widest = max(max(layer.weight.shape) for layer in network.layers)
    return max(1, 2 * BLOCK // widest // max(10, len(network.layers[-1].bias)))


def _bound(network: Network, regions: Regions) -> tuple[Tensor, Tensor]:
    sepbench.checkpoint()
    relaxed = _relax(network, regions)
    owner, rival = _rivals(network, regions.y)
    relaxed = [each[owner] for each in relaxed]
    steps = torch.zeros_like(regions.x)
    # Where boxes can be split, that tightens the bound faster than better slopes do.
    for size in (*(SLOPE_STEPS if regions.x.shape[1] > MAX_DIMENSION else ()), 0):
        pairs = regions[owner]
        with torch.enable_grad():
            slopes = [each.below.requires_grad_(size > 0) for each in relaxed]
            normal, margin = _margin(network, relaxed, pairs, rival)
            step, distance = step_into(-normal.detach(), margin.detach(), pairs.low, pairs.high, regions.norm)
            if size and len(slopes) > 1:
                gradients = torch.autograd.grad(margin.sum() + (normal * step).sum(), slopes[:-1])
                for each, gradient in zip(relaxed, gradients, strict=False):
                    each.below.data.add_(size * gradient.sign() * (each.lift > 0)).clamp_(0, 1)
        unsafe = ~(distance > regions.eps)
        with torch.no_grad():
            owner, rival, relaxed = owner[unsafe], rival[unsafe], [each[unsafe] for each in relaxed]
        if not len(owner):
            break
    counts = owner.bincount(minlength=len(regions))
    # Rows are in order of owner, so this is each unsafe region's first rival.
    first = (counts.cumsum(0) - counts)[counts > 0]
    steps[counts > 0] = torch.where(normal[unsafe][first] > 0, regions.low[counts > 0], regions.high[counts > 0])
    return counts == 0, steps


def _rivals(network: Network, y: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair of a row and a class other than its own."""
    classes = torch.arange(len(network.layers[-1].bias), device=y.device)
    owner, rival = (classes != y[:, None]).nonzero().T
    return owner, rival


def _margin(network: Network, relaxed: list[Relaxation], pairs: Regions, rival: Tensor) -> tuple[Tensor, Tensor]:
    """(a, c) such that the score of y exceeds the rival's by at least a·δ + c on each region."""
    last, rounding = network.layers[-1], relaxed[-1].rounding[:, 0]
    constant = last.bias[pairs.y] - last.bias[rival] - rounding.gather(1, torch.stack([pairs.y, rival], 1)).sum(1)
    rows = last.weight[pairs.y] - last.weight[rival]
    normal, constant = _pull_back(network, relaxed[:-1], rows[:, None], constant[:, None], pairs.x)
    return normal[:, 0], constant[:, 0]


def _pull_back(
    network: Network, relaxed: list[Relaxation], rows: Tensor, constant: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Bound `rows`·h + `constant` below by a·δ + c, where h is the output of the `relaxed` layers at x + δ.

    `rows` is (n or 1, k, width); a is (n or 1, k, d) and c is (n, k).
    """
    for layer, each in reversed(list(zip(network.layers, relaxed, strict=False))):
        if layer.relu:
            negative = rows.clamp(max=0)
            constant = constant + _dot(negative, each.lift)
            rows = torch.addcmul(negative * each.above, rows - negative, each.below)
        constant = constant + rows @ layer.bias - _dot(rows.abs(), each.rounding)
        rows = layer.pull_back(rows)
    return rows, constant + _dot(rows, (x - network.origin)[:, None])


def _dot(rows: Tensor, vectors: Tensor) -> Tensor:
    """(n or 1, k, width) by (n, 1, width), to (n, k)."""
    return vectors[:, 0] @ rows[0].T if len(rows) == 1 else (vectors @ rows.mT)[:, 0]


def _relax(network: Network, regions: Regions) -> list[Relaxation]:
    """Bound each layer in turn: by intervals, then by pulling back the neurons whose sign those leave open."""
    relaxed: list[Relaxation] = []
    low, high = regions.x - network.origin + regions.low, regions.x - network.origin + regions.high
    for layer, cones in zip(network.layers, network.cones, strict=True):
        rounding = layer.rounding(torch.maximum(-low, high))
        middle = (low + high) / 2 @ layer.weight.T + layer.bias
        spread = (high - low) / 2 @ layer.magnitude.T + rounding
        low, high = middle - spread, middle + spread
        if not layer.relu:
            relaxed.append(Relaxation.of_identity(rounding))
            continue
        for cone in cones:
            _tighten(cone, relaxed, regions, rounding, low, high)
        relaxed.append(Relaxation.of_relu(low, high, rounding))
        low, high = low.clamp(min=0), high.clamp(min=0)
    return relaxed


def _tighten(
    cone: Cone, relaxed: list[Relaxation], regions: Regions, rounding: Tensor, low: Tensor, high: Tensor
) -> None:
    """Narrow `low` and `high` in place, for the neurons of `cone` that may be on or off."""
    unstable = ((low[:, cone.neurons] < 0) & (high[:, cone.neurons] > 0)).any(0).nonzero()[:, 0]
    if not len(unstable):
        return
    inputs, layer = cone.kept[0], cone.network.layers[-1]
    regions = replace(regions, x=regions.x[:, inputs], low=regions.low[:, inputs], high=regions.high[:, inputs])
    relaxed = [each[..., kept] for each, kept in zip(relaxed, cone.kept[1:], strict=True)]
    widest = max(1, *(each.weight.shape[1] for each in cone.network.layers))
    for rows in unstable.split(max(1, BLOCK // (len(regions) * widest))):
        sepbench.checkpoint()
        neurons = cone.neurons[rows]
        for sign, side in ((1, low), (-1, high)):
            constant = sign * layer.bias[rows] - rounding[:, neurons]
            normal, constant = _pull_back(cone.network, relaxed, sign * layer.weight[rows][None], constant, regions.x)
            side[:, neurons] = sign * torch.maximum(sign * side[:, neurons], constant + _least(normal, regions))


def _least(normal: Tensor, regions: Regions) -> Tensor:
    """A lower bound (n, k) on `normal`·δ: the better of the ball's and the box's."""
    middle, half = (regions.high + regions.low)[:, None] / 2, (regions.high - regions.low)[:, None] / 2
    on_box = _dot(normal, middle) - _dot(normal.abs(), half)
    return on_box.maximum(-regions.eps * sepbench.length(normal, sepbench.dual_norm(regions.norm)))
