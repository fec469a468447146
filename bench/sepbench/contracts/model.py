"""The base model f, as defenses and attacks see it."""

import torch
from torch import Tensor, nn

from sepbench.contracts.errors import PluginError
from sepbench.contracts.protocols import ABSTAIN, Classifier, Differentiable, Logits
from sepbench.host.quiet import checkpoint


def batch_rows(dimension: int) -> int:
    """How many rows go into one call of a model, so that its activations stay small."""
    return max(16, min(4096, 2**19 // dimension))


def checked_labels(answer: object, x: Tensor, classes: int, who: str) -> Tensor:
    """`answer` as (n,) int64 labels on the device of `x`, or a `PluginError` that names `who`."""
    try:
        labels = torch.as_tensor(answer)
    except (TypeError, ValueError, RuntimeError):
        raise PluginError(f"{who} returned {type(answer).__name__}, not a tensor of labels.") from None
    if labels.shape != (len(x),):
        hint = " For scores, return their argmax." if labels.ndim == 2 else ""
        raise PluginError(f"{who} returned shape {tuple(labels.shape)} for {len(x)} inputs, not ({len(x)},).{hint}")
    if labels.is_floating_point() or labels.is_complex():
        raise PluginError(f"{who} returned {labels.dtype}, not integer labels.")
    labels = labels.to(x.device, torch.int64)
    if len(labels):
        low, high = (int(bound) for bound in torch.aminmax(labels))
        if low < ABSTAIN or high >= classes:
            bad = low if low < ABSTAIN else high
            raise PluginError(f"{who} returned label {bad}; labels are 0..{classes - 1} or ABSTAIN.")
    return labels


class Model:
    """A `Classifier` that batches its input and counts its evaluations.

    `source` is what the model plugin returned: an `nn.Module` from (n, d) to (n, classes) scores, or any
    `Classifier`. `logits` is None unless the source is a module or is `Differentiable`.
    """

    def __init__(self, source: nn.Module | Classifier, classes: int) -> None:
        self.source = source
        self.classes = classes
        self.evaluations = 0
        self._scores: Logits | None = None
        if isinstance(source, nn.Module):
            self._scores = source
        elif isinstance(source, Differentiable):
            self._scores = source.logits
        self.logits: Logits | None = None if self._scores is None else self._logits

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return torch.empty(0, dtype=torch.int64, device=x.device)
        with torch.no_grad():
            parts = [self._labels(part.float()) for part in x.split(batch_rows(x[0].numel()))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def count(self, evaluations: int) -> None:
        """Add evaluations that a defense made by calling `source` or its layers directly."""
        checkpoint()
        self.evaluations += evaluations

    def _labels(self, x: Tensor) -> Tensor:
        """The source gets a copy, because a model that scales its input in place would spoil the data."""
        if isinstance(self.source, nn.Module):
            return self._logits(x.clone()).argmax(1)
        self.count(len(x))
        return checked_labels(self.source(x.clone()), x, self.classes, "the base model")

    def _logits(self, x: Tensor) -> Tensor:
        assert self._scores is not None
        self.count(len(x))
        scores = self._scores(x)
        if not isinstance(scores, Tensor) or scores.shape != (len(x), self.classes):
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise PluginError(f"the base model returned {got}, not scores of shape ({len(x)}, {self.classes}).")
        return scores
