"""A network as a graph of operators on flat vectors. Every tensor is float64, on the model's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from sepbench_verifiers.graph.fusion import fused
from sepbench_verifiers.operators.affine import moved
from sepbench_verifiers.operators.base import Operator, Range
from sepbench_verifiers.operators.maps import Scale
from sepbench_verifiers.operators.maxima import MaxPool


class Unsupported(Exception):
    """The model cannot be read as a graph. The message says why."""


@dataclass(frozen=True, eq=False)
class Input(Operator):
    size: int
    device: torch.device

    @classmethod
    def examples(cls) -> Iterator[Operator]:
        return iter(())

    @property
    def inputs(self) -> tuple[int, ...]:
        return ()

    @property
    def outputs(self) -> int:
        return self.size

    def __call__(self, *inputs: Tensor) -> Tensor:
        raise TypeError("the input has no formula")

    def rounding(self, *ranges: Range) -> Tensor:
        return self()

    def interval(self, *ranges: Range) -> Range:
        return Range(self(), self())


@dataclass(frozen=True, eq=False)
class Node:
    """`operator`, applied to the nodes `sources`. A reader may give it a `name`, by which proofs refer to it."""

    operator: Operator
    sources: tuple[int, ...] = ()
    name: str | None = None

    @property
    def size(self) -> int:
        return self.operator.outputs


@dataclass(frozen=True, eq=False)
class Graph:
    """Node 0 is the `Input`, each other node reads earlier ones, and the last is the output."""

    nodes: tuple[Node, ...]

    @classmethod
    def ending_at(cls, last: int, nodes: Sequence[Node]) -> "Graph":
        """The graph of node `last` and of those that it depends on."""
        needed = {0, last}
        for at in range(last, 0, -1):
            needed.update(nodes[at].sources if at in needed else ())
        place = {old: new for new, old in enumerate(sorted(needed))}
        return cls(tuple(replace(nodes[at], sources=tuple(place[i] for i in nodes[at].sources)) for at in place))

    @property
    def dimension(self) -> int:
        return self.nodes[0].size

    @property
    def outputs(self) -> int:
        return self.nodes[-1].size

    @property
    def device(self) -> torch.device:
        first = self.nodes[0].operator
        assert isinstance(first, Input)
        return first.device

    @cached_property
    def is_linear(self) -> bool:
        return all(node.operator.affine for node in self.nodes[1:])

    def values(self, x: Tensor) -> list[Tensor]:
        """Every node's value (n, size) at the inputs `x` (n, d), by its formula."""
        values = [x.double()]
        for node in self.nodes[1:]:
            values.append(node.operator(*(values[source] for source in node.sources)).expand(len(x), -1))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x)[-1]

    def intervals(self, box: Range) -> list[Range]:
        """For every node, a range (n, size) that holds the model's value while the input is in `box` (n, d)."""
        ranges = [box]
        for node in self.nodes[1:]:
            ends = node.operator.interval(*(ranges[source] for source in node.sources))
            ranges.append(Range(*(end.expand(len(box.low), -1) for end in ends)))
        return ranges

    @cached_property
    def lowered(self) -> "Graph":
        """The same formula with no less rounding, from operators that are `affine` or can `relax`. The last is affine.

        Where one node becomes several that are not affine, they are named `name`, `name/1`, `name/2` and so on.
        """
        typical = [each[0] for each in self.values(torch.zeros(1, self.dimension, device=self.device))]
        nodes: list[Node] = [self.nodes[0]]
        place, names = [0], [0]

        def add(operator: Operator, *sources: int) -> int:
            name = node.name and (f"{node.name}/{names[0]}" if names[0] else node.name)
            names[0] += not operator.affine
            nodes.append(Node(operator, sources, None if operator.affine else name))
            return len(nodes) - 1

        for node in self.nodes[1:]:
            names[0], sources, after = 0, node.sources, None
            if isinstance(node.operator, MaxPool) and (inner := self.nodes[sources[0]]).operator.hinge:
                # The ReLU of a maximum is the maximum of the ReLUs, and needs fewer relaxations.
                sources, after = inner.sources, replace(inner.operator, size=node.size)  # type: ignore[type-var]
            last = node.operator.lower(add, *(place[i] for i in sources), reference=tuple(typical[i] for i in sources))
            place.append(last if after is None else add(after, last))
        last = place[-1]
        if not nodes[last].operator.affine:
            nodes.append(Node(moved(Scale(typical[-1].new_ones(self.outputs))), (last,)))
            last = len(nodes) - 1
        nodes = [*Graph.ending_at(last, nodes).nodes]
        steps = fused([(node.operator, node.sources) for node in nodes])
        return Graph.ending_at(
            len(nodes) - 1, [Node(*step, node.name) for step, node in zip(steps, nodes, strict=True)]
        )
