"""From one of a model's outputs to sepbench's labels, in each way that the output can be read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sepbench.adapters.classes import Classes, is_integer, match_columns, match_labels, miscoded
from sepbench.adapters.original import Original
from sepbench.adapters.outputs import Output
from sepbench.adapters.probe import Probe
from sepbench.adapters.readings import Reading, as_names
from sepbench.contracts.errors import InputError, ambiguous
from sepbench.contracts.model import VOID
from sepbench.contracts.protocols import ABSTAIN

OTHER = "another class"
THRESHOLDS = {"logit": 0.0, "probability": 0.5, "log-probability": math.log(0.5)}


@dataclass(frozen=True)
class ByScores:
    """The class of the highest score, or of the first among equals. One score is the second class above `threshold`."""

    output: Output
    classes: Classes
    threshold: float | None = None

    def __call__(self, scores: Any) -> Tensor:
        scores = as_scores(scores)
        labels = torch.tensor(self.classes.labels, device=scores.device)[self.places(scores)]
        return labels.masked_fill(scores.isnan().any(1), VOID)

    def places(self, scores: Any) -> Tensor:
        """Among the model's own classes."""
        table = as_scores(scores)
        return table.argmax(1) if self.threshold is None else (table[:, 0] > self.threshold).long()

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes.names


@dataclass(frozen=True)
class ByLabels:
    """The model's class i is the answer `answers[i]`. If `open`, it may give others, which are wrong at every point.

    Another class is not an abstention, which a detector may make by answering −1.
    """

    output: Output
    classes: Classes
    answers: tuple[str, ...]
    open: bool

    def __call__(self, answers: Any) -> Tensor:
        beyond = (len(self.classes.names), VOID, ABSTAIN) if self.open else (ABSTAIN, VOID, ABSTAIN)
        return torch.tensor((*self.classes.labels, *beyond))[self.places(answers)]

    def places(self, answers: Any) -> Tensor:
        """Among the model's own classes; or −1 to abstain, −2 for NaN, and −3 for any other answer."""
        values, places = np.unique(_labels(answers), return_inverse=True)
        known = {str(ABSTAIN): -1, "nan": -2} | {name: place for place, name in enumerate(self.answers)}
        known |= {"0": 0, "1": 1} if self.answers == ("False", "True") else {}
        names = as_names(values)
        if self.output.width and (odd := [name for name in names if name not in known and not is_integer(name)]):
            raise InputError(f"the model answered with whole numbers, and now with {odd[0]}. Give it a threshold=.")
        return torch.tensor([known.get(name, -3) for name in names])[torch.from_numpy(places)]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.classes.names, OTHER) if self.open else self.classes.names


Verdict: TypeAlias = ByScores | ByLabels


def verdicts(
    original: Original, output: Output, part: Any, beside: Callable[[], Any], probe: Probe, declared: Reading
) -> list[Verdict]:
    """The plain way to read `output`, and then its rivals with the same order of classes.

    `part` is its value at the clean points, and `beside()` that between them and far from them.
    """
    if declared.threshold is not None and (original.labels or output.width > 1):
        gives = "labels" if original.labels else f"{output.width} scores"
        raise probe.refusal(f"gives {gives}, and threshold= is for a model that gives one score.")
    if original.labels and output.width > 1:
        raise probe.refusal(f"gives {output.width} labels for each input.")
    if declared.threshold is None and (
        original.labels
        or not output.width
        or (output.width == 1 and _are_labels(part, probe) and _are_labels(beside(), probe))
    ):
        return _by_labels(original, output, part, probe, declared)
    width = max(2, output.width)
    if declared.classes and len(declared.classes) != width:
        raise probe.refusal(f"scores {width} classes, but classes= names {len(declared.classes)}.")
    own = original.classes if len(original.classes) == width else None
    classes = match_columns(width, declared.classes or own, probe)
    if output.width > 1 or declared.threshold is not None:
        return [ByScores(output, classes, declared.threshold)]
    return [ByScores(output, classes, threshold) for threshold in _thresholds(torch.cat([part, beside()]), probe)]


def other_orders(verdict: Verdict, part: Any, probe: Probe) -> Iterator[tuple[Verdict, int]]:
    """`verdict` under other orders of its classes, each with how many classes were placed to suit the clean points.

    Classes that the model names are not in doubt, unless they are called 0, 1, 2…, which trainers sort in several ways.
    """
    classes, data = verdict.classes, probe.class_names
    if not classes.by_name or classes.order == as_names(range(len(classes.order))):
        for order in probe.class_orders.values():
            if len(order) == len(classes.labels) == len(data):
                yield replace(verdict, classes=replace(classes, labels=tuple(map(data.index, order)))), 0
    if not classes.by_name and (labels := _suited(classes.labels, verdict.places(part).cpu(), probe.rows.y.cpu())):
        moved = sum(new != old and new < len(data) for new, old in zip(labels, classes.labels, strict=True))
        yield replace(verdict, classes=replace(classes, labels=labels)), moved


def _suited(labels: Sequence[int], places: Tensor, y: Tensor) -> tuple[int, ...] | None:
    """The order that gets most points right, if nearly every class that it moves goes where most of its points are."""
    from scipy.optimize import linear_sum_assignment

    present, own = y.unique(), torch.tensor(labels)
    counts = torch.zeros(int(present[-1]) + 1, len(labels), dtype=torch.float64)
    counts.index_put_((y[places >= 0], places[places >= 0]), counts.new_ones(()), accumulate=True)
    present = present[torch.isin(present, own)]
    counts, stays = counts[present], present[:, None] == own
    rows, chosen = map(torch.from_numpy, linear_sum_assignment((counts + stays / 2).numpy(), maximize=True))
    moved = ~stays[rows, chosen]
    at_mode = counts[rows, chosen] == counts.amax(1)[rows]
    if len(present) < 2 or not moved.any() or at_mode[moved].double().mean() < 0.8:
        return None
    order = list(labels)
    for label, place in zip(present[rows].tolist(), chosen.tolist(), strict=True):
        order[order.index(label)], order[place] = order[place], label
    return tuple(order)


def _by_labels(original: Original, output: Output, part: Any, probe: Probe, declared: Reading) -> list[Verdict]:
    """A function may answer with the data's labels, or with class numbers from 0."""
    data = probe.class_names
    if original.labels and original.classes:
        if declared.classes and len(declared.classes) != len(original.classes):
            raise probe.refusal(f"has {len(original.classes)} classes, but classes= names {len(declared.classes)}.")
        if original.numbered:
            classes = match_columns(len(original.classes), declared.classes, probe)
        else:
            classes = match_labels(declared.classes or original.classes, probe)
        return [ByLabels(output, classes, original.classes, open=False)]
    if declared.classes:
        numbers = as_names(range(len(declared.classes)))
        return [ByLabels(output, match_labels(declared.classes, probe), numbers, open=True)]
    seen, numbers = set(as_names(np.unique(_labels(part)))) - {"nan"}, as_names(range(len(data)))
    by_number = ByLabels(output, Classes(tuple(range(len(data))), data), numbers, open=True)
    by_name = replace(by_number, answers=data, classes=replace(by_number.classes, by_name=data != numbers))
    found: list[Verdict] = [each for each in (by_name, by_number) if seen <= {*each.answers, str(ABSTAIN)}]
    if found:
        return found
    right = by_name(part) == probe.rows.y.cpu()
    if set(data) <= seen or right.sum() > probe.rows.y.bincount().max():
        if len(data) != 2 or not all(map(is_integer, seen)):
            return [by_name]
        return [by_name, ByScores(output, by_number.classes, THRESHOLDS["probability"])]
    refusal = miscoded(sorted(seen), probe)
    raise InputError(f"{refusal} If they are scores, give threshold=.") if len(data) == 2 else refusal


def as_scores(part: Any) -> Tensor:
    """Whole numbers come as labels do, but are scores under a threshold."""
    return part if isinstance(part, Tensor) else torch.from_numpy(part.astype(np.float64))[:, None]


def _labels(answers: Any) -> Any:
    return answers.double().cpu().numpy()[:, 0] if isinstance(answers, Tensor) else answers


def _are_labels(numbers: Tensor, probe: Probe) -> bool:
    names = set(as_names(numbers.double().unique())) - {"nan"}
    return all(is_integer(name) or name in probe.class_names for name in names)


def _thresholds(scores: Tensor, probe: Probe) -> list[float]:
    """For one score, from its values on the data and off it. A logit takes both signs somewhere."""
    if not ((scores < 0) | (scores > 1)).any():
        return [THRESHOLDS["probability"]]
    if not (scores > 0).any():
        readings = {f"threshold={THRESHOLDS[kind]:g}": f"it is a {kind}" for kind in ("log-probability", "logit")}
        raise ambiguous(f"{probe.who} gives one score, which is never positive.", readings)
    return list(THRESHOLDS.values())
