"""A range for every node: intervals first, then linear bounds taken back to the input (CROWN, Zhang et al. 2018).

They hold for the model's own forward pass, in which each node may be off by its rounding.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Moves, Part, Pulled, blocks, filled, pick, pull, units
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.patches import patch_blocks, pull_patches
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.operators.base import LARGEST, Range, Relaxation
from sepbench_verifiers.operators.maps import Support
from sepbench_verifiers.operators.planes import Planes, dot
from sepbench_verifiers.problems.regions import Regions

CALL = 3e4
"""The work of taking a block through one node, however few its functions."""


@dataclass(frozen=True)
class Lines:
    """An entrywise node's default planes, as tensors (size, n): the slopes and the intercept of the plane `below`, and
    the `extra` that gives the plane above. An intercept of None is 0."""

    below: list[Tensor]
    extra: list[Tensor]
    drop: Tensor | None
    lift: Tensor

    @classmethod
    def of(cls, planes: Planes) -> "Lines":
        under, over = (
            [each[..., 0].contiguous() for each in (*slopes, intercept)] for slopes, intercept in planes.at()
        )
        *extra, lift = (high - low for low, high in zip(under, over, strict=True))
        return cls(under[:-1], extra, under[-1] if under[-1].any() else None, lift)

    def pull(self, columns: Tensor, support: Support, owner: Tensor) -> tuple[list[Part], Tensor]:
        negative = columns.clamp(max=0)
        added = dot(negative, pick(self.lift, support, owner))
        if self.drop is not None:
            added += dot(columns, pick(self.drop, support, owner))
        slopes = ([pick(each, support, owner) for each in pair] for pair in zip(self.below, self.extra, strict=True))
        return [((columns * below).addcmul_(negative, extra), support) for below, extra in slopes], added


@dataclass(eq=False)
class Bounds:
    """What is known of a network on n regions."""

    network: Network
    moves: Moves
    ranges: list[Range]
    """(n, size), for every node."""
    rounding: dict[int, Tensor] = field(default_factory=dict)
    """(size, n), for each affine node that rounds."""
    _relaxed: dict[int, Lines | Relaxation] = field(default_factory=dict, init=False)

    @property
    def regions(self) -> Regions:
        return self.moves.regions

    def __getitem__(self, rows: Tensor) -> "Bounds":
        ranges = [Range(low[rows], high[rows]) for low, high in self.ranges]
        rounding = {at: each[:, rows] for at, each in self.rounding.items()}
        return Bounds(self.network, Moves(self.regions[rows]), ranges, rounding)

    @property
    def valid(self) -> Tensor:
        """(n,) false where the forward pass might overflow, or leave an operator's domain. Nothing is proved there."""
        # A partial sum may overflow though the total does not. Its terms add up to less than 1e7 times the rounding.
        sizes = [each.magnitude.amax(1) for each in self.ranges] + [
            1e7 * each.amax(0) for each in self.rounding.values()
        ]
        return torch.stack(sizes).amax(0) < LARGEST

    def inputs(self, at: int) -> list[Range]:
        return [self.ranges[source] for source in self.network.nodes[at].sources]

    def neurons(self) -> Range:
        """(n, neurons): the range of each one's input, in a network whose nonlinear nodes have one."""
        ranges = [
            Range(*(end[:, :0] for end in self.ranges[0])),
            *(self.inputs(at)[0] for at in self.network.nonlinear),
        ]
        return Range(*(torch.cat(ends, 1) for ends in zip(*ranges, strict=True)))

    def cross(self, at: int, columns: Tensor, support: Support, owner: Tensor) -> tuple[list[Part], Tensor]:
        """Through the default relaxation of a nonlinear node."""
        operator = self.network.nodes[at].operator
        if not operator.entrywise and len(self.regions) > 1:
            relaxed: Lines | Relaxation = operator.relax(*(Range(a[owner], b[owner]) for a, b in self.inputs(at)))
        elif at in self._relaxed:
            relaxed = self._relaxed[at]
        else:
            relaxed = operator.relax(*self.inputs(at))
            relaxed = self._relaxed[at] = Lines.of(relaxed) if operator.entrywise else relaxed  # type: ignore[arg-type]
        if isinstance(relaxed, Lines):
            return relaxed.pull(columns, support, owner)
        columns = filled(columns, support, operator.outputs)
        shape = columns.shape[1:]
        pulled, added = relaxed.pull(columns.flatten(1)[:, None] if len(self.regions) == 1 else columns)
        return [(each.reshape(-1, *shape), None) for each in pulled], added.reshape(shape)

    def below(self, start: int, part: Part, owner: Tensor, *, flat: bool = False) -> Pulled:
        """A linear function of the move δ that, less its rounding, is below `part` of node `start`.

        If `flat`, the first nonlinear nodes on the way back are replaced by their ranges.
        """

        def cross(at: int, columns: Tensor, support: Support) -> tuple[list[Part], Tensor]:
            if not flat:
                return self.cross(at, columns, support, owner)
            low, high = (pick(end.T, support, owner) for end in self.ranges[at])
            return [], dot(columns.clamp(min=0), low) + dot(columns.clamp(max=0), high)

        return self.centred(pull(self.network, {start: part}, cross, self.rounding, owner), owner)

    def centred(self, pulled: Pulled, owner: Tensor | None) -> Pulled:
        """From a function of the input to one of the move."""
        centre = pick(self.moves.centre, pulled.support, owner)
        return replace(pulled, constant=pulled.constant + dot(pulled.normal, centre))

    def least(self, pulled: Pulled, owner: Tensor | None) -> Tensor:
        """A lower bound on each of the functions that `below` gave."""
        return pulled.constant - pulled.rounding + self.moves.lowest(pulled.normal, pulled.support, owner)[0]


Narrow: TypeAlias = Callable[[Bounds, int, Tensor], Steps[None]]
"""Narrows a node's range in place, at the entries (size, n) on whose range its reader is not linear.

The bounds hold a range for every node before that reader."""


def propagate(
    network: Network,
    regions: Regions,
    budget: float = math.inf,
    *,
    deep: bool = True,
    known: Mapping[int, Range] | None = None,
    narrow: Narrow | None = None,
) -> Steps[Bounds]:
    """Bound each node in turn. A node keeps its intervals in a region where linear bounds would exceed the `budget`.

    Unless `deep`, so does every node after the first nonlinear one. Ranges that are `known` already are kept if they
    are better, and `narrow` stands in for the linear bounds.
    """
    bounds = Bounds(network, Moves(regions), [Range(regions.x + regions.low, regions.x + regions.high)])
    left = torch.full_like(regions.eps, budget - network.least_work)
    # An interval is exact until it sums entries that depend on each other: after an earlier sum, or in a ball.
    dependent, loose = [not regions.norm.is_box], [False]
    for at, node in enumerate(network.nodes[1:], 1):
        operator, affine = node.operator, node.operator.affine
        if not affine and (deep or at == min(network.nonlinear)):
            for source, point in zip(node.sources, operator.split(*bounds.inputs(at)), strict=True):
                if loose[source]:
                    bent = ~point.isnan() | ~bounds.ranges[source].width.isfinite()
                    cost = 2 * entry_work(network, source) * bent.sum(1)
                    bent &= (cost <= left)[:, None]
                    left -= cost * (cost <= left)
                    bounds.ranges[source] = Range(*(end.clone() for end in bounds.ranges[source]))
                    yield from (narrow or tighten)(bounds, source, bent.T)
                    loose[source] = not bent.all()
        if operator.hinge:
            bounds.ranges[node.sources[0]] = outward(bounds.ranges[node.sources[0]])
        if affine:
            ends, rounding = affine.enclosure(*bounds.inputs(at))
            if affine.relative or affine.absolute.any():
                bounds.rounding[at] = rounding.expand(len(regions), -1).T.contiguous()
        else:
            ends = operator.interval(*bounds.inputs(at))
        if known and at in known:
            ends = Range(ends.low.fmax(known[at].low), ends.high.fmin(known[at].high))
        bounds.ranges.append(Range(*(end.expand(len(regions), -1) for end in ends)))
        single = sum(each.fan_in for each in affine.maps) <= 1 if affine else operator.entrywise
        single &= len(node.sources) <= 1
        after = any(dependent[source] for source in node.sources)
        dependent.append(after or not single)
        loose.append(bool(affine) and any(loose[i] for i in node.sources) if single else after or len(node.sources) > 1)
    yield 5 * network.row_work[network.last] * len(regions) + 3 * CALL * len(network.nodes)
    return bounds


def outward(ends: Range) -> Range:
    """Widened to float32 numbers, so that a search in float32 and a stored proof have the very same ranges."""
    low, high = (
        end + sign * 2.0**-23 * end.abs() + sign * 1e-37 * end.sign().abs()
        for sign, end in zip((-1, 1), ends, strict=True)
    )
    return Range(low.float().double(), high.float().double())


def functions_at_once(network: Network, at: int) -> int:
    """More for the entries of an image, each of which depends on a small part of the network."""
    widest = max(node.size for node in network.nodes[: at + 1])
    return max(16, block(network.graph.device) // 2 // widest) * (8 if network.pixels[at] > 1 else 1)


def entry_work(network: Network, at: int) -> float:
    return max(network.row_work[at], CALL * at / functions_at_once(network, at))


def tighten(bounds: Bounds, at: int, bent: Tensor) -> Steps[None]:
    """A `Narrow`, by the default relaxations."""
    network, most, (low, high) = bounds.network, functions_at_once(bounds.network, at), bounds.ranges[at]
    patched = at in network.patch_sizes
    for sign, side in ((-1.0, high), (1.0, low)):
        for entry, owner in patch_blocks(network, at, bent) if patched else blocks(bent, network.pixels[at], most):
            if patched:
                cross = partial(bounds.cross, owner=owner)
                pulled = bounds.centred(pull_patches(network, at, entry, sign, cross, bounds.rounding, owner), owner)
            else:
                pulled = bounds.below(at, units(entry[..., None], low.new_tensor(sign), len(bent)), owner)
            least = bounds.least(pulled, owner)
            side[owner[:, None], entry] = sign * torch.fmax(sign * side[owner[:, None], entry], least)
            yield network.row_work[at] * entry.numel() + CALL * (at + 3)
        if network.nodes[len(bounds.ranges)].operator.hinge:
            # A ReLU that is always off needs no lower bound.
            bent = bent & ~(high.T <= 0)
