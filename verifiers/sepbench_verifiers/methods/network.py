"""A graph made ready for bounds, with an estimate of what each bound costs."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from sepbench_verifiers.graph.graph import Graph, Node
from sepbench_verifiers.methods.work import block
from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.maps import Dense, Gather, Linear, Patches, Support

PRODUCT = 0.07
"""The work of one multiplication and addition inside a float64 matrix product."""
ENTRY = 2.5
"""The work of taking one coefficient through one node."""
JOINT = 20
"""How much more that is for an operator that mixes its entries."""


@dataclass(frozen=True, eq=False)
class Network:
    """`graph` is lowered: each node is the input, is affine, or can be relaxed."""

    graph: Graph

    @classmethod
    def of(cls, graph: Graph) -> "Network":
        return cls(graph.lowered)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.graph.nodes

    @property
    def last(self) -> int:
        return len(self.nodes) - 1

    @cached_property
    def nonlinear(self) -> dict[int, Node]:
        return {at: node for at, node in enumerate(self.nodes) if at and not node.operator.affine}

    @cached_property
    def spans(self) -> dict[int, slice]:
        """*Neurons* are the outputs of the nonlinear nodes, numbered in order. These are each node's."""
        ends = list(accumulate((node.size for node in self.nonlinear.values()), initial=0))
        return {at: slice(ends[i], ends[i + 1]) for i, at in enumerate(self.nonlinear)}

    @cached_property
    def neurons(self) -> int:
        return sum(node.size for node in self.nonlinear.values())

    @cached_property
    def read(self) -> list[int]:
        """The nodes that a nonlinear node reads."""
        return sorted({source for node in self.nonlinear.values() for source in node.sources})

    @property
    def layers(self) -> tuple[tuple[str | None, int], ...]:
        return tuple((node.name, node.size) for node in self.nonlinear.values())

    @cached_property
    def is_piecewise_linear(self) -> bool:
        return all(node.operator.hinge for node in self.nonlinear.values())

    @cached_property
    def has_neurons(self) -> bool:
        """Whether each nonlinear node is a function of one variable, as a proof needs."""
        return all(node.operator.entrywise and len(node.sources) == 1 for node in self.nonlinear.values())

    @cached_property
    def widest(self) -> int:
        return max(node.size for node in self.nodes)

    def affine(self, at: int, dtype: torch.dtype) -> Affine | None:
        return self.nodes[at].operator.affine if dtype == torch.float64 else self._single.get(at)

    @cached_property
    def _single(self) -> dict[int, Affine]:
        formulas = {at: node.operator.affine for at, node in enumerate(self.nodes)}
        return {at: each.to(torch.float32) for at, each in formulas.items() if each}

    @cached_property
    def pixels(self) -> list[int]:
        """For each node, the size of one channel if it is an image, or else 1."""
        pixels = [1]
        for node in self.nodes[1:]:
            maps = node.operator.affine.maps if node.operator.affine else ()
            own = [math.prod(each.output_shape[1:]) for each in maps if each.output_shape]
            # Pooling changes the size, and keeps the channels.
            channels = [self.nodes[source].size // pixels[source] for source in node.sources if pixels[source] > 1]
            kept = [node.size // count for count in channels if node.size % count == 0]
            pixels.append(max(own or ([] if any(isinstance(each, Dense) for each in maps) else kept), default=1))
        return pixels

    def patches(self, start: int, pixel: Tensor) -> dict[int, Patches]:
        """What each `pixel` (g,) of a node depends on, by node, back to the input.

        It is empty unless that is one chain of maps and entrywise operators, in which no patch outgrows its image.
        """
        chain = [start]
        while len(sources := self.nodes[chain[-1]].sources) == 1:
            chain += sources
        maps = {at: affine.maps[0] for at in chain[:-1] if (affine := self.nodes[at].operator.affine)}
        shape = next((each.output_shape for each in maps.values() if each.output_shape), None)
        if chain[-1] or not shape or not all(at in maps or self.nodes[at].operator.entrywise for at in chain[:-1]):
            return {}
        path = [Patches(shape, (1, 1), torch.stack([pixel // shape[2], pixel % shape[2]]))]
        for at in chain[:-1]:
            behind = maps[at].behind(path[-1]) if at in maps else path[-1]
            if behind is None or behind.size > math.prod(behind.shape):
                return {}
            path.append(behind)
        return dict(zip(chain, path, strict=True))

    @cached_property
    def patch_sizes(self) -> dict[int, int]:
        """The most entries in one of a node's `patches`, if it has any and all of a pixel's channels fit in memory."""
        pixel, room = torch.zeros(1, dtype=torch.int64, device=self.graph.device), 4 * block(self.graph.device)
        sizes = {at: [each.size for each in self.patches(at, pixel).values()] for at in self.read}
        return {at: max(each) for at, each in sizes.items() if each and each[0] * max(each) <= room}

    @cached_property
    def row_work(self) -> dict[int, float]:
        """The work of one linear bound on an entry, for the last node and for each that a nonlinear node reads."""
        return {at: self._work(at, at == self.last) for at in {self.last, *self.read}}

    @cached_property
    def full_work(self) -> dict[int, float]:
        """The same, for a function of all the entries."""
        return {at: self._work(at, True) for at in self.row_work}

    @cached_property
    def least_work(self) -> float:
        """For one region: intervals, and a linear bound for each output."""
        return (self.graph.outputs + 4) * self.row_work[self.last]

    def _work(self, start: int, whole: bool) -> float:
        """Follows the part of each node that one entry, near the middle of its image, depends on."""
        pixels, work = self.pixels[start], 0.0
        middle = torch.tensor([min(pixels - 1, (pixels + math.isqrt(pixels)) // 2)], device=self.graph.device)
        supports: dict[int, Support] = {start: None if whole else middle}
        for at in range(start, -1, -1):
            if at not in supports:
                continue
            node, support = self.nodes[at], supports.pop(at)
            affine, joint = node.operator.affine, at in self.nonlinear and not node.operator.entrywise
            size = node.size if support is None or joint else len(support)
            work += ENTRY * size * (JOINT if joint else 1)
            maps: list[Linear | None] = [*affine.maps] if affine else [None] * len(node.sources)
            for source, each in zip(node.sources, maps, strict=True):
                work += 0 if each is None else size * each.fan_in * (1 if isinstance(each, Gather) else PRODUCT)
                reached = None if joint else support if each is None else each.reach(support)
                other = supports.get(source, reached)
                supports[source] = None if reached is None or other is None else torch.cat([reached, other]).unique()
        return work
