"""The base model f, as defenses and attacks see it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

from sepbench.contracts.cost import Cost
from sepbench.contracts.errors import PluginError, Unfaithful
from sepbench.contracts.protocols import ABSTAIN, Certifier, Classifier, Differentiable, Logits, Searchable
from sepbench.host.arithmetic import PresentSettings
from sepbench.host.quiet import checkpoint

LARGEST = 2**22
"""Numbers in the largest activation of a batch."""
KEPT = 2**27
"""Numbers in all the activations that a gradient keeps at one time."""
VOID = -2
"""What an adapted model answers where its scores are NaN. A `Model` abstains there, and raises a flag."""


def batch_rows(dimension: int) -> int:
    """How many rows go into one call of a model, so that its activations stay small."""
    return max(16, min(4096, 2**19 // dimension))


def rows_for(cost: Cost, dimension: int) -> int:
    """`batch_rows`, or fewer for a model whose activations are wide."""
    return max(1, min(batch_rows(dimension), int(LARGEST / cost.largest)))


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


@dataclass(frozen=True)
class Adapted:
    """What sepbench learnt in fitting someone's model to the data. A source keeps it as its attribute `adapted`."""

    class_names: tuple[str, ...] = ()
    """The data's classes, then any others that the model can answer with."""
    flags: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    cost: Cost | None = None
    """Of a black box."""
    scores: Callable[[Tensor], Tensor] | None = None
    """(n, classes) scores without a gradient, if a black box has them."""
    original: Classifier | None = None
    """The user's own model on the user's own values. It answers in place of a module that only translates it."""
    compared: Classifier | None = None
    """The same answers, or `Unfaithful` where the module disagrees."""
    reading: str = ""
    """How the model was read, as the arguments that would declare it."""


class Model:
    """A `Classifier` that batches its input and counts its evaluations.

    Attributes:
        source: an `nn.Module` from (n, d) to (n, classes) scores, or any `Classifier`. For a model that a user brought,
            the module is a translation for gradients and proofs, and calling the `Model` asks the original.
        classes: how many labels it may answer with. The data's classes come first, and a model may have more.
        logits: differentiable scores. None unless the source is a module or is `Differentiable`.
        scores: scores without a gradient, such as a forest's votes. None if the source gives only labels.
        certify, candidates: the source's own, or None.
        flags: what a row that scores this model should say about it.
        warnings: what its user should be told.
        adapted: the rest of what is known about a model that sepbench did not train.
    """

    def __init__(self, source: nn.Module | Classifier, classes: int) -> None:
        known = getattr(source, "adapted", None)
        known = known if isinstance(known, Adapted) else Adapted()
        self.source = source
        self.classes = max(classes, len(known.class_names))
        self.evaluations = 0
        self.flags, self.warnings = known.flags, known.warnings
        self.adapted = known
        self.certify = source.certify if isinstance(source, Certifier) else None
        self.candidates = source.candidates if isinstance(source, Searchable) else None
        self._cost = known.cost
        self._comparing, self._faithful = False, True
        self._scores: Logits | None = None
        if isinstance(source, nn.Module):
            self._scores = source
        elif isinstance(source, Differentiable):
            self._scores = source.logits
        self.logits: Logits | None = None if self._scores is None else self._logits
        self._scores = known.scores if self._scores is None else self._scores
        self.scores: Callable[[Tensor], Tensor] | None = None if self._scores is None else self._plain_scores

    def __call__(self, x: Tensor) -> Tensor:
        return self._labels(x, (self._comparing and self.adapted.compared) or self.adapted.original)

    def estimate(self, x: Tensor) -> Tensor:
        """Labels for a search, whose finds are asked again: the translation's where that is true and so quicker."""
        return self._labels(x, None if self._faithful else self.adapted.original)

    @contextmanager
    def compared(self) -> Iterator[None]:
        """Meanwhile, each call holds the translation against the original, and raises `Unfaithful` if they differ."""
        self._comparing = True
        try:
            yield
        except Unfaithful:
            self._faithful = False
            raise
        finally:
            self._comparing = False

    def confirms(self, x: Tensor, y: Tensor) -> bool:
        """Whether it answers `y` at every row of `x`, and its translation has been true there and wherever compared."""
        with suppress(Unfaithful), self.compared():
            return torch.equal(self(x), y) and self._faithful
        return False

    @property
    def cost(self) -> float:
        """Operations for one input: counted for a module, and guessed from its size for a black box.

        It is known once the model is in a `Setting` or has been called, and is 0 until then.
        """
        return self._cost.operations if self._cost else 0.0

    @property
    def rows(self) -> int:
        """How many inputs `logits` differentiates at once. More take no more memory, but a second forward pass."""
        return max(1, int(KEPT / self._cost.kept)) if self._cost else 1

    def measure(self, x: Tensor) -> Cost:
        """Find, once, the cost of inputs like the rows of `x`."""
        if self._cost is None:
            self._cost = Cost.guessed(x.shape[1:].numel())
            if self.logits is not None and self._scores is not None:
                with torch.no_grad():
                    self._cost = Cost.counted(self._scores, x.detach()[[0, -1]].float())
        return self._cost

    def count(self, evaluations: int) -> None:
        """Add evaluations that a defense made by calling `source` or its layers directly."""
        checkpoint()
        self.evaluations += evaluations

    def batch(self, x: Tensor) -> int:
        """How many inputs like the rows of `x` it is given at once."""
        return rows_for(self.measure(x), x.shape[1:].numel())

    def _labels(self, x: Tensor, original: Classifier | None) -> Tensor:
        if not len(x):
            return torch.empty(0, dtype=torch.int64, device=x.device)
        with torch.no_grad(), PresentSettings() if x.is_cuda and self.adapted.original else nullcontext():
            parts = [self._answer(part.float(), original) for part in x.split(self.batch(x))]
        labels = parts[0] if len(parts) == 1 else torch.cat(parts)
        if not (void := labels == VOID).any():
            return labels
        if "nan-scores" not in self.flags and x[void].isfinite().all():
            self.flags += ("nan-scores",)
        return labels.masked_fill(void, ABSTAIN)

    def _answer(self, x: Tensor, original: Classifier | None) -> Tensor:
        """The source gets a copy, because a model that scales its input in place would spoil the data."""
        self.count(len(x))
        if not isinstance(self.source, nn.Module):
            answer = self.source(x.clone())
            return answer if self.adapted.original else checked_labels(answer, x, self.classes, "the base model")
        if original is not None:
            return original(x)
        top, labels = self._uncounted(x.clone()).max(1)
        return labels.masked_fill(top.isnan(), VOID)

    def _plain_scores(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self._checked(part.to(torch.float32, copy=True)) for part in x.split(self.batch(x))])

    def _logits(self, x: Tensor) -> Tensor:
        if self._cost is None or len(x) <= self.rows:
            return self._checked(x)
        if not (torch.is_grad_enabled() and x.requires_grad):
            return torch.cat([self._checked(part) for part in x.split(self.rows)])
        self.count(len(x))
        *parts, last = x.split(self.rows)
        scores = [recomputed(self._uncounted, part, use_reentrant=False) for part in parts]
        return torch.cat([*scores, self._uncounted(last)])

    def _checked(self, x: Tensor) -> Tensor:
        self.count(len(x))
        return self._uncounted(x)

    def _uncounted(self, x: Tensor) -> Tensor:
        assert self._scores is not None
        scores = self._scores(x)
        if not isinstance(scores, Tensor) or scores.shape != (len(x), self.classes):
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise PluginError(f"the base model returned {got}, not scores of shape ({len(x)}, {self.classes}).")
        return scores
