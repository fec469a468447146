"""Reads a torch module as a graph, and checks the graph against the module before anything is proved with it."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.verifiers.graph.nodes import Graph
from sepbench_defenses.verifiers.graph.tracing import trace

EXAMPLES = 4
TOLERANCE = 1e-3
"""Of the size of the scores. The check is for a misread model; rounding has an allowance of its own."""


def capture(module: nn.Module, x: Tensor) -> Graph:
    """The graph of `module`, checked on inputs like `x` (n, d). Raises `NotApplicable` with the reason."""
    graph, finish = trace(module, x.shape[1], x.device)
    numbers = list(_tensors(graph))
    if not all(tensor.isfinite().all() for tensor in numbers):
        raise sepbench.NotApplicable("the network has a weight that is not finite")
    # What does not depend on the input is taken for a constant, so noise shows as constants that change.
    again = list(_tensors(trace(module, x.shape[1], x.device)[0]))
    if len(again) != len(numbers) or not all(map(torch.equal, numbers, again)):
        raise sepbench.NotApplicable("the model changes from one call to the next")
    points = x[:EXAMPLES].float()
    shuffled = points[:, torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0))]
    points = torch.cat([points, (points + shuffled) / 2])
    with torch.no_grad():
        values, answers = graph.values(points), module(points.clone()).double()
    scores = finish(values[-1]).double()
    allowed = TOLERANCE * (1 + values[-1].abs().max()) + 1e-6 * max(value.abs().max() for value in values)
    if scores.shape != answers.shape or not torch.allclose(scores, answers, rtol=0, atol=float(allowed)):
        raise sepbench.NotApplicable("the model's outputs differ from those of its graph")
    return graph


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _tensors(each)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
