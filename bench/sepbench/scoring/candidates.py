"""Turns what a stage proposes into valid inputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.errors import PluginError
from sepbench.contracts.geometry import Threat, distance, length, shrink

_ROUNDING = 1e-5


def shaped(proposed: object, x: Tensor, name: str) -> Tensor:
    """A stage's candidates as (k, n, d) on the device of `x`."""
    if not isinstance(proposed, Tensor) or proposed.ndim not in (2, 3) or proposed.shape[-2:] != x.shape:
        got = f"shape {tuple(proposed.shape)}" if isinstance(proposed, Tensor) else type(proposed).__name__
        raise PluginError(f"attack {name!r} returned {got}, not candidates of shape {tuple(x.shape)}.")
    return proposed.detach().to(x.device).reshape(-1, *x.shape)


def admit(x: Tensor, candidates: Tensor, eps: float, norm: float, box: Box | None) -> tuple[Tensor, Tensor, bool]:
    """The rows worth judging, their candidates made valid, and whether any was beyond `eps` or the box.

    An overshoot by rounding is mended, and a larger one is dropped. Under an infinite `eps`, every one is mended.
    """
    offered = candidates.isfinite().all(1)
    candidates = candidates.where(offered[:, None], x)
    mended = shrink(x, candidates, eps, norm, box)
    rounding = _ROUNDING * eps + 2 * torch.finfo(x.dtype).eps * (length(x, norm) + length(mended, norm))
    overstepped = distance(mended, candidates, norm) > rounding
    rows = (offered & ~overstepped).nonzero()[:, 0]
    return rows, mended[rows], bool(overstepped.any())


def stretched(x: Tensor, candidates: Tensor, threat: Threat, box: Box | None) -> Iterator[Tensor]:
    """The candidates' directions, followed to each ε."""
    delta = candidates.double() - x.double()
    unit = delta / length(delta, threat.norm).clamp(min=1e-300)[:, None]
    for eps in threat.eps:
        yield shrink(x, x.double() + unit * eps, eps, threat.norm, box)


def scaled(x: Tensor, candidates: Tensor, factor: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """The candidates at `factor` times their distance from `x`, a number or (n, 1)."""
    return shrink(x, x.double() + (candidates.double() - x.double()) * factor, torch.inf, norm, box)
