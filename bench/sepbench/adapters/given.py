"""Turns what a notebook has at hand into a classifier on flat inputs with numbered labels."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sepbench.contracts.errors import InputError
from sepbench.contracts.protocols import ABSTAIN, Certifier, Classifier, Differentiable, Redrawable, Sampled, Searchable
from sepbench.contracts.task import MAX_CLASSES, number_labels

Adapted = tuple[nn.Module | Classifier, tuple[str, ...], NDArray[np.int64]]


def adapt(classifier: Any, x: NDArray[Any], y: NDArray[Any], device: str) -> Adapted:
    """The model, the class names, and `y` as numbers into them."""
    names, codes = number_labels(y)
    if isinstance(classifier, nn.Module):
        return _adapt_module(copy.deepcopy(classifier).to(device).float().eval(), x, y, device)
    if isinstance(classifier, Certifier | Differentiable | Searchable | Sampled | Redrawable) and callable(classifier):
        return classifier, _numbered(_classes_of(classifier, x, y, device)), _indices(y)
    if not hasattr(classifier, "predict") and not callable(classifier):
        raise InputError(f"classifier: {type(classifier).__name__} is not a module, an estimator or a function.")
    values = np.unique(y)

    def labels(flat: Tensor) -> Tensor:
        if hasattr(classifier, "predict"):
            answer = classifier.predict(flat.cpu().numpy())
        else:
            answer = classifier(flat.view(-1, *x.shape[1:]))
        answer = np.asarray(answer.detach().cpu() if isinstance(answer, Tensor) else answer)
        if answer.shape != (len(flat),):
            raise InputError(
                f"classifier: returned shape {answer.shape}, not one label for each of {len(flat)} inputs."
            )
        if (answer.dtype.kind in "USO") != (values.dtype.kind == "U") or (
            answer.dtype.kind == "f" and (answer != answer.round()).any()
        ):
            raise InputError(f"classifier: returned {answer[0]}, but the labels of y are like {values[0]}.")
        answer = answer.astype(str) if values.dtype.kind == "U" else answer
        place = np.searchsorted(values, answer).clip(max=len(values) - 1)
        # A label that no point has is wrong for every point, just as an abstention is.
        return torch.from_numpy(np.where(values[place] == answer, place, ABSTAIN)).to(flat.device)

    labels.__name__ = getattr(classifier, "__name__", type(classifier).__name__)
    return labels, names, codes


def _adapt_module(module: nn.Module, x: NDArray[Any], y: NDArray[Any], device: str) -> Adapted:
    with torch.no_grad():
        example = torch.tensor(x[:2], dtype=torch.float32, device=device)
        scores = module(example.flatten(1) if isinstance(module, Certifier | Searchable) else example)
    if not isinstance(scores, Tensor) or scores.ndim != 2 or scores.shape[1] < 2:
        got = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(f"classifier: a module must return (n, classes) scores for two classes or more, got {got}.")
    codes = _indices(y)
    if codes.max() >= scores.shape[1]:
        raise InputError(f"y: has label {codes.max()}, but the module scores only {scores.shape[1]} classes.")
    # A module with protocols of its own is given flat inputs, like any other object that has them.
    flat = (
        module
        if x.ndim == 2 or isinstance(module, Certifier | Searchable)
        else nn.Sequential(nn.Unflatten(1, x.shape[1:]), module)
    )
    return flat, _numbered(scores.shape[1]), codes


def _classes_of(classifier: object, x: NDArray[Any], y: NDArray[Any], device: str) -> int:
    if not isinstance(classifier, Differentiable):
        return MAX_CLASSES
    scores = classifier.logits(torch.tensor(x[:2], dtype=torch.float32, device=device).flatten(1))
    return max(scores.shape[1], int(_indices(y).max()) + 1)


def _indices(y: NDArray[Any]) -> NDArray[np.int64]:
    if y.dtype.kind == "U" or y.min() < 0:
        raise InputError(f"y: labels must be column numbers of the scores, 0, 1, 2..., got {np.unique(y)[0]}.")
    return y.astype(np.int64)


def _numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))
