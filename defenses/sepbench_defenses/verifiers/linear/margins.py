"""From bounds on the neurons to radii: how far each region's label is safe from each rival."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.graph.maps import spread
from sepbench_defenses.verifiers.graph.nodes import UNIT
from sepbench_defenses.verifiers.linear.halfspace import step_into
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.propagation import BLOCK, Bounds, propagate
from sepbench_defenses.verifiers.linear.regions import Regions, lowest


@dataclass(frozen=True)
class Margins:
    """The pairs of a region `owner` and a `rival` class that linear bounds leave open, in order of owner.

    On the region, the label's score exceeds the rival's by at least `normal`·δ + `constant` − `rounding`, which is
    at least `least`.
    """

    owner: Tensor
    rival: Tensor
    normal: Tensor
    constant: Tensor
    rounding: Tensor
    least: Tensor


def regions_at_once(network: Network) -> int:
    return max(1, BLOCK // max(network.widest, network.graph.classes * network.graph.dimension // 8))


def differences(y: Tensor, rival: Tensor, classes: int) -> Tensor:
    """(classes, k): the columns that take each rival's score from the label's."""
    columns = torch.zeros(classes, len(y), dtype=torch.float64, device=y.device)
    return columns.scatter_(0, y[None], 1.0).scatter_(0, rival[None], -1.0)


def open_margins(bounds: Bounds, *, flat: bool = False) -> Margins:
    """With `flat`, by intervals, into which the last layer is folded (Gowal et al. 2018)."""
    graph, y = bounds.network.graph, bounds.regions.y
    owners, rivals = (torch.arange(graph.classes, device=y.device) != y[:, None]).nonzero().T
    size, parts = max(1, BLOCK // bounds.network.widest), []
    for owner, rival in zip(owners.split(size), rivals.split(size), strict=True):
        pulled = bounds.below(len(graph.nodes) - 1, differences(y[owner], rival, graph.classes), None, owner, flat=flat)
        least = bounds.least(pulled, owner).nan_to_num(-math.inf).where(bounds.valid[owner], -math.inf)
        normal = spread(pulled.normal, pulled.support, graph.dimension).T
        parts.append([each[least <= 0] for each in (owner, rival, normal, pulled.constant, pulled.rounding, least)])
    return Margins(*map(torch.cat, zip(*parts, strict=True)))


def safe_radii(bounds: Bounds, margins: Margins) -> tuple[Tensor, Tensor]:
    """For each region, the length of the shortest step that the bounds do not exclude; and for each pair."""
    pairs = bounds.regions[margins.owner]
    _, distance = step_into(-margins.normal, margins.constant - margins.rounding, pairs.low, pairs.high, pairs.norm)
    distance = distance.nan_to_num(0, math.inf).where(margins.least.isfinite(), 0) * (1 - 1e-12)
    return torch.full_like(bounds.work, math.inf).scatter_reduce(0, margins.owner, distance, "amin"), distance


def first_least(values: Tensor, owner: Tensor, count: int) -> Tensor:
    """For each of `count` owners that has rows, in order, its first row of least value."""
    least = values.new_full((count,), math.inf).scatter_reduce(0, owner, values, "amin")
    rows = torch.arange(len(owner), device=owner.device).where(values == least[owner], len(owner))
    first = owner.new_full((count,), len(owner)).scatter_reduce(0, owner, rows, "amin")
    return first[first < len(owner)]


def bound_regions(network: Network, budget: float, regions: Regions) -> tuple[Tensor, Tensor]:
    """The radius (n,) up to which each region is safe, and the step (n, d) at which an error is likeliest."""
    radius, step = torch.empty_like(regions.x[:, 0]), torch.zeros_like(regions.x)
    for rows in torch.arange(len(regions), device=step.device).split(regions_at_once(network)):
        bounds = propagate(network, regions[rows], budget)
        margins = open_margins(bounds)
        radius[rows], distance = safe_radii(bounds, margins)
        worst = first_least(distance, margins.owner, len(rows))
        if len(worst):
            unsafe = regions[rows[margins.owner[worst]]]
            found = lowest(margins.normal[worst].T, unsafe.low.T, unsafe.high.T, regions.eps, regions.norm)[1]
            step[rows[margins.owner[worst]]] = found.T
    return radius, step


def solve_linear(network: Network, query: sepbench.Query) -> sepbench.Evidence:
    """For a network without activations: the distance to the nearest error, up to the reach, and that error."""
    radius, candidates = torch.empty_like(query.lower), torch.full_like(query.x, math.nan)
    for rows in torch.arange(len(query), device=radius.device).split(regions_at_once(network)):
        regions = Regions.around(query.x[rows], query.y[rows], query.reach, query.norm, query.box)
        bounds = propagate(network, regions, 0)
        margins = open_margins(bounds)
        radius[rows], distance = safe_radii(bounds, margins)
        # The candidate lies as far beyond the exact boundary as the certificate stops short of it.
        nearest = first_least(distance, margins.owner, len(rows))
        near, normal = rows[margins.owner[nearest]], margins.normal[nearest]
        wider = Regions.around(query.x[near], query.y[near], 2 * query.reach, query.norm, query.box)
        stored = 2 * UNIT * (normal.abs() * (wider.x.abs() + query.reach)).sum(1)
        gap = (margins.constant + margins.rounding)[nearest] + stored
        candidates[near] = (wider.x + step_into(-normal, gap, wider.low, wider.high, query.norm)[0]).float()
    return sepbench.Evidence(radius.clamp(max=query.reach), candidates=candidates)
