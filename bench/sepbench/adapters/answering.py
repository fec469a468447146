"""The original on features: its labels, and its scores where it has any."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.adapters.calls import Call
from sepbench.adapters.feeds import Layers
from sepbench.adapters.layers import Select, Threshold
from sepbench.adapters.verdicts import ByScores, Verdict, as_scores


@dataclass(frozen=True)
class Answering:
    """A classifier whose every answer is the original's."""

    call: Call
    verdict: Verdict

    def __call__(self, x: Tensor) -> Tensor:
        return self.verdict(self.output(x)).to(x.device)

    def output(self, x: Tensor) -> Any:
        return self.call(x, [self.verdict.output])[0]

    @property
    def tail(self) -> Layers:
        """From the model's own scores to one for each label, if it has every class."""
        labels, threshold = self.verdict.classes.labels, getattr(self.verdict, "threshold", None)
        order = sorted(range(len(labels)), key=labels.__getitem__)
        return (*[Threshold(threshold or 0.0)] * (threshold is not None), *[Select(order)] * (order != sorted(order)))

    def scores_of(self, output: Any) -> Tensor:
        """(n, classes) float32, from an `output` of scores."""
        scores: Tensor = as_scores(output).float()
        return nn.Sequential(*self.tail).to(scores.device)(scores)  # type: ignore[no-any-return]

    def scores(self, x: Tensor) -> Tensor:
        assert isinstance(self.verdict, ByScores)
        with torch.no_grad():
            return self.scores_of(self.output(x.detach())).to(x.device)


@dataclass(frozen=True)
class SideScores:
    """What `method` says of each class of a model that answers with labels. A class that it lacks scores lowest."""

    of: Answering
    method: Callable[[Any], Any]

    def __call__(self, x: Tensor) -> Tensor:
        own = torch.tensor(np.asarray(self.method(self.of.call.feed(x)))).float().reshape(len(x), -1)
        own = torch.cat([torch.zeros_like(own), own], 1) if own.shape[1] == 1 else own
        scores = (own.amin(1, keepdim=True) - 1).repeat(1, len(self.of.verdict.names))
        scores[:, list(self.of.verdict.classes.labels)] = own
        return scores.to(x.device)
