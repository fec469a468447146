"""Reads a torch module as a graph, and checks the graph against the module before anything is proved with it."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.verifiers.graph.nodes import Graph
from sepbench_defenses.verifiers.graph.tracing import trace

EXAMPLES = 4
FAR = (1, 30)
"""Times the size of the data."""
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
    probes = _probes(x[:EXAMPLES].float())
    with torch.no_grad():
        values, answers = graph.values(probes.flatten(0, 1)), module(probes.flatten(0, 1).clone()).double()
    scores = finish(values[-1]).double()

    def largest(*parts: Tensor) -> Tensor:
        """For each probe, among all those of its group."""
        sizes = [part.nan_to_num(0, 0, 0).abs().reshape(len(probes), -1).amax(1) for part in parts]
        return torch.stack(sizes).amax(0).repeat_interleave(probes.shape[1])[:, None]

    size = largest(values[-1], scores)
    allowed = TOLERANCE * size + (1e-6 * largest(*values)).minimum(size / 10)
    if scores.shape == answers.shape:
        agree = ((scores - answers).abs() <= allowed) | (scores == answers)
        # Far from the data, float32 may overflow.
        agree[probes.shape[1] :] |= ~(answers.isfinite() & scores.isfinite())[probes.shape[1] :]
        if agree.all():
            return graph
    raise sepbench.NotApplicable("the model's outputs differ from those of its graph")


def _probes(x: Tensor) -> Tensor:
    """(groups, n, d): inputs like `x`, then ever farther ones, which reach the clamps that the data never does."""
    generator = torch.Generator().manual_seed(0)
    near = torch.cat([x, (x + x[:, torch.randperm(x.shape[1], generator=generator)]) / 2])
    noise = torch.randn(len(FAR), *near.shape, generator=generator).to(x) * (float(x.abs().max()) or 1.0)
    return torch.stack([near, *(near + scale * each for scale, each in zip(FAR, noise, strict=True))])


def _tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for each in part:
            yield from _tensors(each)
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
