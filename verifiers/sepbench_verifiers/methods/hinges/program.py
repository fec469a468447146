"""What is left of a ReLU network in some cases, once the neurons that never switch there are multiplied out.

The variables v are the inputs that move, less an origin, and then the output h = relu(z) of each neuron that is left.
Each z is an affine function of earlier variables, whatever the graph was: convolutions, sums and pooling have all
become sparse rows. It is exact but for the rounding of the model's forward pass, carried as a bound on each row.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Moves, Part, blocks, pull, units
from sepbench_verifiers.methods.hinges.matrix import Matrix
from sepbench_verifiers.methods.propagation import CALL, Bounds, functions_at_once
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.operators.maps import Support, within
from sepbench_verifiers.problems.conditions import Conditions

MOSTLY = 3.0
"""A neuron is mostly on if its range reaches this many times as far above 0 as below."""
MAX_ENTRIES = 2**23
"""In all the rows of a program."""


@dataclass(frozen=True)
class Cases:
    """Each of n cases is the part of the region `owner` that meets `clause`, or all of it if that is −1. There, the
    inputs of the network's neurons lie from `low` to `high` (neurons, n). A proof knows the case as `name`."""

    owner: Tensor
    clause: Tensor
    name: Tensor
    low: Tensor
    high: Tensor

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, chosen: Tensor) -> "Cases":
        return Cases(*(getattr(self, each.name)[..., chosen] for each in fields(self)))

    @property
    def unstable(self) -> Tensor:
        return (self.low < 0) & (self.high > 0)


@dataclass(frozen=True)
class Layer:
    """The `neurons` that one node leaves. Their z is `weight` times the variables that come before theirs."""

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
    """g functions to bound below, each in its `case`: sums of the rows `weight`·v + `constant`, with multipliers ≥ 0.

    `weight` is (rows, variables, g). If `anchored`, the first row is `sign` times the z of the network's `neuron`, and
    has the multiplier 1. The other rows are those of a `clause`, if that is not −1: each is at most 0 where it is met.
    """

    weight: Tensor
    constant: Tensor
    case: Tensor
    clause: Tensor
    neuron: Tensor
    sign: Tensor

    def __len__(self) -> int:
        return len(self.case)

    def __getitem__(self, chosen: Tensor) -> "Goals":
        return Goals(*(getattr(self, each.name)[..., chosen] for each in fields(self)))

    @property
    def anchored(self) -> bool:
        return bool((self.neuron >= 0).any())


@dataclass(frozen=True, eq=False)
class Program:
    """z is its layer's product + `bias` ± `error`, both (neurons, 1).

    Neuron i is the network's `neuron[i]`. If that is `flipped`, it is written z + relu(−z), and i stands for −z.
    """

    bounds: Bounds
    cases: Cases
    moving: Tensor
    origin: Tensor
    layers: tuple[Layer, ...]
    neuron: Tensor
    flipped: Tensor
    bias: Tensor
    error: Tensor

    @property
    def dimension(self) -> int:
        return len(self.moving)

    @property
    def neurons(self) -> int:
        return len(self.bias)

    @cached_property
    def entries(self) -> float:
        return sum(layer.weight.entries for layer in self.layers)

    def before(self, depth: int) -> "Program":
        """The first `depth` layers."""
        kept = slice(self.layers[depth].neurons.start)
        parts = {name: getattr(self, name)[kept] for name in ("neuron", "flipped", "bias", "error")}
        return replace(self, layers=self.layers[:depth], **parts)

    def inputs(self, case: Tensor, variables: Tensor) -> Tensor:
        """The network's inputs (k, d), from the first `variables` (moving, k)."""
        x = self.bounds.regions.x[self.cases.owner[case]]
        return x.index_copy(1, self.moving, self.origin[self.moving] + variables.T)

    @cached_property
    def ends(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest z, (neurons, n)."""
        low, high, flipped = self.cases.low[self.neuron], self.cases.high[self.neuron], self.flipped[:, None]
        return (-high).where(flipped, low), (-low).where(flipped, high)

    @cached_property
    def moves(self) -> dict[torch.dtype, Moves]:
        """Each case's region, in the first variables."""
        each, at = self.bounds.regions[self.cases.owner], self.moving
        x, unit = (each.x - self.origin)[:, at], None if each.unit is None else each.unit[:, at]
        regions = replace(each, x=x, low=each.low[:, at], high=each.high[:, at], unit=unit, whole=None)
        return {dtype: Moves(regions, dtype) for dtype in (torch.float32, torch.float64)}

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The middle and half the width of each variable's range, (variables, n)."""
        regions = self.moves[torch.float64].regions
        ends = zip((regions.low, regions.high), self.ends, strict=True)
        low, high = (torch.cat([(regions.x + move).T, z.clamp(min=0)]) for move, z in ends)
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


def reduce(
    bounds: Bounds, cases: Cases, conditions: Conditions, clause: Tensor, case: Tensor
) -> Steps[tuple[Program, Goals]]:
    """The program for `cases`, and the goal of each `clause` of `conditions`, in its `case`."""
    clauses = conditions[clause]
    network, regions, device = bounds.network, bounds.regions[cases.owner], cases.owner.device
    origin, shift = regions.x.mean(0), regions.x.amax(0) != regions.x.amin(0)
    moves = (regions.low != 0).any(0) | (regions.high != 0).any(0) | shift
    moves[0] |= ~moves.any()
    origin = origin.where(shift, regions.x[0])
    worst = {at: each[:, cases.owner].amax(1, keepdim=True) for at, each in bounds.rounding.items()}
    variable = {0: (moves.cumsum(0) - 1).where(moves, -1)}
    passes: dict[int, Tensor] = {}

    def rows(start: int, part: Part) -> tuple[list[tuple[Tensor, Tensor]], Tensor, Tensor]:
        """`part` of node `start` as pieces (variables, coefficients), a constant and an error."""
        pieces = []

        def note(at: int, columns: Tensor, support: Support) -> None:
            index = within(variable[at], support)
            (left,) = (index >= 0).nonzero().T
            pieces.append((index[left], columns[left, 0]))

        def cross(at: int, columns: Tensor, support: Support) -> tuple[list[Part], float]:
            note(at, columns, support)
            return [(columns * within(passes[at], support)[:, None, None], support)], 0.0

        pulled = pull(network, {start: part}, cross, worst, None)
        note(0, pulled.normal, pulled.support)
        return pieces, pulled.constant[0] + within(origin, pulled.support) @ pulled.normal[:, 0], pulled.rounding[0]

    layers: list[Layer] = []
    dimension, count, entries = int(moves.sum()), 0, 0
    facts = [(cases.owner[:0], moves[:0], origin[:0], origin[:0])]
    for at, node in network.nonlinear.items():
        (source,), low, high = node.sources, cases.low[network.spans[at]], cases.high[network.spans[at]]
        on, off = (low >= 0).all(1), (high <= 0).all(1)
        left = ~on & ~off
        flipped = left & (high.sum(1) > -low.sum(1) * MOSTLY)
        triples, size = [], 0
        variable[at] = torch.full_like(left, -1, dtype=torch.int64)
        for (entry,), _ in blocks(left[:, None], network.pixels[source], functions_at_once(network, source)):
            entry = entry.unique_consecutive()
            sign = 1 - 2 * flipped[entry].double()
            pieces, constant, error = rows(source, units(entry[None, :, None], sign[None, :, None], node.size))
            for index, piece in pieces:
                column, row = piece.nonzero().T
                triples.append((size + row, index[column], piece[column, row]))
                entries += len(row)
            if entries > MAX_ENTRIES:
                raise TooLarge
            facts.append((entry + network.spans[at].start, flipped[entry], constant, error))
            variable[at][entry] = dimension + count + size + torch.arange(len(entry), device=device)
            size += len(entry)
            yield 2 * network.row_work[source] * len(entry) + CALL * (at + 3)
        passes[at] = (on | flipped).double()
        if size:
            row, column, value = map(torch.cat, zip(*triples, strict=True))
            layers.append(Layer(slice(count, count + size), Matrix(row, column, value, (size, dimension + count))))
            count += size

    index, scale = clauses.index.transpose(0, 1).flatten(0, 1), clauses.weight.transpose(0, 1).flatten(0, 1)
    weight, constant = origin.new_zeros(dimension + count, len(index)), -clauses.limit.T.flatten()
    for part in torch.arange(len(index), device=device).split(functions_at_once(network, network.last)):
        pieces, exact, error = rows(network.last, units(index[None, part], scale[None, part], network.graph.outputs))
        constant[part] += exact - error
        for places, piece in pieces:
            weight[places[:, None], part] = piece
        yield network.row_work[network.last] * len(part) + CALL * network.last
    neuron, flipped, bias, error = map(torch.cat, zip(*facts, strict=True))
    moving = moves.nonzero()[:, 0]
    program = Program(bounds, cases, moving, origin, tuple(layers), neuron, flipped, bias[:, None], error[:, None])
    yield 40.0 * entries
    weight = weight.unflatten(1, (clauses.width, -1)).transpose(0, 1).contiguous()
    return program, Goals(weight, constant.view(clauses.width, -1), case, clause, clause * 0 - 1, clause * 0)
