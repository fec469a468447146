"""What the adversary may do to each of some points: the threat model's geometry, with all of its rules."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.geometry import Threat, rounded_toward, slack
from sepbench.contracts.rules import PLAIN, Rules
from sepbench_verifiers.problems.norms import Norm
from sepbench_verifiers.problems.regions import Regions

_TIE = 1e-9
_RUNGS = 4
"""How many values `widest` takes between a unit and its double, where units differ between points."""


class _Points(Protocol):
    """A `Split`."""

    @property
    def x(self) -> Tensor: ...
    @property
    def bounds(self) -> Tensor | None: ...


@dataclass(frozen=True, eq=False)
class Moves:
    """The inputs that an adversary may make of the points `x` (n, d). Lengths are in units of ε, in float64.

    Methods take inputs `z` or moves of shape (..., n, d), and an `eps` that is a number or (..., n).
    """

    x: Tensor
    norm: Norm
    box: Box | None = None
    rules: Rules = PLAIN
    bounds: Tensor | None = None
    """(n, 2, d): the ends of each point's own box."""

    @classmethod
    def of(cls, points: _Points, threat: Threat, box: Box | None) -> "Moves":
        if threat.rules.own_boxes and points.bounds is None:
            raise ValueError("The threat has a box for each point, and these points come without theirs.")
        return cls(points.x, threat.norm, box, threat.rules, points.bounds)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Moves":
        return replace(self, x=self.x[rows], bounds=None if self.bounds is None else self.bounds[rows])

    @property
    def free(self) -> bool:
        """Whether nothing but ε holds the adversary back."""
        return self.box is None and self.rules.plain

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        """(n, d) each: the least and the greatest value of each cell at any ε. They must not be written to."""
        x, rules = self.x, self.rules
        low, high = limits(x, self.box)
        if self.bounds is not None:
            low, high = low.maximum(self.bounds[:, 0]), high.minimum(self.bounds[:, 1])
        if rules.unit or rules.increase or rules.decrease:
            still = self._declared_unit == 0
            low, high = (
                x.where(still | rules.mask(way, x), end) for way, end in (("increase", low), ("decrease", high))
            )
        return low, high

    @cached_property
    def unit(self) -> Tensor | None:
        """(n, d) float64, positive: how far ε = 1 moves each cell. None stands for 1."""
        return (self._own_unit / self._spread).expand_as(self.x) if self.rules.unit else None

    @cached_property
    def widest(self) -> Tensor:
        """(n,) float64: a point's inputs within ε lie in the plain ball of `widest`·ε. It takes few distinct values."""
        if self.unit is None:
            return self.x.new_ones(len(self), dtype=torch.float64)
        widest = self.unit.where(self.limits[0] < self.limits[1], 0.0).amax(1)
        widest = widest.where(widest > 0, 1.0)
        return widest.maximum((widest.log2() * _RUNGS).ceil().div(_RUNGS).exp2()) if self.rules.percent else widest

    def slack(self, eps: float | Tensor) -> Tensor:
        """(n,): how far rounding may have moved each point. See `geometry.slack`."""
        return slack(self.x if self.unit is None else (self.x / self.unit).to(self.x.dtype), eps, self.norm)

    def length(self, delta: Tensor) -> Tensor:
        """Of moves, in their own precision. Whole features are not rounded."""
        return self.norm.length(delta if self.unit is None else delta / self.unit.to(delta.dtype))

    def distance(self, z: Tensor) -> Tensor:
        """From `x`. A whole feature counts by its nearest number of steps, which scaling cannot blur."""
        return self.norm.length(self._in_units(z.double() - self.x.double()))

    def valid(self, z: Tensor) -> Tensor:
        """The nearest inputs that are allowed at some ε: within the `limits`, and whole where they must be."""
        z = z.to(self.x.dtype).clamp(*self.limits)
        return self._whole(self._steps(z).round().clamp(*self._step_limits), z) if self.rules.whole else z

    def holds(self, z: Tensor) -> Tensor:
        """(..., n): whether each is allowed at some ε."""
        return (self.valid(z) == z.to(self.x.dtype)).all(-1)

    def shrink(self, z: Tensor, eps: float | Tensor, *, outward: bool = False) -> Tensor:
        """Pull `z` toward `x` until it is allowed and within `eps`, as `distance` measures it, in the dtype of `x`.

        A whole feature goes to the nearest whole number, or with `outward` to the next, as far as `eps` pays for it.
        """
        origin = self.x.double()
        delta = z.double().clamp(*self.limits) - origin
        if self.unit is None:
            delta = self.norm.shrink(delta, eps)
        else:
            delta = self.norm.shrink(delta / self.unit, eps) * self.unit
        moved = rounded_toward(self.x, delta)
        if not (self.rules.unit or self.rules.whole):
            return moved
        if self.rules.whole:
            moved = self._rounded(moved, delta * self._spread, eps, 0.01 if outward else 0.5)
        over = (self.distance(moved) > eps)[..., None]  # By the rounding of a division.
        return moved.nextafter(self.x.expand_as(moved)).where(over & ~self.rules.mask("whole", moved), moved)

    def steepest(self, w: Tensor, eps: float | Tensor) -> Tensor:
        """The move within `eps` and the `limits` that maximises w·δ, were all features real. In the dtype of `w`."""
        low, high = self.limits
        room = None if self.free else torch.where(w > 0, high - self.x, self.x - low).to(w.dtype)
        if self.unit is None or room is None:
            return self.norm.steepest(w, room, eps)
        unit = self.unit.to(w.dtype)
        return self.norm.steepest(w * unit, room / unit, eps) * unit

    def regions(self, eps: float | Tensor) -> Regions:
        """The sets that a proof at `eps`, a number or (n,), must cover."""
        x, rules = self.x.double(), self.rules
        if not rules.integers:
            return Regions.around(x, eps, self.norm, *self.limits, self.unit)
        radius = torch.as_tensor(eps, dtype=x.dtype, device=x.device).expand(len(x))
        most = (radius[:, None] * self._own_unit + _TIE).floor()
        integers = rules.mask("integers", x)
        ends = (steps.clamp(-most, most) for steps in self._step_limits)
        low, high = (self._whole(k, x).where(integers, end) for k, end in zip(ends, self.limits, strict=True))
        # Scaling and rounding move whole numbers off any exact grid, so then only the ends are kept whole.
        exact = integers & (self._spread == 1) & (rules.values("shift", x) % 1 == 0)
        return Regions.around(x, radius, self.norm, low, high, self.unit, exact if exact.any() else None)

    @cached_property
    def _spread(self) -> Tensor:
        return self.rules.values("spread", self.x)

    @cached_property
    def _values(self) -> Tensor:
        """(n, d) float64: the points in the user's units."""
        values = self.x.double() * self._spread + self.rules.values("shift", self.x)
        return values.round().where(self.rules.mask("whole", values), values)

    @cached_property
    def _declared_unit(self) -> Tensor:
        """(d,) or (n, d), in the user's units. It is 0 at a percentage of 0."""
        unit = self.rules.values("unit" if self.rules.unit else "spread", self.x)
        if not self.rules.percent:
            return unit
        # Scaling blurs a value of 0, which must stay where it is.
        blur = torch.finfo(self.x.dtype).eps * self.rules.values("shift", self.x).abs()
        size = self._values.abs()
        return (unit * size.where(size > blur, 0.0) / 100).where(self.rules.mask("percent", self.x), unit)

    @cached_property
    def _own_unit(self) -> Tensor:
        return self._declared_unit.where(self._declared_unit > 0, 1.0)

    def _in_units(self, delta: Tensor) -> Tensor:
        cost = delta if self.unit is None else delta / self.unit
        if not self.rules.whole:
            return cost
        return ((delta * self._spread).round() / self._own_unit).where(self.rules.mask("whole", delta), cost)

    def _steps(self, z: Tensor) -> Tensor:
        """The moves to `z` in the user's units."""
        return (z.double() - self.x.double()) * self._spread

    def _whole(self, steps: Tensor, z: Tensor) -> Tensor:
        """`z` with each whole feature at so many `steps` from `x`, rounded as the user's own row would be."""
        features = ((self._values + steps - self.rules.values("shift", z)) / self._spread).to(self.x.dtype)
        return features.where(steps != 0, self.x).to(z.dtype).where(self.rules.mask("whole", z), z)

    @cached_property
    def _step_limits(self) -> tuple[Tensor, Tensor]:
        """The `limits` as whole numbers of steps."""
        low, high = self.limits
        down, up = self._steps(low).round(), self._steps(high).round()
        return down + (self._whole(down, low) < low).double(), up - (self._whole(up, high) > high).double()

    def _rounded(self, z: Tensor, steps: Tensor, eps: float | Tensor, least: float) -> Tensor:
        """`z` with its `steps` cut to whole ones, and the largest fractions above `least` rounded up within `eps`."""
        whole, way = self.rules.mask("whole", z), steps.sign()
        room = torch.where(way > 0, self._step_limits[1], -self._step_limits[0])
        taken = steps.abs().floor().minimum(room)
        fraction = (steps.abs() - taken).where(whole & (taken < room), 0.0)
        cut = self._whole(way * taken, z)
        now, then = self._in_units(cut.double() - self.x.double()).abs(), (taken + 1) / self._own_unit
        radius = torch.as_tensor(eps, dtype=now.dtype, device=now.device)[..., None]
        wanted = (fraction >= least) & (then <= radius)
        if not self.norm.is_box:
            power, order = self.norm.power, fraction.argsort(dim=-1, descending=True, stable=True)
            spare = radius**power * (1 + 1e-12) - (now**power).sum(-1, keepdim=True)
            paid = (then**power - now**power).where(wanted, 0.0).gather(-1, order).cumsum(-1) <= spare
            wanted &= torch.empty_like(paid).scatter_(-1, order, paid)
        up = self._whole(way * (taken + wanted), z)
        return up.where(self.distance(up)[..., None].nan_to_num(math.inf) <= radius, cut)
