"""Bounds on every neuron: intervals first, then linear bounds pulled back to the input (CROWN, Zhang et al. 2018).

They hold for the float32 forward pass, in which each node may be off by its rounding. Here a region or a linear
function is a column, so that the rows of one part of an image can be picked out cheaply.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench_defenses.verifiers.graph.maps import Dense, Support, spread, within
from sepbench_defenses.verifiers.graph.nodes import CURVE_ERROR, Activation, Affine
from sepbench_defenses.verifiers.linear.lines import Lines, relu_lines, tanh_lines
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.regions import Regions, lowest

BLOCK = 2**18
"""Coefficients held at once."""
CALL = 1e5
"""The work of taking a block through one node, however few its columns."""
LARGEST = 1e30
"""Beyond this, float32 might overflow."""

Crossing = Callable[[int, Tensor, Support], tuple[Tensor | None, Tensor | float]]
"""From an activation's node and the coefficients on its outputs, to those on its inputs, if any, and a constant."""


@dataclass(frozen=True)
class Pulled:
    """For each column: `normal`·x + `constant` ± `rounding`, with x restricted to `support`."""

    normal: Tensor
    support: Support
    constant: Tensor
    rounding: Tensor


@dataclass(eq=False)
class Bounds:
    """What is known of a network on n regions. By node, and each (size, n): the `rounding` of an affine node, and
    for an activation the range `low` to `high` of its input and its `lines`.
    """

    network: Network
    regions: Regions
    work: Tensor
    """(n,) spent on each region."""
    valid: Tensor
    """(n,) false where the forward pass might overflow. Nothing is proved there."""
    rough: Tensor
    """(n,) true where the budget left some layer with only its intervals."""
    rounding: dict[int, Tensor] = field(default_factory=dict)
    low: dict[int, Tensor] = field(default_factory=dict)
    high: dict[int, Tensor] = field(default_factory=dict)
    lines: dict[int, Lines] = field(default_factory=dict)

    def pull(self, start: int, columns: Tensor, support: Support, owner: Tensor, cross: Crossing) -> Pulled:
        """Write `columns`·(node `start`) in terms of the input. Column j belongs to region `owner[j]`."""
        constant, rounding = columns.new_zeros(2, len(owner))
        waiting = {start: (columns, support)}
        for at in range(start, 0, -1):
            if at not in waiting:
                continue
            node, (columns, support) = self.network.nodes[at], waiting.pop(at)
            if isinstance(node, Affine):
                constant += within(node.bias, support) @ columns
                if at in self.rounding:
                    rounding += dot(columns.abs(), pick(self.rounding[at], support, owner))
                parts = [each.pull(columns, support) for _, each in node.terms]
            else:
                before, added = cross(at, columns, support)
                constant += added
                if before is None:
                    continue
                parts = [(before, support)]
            for source, part in zip(node.sources, parts, strict=True):
                size = self.network.nodes[source].size
                waiting[source] = _added(waiting[source], part, size) if source in waiting else part
        normal, support = waiting.get(0) or (columns.new_zeros(1, len(owner)), owner.new_zeros(1))
        return Pulled(normal, support, constant, rounding)

    def below(self, start: int, columns: Tensor, support: Support, owner: Tensor, *, flat: bool = False) -> Pulled:
        """A linear function of the step δ that, less its rounding, is below `columns`·(node `start`).

        If `flat`, the first activations on the way back are replaced by their ranges, and not by lines.
        """

        def cross(at: int, columns: Tensor, support: Support) -> tuple[Tensor | None, Tensor]:
            lines, negative, positive = self.lines[at], columns.clamp(max=0), columns.clamp(min=0)
            if flat:
                ends = (pick(end[at], support, owner) for end in (self.low, self.high))
                low, high = _activated(self.network.activations[at], *ends)
                return None, dot(positive, low) + dot(negative, high)
            added = dot(negative, pick(lines.lift, support, owner))
            if lines.drop is not None:
                added += dot(positive, pick(lines.drop, support, owner))
            negative *= pick(lines.above, support, owner)
            return negative.addcmul_(positive, pick(lines.below, support, owner)), added

        pulled = self.pull(start, columns, support, owner, cross)
        pulled.constant.add_(dot(pulled.normal, pick(self.regions.x.T, pulled.support, owner)))
        return pulled

    def least(self, pulled: Pulled, owner: Tensor) -> Tensor:
        """A lower bound on each of the functions that `below` gave."""
        low, high = (pick(end.T, pulled.support, owner) for end in (self.regions.low, self.regions.high))
        return (
            pulled.constant - pulled.rounding + lowest(pulled.normal, low, high, self.regions.eps, self.regions.norm)[0]
        )

    def neurons(self, at: int, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The `chosen` (size, n) neurons of a node in blocks: neurons, owners, and columns and support that pick them.

        Neighbours in an image share a block, which then depends on a small part of the input.
        """
        pixels = self.network.pixels[at]
        pixel, channel, owners = chosen.view(-1, pixels, chosen.shape[1]).transpose(0, 1).nonzero().T
        size = _block(self.network, at)
        for start in range(0, len(owners), size):
            neuron = channel[start : start + size] * pixels + pixel[start : start + size]
            support, place = neuron.unique(return_inverse=True)
            columns = self.regions.x.new_zeros(len(support), len(neuron)).scatter_(0, place[None], 1.0)
            yield neuron, owners[start : start + size], columns, support


def propagate(network: Network, regions: Regions, budget: float | Tensor, *, deep: bool = True) -> Bounds:
    """Bound each node in turn. A layer keeps its intervals in a region where its linear bounds exceed the `budget`.

    Unless `deep`, so does every layer after the first.
    """
    work = regions.x.new_full((len(regions),), network.least_work)
    bounds = Bounds(network, regions, work, work > 0, work < 0)
    ranges = [(regions.x + regions.low, regions.x + regions.high)]
    for at, node in enumerate(network.nodes[1:], 1):
        if isinstance(node, Affine):
            low, high, rounding = _interval(node, [ranges[source] for source in node.sources], len(regions))
            bounds.valid &= (rounding.amax(1) < 1e-7 * LARGEST) & (high.maximum(-low).amax(1) < LARGEST)
            if node.relative or node.absolute.any():
                bounds.rounding[at] = rounding.T.contiguous()
            ranges.append((low, high))
            continue
        assert isinstance(node, Activation)
        low, high = (end.T.contiguous() for end in ranges[node.source])
        if deep if network.mixings[node.source] > 1 else regions.norm != math.inf:
            _tighten(bounds, node, low, high, budget)
        bounds.low[at], bounds.high[at] = low, high
        bounds.lines[at] = (relu_lines if node.kind == "relu" else tanh_lines)(low, high)
        ranges[node.source] = (low.T, high.T)
        ranges.append(_activated(node, low.T, high.T))
    return bounds


def _block(network: Network, at: int) -> int:
    """How many neurons of a node are bounded together: more in an image, where each depends on a small part."""
    return max(4, BLOCK // network.widest) * (4 if network.pixels[at] > 1 else 1)


def _activated(node: Activation, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    error = 0 if node.kind == "relu" else CURVE_ERROR
    return node(low) - error, node(high) + error


def _interval(node: Affine, ranges: list[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The least and greatest outputs, and their rounding, each (n, size)."""
    sizes = [high.maximum(-low) for low, high in ranges]
    rounding = node.rounding(*sizes).expand(count, -1)
    if len(sizes) == 1 and isinstance(dense := node.terms[0][1], Dense):
        # Adding the zero of a ReLU that is off rounds nothing.
        rounding = rounding * ((sizes[0].count_nonzero(1) + 4).double() / (dense.fan_in + 4)).clamp(max=1)[:, None]
    middle = node(*((low + high) / 2 for low, high in ranges))
    parts = (each.magnitude((high - low) / 2) for (_, each), (low, high) in zip(node.terms, ranges, strict=True))
    half = sum(parts, rounding)
    return middle - half, middle + half, rounding


def _tighten(bounds: Bounds, node: Activation, low: Tensor, high: Tensor, budget: float | Tensor) -> None:
    """Narrow `low` and `high` in place, for the neurons that may be bent."""
    bent = (low < 0) & (high > 0) if node.kind == "relu" else low < high
    overhead = CALL * node.source / _block(bounds.network, node.source)
    cost = 2 * max(bounds.network.row_work[node.source], overhead) * bent.sum(0)
    affordable = bounds.work + cost <= budget
    bounds.rough |= ~affordable & (cost > 0)
    bounds.work += cost * affordable
    for sign, side in ((-1, high), (1, low)):
        # A ReLU that is always off needs no lower bound.
        chosen = bent & affordable & (high > 0 if node.kind == "relu" else bent)
        for neuron, owner, columns, support in bounds.neurons(node.source, chosen):
            least = bounds.least(bounds.below(node.source, sign * columns, support, owner), owner)
            side[neuron, owner] = sign * torch.fmax(sign * side[neuron, owner], least)


def pick(values: Tensor, support: Support, owner: Tensor) -> Tensor:
    """`values` (size, n) at `support`, with a column for each `owner`, or one for all."""
    values = within(values, support)
    return values if values.shape[1] == 1 else values.gather(1, owner.expand(len(values), -1))


def dot(columns: Tensor, values: Tensor) -> Tensor:
    """(m, k) by (m, k) or (m, 1), to (k,)."""
    return values[:, 0] @ columns if values.shape[1] == 1 else (columns * values).sum(0)


def _added(first: tuple[Tensor, Support], second: tuple[Tensor, Support], size: int) -> tuple[Tensor, Support]:
    if first[1] is None or second[1] is None:
        return spread(*first, size) + spread(*second, size), None
    support, place = torch.cat([first[1], second[1]]).unique(return_inverse=True)
    total = spread(first[0], place[: len(first[1])], len(support))
    return total.index_add(0, place[len(first[1]) :], second[0]), support
