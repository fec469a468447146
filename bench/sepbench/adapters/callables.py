"""Fits a module or a function to flat features, by trying it: which layout it takes, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.adapters.inputs import Layers, layouts
from sepbench.adapters.labels import labelling
from sepbench.adapters.layers import Call, Cast, follow
from sepbench.adapters.outputs import Output, described, outputs
from sepbench.adapters.probe import ROWS, Probe, refusing, sample, summary
from sepbench.adapters.scores import scoring
from sepbench.contracts.cost import Cost
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier

BATCH = 3


@dataclass(frozen=True)
class Fitting:
    """Layers that take flat features to the model's answer, and the parts of that answer which may be its verdict."""

    layers: Layers
    outputs: list[Output]
    singly: bool
    """Whether the model takes only one input at a time."""


def adapt_callable(
    model: Callable[[Any], Any], probe: Probe, front: Layers, *, flat: bool, numbered: bool, classes: Sequence[str]
) -> nn.Module | Classifier:
    """`model` after the layers `front`. See `adapt` for the other arguments."""
    fitting = fit(model, probe, front, flat=flat)
    chain = nn.Sequential(*fitting.layers)
    cost = Cost.counted(chain, probe.batch(1 if fitting.singly else 2))

    def source(output: Output) -> nn.Module | Classifier:
        if not output.width or (not isinstance(model, nn.Module) and _whole(chain, output, probe, fitting, cost)):
            return labelling(chain, output, probe, cost, singly=fitting.singly, numbered=numbered, classes=classes)
        names = list(classes) or _names(model, output.width)
        return scoring(chain, output, probe, cost, singly=fitting.singly, classes=names)

    with refusing(f"{probe.who} fails on the data."):
        sources = [source(fitting.outputs[0])]
    if "logits" not in fitting.outputs[0].route:
        for output in fitting.outputs[1:]:
            try:
                sources.append(source(output))
            except Exception:  # A model may return anything beside its scores.
                continue
    return probe.preferred(sources, lambda each, x: Model(each, len(probe.class_names))(x), cost.operations)


def fit(model: Callable[[Any], Any], probe: Probe, front: Layers, *, flat: bool) -> Fitting:
    """The first way of calling `model` that gives one answer for each input, or else why the likeliest way fails."""
    complaints = []
    for rows in (BATCH, 1):
        for core in _cores(model):
            for layout in layouts(probe, flat=flat):
                before, x = nn.Sequential(*front, *layout, *core[:-1]), probe.batch(rows)
                given = before(x)
                try:
                    answer = core[-1](given)
                except Exception as error:
                    kind = str(given.dtype).removeprefix("torch.")
                    complaints.append(f"fails on a {kind} batch of shape {tuple(given.shape)}. {summary(error)}")
                    continue
                if found := outputs(_batched(answer) if rows == 1 else answer, rows, len(probe.class_names)):
                    spoils = x._version > 0 or not torch.equal(x, probe.batch(rows))
                    found = found if rows > 1 else [replace(output, plain=False) for output in found]
                    return Fitting([*[Cast(torch.float32)] * spoils, *before, core[-1]], found, rows == 1)
                complaints.append(f"returned {described(answer)} for {rows} inputs, not scores or one label for each.")
    raise probe.refusal(complaints[0])


def _cores(model: Callable[[Any], Any]) -> Iterator[Layers]:
    """The model, given the kind of numbers that its weights are, and then the others that it may want."""
    if not isinstance(model, nn.Module):
        yield [Call(model)]
        yield [Call(model, numpy=True)]
        yield [Cast(torch.float64), Call(model)]
        return
    weights = (*model.parameters(), *model.buffers())
    own = next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)
    for dtype in dict.fromkeys([own, torch.float32, torch.float64]):
        yield [model] if dtype == torch.float32 else [Cast(dtype), model]


def _batched(answer: Any) -> Any:
    """The answer to a batch of one, with the batch's axis even if the model dropped it."""
    if isinstance(answer, int | float | str | np.generic):
        return np.array([answer])
    return answer[None] if isinstance(answer, Tensor | np.ndarray) and answer.shape[:1] != (1,) else answer


def _whole(chain: nn.Module, output: Output, probe: Probe, fitting: Fitting, cost: Cost) -> bool:
    """Whether a function's one number for each input is always whole, and so a label."""
    if output.width != 1:
        return False
    parts = sample(probe.rows, ROWS, cost.operations).x.clone().split(1 if fitting.singly else ROWS)
    return all(not (torch.as_tensor(follow(chain(part), output.route)) % 1).any() for part in parts)


def _names(model: Any, width: int) -> list[str] | None:
    """The names that a model gives its own columns, if it does."""
    by_number = getattr(getattr(model, "config", None), "id2label", None)
    if isinstance(by_number, dict) and len(by_number) == width:
        names = [str(by_number[place]) for place in sorted(by_number, key=int)]
        return None if names[0] == "LABEL_0" else names
    for attribute in ("class_names", "classes_", "classes"):
        own = getattr(model, attribute, None)
        if isinstance(own, list | tuple | np.ndarray) and len(own) == max(2, width):
            return [str(name) for name in own]
    return None
