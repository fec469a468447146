"""A batch of input sets, each a ball and a box together, and the least value of a linear function on each."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench_verifiers.problems.norms import LINF, Norm

_NEARLY_WHOLE = 1e-9


@dataclass(frozen=True)
class Regions:
    """Set i holds `x[i]` + δ for ‖δ / `unit[i]`‖ ≤ `eps[i]` and `low[i]` ≤ δ ≤ `high[i]`. Tensors are float64.

    The box is finite and lies within ±`eps`·`unit`, so in ℓ∞ it is the whole set. A fixed or one-way feature is a box
    with an end at 0. A part that was split off need not hold δ = 0. A method that ignores `whole` stays sound.
    """

    x: Tensor
    """(n, d) centres."""
    low: Tensor
    """(n, d), as a move from the centre."""
    high: Tensor
    eps: Tensor
    """(n,)."""
    norm: Norm
    unit: Tensor | None = None
    """(n, d), positive: how far ε = 1 moves each feature. None stands for 1."""
    whole: Tensor | None = None
    """(d,) bool: the features that take whole numbers only."""

    @classmethod
    def around(
        cls,
        x: Tensor,
        eps: float | Tensor,
        norm: float,
        least: Tensor | float = -math.inf,
        most: Tensor | float = math.inf,
        unit: Tensor | None = None,
        whole: Tensor | None = None,
    ) -> "Regions":
        """The balls around `x` (n, d), cut to inputs between `least` and `most`. A `unit` of 0 fixes its feature."""
        x = x.double()
        radius = torch.as_tensor(eps, dtype=x.dtype, device=x.device).expand(len(x))
        reach = radius[:, None] if unit is None else radius[:, None] * unit.to(x)
        low, high = (least - x).clamp(max=0).maximum(-reach), (most - x).clamp(min=0).minimum(reach)
        unit = None if unit is None else unit.to(x).where(unit > 0, 1.0).expand_as(x)
        return cls(x, low, high, radius, Norm(norm), unit, whole).within(low, high)

    @classmethod
    def boxes(cls, least: Tensor, most: Tensor) -> "Regions":
        """The plain, finite boxes from `least` to `most` (n, d). Moves from their centres are rounded outward."""
        least, most = least.double(), most.double()
        x = least / 2 + most / 2
        low, high = ((end - x).nextafter(2 * (end - x)) for end in (least, most))
        return cls(x, low, high, high.maximum(-low).amax(1), LINF)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Regions":
        unit = None if self.unit is None else self.unit[rows]
        return replace(self, x=self.x[rows], low=self.low[rows], high=self.high[rows], eps=self.eps[rows], unit=unit)

    def within(self, low: Tensor, high: Tensor) -> "Regions":
        """With a smaller box, whose ends go inward to whole numbers where features are whole. It may be `empty`."""
        if self.whole is not None:
            low = ((self.x + low - _NEARLY_WHOLE).ceil() - self.x).where(self.whole, low)
            high = ((self.x + high + _NEARLY_WHOLE).floor() - self.x).where(self.whole, high)
        return replace(self, low=low, high=high)

    @property
    def empty(self) -> Tensor:
        """(n,) the sets whose box has no point, or misses the ball."""
        nearest = torch.zeros_like(self.low).clamp(self.low, self.high)
        return (self.low > self.high).any(1) | (self.length(nearest) > self.eps * (1 + 1e-12))

    def length(self, delta: Tensor) -> Tensor:
        """The size, in units of ε, of moves `delta` (n, d) or (n, k, d)."""
        return self.norm.length(delta if self.unit is None else delta / _beside(self.unit, delta))

    def lowest(self, normal: Tensor) -> tuple[Tensor, Tensor]:
        """A lower bound on `normal`·δ over each set, and a δ that nearly attains it, in the precision of `normal`.

        `normal` is (n, d) or (n, k, d); the bound lacks the last axis. Rounding is the caller's to allow for.
        """
        low, high = _beside(self.low, normal), _beside(self.high, normal)
        eps = _beside(self.eps[:, None], normal)[..., 0]
        if self.unit is None or self.norm.is_box:
            return self.norm.lowest(normal, low, high, eps)
        unit = _beside(self.unit, normal)
        bound, step = self.norm.lowest(normal * unit, low / unit, high / unit, eps)
        return bound, step.mul_(unit)

    def steepest(self, w: Tensor) -> Tensor:
        """The δ that maximises w·δ, for `w` (n, d), over sets that hold δ = 0."""
        unit = 1.0 if self.unit is None else self.unit
        return self.norm.steepest(w * unit, torch.where(w > 0, self.high, -self.low) / unit, self.eps) * unit

    def step_into(self, normal: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """The shortest δ (n, d) in the box with `normal`·δ ≥ `gap`, and its `length`: infinite if there is none."""
        unit = 1.0 if self.unit is None else self.unit
        step, length = self.norm.step_into(normal * unit, gap, self.low / unit, self.high / unit)
        return step * unit, length


def _beside(rows: Tensor, like: Tensor) -> Tensor:
    """`rows` (n, d) in the dtype of `like`, to broadcast against it, be that (n, d) or (n, k, d)."""
    return rows.to(like.dtype) if like.ndim == 2 else rows.to(like.dtype)[:, None]
