"""From the ranges of the nodes to the clauses that they leave open, and to radii."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import filled, groups, units
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import CALL, Bounds, functions_at_once
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.problems.regions import Regions

TIE = 1e-11
"""A bound must exceed this, which is more than float64 loses in working it out."""
MIXINGS = 12
"""Steps of the search for the best sum of a clause's rows."""


@dataclass(frozen=True)
class Margins:
    """For each of some clauses, a sum of its rows' excesses with the weights `rows` (c, w) ≥ 0. On its region `owner`,
    that sum is at least `normal`·δ + `constant` − `rounding`, which is at least `least`, and is near that at `step`.
    """

    clause: Tensor
    owner: Tensor
    rows: Tensor
    normal: Tensor
    constant: Tensor
    rounding: Tensor
    least: Tensor
    step: Tensor

    def __len__(self) -> int:
        return len(self.clause)

    def __getitem__(self, chosen: Tensor) -> "Margins":
        return Margins(*(getattr(self, each.name)[chosen] for each in fields(self)))

    def of(self, conditions: Conditions, rows: Tensor) -> "Margins":
        """Where these are for all of `conditions`: those for the problems `rows`, numbered as in `problems[rows]`."""
        place, clause = conditions.pairs(rows)
        return replace(self[clause], clause=torch.arange(len(place)).to(place), owner=place)

    @property
    def closed(self) -> Tensor:
        """No input of the region meets these clauses."""
        return self.least > TIE


def regions_at_once(network: Network) -> int:
    graph = network.graph
    return max(1, block(graph.device) // max(network.widest, graph.outputs * graph.dimension // 8))


def margins(bounds: Bounds, conditions: Conditions, *, flat: bool = False) -> Steps[Margins]:
    """For every clause. With `flat`, by intervals, into which the last layer is folded (Gowal et al. 2018)."""
    network, owner, (count, width) = bounds.network, conditions.owner, conditions.limit.shape
    normal = conditions.limit.new_zeros(count * width, network.graph.dimension)
    constant, rounding = conditions.limit.new_zeros(2, count * width)
    index, weight = conditions.index.flatten(0, 1), conditions.weight.flatten(0, 1)
    most, owners = functions_at_once(network, network.last), owner.repeat_interleave(width)
    table = groups(owners, most) if count else owner.view(0, 1)
    for rows in table.split(max(1, most // table.shape[1])) if count else ():
        part = units(index[rows], weight[rows], network.graph.outputs)
        pulled = bounds.below(network.last, part, owners[rows[:, 0]], flat=flat)
        normal[rows] = filled(pulled.normal, pulled.support, normal.shape[1]).permute(1, 2, 0)
        constant[rows], rounding[rows] = pulled.constant, pulled.rounding
        yield network.row_work[network.last] * rows.numel() + CALL * (network.last + 3)
    normal, rounding = normal.unflatten(0, (count, width)), rounding.view(count, width)
    constant, regions = constant.view(count, width) - conditions.limit, bounds.regions[owner]
    rows = _best_rows(regions, normal, constant - rounding) if width > 1 and count else torch.ones_like(constant)
    normal, constant, rounding = (normal * rows[..., None]).sum(1), (constant * rows).sum(1), (rounding * rows).sum(1)
    least, step = regions.lowest(normal) if count else (constant, normal)
    least = (least + constant - rounding).nan_to_num(-math.inf).where(bounds.valid[owner], -math.inf)
    return Margins(torch.arange(count, device=owner.device), owner, rows, normal, constant, rounding, least, step)


def _best_rows(regions: Regions, normal: Tensor, constant: Tensor) -> Tensor:
    """Weights (c, w) with a high least sum: the best row alone, then steps toward a row the minimiser violates."""
    best, first = (regions.lowest(normal)[0] + constant).nan_to_num(-math.inf).max(1, keepdim=True)
    rows = kept = torch.zeros_like(constant).scatter_(1, first, 1.0)
    for count in range(MIXINGS):
        least, step = regions.lowest((normal * rows[..., None]).sum(1))
        least = (least + (constant * rows).sum(1))[:, None]
        kept, best = rows.where(least > best, kept), best.fmax(least)
        violated = ((normal * step[:, None]).sum(2) + constant).argmax(1, keepdim=True)
        rows = rows.lerp(torch.zeros_like(rows).scatter_(1, violated, 1.0), 1 / (count + 2))
    return kept


def safe_radii(regions: Regions, found: Margins) -> tuple[Tensor, Tensor]:
    """For each region, the length of the shortest move that the bounds do not exclude; and for each clause."""
    _, distance = regions[found.owner].step_into(-found.normal, found.constant - found.rounding)
    distance = distance.nan_to_num(0, math.inf).where(found.least.isfinite(), 0) * (1 - 1e-12)
    return torch.full_like(regions.eps, math.inf).scatter_reduce(0, found.owner, distance, "amin"), distance


def first_least(values: Tensor, owner: Tensor, count: int) -> Tensor:
    """For each of `count` owners that has rows, in order, its first row of least value."""
    values = values.nan_to_num(-math.inf)
    least = values.new_full((count,), math.inf).scatter_reduce(0, owner, values, "amin")
    rows = torch.arange(len(owner), device=owner.device).where(values == least[owner], len(owner))
    first = owner.new_full((count,), len(owner)).scatter_reduce(0, owner, rows, "amin")
    return first[first < len(owner)]
