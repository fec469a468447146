"""A graph made ready for bounds, with an estimate of what each bound costs.

Work is counted, never timed. Its unit is about a nanosecond of one processor core of 2025.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

import sepbench
from sepbench_defenses.verifiers.graph.maps import Conv, Dense, Gather, Linear, Support
from sepbench_defenses.verifiers.graph.nodes import Activation, Affine, Graph, Node
from sepbench_defenses.verifiers.linear.lowering import lowered

SECOND = 1e9
PRODUCT = 0.15
"""The work of one multiplication and addition inside a float64 matrix product."""
ENTRY = 6.0
"""The work of taking one coefficient through one node."""
FULL_SIZE = 4e5
"""The `least_work` of a network of about 150,000 weights."""
LEAST_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Network:
    """`graph` is lowered: its nodes are the input, affine maps, ReLUs and tanh."""

    graph: Graph
    device: torch.device

    @classmethod
    def of(cls, graph: Graph, device: torch.device) -> "Network":
        return cls(lowered(graph, device), device)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.graph.nodes

    @cached_property
    def activations(self) -> dict[int, Activation]:
        return {at: node for at, node in enumerate(self.nodes) if isinstance(node, Activation)}

    @cached_property
    def neurons(self) -> int:
        return sum(node.size for node in self.activations.values())

    @cached_property
    def is_piecewise_linear(self) -> bool:
        return all(node.kind == "relu" for node in self.activations.values())

    @cached_property
    def widest(self) -> int:
        return max(node.size for node in self.nodes)

    @cached_property
    def pixels(self) -> list[int]:
        """For each node, the size of one channel if it is an image, or else 1."""
        pixels = [1]
        for node in self.nodes[1:]:
            maps = [each for _, each in node.terms] if isinstance(node, Affine) else []
            own = [math.prod(each.output_shape[1:]) for each in maps if isinstance(each, Conv)]
            # Pooling changes the size, and keeps the channels.
            channels = [self.nodes[source].size // pixels[source] for source in node.sources if pixels[source] > 1]
            kept = [node.size // count for count in channels if node.size % count == 0]
            pixels.append(max(own or ([] if any(isinstance(each, Dense) for each in maps) else kept), default=1))
        return pixels

    @cached_property
    def mixings(self) -> list[int]:
        """For each node, how often values were mixed on the way to it. Up to once, intervals are exact on a box."""
        mixings = [0]
        for node in self.nodes[1:]:
            before = max((mixings[source] for source in node.sources), default=0)
            mixes = not isinstance(node, Affine) or sum(each.fan_in for _, each in node.terms) > 1
            mixings.append(before + mixes)
        return mixings

    @cached_property
    def row_work(self) -> dict[int, float]:
        """The work of one linear bound on a neuron, for the last node and for each that an activation reads."""
        return {
            at: self._work(at) for at in {len(self.nodes) - 1, *(each.source for each in self.activations.values())}
        }

    @cached_property
    def least_work(self) -> float:
        """For one region: intervals, and a linear bound on each margin."""
        return (self.graph.classes + 4) * self.row_work[len(self.nodes) - 1]

    def in_proportion(self, query: sepbench.Query) -> sepbench.Query:
        """A small network gets less work: its whole evaluation takes seconds, and a search gains little by going on."""
        return replace(query, budget=query.budget * min(1.0, max(LEAST_SHARE, self.least_work / FULL_SIZE)))

    def check_size(self, budget: float) -> None:
        if self.least_work > budget:
            raise sepbench.NotApplicable("the network is too large for this effort")

    def _work(self, start: int) -> float:
        """Follows the part of each node that one neuron, near the middle of its image, depends on."""
        pixels, work = self.pixels[start], 0.0
        middle = torch.tensor([min(pixels - 1, (pixels + math.isqrt(pixels)) // 2)], device=self.device)
        supports: dict[int, Support] = {start: middle}
        for at in range(start, -1, -1):
            if at not in supports:
                continue
            node, support = self.nodes[at], supports.pop(at)
            size = node.size if support is None else len(support)
            work += ENTRY * size
            maps: list[Linear | None] = [each for _, each in node.terms] if isinstance(node, Affine) else [None]
            for source, each in zip(node.sources, maps, strict=False):
                work += 0 if each is None else size * each.fan_in * (1 if isinstance(each, Gather) else PRODUCT)
                reached = support if each is None else each.reach(support)
                other = supports.get(source, reached)
                supports[source] = None if reached is None or other is None else torch.cat([reached, other]).unique()
        return work
