"""Builds a graph from steps on tensors of ids.

Every entry of every node has a number of its own, its id. A tensor that depends on the input is held as the ids of
its entries, in float64, so an operator that only moves entries about is followed by running it on the ids.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from sepbench_verifiers.graph import naming
from sepbench_verifiers.graph.graph import Input, Node, Unsupported
from sepbench_verifiers.operators.affine import moved, summed
from sepbench_verifiers.operators.base import UNIT, Operator
from sepbench_verifiers.operators.maps import Gather, Linear, Scale
from sepbench_verifiers.operators.maxima import MaxMin

MAX_VALUES = 2**21
"""In all the nodes, for one input."""
MAX_WEIGHTS = 2**25
MASKED = -(2.0**126)
"""Adding a constant at or below this, such as −∞, to a value within `LARGEST` gives the constant itself."""

Term: TypeAlias = tuple[int, Linear]
"""A node, and a map to apply to it."""


class Builder:
    """The nodes so far. `unit` is the relative rounding of the step that is being followed."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.device, self.unit = device, UNIT
        self.nodes: list[Node] = []
        self.refusal: Unsupported | None = None
        self.asked_for_nan: set[int] = set()
        self._starts = [0]
        self._weights = 0
        self._names: Counter[str] = Counter()
        self._constants: dict[int, Tensor] = {}
        self._gathered: dict[bytes, int] = {}
        self._sorted: dict[bytes, Tensor] = {}
        self.input = self.add(Input(math.prod(shape), device)).view(1, *shape)

    def refuse(self, reason: str) -> Unsupported:
        """The error to raise. It is kept, in case the model catches it."""
        self.refusal = self.refusal or Unsupported(reason)
        return self.refusal

    def reserve(self, values: int, weights: int = 0) -> None:
        """Refuse a network that is too large, before its next node is made."""
        self._weights += weights
        if self._starts[-1] + values > MAX_VALUES or self._weights > MAX_WEIGHTS:
            raise self.refuse(f"the network is too large: over {MAX_VALUES:,} activations or {MAX_WEIGHTS:,} weights")

    def add(self, operator: Operator, *sources: int) -> Tensor:
        """The flat ids of a new node."""
        self.reserve(operator.outputs)
        name = None if operator.affine or not sources else naming.current.get()
        if name is not None:
            self._names[name] += 1
            name = name if self._names[name] == 1 else f"{name}:{self._names[name] - 1}"
        self.nodes.append(Node(operator, sources, name))
        self._starts.append(self._starts[-1] + operator.outputs)
        return torch.arange(*self._starts[-2:], dtype=torch.float64, device=self.device)

    def apply(self, operator: Operator, *ids: Tensor) -> Tensor:
        """The flat ids of `operator`, applied to the entries of some tensors in row-major order."""
        return self.add(operator, *map(self.node, ids))

    def sum(self, terms: Sequence[Term], parts: Tensor, count: int = 0) -> Tensor:
        """The flat ids of the terms plus the constants `parts` (k, size), with `count` roundings besides."""
        maps = tuple(each for _, each in terms)
        operator = summed(maps, parts.sum(0), self.unit, parts.abs().sum(0), count)
        return self.add(operator, *(source for source, _ in terms))

    def constant(self, values: Tensor) -> Tensor:
        self._constants[len(self.nodes)] = self.flat(values)
        return self.add(moved(bias=self._constants[len(self.nodes)])).view(values.shape)

    def constants(self, ids: Tensor) -> Tensor:
        """The value of each of `ids` that is a constant, and NaN for the others."""
        values = torch.full_like(ids, math.nan)
        owners = self.owners(ids) if self._constants else ids.new_zeros(0)
        for node in self._constants.keys() & set(owners.unique().tolist()):
            values[owners == node] = self._constants[node][ids[owners == node].long() - self._starts[node]]
        return values

    def flat(self, values: Tensor) -> Tensor:
        """A copy, which the model cannot change later."""
        return values.detach().to(self.device, torch.float64, copy=True).flatten()

    def owners(self, ids: Tensor) -> Tensor:
        """The node of each id."""
        if ids.isnan().any():
            raise self.refuse("unsupported operator: argmax")
        return torch.bucketize(ids.long().contiguous(), torch.tensor(self._starts, device=self.device), right=True) - 1

    def whole(self, ids: Tensor) -> int | None:
        """The node whose entries, in order, are `ids`."""
        node = int(self.owners(ids.flatten()[:1]))
        start, end = self._starts[node : node + 2]
        same = ids.numel() == end - start and (ids.flatten() == torch.arange(start, end, device=self.device)).all()
        return node if same else None

    def node(self, ids: Tensor) -> int:
        """A node whose entries, in order, equal those of `ids`."""
        if (node := self.whole(ids)) is not None:
            return node
        if (key := _key(ids)) not in self._gathered:
            terms, parts = self._terms(ids.reshape(-1, 1), ids.new_ones(ids.numel(), 1))
            self.add(moved(*(each for _, each in terms), bias=parts[0]), *(source for source, _ in terms))
            self._gathered[key] = len(self.nodes) - 1
        return self._gathered[key]

    def combination(self, ids: Tensor, weight: Tensor, count: int = 0) -> Tensor:
        """The ids of Σₖ `weight[..., k]` times the entry `ids[..., k]`."""
        ids, weight = torch.broadcast_tensors(ids, weight.to(ids))
        terms, parts = self._terms(ids.reshape(-1, ids.shape[-1]), weight.reshape(-1, ids.shape[-1]))
        return self.sum(terms, parts, count + ids.shape[-1] * bool(parts.any())).view(ids.shape[:-1])

    def scaled(self, ids: Tensor, factor: Tensor | float) -> Term:
        """`ids` times `factor`, which broadcasts to their shape."""
        weight = self.flat(torch.as_tensor(factor, dtype=torch.float64).expand(ids.shape))
        if (node := self.whole(ids)) is not None:
            return node, Scale(weight)
        source, positions = self.gathered(ids)
        return source, Gather(weight[:, None], positions.reshape(-1, 1), self.nodes[source].size)

    def gathered(self, ids: Tensor) -> tuple[int, Tensor]:
        """A node that holds all of `ids`, and their positions in it."""
        first, last = self.owners(torch.stack(ids.aminmax())).tolist()
        if first == last:
            return first, ids.long() - self._starts[first]
        distinct, positions = ids.unique(return_inverse=True)
        return self.node(distinct), positions

    def ordered(self, first: Tensor, second: Tensor) -> Tensor:
        """The ids (2, ...) of the larger and the smaller of two tensors. Their maximum and minimum share a node."""
        pairs = torch.stack([first.minimum(second), first.maximum(second)], -1)
        if (key := _key(pairs)) not in self._sorted:
            source, positions = self.gathered(pairs.view(-1, 2))
            self._sorted[key] = self.add(MaxMin(self.nodes[source].size, positions), source)
        return self._sorted[key].view(2, *pairs.shape[:-1]).clone()

    def _terms(self, ids: Tensor, weight: Tensor) -> tuple[list[Term], Tensor]:
        """For a combination (size, k): a term for each node that it reads, and its constant parts (k, size)."""
        self.reserve(len(ids), ids.numel())
        owners, parts = self.owners(ids), torch.zeros_like(ids)
        terms: list[Term] = []
        for source in owners.unique().tolist():
            own, size = owners == source, self.nodes[source].size
            index = (ids.long() - self._starts[source]).clamp(0, size - 1)
            if source in self._constants:
                parts += (weight * self._constants[source][index]).where(own, 0)
            else:
                terms.append((source, Gather(weight * own, index, size)))
        return terms, parts.T


def _key(ids: Tensor) -> bytes:
    return ids.cpu().numpy().tobytes()
