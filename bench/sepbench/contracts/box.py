"""The valid inputs: a range for each feature, and the features that no adversary may move."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sepbench.contracts.errors import InputError


@dataclass(frozen=True, eq=False, init=False)
class Box:
    """Every feature of a valid input lies in [low, high]. Bounds are rounded to float32, like inputs.

    `low` and `high` are two finite numbers for all features, or else (d,) tensors, which may hold infinities.
    A feature in `fixed` keeps its value under attack. For each pair (feature, marker) in `missing`, the feature keeps
    its value in the rows whose marker is not 0; markers are fixed. `limits` gives all of that for given points.
    """

    low: float | Tensor
    high: float | Tensor
    fixed: tuple[int, ...]
    missing: tuple[tuple[int, int], ...]

    def __init__(
        self,
        low: float | ArrayLike | Tensor,
        high: float | ArrayLike | Tensor,
        fixed: Iterable[int] = (),
        missing: Iterable[tuple[int, int]] = (),
    ) -> None:
        try:
            ends = torch.stack(torch.broadcast_tensors(_flat(low), _flat(high)))
        except (TypeError, ValueError, RuntimeError):
            raise InputError("box: give two numbers, or two arrays with a number for each feature.") from None
        if ends.ndim == 1 and not -math.inf < ends[0] < ends[1] < math.inf:
            raise InputError(f"box: needs finite bounds with low < high, got {ends.tolist()}.")
        if ends.ndim == 2 and (wrong := (~(ends[0] <= ends[1])).nonzero()[:, 0].tolist()):
            raise InputError(f"box: needs low ≤ high, but feature {wrong[0]} has {ends[:, wrong[0]].tolist()}.")
        pairs = tuple(sorted((int(feature), int(marker)) for feature, marker in missing))
        object.__setattr__(self, "low", ends[0] if ends.ndim == 2 else float(ends[0]))
        object.__setattr__(self, "high", ends[1] if ends.ndim == 2 else float(ends[1]))
        object.__setattr__(self, "fixed", tuple(sorted({*map(int, fixed), *(marker for _, marker in pairs)})))
        object.__setattr__(self, "missing", pairs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> tuple[object, ...]:
        """Plain values that tell this box from any other."""
        ends = (tuple(end.tolist()) if isinstance(end, Tensor) else end for end in (self.low, self.high))
        return (*ends, self.fixed, self.missing)

    @property
    def uniform(self) -> bool:
        """Whether two numbers say it all."""
        return not (isinstance(self.low, Tensor) or self.fixed)

    def ends(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`low` and `high` as tensors of the dtype and device of `like`. They broadcast against (..., d)."""
        return torch.as_tensor(self.low).to(like), torch.as_tensor(self.high).to(like)

    def clip(self, x: Tensor) -> Tensor:
        """`x` with each feature inside its range."""
        return x.clamp(*self.ends(x))

    def holds(self, x: Tensor) -> Tensor:
        """Whether each row is inside the ranges."""
        low, high = self.ends(x)
        return ((x >= low) & (x <= high)).all(-1)

    def frozen(self, x: Tensor) -> Tensor:
        """Which cells of the points `x` (..., d) no adversary may move."""
        frozen = torch.zeros_like(x, dtype=torch.bool)
        frozen[..., list(self.fixed)] = True
        for feature, marker in self.missing:
            frozen[..., feature] |= x[..., marker] != 0
        return frozen


def limits(x: Tensor, box: Box | None) -> tuple[Tensor, Tensor]:
    """The least and greatest value that an adversary may give each cell of `x` (..., d). Infinite without a box.

    Both have the shape and dtype of `x`, and may be views that must not be written to.
    """
    low, high = (x.new_tensor(-math.inf), x.new_tensor(math.inf)) if box is None else box.ends(x)
    if box is None or not box.fixed:
        return low.expand_as(x), high.expand_as(x)
    frozen = box.frozen(x)
    return x.where(frozen, low), x.where(frozen, high)


def _flat(end: float | ArrayLike | Tensor) -> Tensor:
    tensor = (
        end.detach().cpu().float() if isinstance(end, Tensor) else torch.from_numpy(np.array(end, dtype=np.float32))
    )
    return tensor.flatten() if tensor.ndim else tensor
