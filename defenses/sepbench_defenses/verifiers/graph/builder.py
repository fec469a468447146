"""Builds a graph from steps on tensors of ids.

Every entry of every node has a number of its own, its id. A tensor that depends on the input is held as the ids of
its entries, in float64, so an operator that only moves entries about is followed by running it on the ids.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.graph.maps import Gather, Linear, Scale
from sepbench_defenses.verifiers.graph.nodes import Affine, Graph, Input, MaxMin, Node, exact, summed

MAX_VALUES = 2**21
"""In all the nodes, for one input."""
MAX_WEIGHTS = 2**25
SOFTMAX_ERROR = 1e-5
"""Scores that differ by less than twice this may have the same softmax in float32."""


class Builder:
    """The nodes so far. `finish` holds, for each node that stands for a softmax, the function that was dropped."""

    def __init__(self, dimension: int, device: torch.device) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.starts = [0]
        self.finish: dict[int, Callable[[Tensor], Tensor]] = {}
        self.refusal: sepbench.NotApplicable | None = None
        self._weights = 0
        self._gathered: dict[bytes, int] = {}
        self._sorted: dict[bytes, Tensor] = {}
        self.input = self.add(Input(dimension), (1, dimension))

    def refuse(self, reason: str) -> sepbench.NotApplicable:
        """The error to raise. It is kept, in case the model catches it."""
        self.refusal = self.refusal or sepbench.NotApplicable(reason)
        return self.refusal

    def reserve(self, values: int, weights: int = 0) -> None:
        """Refuse a network that is too large, before its next node is made."""
        self._weights += weights
        if self.starts[-1] + values > MAX_VALUES or self._weights > MAX_WEIGHTS:
            raise self.refuse(f"the network is too large: over {MAX_VALUES:,} activations or {MAX_WEIGHTS:,} weights")

    def add(self, node: Node, shape: Sequence[int]) -> Tensor:
        """The ids of a new node."""
        self.reserve(node.size)
        self.nodes.append(node)
        self.starts.append(self.starts[-1] + node.size)
        return torch.arange(*self.starts[-2:], dtype=torch.float64, device=self.device).view(tuple(shape))

    def constant(self, values: Tensor) -> Tensor:
        return self.add(exact((), self.flat(values)), values.shape)

    def flat(self, values: Tensor) -> Tensor:
        """A copy, which the model cannot change later."""
        return values.detach().to(self.device, torch.float64, copy=True).flatten()

    def owners(self, ids: Tensor) -> Tensor:
        """The node of each id."""
        if ids.isnan().any():
            raise self.refuse("unsupported operator: argmax")
        return torch.bucketize(ids.long().contiguous(), torch.tensor(self.starts, device=self.device), right=True) - 1

    def whole(self, ids: Tensor) -> int | None:
        """The node whose entries, in order, are `ids`."""
        node = int(self.owners(ids.flatten()[:1]))
        start, end = self.starts[node : node + 2]
        same = ids.numel() == end - start and (ids.flatten() == torch.arange(start, end, device=self.device)).all()
        return node if same else None

    def node(self, ids: Tensor) -> int:
        """A node whose entries, in order, equal those of `ids`."""
        if (node := self.whole(ids)) is not None and node not in self.finish:
            return node
        if (key := _key(ids)) not in self._gathered:
            self.add(self.combination(ids.reshape(-1, 1), torch.ones_like(ids).reshape(-1, 1), rounds=False), (-1,))
            self._gathered[key] = len(self.nodes) - 1
        return self._gathered[key]

    def combination(self, ids: Tensor, weight: Tensor, *, rounds: bool = True) -> Affine:
        """The node whose entry j is Σₖ `weight[j, k]` times the entry `ids[j, k]`."""
        self.reserve(len(ids), ids.numel())
        owners, terms, bias = self.owners(ids), [], torch.zeros_like(ids)
        for source in owners.unique().tolist():
            if source in self.finish:
                raise self.refuse("unsupported operator: softmax before the last layer")
            own, node = owners == source, self.nodes[source]
            index = (ids.long() - self.starts[source]).clamp(0, node.size - 1)
            if _is_constant(node):
                assert isinstance(node, Affine)
                bias += (weight * node.bias[index]).where(own, 0)
            else:
                terms.append((source, Gather(weight * own, index, node.size)))
        if not rounds:
            return exact(tuple(terms), bias.sum(1))
        return summed(tuple(terms), bias.sum(1), bias.abs().sum(1), count=ids.shape[1])

    def scaled(self, ids: Tensor, factor: Tensor | float) -> tuple[int, Linear]:
        """The term for `ids` times `factor`, which broadcasts to their shape."""
        return self.node(ids), Scale(self.flat(torch.as_tensor(factor, dtype=torch.float64).expand(ids.shape)))

    def gathered(self, ids: Tensor) -> tuple[int, Tensor]:
        """A node that holds all of `ids`, and their positions in it."""
        distinct, positions = ids.unique(return_inverse=True)
        first, last = self.owners(distinct[[0, -1]]).tolist()
        if first == last and first not in self.finish:
            return first, ids.long() - self.starts[first]
        return self.node(distinct), positions

    def ordered(self, first: Tensor, second: Tensor) -> Tensor:
        """The ids (2, ...) of the larger and the smaller of two tensors. Their maximum and minimum share a node."""
        pairs = torch.stack([first.minimum(second), first.maximum(second)], -1)
        if (key := _key(pairs)) not in self._sorted:
            self._sorted[key] = self.add(MaxMin(*self.gathered(pairs.view(-1, 2))), (-1,))
        return self._sorted[key].view(2, *pairs.shape[:-1]).clone()

    def is_padding(self, ids: Tensor) -> Tensor:
        """Which of `ids` are the constant −∞."""
        lowest = [
            at
            for at, node in enumerate(self.nodes)
            if isinstance(node, Affine) and _is_constant(node) and (node.bias == -math.inf).all()
        ]
        return torch.isin(self.owners(ids), torch.tensor(lowest, dtype=torch.int64, device=self.device))

    def softmax(self, ids: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """Ids that can only be the output. They stand for the scores before `finish`, which keeps their order."""
        zero = torch.zeros_like(ids).flatten()
        result = self.add(Affine((self.scaled(ids, 1.0),), zero, 0.0, zero + SOFTMAX_ERROR), ids.shape)
        self.finish[len(self.nodes) - 1] = finish
        return result

    def graph(self, output: Tensor) -> tuple[Graph, Callable[[Tensor], Tensor]]:
        """The nodes that `output` depends on, and the function from the last of them to the model's output."""
        last = self.whole(output)
        last = last if last is not None and last in self.finish else self.node(output)
        return Graph.ending_at(last, self.nodes), self.finish.get(last, lambda scores: scores)


def _is_constant(node: Node) -> bool:
    return isinstance(node, Affine) and not node.terms and not node.absolute.any()


def _key(ids: Tensor) -> bytes:
    return ids.cpu().numpy().tobytes()
