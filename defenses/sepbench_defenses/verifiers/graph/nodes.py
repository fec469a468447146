"""A network as a graph of operators on flat vectors. Every tensor is float64, on the model's device.

The model computes in float32, so a node's value may differ from its formula by its `rounding`. A proof must hold
whatever those differences are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from sepbench_defenses.verifiers.graph.maps import Linear

UNIT = 2.0**-24
"""The relative error of one rounding to float32."""
UNDERFLOW = 1e-30
CURVE_ERROR = 16 * UNIT
"""The absolute error allowed to a library's sigmoid or tanh."""


@dataclass(frozen=True, eq=False)
class Input:
    size: int

    @property
    def sources(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Affine:
    """`bias` + Σ M·(the value of node i), over the `terms` (i, M). Without terms it is a constant.

    In float32 it is off by at most `relative`·Σ |M|·|value| + `absolute`. Both are 0 where values are only moved.
    """

    terms: tuple[tuple[int, Linear], ...]
    bias: Tensor
    relative: float
    absolute: Tensor

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def sources(self) -> tuple[int, ...]:
        return tuple(source for source, _ in self.terms)

    def __call__(self, *values: Tensor) -> Tensor:
        return sum((each(value) for (_, each), value in zip(self.terms, values, strict=True)), self.bias[None])

    def rounding(self, *sizes: Tensor) -> Tensor:
        """(n, size): how far float32 may put each output from its formula, where each |source| ≤ its `sizes`."""
        parts = (self.relative * each.magnitude(size) for (_, each), size in zip(self.terms, sizes, strict=True))
        return sum(parts, self.absolute[None])


@dataclass(frozen=True, eq=False)
class Activation:
    """A function of each entry. A `relu` is `slope`·z below 0: leaky where its `slope` (size,) is given."""

    source: int
    size: int
    kind: Literal["relu", "sigmoid", "tanh"]
    slope: Tensor | None = None

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def __call__(self, z: Tensor) -> Tensor:
        if self.kind == "relu":
            return z.relu() if self.slope is None else z.where(z > 0, z * self.slope)
        return z.sigmoid() if self.kind == "sigmoid" else z.tanh()

    def rounding(self, size: Tensor) -> Tensor:
        if self.kind != "relu":
            return torch.full_like(size, CURVE_ERROR)
        return torch.zeros_like(size) if self.slope is None else 4 * UNIT * self.slope.abs() * size + UNDERFLOW


@dataclass(frozen=True, eq=False)
class MaxMin:
    """For k `pairs` (k, 2) of entries, the k larger and then the k smaller. An entry may be in several pairs."""

    source: int
    pairs: Tensor

    @property
    def size(self) -> int:
        return self.pairs.numel()

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def __call__(self, z: Tensor) -> Tensor:
        paired = z[:, self.pairs]
        return torch.cat([paired.amax(2), paired.amin(2)], 1)

    def rounding(self, size: Tensor) -> Tensor:
        return size.new_zeros(len(size), self.size)


@dataclass(frozen=True, eq=False)
class MaxPool:
    """Output j is the largest of the entries `windows[j]`. Windows may overlap, and may name an entry twice."""

    source: int
    windows: Tensor

    @property
    def size(self) -> int:
        return len(self.windows)

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def __call__(self, z: Tensor) -> Tensor:
        return z[:, self.windows].amax(2)

    def rounding(self, size: Tensor) -> Tensor:
        return size.new_zeros(len(size), self.size)


Operator: TypeAlias = Affine | Activation | MaxMin | MaxPool
Node: TypeAlias = Input | Operator


@dataclass(frozen=True, eq=False)
class Graph:
    """Node 0 is the input, each node reads earlier ones, and the last holds the scores, whose argmax is the label."""

    nodes: tuple[Node, ...]

    @classmethod
    def ending_at(cls, last: int, nodes: Sequence[Node]) -> "Graph":
        """The graph of node `last` and of those that it depends on."""
        needed = {0, last}
        for at in range(last, 0, -1):
            needed.update(nodes[at].sources if at in needed else ())
        place = {old: new for new, old in enumerate(sorted(needed))}
        return cls(tuple(_renumbered(nodes[at], place) for at in place))

    @property
    def dimension(self) -> int:
        return self.nodes[0].size

    @property
    def classes(self) -> int:
        return self.nodes[-1].size

    @cached_property
    def is_linear(self) -> bool:
        return all(isinstance(node, Input | Affine) for node in self.nodes)

    def values(self, x: Tensor) -> list[Tensor]:
        """Every node's value (n, size) at the inputs `x` (n, d), by its formula."""
        values = [x.double()]
        for node in self.nodes[1:]:
            assert not isinstance(node, Input)
            values.append(node(*(values[source] for source in node.sources)).expand(len(x), -1))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        return self.values(x)[-1]


def _renumbered(node: Node, place: dict[int, int]) -> Node:
    if isinstance(node, Affine):
        return replace(node, terms=tuple((place[source], each) for source, each in node.terms))
    return node if isinstance(node, Input) else replace(node, source=place[node.source])


def summed(terms: tuple[tuple[int, Linear], ...], bias: Tensor, parts: Tensor | None = None, count: int = 0) -> Affine:
    """The node for a float32 sum of products, taken in any order.

    Its error is Higham's γ, with four more roundings for the bias and for the constants. Where the bias is itself
    computed from several numbers, `parts` is the sum of their magnitudes, and `count` is how many there are.
    """
    steps = (sum(each.fan_in for _, each in terms) + count + 4) * UNIT
    gamma = steps / (1 - steps)
    return Affine(terms, bias, gamma, gamma * (bias.abs() if parts is None else parts) + UNDERFLOW)


def exact(terms: tuple[tuple[int, Linear], ...], bias: Tensor) -> Affine:
    """The node for a step that rounds nothing."""
    return Affine(terms, bias, 0.0, torch.zeros_like(bias))
