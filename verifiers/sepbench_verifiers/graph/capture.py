"""Reads a torch module as a graph, and checks the graph against the module before anything is proved with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from sepbench_verifiers.graph.graph import Graph, Node, Unsupported
from sepbench_verifiers.graph.tracing import Listener, trace
from sepbench_verifiers.operators import functions
from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.base import Operator, Range
from sepbench_verifiers.operators.curves import Curve
from sepbench_verifiers.operators.maps import Scale
from sepbench_verifiers.operators.softmax import LogSoftmax, Softmax

EXAMPLES = 4
FAR = (1, 30)
"""Times the size of the data."""
TOLERANCE = 1e-3
"""Of the size of the outputs. The check is for a misread model; rounding has an allowance of its own."""
SHAKES = 12
"""Passes with random rounding, which show how much of a greater difference is rounding."""
SOFTMAX_ERROR = 1e-5
"""Scores that differ by less than twice this may have the same softmax in float32."""
VALUES = 2**22
"""Held at once, in all the nodes."""


@dataclass(frozen=True, eq=False)
class Reading:
    """A `module` with inputs of a `shape` and a `dtype`, the graph of its `outputs`, and the `graph` to prove with.

    The two graphs differ only where a last softmax was dropped.
    """

    module: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    outputs: Graph
    graph: Graph

    def check(self, x: Tensor, batches: Sequence[int] = (1,), *, far: bool = False) -> None:
        """Raises `Unsupported` unless the module, its graph and the lowered graph agree at every row of `x`.

        The module gets all the rows in batches of the greatest size in `batches`, and one batch of each other size.
        If the points are `far` from the data, float32 may overflow there.
        """
        x, (*smaller, greatest) = x.reshape(len(x), -1).to(self.dtype), sorted(set(batches))
        answers = [self._answers(x, greatest), *(self._answers(x[:size], size) for size in smaller)]
        inner, lowered = _saturating(self.outputs), self.graph.lowered
        step = max(1, VALUES // sum(node.size for node in lowered.nodes))
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            values = self.outputs.values(x[rows])
            claims = [(-1, final[rows]) for final, _ in answers]
            if inner is not None:
                befores = (each for _, each in answers if each is not None and each.shape[1] == values[inner].shape[1])
                claims += [(inner, before[rows]) for before in befores]
            if not all(_agrees(self.outputs, values, at, theirs, far) for at, theirs in claims):
                raise Unsupported("the model's outputs differ from those of its graph")
            meant = values[-1] if self.graph is self.outputs else self.graph(x[rows])
            if not _agrees(lowered, lowered.values(x[rows]), -1, meant, far):
                raise Unsupported("the model's graph changes when it is rewritten for bounds")

    def _answers(self, x: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
        """The module's outputs, and the input of its last saturating step. A short batch is filled with repeats."""
        finals, befores = list[Tensor](), list[Tensor]()
        for part in x.split(size):
            batch = part[torch.arange(size, device=x.device) % len(part)].view(size, *self.shape)
            with torch.no_grad(), _Watch() as watch:  # type: ignore[no-untyped-call]
                output = self.module(batch)
            for found, each in ((finals, output), (befores, watch.last)):
                if each is not None and each.ndim and (size == 1 or len(each) == size):
                    found.append(each.reshape(size, -1)[: len(part)].double())
        if len(finals) != len(x.split(size)):
            raise Unsupported("the model does not give one answer for each input")
        return torch.cat(finals), torch.cat(befores) if len(befores) == len(finals) else None


class _Watch(Listener):
    """Keeps the input of the last softmax, sigmoid or tanh, whose outputs may hide a difference."""

    last: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__.strip("_") in ("softmax", "log_softmax", "sigmoid", "tanh"):
            self.last = args[0].clone()
        return func(*args, **kwargs or {})


def read(
    module: Callable[[Tensor], Tensor], x: Tensor, *, scores: bool = True, batches: Sequence[int] = (1,)
) -> Reading:
    """Read `module`, which takes inputs like the rows of `x`, and check it at the first few and far from them.

    With `scores`, only the order of the outputs matters, so a last softmax is dropped. Raises `Unsupported`.
    """
    shape = tuple(x.shape[1:])
    graph = trace(module, shape, x.dtype, x.device)
    numbers = list(_tensors(graph))
    if not all(tensor.isfinite().all() for tensor in numbers):
        raise Unsupported("the network has a weight that is not finite")
    # What does not depend on the input is taken for a constant, so noise shows as constants that change.
    again = list(_tensors(trace(module, shape, x.dtype, x.device)))
    if len(again) != len(numbers) or not all(map(torch.equal, numbers, again)):
        raise Unsupported("the model changes from one call to the next")
    reading = Reading(module, shape, x.dtype, graph, _before_softmax(graph) if scores else graph)
    x = x[:EXAMPLES].flatten(1) if x.ndim > 1 else x[:EXAMPLES, None]
    reading.check(x, batches)
    reading.check(_probes(x), [min(max(batches), 6 * len(x))], far=True)
    return reading


def capture(module: Callable[[Tensor], Tensor], x: Tensor, *, scores: bool = True) -> Graph:
    """The graph that `read` gives, for a module that is called with one input at a time."""
    return read(module, x, scores=scores).graph


def _before_softmax(graph: Graph) -> Graph:
    """Without a softmax over all the outputs, or its logarithm, which keep their order but for near ties."""
    node = graph.nodes[-1]
    if isinstance(node.operator, Curve) and node.operator.function is functions.log():
        node = before if isinstance((before := graph.nodes[node.sources[0]]).operator, Softmax) else node
    if not isinstance(node.operator, Softmax | LogSoftmax) or node.operator.group.any():
        return graph
    zero = torch.zeros(node.size, dtype=torch.float64, device=graph.device)
    relative = 2 * node.operator.unit if isinstance(node.operator, LogSoftmax) else 0.0
    tied = Node(Affine((Scale(zero + 1),), zero, relative, zero + SOFTMAX_ERROR), node.sources)
    return Graph.ending_at(len(graph.nodes), [*graph.nodes, tied])


def _saturating(graph: Graph) -> int | None:
    """The node that feeds a softmax, sigmoid or tanh after which no entries are mixed."""
    node = graph.nodes[-1]
    while node.sources and not _saturates(node.operator):
        affine = node.operator.affine
        if len(set(node.sources)) > 1 or (affine and any(each.fan_in > 1 for each in affine.maps)):
            return None
        node = graph.nodes[node.sources[0]]
    return node.sources[0] if node.sources else None


def _saturates(operator: Operator) -> bool:
    if isinstance(operator, Curve):
        return operator.function in (functions.sigmoid(), functions.tanh())
    return isinstance(operator, Softmax | LogSoftmax) and not operator.group.any()


def _agrees(graph: Graph, values: list[Tensor], at: int, theirs: Tensor, far: bool) -> bool:
    """Whether the first rows of the `values` of node `at` are `theirs`, or as near as rounding explains."""
    ours = values[at][: len(theirs)]
    if ours.shape != theirs.shape:
        return False
    gap = (ours - theirs).abs().masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0).amax(1)
    excess = gap - TOLERANCE * ours.nan_to_num(0, 0, 0).abs().amax(1)
    apart = (~(excess <= 0) & (gap.isfinite() | (not far))).nonzero()[:, 0]
    generator, noise = torch.Generator().manual_seed(0), torch.zeros_like(excess[apart])
    for _ in range(SHAKES if len(apart) else 0):
        noise = noise.fmax((_shaken(graph, values[0][apart], generator)[at] - ours[apart]).abs().amax(1))
    return bool((excess[apart] <= 2 * noise).all())


def _shaken(graph: Graph, x: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The values at `x`, with each node off by its whole rounding, up or down at random."""
    values = [x]
    for node in graph.nodes[1:]:
        inputs = [values[source] for source in node.sources]
        signs = torch.randn(len(x), node.size, generator=generator).sign().to(x)
        values.append(node.operator(*inputs) + signs * node.operator.rounding(*(Range(z, z) for z in inputs)))
    return values


def _probes(x: Tensor) -> Tensor:
    """Inputs like `x`, then ever farther ones, which reach the clamps that the data never does."""
    generator = torch.Generator().manual_seed(0)
    near = torch.cat([x, (x + x[:, torch.randperm(x.shape[1], generator=generator)]) / 2])
    noise = torch.randn(len(FAR), *near.shape, generator=generator).to(x) * (float(x.abs().max()) or 1.0)
    return torch.cat([near, *(near + scale * each for scale, each in zip(FAR, noise, strict=True))])


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _tensors(each)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
