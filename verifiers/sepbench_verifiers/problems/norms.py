"""The geometry of each norm, written once: lengths, steepest steps, projections and minima over a ball and a box.

A `Norm` is the float p, so that `norm == 2` holds, and `Norm(p)` is an instance of that norm's own class. Vectors lie
along the last axis unless a method takes `dim`. A radius `eps` is a number, or a tensor without that axis.
"""

import math
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench_verifiers.problems.ranking import greatest

_Array: TypeAlias = NDArray[np.floating[Any]]

_NEWTON_STEPS = 60
_ROUNDS = 3
"""Of the search for the multiplier of an ℓ2 ball."""


class Norm(float):
    """ℓp for any p ≥ 1. Only ℓ1, ℓ2 and ℓ∞ have the methods that take a box."""

    __slots__ = ()
    is_box: ClassVar[bool] = False
    """Whether the ball is a box, so that features do not share a budget."""

    def __new__(cls, p: float) -> "Norm":
        if not p >= 1:
            raise ValueError(f"A norm's order is at least 1, got {p}.")
        return float.__new__(_CLASSES.get(p, Norm), p)

    @property
    def name(self) -> str:
        """`"1"`, `"2"` or `"inf"`."""
        return f"{self:g}"

    @property
    def symbol(self) -> str:
        return f"ℓ{self.name}".replace("inf", "∞")

    @property
    def dual(self) -> "Norm":
        """The ℓq with 1/p + 1/q = 1."""
        return Norm(1 / (1 - 1 / self))

    @property
    def power(self) -> float:
        """A move of |δ| in one feature costs |δ|^power. Costs add up, unless `is_box`, where the largest counts."""
        return float(self)

    def ratio(self, outer: float, dimension: int) -> float:
        """The least c with ‖v‖outer ≤ c·‖v‖ for all v: the unit ball fits an `outer` ball of radius c."""
        return float(dimension ** max(0.0, 1 / outer - 1 / self))

    def length(self, v: Tensor, dim: int = -1) -> Tensor:
        """In the precision of `v`."""
        result: Tensor = torch.linalg.vector_norm(v, ord=float(self), dim=dim)
        return result

    def array_length(self, v: _Array) -> _Array:
        """`length` in NumPy. A row's result is the same, bit for bit, whatever the other rows are."""
        top = np.maximum(LINF.array_length(v), 1e-300)  # Keeps high powers in range.
        return np.asarray(top * L1.array_length(np.abs(v / top[..., None]) ** float(self)) ** (1 / self))

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        """Between matching rows, in float64."""
        return self.length(a.double() - b.double())

    def sample(self, count: int, dimension: int, generator: torch.Generator) -> Tensor:
        """(count, dimension) float64 points on the CPU, uniform in the unit ball."""
        direction = self._directions((count, dimension), generator)
        radius = torch.rand(count, generator=generator, dtype=torch.float64) ** (1 / dimension)
        return direction * (radius / self.length(direction)).unsqueeze(-1)

    def _directions(self, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
        """Coordinates with density ∝ exp(−|t|^p) give a direction with the cone measure (Barthe et al. 2005)."""
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        return torch.from_numpy(rng.gamma(1 / self, size=shape) ** (1 / self) * rng.choice((-1, 1), shape))

    def shrink(self, delta: Tensor, eps: float | Tensor) -> Tensor:
        """`delta` brought into the ball. No coordinate grows or changes its sign, so a box that holds 0 is kept."""
        size, radius = self.length(delta).unsqueeze(-1), _column(eps, delta)
        return torch.where(size > radius, delta * (radius / size * (1 - 1e-12)), delta)

    def steepest(self, w: Tensor, room: Tensor | None, eps: float | Tensor) -> Tensor:
        """The δ in the ball that maximises w·δ, where each feature may move by its `room` ≥ 0 in the direction of w."""
        radius = _column(eps, w)
        limit = radius if room is None else torch.minimum(room, radius)
        return w.sign() * self._steepest(w, limit.expand_as(w), radius)

    def _steepest(self, w: Tensor, limit: Tensor, radius: Tensor) -> Tensor:
        raise self._lacks("steepest step")

    def project(self, delta: Tensor, below: Tensor, above: Tensor, eps: float | Tensor) -> Tensor:
        """The move nearest in ℓ2 to `delta` that lies in the ball and between `below` ≤ 0 and `above` ≥ 0.

        It is so up to rounding. Projecting onto the ball and then clipping to the box would leave part of ε unspent
        (Croce and Hein 2021).
        """
        radius, tolerance = _column(eps, delta), 64 * torch.finfo(delta.dtype).eps
        moved = self._projected(delta.abs(), delta.clamp(below, above).abs_(), radius, tolerance)
        excess = self.length(moved)[..., None] / radius
        return moved.div_(excess.nan_to_num_(1.0, math.inf).clamp_(min=1)).copysign_(delta)

    def _projected(self, size: Tensor, cap: Tensor, radius: Tensor, tolerance: float) -> Tensor:
        raise self._lacks("projection")

    def lowest(
        self, normal: Tensor, low: Tensor, high: Tensor, eps: float | Tensor, dim: int = -1
    ) -> tuple[Tensor, Tensor]:
        """A lower bound on `normal`·δ over the ball and `low` ≤ δ ≤ `high`, and a δ that nearly attains it.

        The limits broadcast against `normal` and lie within ±ε; they need not hold 0. In ℓ1 and ℓ2 the bound is that
        of the ball's Lagrangian over the box, which holds for any multiplier. Rounding is the caller's to allow for.
        """
        raise self._lacks("minimum over a box")

    def step_into(self, normal: Tensor, gap: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The shortest δ with `normal`·δ ≥ `gap` and `low` ≤ δ ≤ `high`, and its length.

        `gap` is (n,) and the others are (n, d), all float64. The box is finite and need not hold 0. Where no δ
        exists the length is infinite, and the step is the one that comes closest.
        """
        start = torch.zeros_like(normal).clamp(low, high)
        slope = normal.abs()
        room = torch.where(normal > 0, high - start, start - low) * (slope > 0)
        needed = (gap - (normal * start).sum(1)).clamp(min=0)[:, None]
        moved = self._gaining(slope, room, needed, start.abs())
        # An infinite length is a proof, which a NaN must never give.
        possible = ~((slope * room).sum(1) < needed[:, 0])
        step = start + normal.sign() * torch.where(possible[:, None], moved, room)
        return step, torch.where(possible, self.length(step), math.inf)

    def _gaining(self, slope: Tensor, room: Tensor, needed: Tensor, start: Tensor) -> Tensor:
        """How much farther each coordinate goes, from `start`, for the least length with slope·move = `needed`."""
        raise self._lacks("step into a half-space")

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"There is no {what} in {self.symbol}.")


class _L1(Norm):
    """The steepest coordinates move first, each as far as it can."""

    __slots__ = ()

    @property
    def dual(self) -> Norm:
        return LINF

    def array_length(self, v: _Array) -> _Array:
        return np.asarray(np.einsum("...i->...", np.abs(v)))

    def _steepest(self, w: Tensor, limit: Tensor, radius: Tensor) -> Tensor:
        order = _scaled(w).argsort(dim=-1, descending=True, stable=True)
        ranked = limit.gather(-1, order)
        taken = torch.minimum(ranked, radius - (ranked.cumsum(-1) - ranked)).clamp(min=0)
        return torch.empty_like(taken).scatter_(-1, order, taken)

    def _projected(self, size: Tensor, cap: Tensor, radius: Tensor, tolerance: float) -> Tensor:
        """`size` − θ between 0 and `cap`, of sum `radius`: Newton's method for θ ≥ 0, kept in a bracket."""
        high = size.amax(-1, keepdim=True)
        low, theta, enough = torch.zeros_like(high), torch.zeros_like(high), tolerance * (radius + high)
        for _ in range(_NEWTON_STEPS):
            moved = torch.minimum((size - theta).clamp_(min=0), cap)
            excess = moved.sum(-1, keepdim=True) - radius
            low, high = theta.where(excess > 0, low), high.where(excess > 0, theta)
            going = (excess.abs() > enough) & (high - low > tolerance / 16 * high)
            if not going.any():
                break
            guess = theta + excess / torch.minimum(cap - moved, moved).sign_().sum(-1, keepdim=True)
            theta = guess.where((low < guess) & (guess < high), (low + high) / 2).where(going, theta)
        return moved

    def lowest(
        self, normal: Tensor, low: Tensor, high: Tensor, eps: float | Tensor, dim: int = -1
    ) -> tuple[Tensor, Tensor]:
        """The multiplier is the slope at which the budget runs out."""
        radius = _column(eps, normal, dim)
        if ((low <= -radius) & (high >= radius)).all():  # The box holds the ball, so one coordinate takes it all.
            steep, first = normal.abs().max(dim, keepdim=True)
            bound, move = -radius * steep, -radius * normal.gather(dim, first).sign()
            step = move.new_zeros(torch.broadcast_shapes(normal.shape, move.shape))
            return bound.squeeze(dim), step.scatter_(dim, first.expand_as(move), move)
        start, way = torch.zeros_like(low).clamp(low, high), -normal.sign()
        budget = (radius - start.abs().sum(dim, keepdim=True)).clamp(min=0)
        room = (way.clamp(min=0) * (high - start)).addcmul_(way.clamp(max=0), low - start)
        slope = normal.abs().mul_(room.sign())
        movers = (radius.mean() / (high - low).amax(dim).mean()).nan_to_num(0.0).clamp(max=1e6)
        steep, order = greatest(slope, min(slope.shape[dim], 16 + math.ceil(4 * float(movers))), dim)
        ranked = room.gather(dim, order)
        before = ranked.cumsum(dim) - ranked
        price = (steep * (before + ranked >= budget)).amax(dim, keepdim=True)
        if steep.shape[dim] < slope.shape[dim]:
            price = price.maximum(steep.narrow(dim, -1, 1))
        step = torch.zeros_like(room).scatter_(dim, order, (budget - before).clamp(min=0).minimum(ranked))
        bound = (normal * start).sum(dim) - (slope - price).clamp_(min=0).mul_(room).sum(dim)
        return bound - (price * budget).squeeze(dim), step.mul_(way).add_(start)

    def _gaining(self, slope: Tensor, room: Tensor, needed: Tensor, start: Tensor) -> Tensor:
        steep, order = slope.sort(descending=True, stable=True)
        room = room.gather(1, order)
        gain = steep * room
        moved = ((needed - (gain.cumsum(1) - gain)).clamp(min=0) / steep).nan_to_num().minimum(room)
        return torch.empty_like(moved).scatter_(1, order, moved)


class _L2(Norm):
    """Each coordinate moves in proportion to its slope, until the box stops it."""

    __slots__ = ()

    def array_length(self, v: _Array) -> _Array:
        return np.asarray(np.sqrt(np.einsum("...i,...i->...", v, v)))

    def _directions(self, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def steepest(self, w: Tensor, room: Tensor | None, eps: float | Tensor) -> Tensor:
        if room is not None:
            return super().steepest(w, room, eps)
        size = _scaled(w)
        return w.sign() * size * _column(eps, w) / self.length(size)[..., None].clamp(min=1)

    def _steepest(self, w: Tensor, limit: Tensor, radius: Tensor) -> Tensor:
        # δ = min(t·|w|, limit). Supposing that the first j features to saturate have done so overstates the length
        # unless j is right, so the true t is the largest of these guesses.
        size = _scaled(w)
        order = (limit / size.clamp(min=torch.finfo(w.dtype).tiny)).argsort(-1)
        spent, free = limit.gather(-1, order).square(), size.gather(-1, order).square()
        left = (radius.square() - (spent.cumsum(-1) - spent)).clamp(min=0)
        t = (left.sqrt() / free.flip(-1).cumsum(-1).flip(-1).clamp(min=1e-20).sqrt()).amax(-1, keepdim=True)
        return torch.minimum(t * size, limit)

    def _projected(self, size: Tensor, cap: Tensor, radius: Tensor, tolerance: float) -> Tensor:
        """min(t·size, cap) of length `radius`, for t ≤ 1. Its square is concave in t², so Newton's method finds t."""
        tiny, squares = torch.finfo(size.dtype).tiny, size.square()
        t = (radius / squares.sum(-1, keepdim=True).sqrt().clamp(min=tiny)).clamp(max=1)
        for _ in range(_NEWTON_STEPS):
            moved = torch.minimum(t * size, cap)
            short = radius.square() - self.length(moved)[..., None].square()
            going = (short > tolerance * radius.square()) & (t < 1)
            if not going.any():
                break
            slope = (cap - moved).sign_().mul_(squares).sum(-1, keepdim=True)
            t = (t.square() + short * going / slope.clamp(min=tiny)).sqrt().clamp(max=1)
        return moved

    def lowest(
        self, normal: Tensor, low: Tensor, high: Tensor, eps: float | Tensor, dim: int = -1
    ) -> tuple[Tensor, Tensor]:
        """The minimiser is −t·`normal`, clipped. Each round gives the free coordinates what the clipped ones leave."""
        tiny, radius = torch.finfo(normal.dtype).tiny ** 0.25, _column(eps, normal, dim)
        squares, area = normal.square(), radius.square()
        t = first = radius.clamp(min=tiny) / squares.sum(dim, keepdim=True).sqrt().clamp(min=tiny)
        wanted = normal * -t
        step = wanted.clamp(low, high)
        for _ in range(_ROUNDS):
            clipped = wanted.sub_(step).sign_().abs_()
            spent = step.square_().mul_(clipped).sum(dim, keepdim=True)
            free = torch.addcmul(squares, squares, clipped, value=-1, out=step).sum(dim, keepdim=True)
            t = ((area - spent).clamp(min=0) / free.clamp(min=tiny**2)).sqrt().clamp(first / 1e3, first * 1e6)
            torch.clamp(torch.mul(normal, -t, out=wanted), low, high, out=step)
        penalty = (torch.square(step, out=wanted).sum(dim, keepdim=True) - area) / (2 * t)
        return torch.mul(normal, step, out=wanted).sum(dim) + penalty.squeeze(dim), step

    def _gaining(self, slope: Tensor, room: Tensor, needed: Tensor, start: Tensor) -> Tensor:
        speed = torch.where(slope > 0, slope, 1.0)
        return _all_at_once(slope, room, needed, speed, start / speed)


class _LInf(Norm):
    """Each coordinate has the whole budget to itself."""

    __slots__ = ()
    is_box = True

    @property
    def power(self) -> float:
        return 1.0

    def array_length(self, v: _Array) -> _Array:
        return np.asarray(np.abs(np.moveaxis(v, -1, 0), order="C").max(0))

    def sample(self, count: int, dimension: int, generator: torch.Generator) -> Tensor:
        return torch.rand((count, dimension), generator=generator, dtype=torch.float64) * 2 - 1

    def shrink(self, delta: Tensor, eps: float | Tensor) -> Tensor:
        radius = _column(eps, delta)
        return delta.clamp(-radius, radius)

    def _steepest(self, w: Tensor, limit: Tensor, radius: Tensor) -> Tensor:
        return limit

    def project(self, delta: Tensor, below: Tensor, above: Tensor, eps: float | Tensor) -> Tensor:
        radius = _column(eps, delta)
        return delta.clamp(below, above).clamp_(-radius, radius)

    def lowest(
        self, normal: Tensor, low: Tensor, high: Tensor, eps: float | Tensor, dim: int = -1
    ) -> tuple[Tensor, Tensor]:
        step = lowest_corner(normal, (low + high) / 2, (high - low) / 2)
        return (normal * step).sum(dim), step

    def _gaining(self, slope: Tensor, room: Tensor, needed: Tensor, start: Tensor) -> Tensor:
        return _all_at_once(slope, room, needed, torch.ones_like(slope), start)


_CLASSES: dict[float, type[Norm]] = {1: _L1, 2: _L2, math.inf: _LInf}
L1, L2, LINF = Norm(1), Norm(2), Norm(math.inf)


def lowest_corner(normal: Tensor, middle: Tensor, half: Tensor) -> Tensor:
    """Where `normal`·δ is least in the box `middle` ± `half`."""
    return torch.addcmul(middle, normal.sign(), half, value=-1)


def _all_at_once(slope: Tensor, room: Tensor, needed: Tensor, speed: Tensor, delay: Tensor) -> Tensor:
    """Each coordinate moves at its `speed` from time `delay` until its `room` is gone.

    The gain is piecewise linear in time, so the moment when it is enough lies between two sorted events.
    """
    rate = slope * speed * (room > 0)
    times, order = torch.cat([delay * (room > 0), (delay + room / speed) * (room > 0)], 1).sort()
    # Summed from the end, so that a steep coordinate which has stopped cannot swallow the rate of a flat one.
    later = torch.cat([-rate, rate], 1).gather(1, order).flip(1).cumsum(1).flip(1)
    rates = torch.nn.functional.pad(later[:, 1:], (0, 1)).clamp(min=0)
    gains = torch.nn.functional.pad((rates[:, :-1] * times.diff()).cumsum(1), (1, 0))
    last = (torch.searchsorted(gains, needed.contiguous()) - 1).clamp(min=0)
    time = times.gather(1, last) + ((needed - gains.gather(1, last)) / rates.gather(1, last)).nan_to_num()
    return ((time - delay) * speed).clamp(min=0).minimum(room)


def _column(eps: float | Tensor, like: Tensor, dim: int = -1) -> Tensor:
    """`eps` with an axis of length 1 where `like` has its features."""
    radius = torch.as_tensor(eps, dtype=like.dtype, device=like.device)
    return radius.unsqueeze(dim if radius.ndim else 0)


def _scaled(w: Tensor) -> Tensor:
    return w.abs() / w.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(w.dtype).tiny)
