"""What a `Model` is made from: a source of one of four kinds, which carries what is known about it as `adapted`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sepbench.adapters.answering import Answering, SideScores
from sepbench.adapters.checks import Checked
from sepbench.adapters.feeds import Feed, TableFeed
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe
from sepbench.adapters.verdicts import ByScores
from sepbench.contracts.cost import Cost
from sepbench.contracts.model import Adapted
from sepbench.contracts.protocols import Certifier, Classifier, Differentiable, Redrawable, Sampled, Searchable

Source: TypeAlias = nn.Module | Classifier


@dataclass
class BlackBox:
    adapted: Adapted

    def __call__(self, x: Tensor) -> Tensor:
        assert self.adapted.original is not None
        return self.adapted.original(x)


@dataclass
class Guided(BlackBox):
    """With scores that only resemble its own. It is no module, so no verifier reads it."""

    logits: nn.Module


@dataclass
class Estimator(BlackBox):
    """A fitted `estimator`, whose class i has sepbench's label `labels[i]`.

    Up to rounding, its input column j holds feature `features[j]` times `spread[j]` plus `shift[j]`, or NaN where that
    cell is missing. `inputs` gives the very values.
    """

    estimator: Any
    labels: tuple[int, ...]
    feed: Feed | TableFeed

    def inputs(self, x: Tensor) -> Any:
        """What its `predict` is given for the features `x` (n, d): an array or a DataFrame."""
        return self.feed(x)

    @property
    def features(self) -> tuple[int | None, ...]:
        """None stands for a column of categories."""
        return self.feed.features

    @property
    def spread(self) -> NDArray[np.float64]:
        return self._by_column(0, 1.0)

    @property
    def shift(self) -> NDArray[np.float64]:
        return self._by_column(1, 0.0)

    @property
    def dtype(self) -> type:
        """np.float32 if any of its input is."""
        columns = self.feed.columns if isinstance(self.feed, TableFeed) else ()
        single = self.feed.dtype == torch.float32 or any(column.dtype == np.float32 for column in columns)
        return np.float32 if single else np.float64

    def _by_column(self, part: int, neutral: float) -> NDArray[np.float64]:
        values = self.feed.units.affine(self.feed.dimension)[part].tolist()
        return np.array([neutral if feature is None else values[feature] for feature in self.features])


def has_protocols(model: object) -> bool:
    """Whether it was written for sepbench, and so takes flat features and answers with class numbers."""
    return callable(model) and isinstance(model, Certifier | Differentiable | Searchable | Sampled | Redrawable)


def wrap(model: Original, original: Answering, checked: Checked, adapted: Adapted, probe: Probe, cost: Cost) -> Source:
    """A module if verifiers may read it, and else a classifier. Either way the original answers."""
    adapted = replace(adapted, original=original, flags=(checked.flag,) * bool(checked.flag))
    if checked.reason:
        lacks = "certificate" if checked.network else "gradients or certificate"
        adapted = replace(adapted, warnings=(f"{probe.who} gets no {lacks}: {checked.reason}.", *adapted.warnings))
    if checked.network is not None and checked.exact:
        return _module(model, original, checked.network, replace(adapted, compared=checked.comparison))
    if checked.network is not None:
        return Guided(adapted, checked.network)
    by_scores = isinstance(original.verdict, ByScores)
    unseen = Cost.guessed(probe.rows.x.shape[1]).operations
    adapted = replace(
        adapted,
        flags=("black-box",) * bool(by_scores or checked.reason),
        cost=replace(cost, operations=max(cost.operations, unseen)),
        scores=original.scores if by_scores else _side_scores(model, original, probe),
    )
    if model.estimator is None:
        return BlackBox(adapted)
    return Estimator(adapted, model.estimator, original.verdict.classes.labels, original.call.feed)


def _module(model: Original, original: Answering, network: nn.Sequential, adapted: Adapted) -> nn.Module:
    """A module that needed no layers is kept as it is, with any protocols of its own."""
    module, layers = network, [layer for layer in network if not isinstance(layer, nn.Unflatten)]
    if layers == [model.answer] and original.call.feed.units.plain:
        adapted = replace(adapted, original=None)  # It is the original.
        if len(network) == 1 and not isinstance(layers[0], torch.jit.ScriptModule):
            module = layers[0]  # type: ignore[assignment]
    module.training = False  # torch's exporter ends by giving every layer the mode of the outermost.
    module.adapted = adapted  # type: ignore[assignment]
    return module


def _side_scores(model: Original, original: Answering, probe: Probe) -> Callable[[Tensor], Tensor] | None:
    for method in model.scores:
        try:
            (scores := SideScores(original, method))(probe.batch(3))
        except Exception:  # Not one score for each class.
            continue
        return scores
    return None
