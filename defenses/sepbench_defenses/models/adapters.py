"""Fit a user's module, estimator or function to the harness: flat inputs in, scores or class numbers out."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.models.layers import SingleLogit


def summary(error: BaseException) -> str:
    """An exception as one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def load_weights(module: nn.Module, weights: Path) -> None:
    """Every tensor of the module must be in the file, and no other."""
    from safetensors import SafetensorError
    from safetensors.torch import load_model

    try:
        load_model(module, weights)
    except (SafetensorError, RuntimeError) as error:
        raise sepbench.InputError(f"{weights.name} is not this module's safetensors file. {summary(error)}") from None


def adapt_module(module: nn.Module, example: Tensor, shape: tuple[int, ...], classes: int, who: str) -> nn.Module:
    """`module`, taking flat rows like `example` (3, d) and giving one score for each class."""
    network = nn.Sequential(nn.Unflatten(1, shape), module).to(example.device).eval()
    lent = example.clone()
    try:
        with torch.no_grad():
            scores = network(lent)
    except Exception as error:
        given = (len(example), *shape)
        raise sepbench.InputError(f"{who} fails on a float32 batch of shape {given}. {summary(error)}") from error
    if not torch.equal(lent, example):
        raise sepbench.InputError(f"{who} changes its input in place. Write x = x - mean, not x -= mean.")
    got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
    if got not in [(len(example), classes), *([(len(example),), (len(example), 1)] if classes == 2 else [])]:
        raise sepbench.InputError(f"{who} returned {got} for {len(example)} inputs, not scores for {classes} classes.")
    if not scores.is_floating_point():
        raise sepbench.InputError(f"{who} returned {scores.dtype}, not scores. For labels, use a plain function.")
    return network if got == (len(example), classes) else network.append(SingleLogit())


def require_logit(network: nn.Module, x: Tensor, who: str) -> None:
    """Refuse a single score that is a probability: read as a logit, it would always give the second class."""
    if isinstance(network, nn.Sequential) and isinstance(network[-1], SingleLogit):
        with torch.no_grad():
            scores = network(x.clone())
        if scores.min() >= 0 and scores.max() <= 1:
            raise sepbench.InputError(f"{who} returns one score in [0, 1]. Return the logit, before the sigmoid.")


@dataclass(frozen=True)
class Function:
    """A function from a batch in the task's shape to class numbers."""

    function: Callable[[Tensor], Any]
    shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        # A copy, since defenses pass their own data, which the function may scale in place.
        labels: Tensor = self.function(x.unflatten(1, self.shape).clone())
        return labels


@dataclass(frozen=True)
class Estimator:
    """A fitted scikit-learn classifier. `numbers[i]` is the class number of its `classes_[i]`."""

    estimator: Any
    numbers: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        # In float64, or the batch's size would decide answers near the boundary.
        rows: Any = x.detach().cpu().double().numpy()
        if hasattr(self.estimator, "feature_names_in_"):
            import pandas as pd

            rows = pd.DataFrame(rows, columns=self.estimator.feature_names_in_)
        places = (np.reshape(self.estimator.predict(rows), (len(x), 1)) == self.estimator.classes_).argmax(1)
        return self.numbers[torch.from_numpy(places)].to(x.device)


def adapt_estimator(estimator: Any, training: sepbench.Training, who: str) -> Estimator:
    """Fit `estimator` unless it is fitted. Its labels must be the task's class names."""
    from sklearn.base import BaseEstimator, is_classifier
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    if not isinstance(estimator, BaseEstimator) or not is_classifier(estimator):
        raise sepbench.InputError(f"{who} holds {type(estimator).__name__}, not a scikit-learn classifier.")
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        estimator.fit(training.train.x.cpu().double().numpy(), training.train.y.cpu().numpy())
        return Estimator(estimator, torch.as_tensor(estimator.classes_))
    if (features := getattr(estimator, "n_features_in_", training.dimension)) != training.dimension:
        raise sepbench.InputError(f"{who} was fitted on {features} features, and the data has {training.dimension}.")
    return Estimator(estimator, _class_numbers(estimator.classes_.tolist(), training.class_names, who))


def _class_numbers(labels: list[object], names: tuple[str, ...], who: str) -> Tensor:
    """Labels match by name. Where the names are not numbers, the labels 0 to classes − 1 are class numbers."""
    texts = [str(int(label) if isinstance(label, float) and label.is_integer() else label) for label in labels]
    if set(texts) <= set(names):
        return torch.tensor([names.index(text) for text in texts])
    if texts == [str(number) for number in range(len(names))] and not any(name.isdigit() for name in names):
        return torch.arange(len(names))
    raise sepbench.InputError(f"{who} answers with the labels {texts[:12]}, but the classes are {list(names[:12])}.")
