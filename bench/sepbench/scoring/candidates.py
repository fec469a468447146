"""Turns what a stage proposes into valid inputs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sepbench.contracts.errors import PluginError
from sepbench.contracts.geometry import shrink
from sepbench.contracts.moves import Moves

_ROUNDING = 1e-5


def shaped(proposed: object, x: Tensor, name: str) -> Tensor:
    """A stage's candidates as (k, n, d) on the device of `x`."""
    if not isinstance(proposed, Tensor) or proposed.ndim not in (2, 3) or proposed.shape[-2:] != x.shape:
        got = f"shape {tuple(proposed.shape)}" if isinstance(proposed, Tensor) else type(proposed).__name__
        raise PluginError(f"attack {name!r} returned {got}, not candidates of shape {tuple(x.shape)}.")
    return proposed.detach().to(x.device).reshape(-1, *x.shape)


def admit(moves: Moves, candidates: Tensor, eps: float) -> tuple[Tensor, Tensor, bool]:
    """The rows worth judging, their candidates made valid, and whether any was beyond `eps` or the box.

    One that lies, up to rounding, in the plain ball around the allowed inputs is mended, and any other is dropped.
    Under an infinite `eps`, every one is mended.
    """
    x, norm, loose = moves.x, moves.norm, eps * moves.widest
    offered = candidates.isfinite().all(1)
    candidates = candidates.where(offered[:, None], x)
    mended = shrink(x, candidates, loose, norm, moves.box)
    rounding = _ROUNDING * loose + 2 * torch.finfo(x.dtype).eps * (norm.length(x) + norm.length(mended))
    overstepped = norm.distance(mended, candidates) > rounding
    rows = (offered & ~overstepped).nonzero()[:, 0]
    return rows, (mended if moves.rules.plain else moves.shrink(candidates, eps))[rows], bool(overstepped.any())


def stretched(moves: Moves, candidates: Tensor, grid: Sequence[float]) -> Iterator[Tensor]:
    """The candidates' directions, followed to each ε."""
    origin = moves.x.double()
    delta = candidates.double() - origin
    unit = delta / moves.length(delta).clamp(min=1e-300)[:, None]
    for eps in grid:
        yield moves.shrink(origin + unit * eps, eps, outward=True)


def scaled(moves: Moves, candidates: Tensor, factor: float | Tensor) -> Tensor:
    """The candidates at `factor` times their distance from their points, a number or (n, 1)."""
    origin = moves.x.double()
    return moves.shrink(origin + (candidates.double() - origin) * factor, torch.inf)
