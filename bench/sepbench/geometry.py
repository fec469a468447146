"""ℓp balls and the domain's box. Points are rows; budgets are measured in float64."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepbench.errors import InputError

NORMS = {"1": 1.0, "2": 2.0, "inf": math.inf}


def norm_name(norm: float) -> str:
    """`"1"`, `"2"` or `"inf"`."""
    return f"{norm:g}"


def parse_norm(norm: object) -> float:
    """The order p from `1`, `2` or `inf`, written as a number or as text."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in NORMS:
        raise InputError(f"norm: {norm!r} is not supported. Choose from: 1, 2, inf.")
    return NORMS[name]


def dual_norm(norm: float) -> float:
    """The q with 1/p + 1/q = 1."""
    return math.inf if norm == 1 else 1 / (1 - 1 / norm)


def norm_ratio(inner: float, outer: float, dimension: int) -> float:
    """The least c with ‖v‖outer ≤ c·‖v‖inner for all v: the unit `inner` ball fits an `outer` ball of c."""
    return float(dimension ** max(0.0, 1 / outer - 1 / inner))


@dataclass(frozen=True)
class Box:
    """Every feature of a valid input lies in [low, high]. Bounds are rounded to float32, like inputs."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise InputError(f"box: needs finite bounds with low < high, got [{self.low}, {self.high}].")
        object.__setattr__(self, "low", float(np.float32(self.low)))
        object.__setattr__(self, "high", float(np.float32(self.high)))

    def holds(self, x: Tensor) -> Tensor:
        """Whether each row is inside."""
        return ((x >= self.low) & (x <= self.high)).all(-1)


@dataclass(frozen=True)
class Threat:
    """The adversary moves a point by at most ε in ℓ`norm`, for each ε of `eps` (kept ascending).

    An `oblivious` adversary does not see the defense's random bits, which are redrawn for each point.
    """

    norm: float
    eps: tuple[float, ...]
    oblivious: bool = False

    def __post_init__(self) -> None:
        if not self.eps:
            raise InputError("eps: give at least one value.")
        for eps in self.eps:
            if not 0 <= eps < math.inf:
                raise InputError(f"eps: must be finite and not negative, got {eps}.")
        object.__setattr__(self, "eps", tuple(sorted({float(eps) for eps in self.eps})))

    @classmethod
    def of(cls, norm: float | str, eps: float | Sequence[float], *, oblivious: bool = False) -> "Threat":
        """From a norm's number or name, and one ε or several."""
        radii = torch.as_tensor(eps, dtype=torch.float64).flatten().tolist()
        return cls(parse_norm(norm), tuple(radii), oblivious)

    @property
    def reach(self) -> float:
        """The largest ε. Nothing farther from a point matters."""
        return self.eps[-1]


def length(v: Tensor, norm: float) -> Tensor:
    """ℓp length along the last axis, in the precision of `v`."""
    result: Tensor = torch.linalg.vector_norm(v, ord=norm, dim=-1)
    return result


def distance(a: Tensor, b: Tensor, norm: float) -> Tensor:
    """ℓp distance between matching rows, in float64."""
    return length(a.double() - b.double(), norm)


def shrink(x: Tensor, candidate: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """Pull `candidate` (..., d) toward `x` until it is in the box and within `eps`, a number or (...,).

    The result has the dtype of `x`, and is within budget as the harness measures it: every coordinate is
    rounded toward `x`, because rounding to nearest overshoots.
    """
    origin = x.double()
    target = candidate.double() if box is None else candidate.double().clamp(box.low, box.high)
    delta = target - origin
    budget = torch.as_tensor(eps, dtype=torch.float64, device=x.device).unsqueeze(-1)
    if norm == math.inf:
        delta = delta.clamp(-budget, budget)
    else:
        size = length(delta, norm).unsqueeze(-1)
        delta = torch.where(size > budget, delta * (budget / size * (1 - 1e-12)), delta)
    rounded = (origin + delta).to(x.dtype)
    overshot = (rounded.double() - origin).abs() > delta.abs()
    return torch.where(overshot, torch.nextafter(rounded, x.expand_as(rounded)), rounded)


def sample_ball(count: int, dimension: int, norm: float, generator: torch.Generator) -> Tensor:
    """(count, dimension) float64 points on the CPU, uniform in the unit ℓp ball, for any p ≥ 1.

    Coordinates with density ∝ exp(−|t|^p) give a direction with the cone measure (Barthe et al. 2005).
    """
    shape = (count, dimension)
    if norm == math.inf:
        return torch.rand(shape, generator=generator, dtype=torch.float64) * 2 - 1
    if norm == 2:
        direction = torch.randn(shape, generator=generator, dtype=torch.float64)
    else:
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        direction = torch.from_numpy(rng.gamma(1 / norm, size=shape) ** (1 / norm) * rng.choice((-1, 1), shape))
    radius = torch.rand(count, generator=generator, dtype=torch.float64) ** (1 / dimension)
    return direction * (radius / length(direction, norm)).unsqueeze(-1)
