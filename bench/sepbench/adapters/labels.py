"""Makes the labels that a function answers with into class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sepbench.adapters.classes import as_names, is_integer, match_labels, miscoded
from sepbench.adapters.layers import Route, follow
from sepbench.adapters.outputs import Output
from sepbench.adapters.probe import ROWS, Probe, sample
from sepbench.contracts.cost import Cost
from sepbench.contracts.division import as_array
from sepbench.contracts.model import Adapted, Model
from sepbench.contracts.protocols import ABSTAIN

OTHER = "another class"


@dataclass
class Labelled:
    """`labels` gives the class number of each answer, by its name. Any other answer is `stranger`."""

    chain: nn.Module
    route: Route
    singly: bool
    labels: dict[str, int]
    stranger: int
    adapted: Adapted

    def __call__(self, x: Tensor) -> Tensor:
        values, places = np.unique(self.answers(x), return_inverse=True)
        labels = [self.labels.get(name, self.stranger) for name in as_names(values)]
        return torch.tensor(labels, dtype=torch.int64)[torch.from_numpy(places)].to(x.device)

    def answers(self, x: Tensor) -> NDArray[Any]:
        parts = x.split(1) if self.singly else [x]
        answers = np.concatenate([as_array(follow(self.chain(part), self.route)).reshape(-1) for part in parts])
        return answers.astype(np.int64) if answers.dtype == bool else answers


def labelling(
    chain: nn.Module, output: Output, probe: Probe, cost: Cost, *, singly: bool, numbered: bool, classes: Sequence[str]
) -> Labelled:
    """A function may answer with the data's labels or, if `numbered` or if those are text, with their numbers."""
    data, rows = probe.class_names, sample(probe.rows, ROWS, cost.operations)
    cost = replace(cost, operations=max(cost.operations, Cost.guessed(rows.x.shape[1]).operations))
    raw = Labelled(chain, output.route, singly, {}, ABSTAIN, Adapted(data, cost=cost))
    seen = as_names(np.unique(np.concatenate([raw.answers(part) for part in rows.x.clone().split(16)])))

    def reading(labels: dict[str, int], names: tuple[str, ...]) -> Labelled:
        """A class that the data lacks is wrong at every point. It is not an abstention, which a detector may make."""
        labels = {str(ABSTAIN): ABSTAIN} | labels
        if numbered and set(seen) <= set(labels):
            return replace(raw, labels=labels, adapted=replace(raw.adapted, class_names=names))
        adapted = replace(raw.adapted, class_names=(*names, OTHER))
        return replace(raw, labels=labels, stranger=len(names), adapted=adapted)

    if classes:
        matched = match_labels(classes, probe)
        return reading({str(place): label for place, label in enumerate(matched.labels)}, matched.names)
    by_name = reading({name: label for label, name in enumerate(data)}, data)
    by_number = reading({str(label): label for label in range(len(data))}, data)
    readings = [by_name]
    if all(map(is_integer, seen)) and by_number.labels != by_name.labels:
        if not any(map(is_integer, data)):
            readings = [by_number]
        elif numbered:
            fitting = [each for each in (by_number, by_name) if set(seen) <= set(each.labels)]
            readings = [by_name] if set(seen) == set(data) else fitting or readings
    chosen = probe.preferred(readings, lambda each, x: Model(each, len(data))(x), cost.operations)
    unheard = set(range(len(data))) - {chosen.labels.get(name) for name in seen}
    if unheard and not set(seen) <= set(chosen.labels):
        correct = (Model(chosen, len(data))(rows.x) == rows.y).sum()
        if correct <= rows.y.bincount().max():
            raise miscoded(seen, probe)
    return chosen
