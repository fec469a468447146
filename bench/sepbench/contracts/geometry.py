"""ℓp balls, and how they meet the box. Points are rows; budgets are measured in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.errors import InputError
from sepbench.contracts.rules import PLAIN, Rules
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

Rejection: TypeAlias = Literal["error", "allowed"]
MAX_SLACK = 1e-4
EPS_BY_FEATURE = "eps: it has a value for each feature. Give them as unit=…, with eps=1; or a grid as a rising list."
NORMS = {norm.name: norm for norm in (L1, L2, LINF)}


def norm_name(norm: float) -> str:
    """`"1"`, `"2"` or `"inf"`."""
    return Norm(norm).name


def parse_norm(norm: object) -> Norm:
    """The order p from `1`, `2` or `inf`, written as a number or as text."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in NORMS:
        raise InputError(f"norm: {norm!r} is not supported. Choose from: 1, 2, inf.")
    return NORMS[name]


def parse_eps(eps: object) -> float:
    """A number, or text that holds one or a fraction such as `4/255`."""
    try:
        if isinstance(eps, bool):
            raise TypeError
        if isinstance(eps, str) and "/" in eps:
            above, _, below = eps.partition("/")
            return float(above) / float(below)
        return float(eps)  # type: ignore[arg-type]
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"eps: expected a number, or a fraction such as 4/255, got {eps!r}.") from None


def dual_norm(norm: float) -> Norm:
    """The q with 1/p + 1/q = 1."""
    return Norm(norm).dual


def norm_ratio(inner: float, outer: float, dimension: int) -> float:
    """The least c with ‖v‖outer ≤ c·‖v‖inner for all v: the unit `inner` ball fits an `outer` ball of c."""
    return Norm(inner).ratio(outer, dimension)


@dataclass(frozen=True)
class Threat:
    """The adversary moves a point by at most ε in ℓ`norm`, for each ε of `eps` (kept ascending).

    An `oblivious` adversary does not see the defense's random bits, which are redrawn for each point.
    Where `rejection` is `allowed`, the classifier is a detector: an attack on which it abstains has failed.
    `rules` has the rest: units, whole numbers, one-way features and a target class.
    """

    norm: Norm
    eps: tuple[float, ...]
    oblivious: bool = False
    rejection: Rejection = "error"
    rules: Rules = PLAIN

    def __post_init__(self) -> None:
        if self.rejection not in ("error", "allowed"):
            raise InputError(f"rejection: {self.rejection!r} is not supported. Choose from: error, allowed.")
        if not self.eps:
            raise InputError("eps: give at least one value.")
        for eps in self.eps:
            if not 0 <= eps < math.inf:
                raise InputError(f"eps: must be finite and not negative, got {eps}.")
        object.__setattr__(self, "norm", Norm(self.norm))
        object.__setattr__(self, "eps", tuple(sorted({float(eps) for eps in self.eps})))

    @classmethod
    def of(
        cls,
        norm: float | str,
        eps: float | str | Sequence[float | str],
        *,
        oblivious: bool = False,
        rejection: Rejection = "error",
    ) -> "Threat":
        """From a norm's number or name, and one ε or several, each a number or text such as `"4/255"`."""
        given = eps.tolist() if isinstance(eps, Tensor) else eps
        radii = np.array(given, dtype=object)
        named = isinstance(eps, Mapping) or (hasattr(eps, "iloc") and eps.index.inferred_type != "integer")  # type: ignore[union-attr]
        if named or (radii.ndim > 1 and radii.size > 1):
            raise InputError(EPS_BY_FEATURE)
        return cls(parse_norm(norm), tuple(map(parse_eps, radii.flatten().tolist())), oblivious, rejection)

    def at(self, eps: float) -> "Threat":
        """The same threat at one ε."""
        return replace(self, eps=(eps,))

    @property
    def reach(self) -> float:
        """The largest ε. Nothing farther from a point matters."""
        return self.eps[-1]

    @property
    def conflict_scale(self) -> float:
        """Two points conflict when their balls of this many ε touch.

        For a detector (Tramèr 2022), or with a target class, one must be able to become the other.
        """
        return 0.5 if self.rejection == "allowed" or self.rules.target_name is not None else 1.0


def slack(x: Tensor, eps: float | Tensor, norm: float) -> Tensor:
    """(n,) float64: how far rounding to the dtype of `x` may have moved each point, at most ε/10,000.

    Pixels k/255 are not exact in binary, so balls that touch may be stored a hair apart. Each ball is
    widened by its slack; a certificate must cover the widened ball too.
    """
    rounding = torch.finfo(x.dtype).eps / 2 * length(x, norm).double()
    return (rounding + eps * 1e-14).clamp(max=MAX_SLACK * eps)


def widened(threat: Threat) -> Threat:
    """The threat that proofs are asked for: each ε larger by more than any point's `slack`."""
    return replace(threat, eps=tuple(eps * (1 + 2 * MAX_SLACK) for eps in threat.eps))


def length(v: Tensor, norm: float) -> Tensor:
    """ℓp length along the last axis, in the precision of `v`."""
    return Norm(norm).length(v)


def distance(a: Tensor, b: Tensor, norm: float) -> Tensor:
    """ℓp distance between matching rows, in float64."""
    return Norm(norm).distance(a, b)


def shrink(x: Tensor, candidate: Tensor, eps: float | Tensor, norm: float, box: Box | None) -> Tensor:
    """Pull `candidate` (..., d) toward `x` until it is in the box and within `eps`, a number or (...,).

    The result has the dtype of `x`, and is within budget as the harness measures it: every coordinate is
    rounded toward `x`, because rounding to nearest overshoots.
    """
    origin = x.double()
    target = candidate.double() if box is None else candidate.double().clamp(*limits(origin, box))
    return rounded_toward(x, Norm(norm).shrink(target - origin, eps))


def rounded_toward(x: Tensor, delta: Tensor) -> Tensor:
    """`x` + `delta` in the dtype of `x`, with no coordinate farther from `x` than `delta` says."""
    origin = x.double()
    rounded = (origin + delta).to(x.dtype)
    overshot = (rounded.double() - origin).abs() > delta.abs()
    return torch.where(overshot, torch.nextafter(rounded, x.expand_as(rounded)), rounded)


def sample_ball(count: int, dimension: int, norm: float, generator: torch.Generator) -> Tensor:
    """(count, dimension) float64 points on the CPU, uniform in the unit ℓp ball, for any p ≥ 1."""
    return Norm(norm).sample(count, dimension, generator)
