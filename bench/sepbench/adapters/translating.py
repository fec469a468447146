"""A torch network from features to scores, for gradients and proofs, and its comparison with the original."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sepbench.adapters.answering import Answering
from sepbench.adapters.feeds import Feed
from sepbench.adapters.layers import Batches, Cast, KeepsCopies, Pick
from sepbench.adapters.original import Translation
from sepbench.adapters.probe import Probe
from sepbench.adapters.verdicts import ByScores
from sepbench.contracts.errors import Unfaithful

TOLERANCE = 1e-4
"""Of the size of the scores. Float32 sums in another order differ by about a hundredth of this."""
SATURATED = 1e-2
"""For outputs within [−1, 1], which are judged by what went into their last layer."""
SATURATING = frozenset({"_softmax", "softmax", "sigmoid", "sigmoid_", "tanh", "tanh_", "hardtanh", "clamp"})
BATCH, COPY = "batch-dependent", "translation-disagrees"
Pair = tuple[str, Tensor, Tensor]
"""The flag for a disagreement, and two computations of the same values."""


def network_of(translation: Translation, original: Answering, probe: Probe) -> nn.Sequential | None:
    """`translation` between the layers that the reading asks for. None if it computes outside torch."""
    call, verdict = original.call, original.verdict
    own = translation.module is call.answer
    if not (isinstance(call.feed, Feed) and call.feed.form == "tensor") or (own and not isinstance(verdict, ByScores)):
        return None
    layers, x = [*call.feed.layers, translation.module], probe.batch(2 if call.most > 1 or not own else 1)
    given = x.clone()
    nn.Sequential(*layers).to(x.device)(given)
    if given._version or not torch.equal(given, x):
        layers.insert(0, Cast(torch.float32))
    if isinstance(verdict, ByScores) and not (own and verdict.output.plain):
        layers.append(Pick(verdict.output.route, max(1, verdict.output.width)))
    if call.least > 1 or call.most == 1:
        layers = [Batches(nn.Sequential(*layers), call.least, call.most)]
    network = nn.Sequential(*layers, *original.tail).to(x.device)
    return next((each for each in (network, nn.Sequential(KeepsCopies(network))) if _in_torch(each, probe)), None)


@dataclass(frozen=True)
class Comparison:
    """The original's labels, or `Unfaithful` where `network` differs from it by more than rounding.

    Verifiers trace the network on one input, so it must also give a row alone what it gives it in a batch.
    """

    original: Answering
    network: nn.Module
    inner: Callable[[Tensor], list[tuple[Tensor, Tensor]]] | None
    own: bool
    """Whether the network holds the original itself."""
    bounded: bool = False
    """Whether its scores look saturated."""
    usual: tuple[tuple[float, float], ...] = ()
    """For each pair, the size of its values on the data, and how far rounding the input moves them."""

    @classmethod
    def of(cls, translation: Translation, original: Answering, network: nn.Module, x: Tensor) -> "Comparison":
        """With tolerances that suit the clean points `x`."""
        own = translation.module is original.call.answer
        bounded = bool((network(x.clone()).nan_to_num().abs() <= 1).all())
        inner = partial(_alone_and_together, translation.module) if own and bounded else translation.inner
        made = cls(original, network, inner if original.call.least == 1 else None, own, bounded)
        signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)).to(x) * 2 - 1
        nudged = x * (1 + signs * torch.finfo(x.dtype).eps)
        near = zip(made._pairs(x, original.output(x)), made._pairs(nudged, original.output(nudged)), strict=True)
        return replace(made, usual=tuple((_size(a), _size(a - b)) for (_, _, a), (_, _, b) in near))

    def __call__(self, x: Tensor) -> Tensor:
        output = self.original.output(x)
        labels, pairs = self.original.verdict(output).to(x.device), self._pairs(x, output)
        for place, ((flag, ours, theirs), (size, noise)) in enumerate(zip(pairs, self.usual, strict=True)):
            sizes = theirs.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=size)
            allowed = self._tolerance * sizes + 16 * noise + SATURATED * (self.bounded and place < 2)
            if not (((ours - theirs).abs() <= allowed) | ~(ours.isfinite() | theirs.isfinite())).all():
                raise Unfaithful(flag)
            if place == 0:
                top = ours.topk(2)
                if ((top.indices[:, 0] != labels) & (-top.values.diff() > 2 * allowed)[:, 0]).any():
                    raise Unfaithful(flag)
        return labels

    def _pairs(self, x: Tensor, output: Any) -> list[Pair]:
        feed = self.original.call.feed
        theirs = self.original.scores_of(output).to(x) if isinstance(self.original.verdict, ByScores) else None
        ours = theirs if self.own and feed.units.plain and theirs is not None else self.network(x.clone())
        alone = self.network(x[:1].clone())
        pairs = [(COPY, ours, ours if theirs is None else theirs), (BATCH if self.own else COPY, alone, ours[:1])]
        inner = self.inner(feed(x)) if self.inner else []
        return pairs + [(pairs[1][0], a.to(x).reshape(len(a), -1), b.to(x).reshape(len(b), -1)) for a, b in inner]

    @property
    def _tolerance(self) -> float:
        return max(TOLERANCE, 8 * torch.finfo(self.original.call.feed.dtype).eps)


def _size(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


def _alone_and_together(module: nn.Module, given: Tensor) -> list[tuple[Tensor, Tensor]]:
    """What goes into the last saturating function, for the first row by itself and within its batch."""
    seen = []
    for batch in (given[:1], given):
        with _Unsaturated() as mode:  # type: ignore[no-untyped-call]
            module(batch.clone())
        by_row = mode.last is not None and mode.last.shape[:1] == batch.shape[:1] and mode.last.ndim <= 2
        seen.append(mode.last[:1].reshape(1, -1) if by_row and mode.last is not None else None)
    alone, together = seen
    nothing = torch.zeros(1, 1)
    return [(nothing, nothing) if alone is None or together is None else (alone, together)]


class _Unsaturated(TorchDispatchMode):
    last: Tensor | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in SATURATING:
            self.last = args[0].clone()
        return func(*args, **(kwargs or {}))


def _in_torch(network: nn.Module, probe: Probe) -> bool:
    """Whether the gradient can be asked for. A model that only detaches or thresholds can still be traced."""
    x = probe.batch(2).requires_grad_()
    try:
        with torch.enable_grad():
            with _Departures() as departures:
                scores = network(x)
            if scores.requires_grad:
                return torch.autograd.grad(scores.sum(), x, allow_unused=True)[0] is not None or not departures.seen
    except Exception:
        return False
    return not departures.seen


class _Departures(TorchFunctionMode):
    """Notices values that leave torch."""

    seen = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "") in ("numpy", "__array__", "tolist", "__dlpack__")
        return func(*args, **(kwargs or {}))
