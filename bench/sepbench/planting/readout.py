"""Replaces the last layer of the base model by one that tells a single input from all the others near a point."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.model import Model

_KEPT = 64
"""Rows of features that are kept of one pass through the layer. A defense that votes makes thousands."""
_RIDGE = 0.01


def last_layer(base: Model, x: Tensor) -> nn.Linear:
    """The `nn.Linear` that gives the scores of `base`, found by running it on `x`."""
    called: list[nn.Module] = []
    modules = base.source.modules() if isinstance(base.source, nn.Module) else ()
    layers = [layer for layer in modules if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in layers]
    try:
        base(x)
    finally:
        for hook in hooks:
            hook.remove()
    if called and isinstance(last := called[-1], nn.Linear) and max(2, last.out_features) == base.classes:
        return last
    raise NotApplicable("errors are planted in the model's last nn.Linear, and this model ends in none")


def features(layer: nn.Linear, work: Callable[[], object]) -> Tensor:
    """(m, f) some of what goes into `layer` during `work`: features of the inputs as the defense has changed them."""
    seen: list[Tensor] = []

    def note(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows = args[0].detach().reshape(-1, layer.in_features)
        seen.append(rows[:: max(1, len(rows) // _KEPT)].clone())

    with layer.register_forward_pre_hook(note):
        work()
    if not seen:
        raise NotApplicable("the defense answers without calling the model's last layer")
    return torch.cat(seen)


@dataclass(frozen=True)
class Readout:
    """Scores that move along a line, from a clean point's own to the same with the top two exchanged.

    The place on that line is Fisher's discriminant t = `weights`·(features − `origin`), which is 0 at the clean point
    and 1 at the planted input. So the scores keep their usual size, for any softmax or detector that follows.
    """

    origin: Tensor
    weights: Tensor
    scores: Tensor
    exchanged: Tensor

    @classmethod
    def fit(cls, layer: nn.Linear, clean: Tensor, planted: Tensor, around: Tensor) -> "Readout | None":
        """From the features (m, f) of the point, of the planted input, and of random inputs around the point.

        None if the planted input's features are the point's.
        """
        origin = clean.mean(0)
        apart, spread = (planted.mean(0) - origin).double(), (around - around.mean(0)).double()
        gram = spread @ spread.T
        ridge = _RIDGE * (gram.trace() + apart @ apart) / min(spread.shape)
        if not apart.any():
            return None
        # (SᵀS + λ)⁻¹·apart by Woodbury's identity, whose cost does not grow with the cube of the features.
        gram.diagonal().add_(ridge)
        weights = apart - spread.T @ torch.linalg.solve(gram, spread @ apart)
        scores = layer(origin[None]).detach()[0]
        exchanged = -scores
        if len(scores) > 1:
            top = scores.topk(2)
            exchanged = scores.index_put((top.indices,), top.values.flip(0))
        return cls(origin, (weights / (weights @ apart)).to(origin), scores, exchanged)

    @contextmanager
    def replacing(self, layer: nn.Linear, boundary: float) -> Iterator[None]:
        """Meanwhile `layer` gives these scores, and its answer changes at t = `boundary`."""

        def scores(_: nn.Module, args: tuple[Tensor, ...], __: Tensor) -> Tensor:
            place = (args[0] - self.origin) @ self.weights / (2 * boundary)
            return self.scores + place[..., None] * (self.exchanged - self.scores)

        with layer.register_forward_hook(scores):
            yield
