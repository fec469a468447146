"""Scores a finished classifier on arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sepbench.adapters.given import adapt
from sepbench.api.defenses import Factory, benchmark
from sepbench.contracts.geometry import Box, Rejection
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task, checked_arrays

if TYPE_CHECKING:
    from pandas import DataFrame


def evaluate(
    classifier: Any,
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    *,
    eps: float | str | Sequence[float | str],
    norm: float | str = 2,
    box: tuple[float, float] | None = None,
    attacks: str | Sequence[str | Factory] = ("strong",),
    seed: int = 0,
    device: str = "cpu",
    verifiers: str | Sequence[str | Factory] = ("auto",),
    rejection: Rejection = "error",
) -> "DataFrame":
    """Score a finished classifier on all of `x` (n, ...) and `y` (n,), with a row for each ε.

    `classifier` is one of:
    - a `torch.nn.Module` from inputs shaped like `x` to scores, whose column i stands for label i. It is copied.
    - an estimator with `predict`, which is given flat NumPy arrays.
    - a function from a float32 tensor shaped like `x` to labels like those of `y`.
    - an object with any of sepbench's optional protocols, which is given flat tensors and integer labels.
    """
    inputs, labels = checked_arrays(x, y)
    source, names, codes = adapt(classifier, inputs, labels, device)
    data = Split(torch.from_numpy(inputs.reshape(len(inputs), -1).copy()).float(), torch.from_numpy(codes))
    task = Task(data, data, data, data.x, names, box and Box(*box), inputs.shape[1:])
    defense: str | Factory = "undefended" if isinstance(source, nn.Module) else _as_given(source)
    return benchmark(
        task,
        defense,
        eps=eps,
        model=source,
        attacks=attacks,
        norm=norm,
        points=len(data),
        seed=seed,
        device=device,
        verifiers=verifiers,
        rejection=rejection,
    )


def _as_given(classifier: Classifier) -> Factory:
    def classifier_as_given(setting: Setting) -> Classifier:
        """The classifier as it was given."""
        return classifier

    classifier_as_given.__name__ = getattr(classifier, "__name__", type(classifier).__name__)
    return classifier_as_given
