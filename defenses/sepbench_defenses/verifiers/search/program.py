"""What is left of a ReLU network on some regions, once the neurons that never switch there are multiplied out.

The variables v are the input, less an origin, and then the output h = relu(z) of each neuron that is left. Each z is
an affine function of earlier variables, whatever the graph was: convolutions, sums and pooling have all become
sparse rows. It is exact but for the rounding of the float32 forward pass, which is carried as a bound on each row.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepbench_defenses.verifiers.graph.maps import Support, within
from sepbench_defenses.verifiers.linear.margins import differences
from sepbench_defenses.verifiers.linear.propagation import BLOCK, Bounds
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.search.matrix import Matrix

MOSTLY = 3.0
"""A neuron is mostly on if its range reaches this many times as far above 0 as below."""
MAX_ENTRIES = 2**22
"""In all the rows of a program."""


@dataclass(frozen=True)
class Layer:
    """The `neurons` that one activation leaves. Their z is `weight` times the variables that come before theirs."""

    neurons: slice
    weight: Matrix

    @property
    def inputs(self) -> slice:
        return slice(self.weight.shape[1])

    @property
    def outputs(self) -> slice:
        return slice(self.weight.shape[1], sum(self.weight.shape))


@dataclass(frozen=True)
class Goals:
    """Functions to bound below, one in each column: `weight`·v + `constant`, on the region `owner`."""

    weight: Tensor
    constant: Tensor
    owner: Tensor

    def __len__(self) -> int:
        return len(self.owner)


@dataclass(frozen=True, eq=False)
class Program:
    """z is its layer's product + `bias` ± `error`, both (neurons, 1), and lies from `low` to `high`, (neurons, n)."""

    regions: Regions
    origin: Tensor
    layers: tuple[Layer, ...]
    bias: Tensor
    error: Tensor
    low: Tensor
    high: Tensor

    @property
    def dimension(self) -> int:
        return len(self.origin)

    @property
    def neurons(self) -> int:
        return len(self.bias)

    def before(self, depth: int) -> "Program":
        """The first `depth` layers."""
        kept = slice(self.layers[depth].neurons.start)
        parts = {name: getattr(self, name)[kept] for name in ("bias", "error", "low", "high")}
        return replace(self, layers=self.layers[:depth], **parts)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The middle and half the width of each variable's range, (variables, n)."""
        offset = self.regions.x - self.origin
        low = torch.cat([(offset + self.regions.low).T, self.low.clamp(min=0)])
        high = torch.cat([(offset + self.regions.high).T, self.high.clamp(min=0)])
        return (low + high) / 2, (high - low) / 2

    @cached_property
    def span(self) -> tuple[Tensor, Tensor]:
        """The middle and half the width of each z's range over the whole `box`, (neurons, n)."""
        middle, half = self.box
        middles = [half[:0], *(layer.weight @ middle[layer.inputs] for layer in self.layers)]
        halves = [half[:0], *(layer.weight.magnitude @ half[layer.inputs] for layer in self.layers)]
        return torch.cat(middles) + self.bias, torch.cat(halves) + self.error


class TooLarge(Exception):
    """The program would not fit in memory."""


def reduce(bounds: Bounds, owner: Tensor, rival: Tensor) -> tuple[Program, Goals]:
    """The program for the regions of `bounds`, and the margin of each `owner` over its `rival`.

    A neuron that is mostly on may be written z + relu(−z), so that its variable is the smaller part.
    """
    network, regions = bounds.network, bounds.regions
    origin, dimension = regions.x.mean(0), network.graph.dimension
    worst = replace(bounds, rounding={at: each.amax(1, keepdim=True) for at, each in bounds.rounding.items()})
    variable: dict[int, Tensor] = {}
    passes: dict[int, Tensor] = {}

    def rows(start: int, columns: Tensor, support: Support) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
        """`columns`·(node `start`) as blocks of (variables, coefficients), a constant and an error."""
        blocks = []

        def cross(at: int, columns: Tensor, support: Support) -> tuple[Tensor, float]:
            index = within(variable[at], support)
            left = (index >= 0).nonzero()[:, 0]
            blocks.append((index[left], columns[left]))
            return columns * within(passes[at], support), 0.0

        pulled = worst.pull(start, columns, support, owner.new_zeros(columns.shape[1]), cross)
        blocks.append((within(torch.arange(dimension, device=origin.device), pulled.support), pulled.normal))
        return blocks, pulled.constant + within(origin, pulled.support) @ pulled.normal, pulled.rounding

    layers: list[Layer] = []
    facts, count, entries = [origin.new_zeros(0, 2 + 2 * len(regions))], 0, 0
    for at, node in network.activations.items():
        low, high = bounds.low[at], bounds.high[at]
        on, off = (low >= 0).all(1), (high <= 0).all(1)
        left = ~on & ~off
        flipped = left & (high.sum(1) > -low.sum(1) * MOSTLY)
        triples, size = [], 0
        variable[at] = torch.full_like(left, -1, dtype=torch.int64)
        for neuron, _, columns, support in bounds.neurons(node.source, left[:, None]):
            turn = flipped[neuron, None]
            blocks, constant, error = rows(node.source, columns * (1 - 2 * turn.T.double()), support)
            for index, block in blocks:
                column, row = block.nonzero().T
                triples.append((size + row, index[column], block[column, row]))
                entries += len(row)
            if entries > MAX_ENTRIES:
                raise TooLarge
            ends = (-high[neuron]).where(turn, low[neuron]), (-low[neuron]).where(turn, high[neuron])
            facts.append(torch.cat([constant[:, None], error[:, None], *ends], 1))
            variable[at][neuron] = dimension + count + size + torch.arange(len(neuron), device=origin.device)
            size += len(neuron)
        passes[at] = (on | flipped).double()[:, None]
        if size:
            row, column, value = map(torch.cat, zip(*triples, strict=True))
            layers.append(Layer(slice(count, count + size), Matrix(row, column, value, (size, dimension + count))))
            count += size

    weight, constant = origin.new_zeros(dimension + count, len(owner)), origin.new_zeros(len(owner))
    for part in torch.arange(len(owner), device=origin.device).split(max(1, BLOCK // network.widest)):
        margin = differences(regions.y[owner[part]], rival[part], network.graph.classes)
        blocks, exact, error = rows(len(network.nodes) - 1, margin, None)
        constant[part] = exact - error
        for index, block in blocks:
            weight[index[:, None], part] = block
    bias, error, low, high = (
        each.contiguous() for each in torch.cat(facts).split([1, 1, len(regions), len(regions)], 1)
    )
    return Program(regions, origin, tuple(layers), bias, error, low, high), Goals(weight, constant, owner)
