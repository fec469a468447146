"""A set of inputs, and a lower bound on a linear function over it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepbench_checker.files import require
from sepbench_checker.rounding import SLACK, Array, dot


@dataclass(frozen=True)
class Region:
    """The x from `least` to `most` with ‖(x − `centre`) / `unit`‖ ≤ `eps`, and whole numbers where `whole` says so.

    Arrays are columns (d, 1). In ℓ∞ the box is the whole set. Methods take parts of the box, one in each column.
    """

    least: Array
    most: Array
    centre: Array
    unit: Array
    whole: Array
    eps: float
    norm: float

    @classmethod
    def box(cls, least: Array, most: Array) -> "Region":
        return cls(least, most, 0 * least, np.ones_like(least), np.zeros(least.shape, bool), 0.0, np.inf)

    @classmethod
    def claimed(cls, claim: dict[str, Any]) -> "Region":
        """The region of a claim of robustness. A `unit` of 0 fixes its feature."""
        x, eps, norm = np.asarray(claim["x"], float).reshape(-1, 1), float(claim["eps"]), float(claim["norm"])
        least, most, unit, whole = (
            np.broadcast_to(np.asarray(claim.get(name, default), float), len(x))[:, None]
            for name, default in (("least", -np.inf), ("most", np.inf), ("unit", 1), ("whole", 0))
        )
        require(norm in (1, 2, np.inf) and 0 <= eps < np.inf and (unit >= 0).all(), "its claim is malformed")
        inside = np.isfinite(x) & (least <= x) & (x <= most) & ((whole == 0) | (x == x.round()))
        require(inside.all(), "its point lies outside its box")
        reach = np.nextafter(eps * unit, np.inf)
        least = np.where(unit > 0, np.maximum(least, np.nextafter(x - reach, -np.inf)), x)
        most = np.where(unit > 0, np.minimum(most, np.nextafter(x + reach, np.inf)), x)
        least, most = np.where(whole, np.ceil(least), least), np.where(whole, np.floor(most), most)
        return cls(least, most, x, np.where(unit > 0, unit, 1.0), whole != 0, eps, norm)

    def empty(self, least: Array, most: Array) -> Array:
        """(k,) the parts that surely hold no input."""
        gap = np.linalg.norm((self.centre.clip(least, most) - self.centre) / self.unit, self.norm, axis=0)
        return np.asarray((least > most).any(0) | ((self.norm < np.inf) & (gap * (1 - SLACK) > self.eps + 1e-100)))

    def lowest(self, normal: Array, least: Array, most: Array) -> Array:
        """(k,) at most the least `normal`·x on each part.

        With δ = (x − centre)/unit and a = normal·unit, any g gives a·δ ≥ (a − g)·δ − ε‖g‖* by Hölder's inequality, and
        the first term is least at a corner of the box.
        """
        if self.norm == np.inf:
            return _at_corner(normal, least, most)
        a, low, high = normal * self.unit, (least - self.centre) / self.unit, (most - self.centre) / self.unit
        with np.errstate(all="ignore"):
            g = np.nan_to_num((_for_l1 if self.norm == 1 else _for_l2)(a, low, high, self.eps), posinf=0, neginf=0)
        ball = self.eps * (np.linalg.norm(g, np.inf if self.norm == 1 else 2, axis=0) + 1e-150) * (1 + SLACK)
        rounding = SLACK * (abs(a) * np.maximum(-low, high)).sum(0)
        return _at_corner(normal, self.centre, self.centre) + _at_corner(a - g, low, high) - ball - rounding  # type: ignore[no-any-return]


def _at_corner(normal: Array, least: Array, most: Array) -> Array:
    half = most / 2 - least / 2 + SLACK * np.maximum(abs(least), abs(most))
    return dot(normal, least / 2 + most / 2) - dot(abs(normal), half)


# Any g is sound. These are the best ones, in closed form.


def _for_l1(a: Array, low: Array, high: Array, eps: float) -> Array:
    """The features with the largest weights use their room first, until ε is spent."""
    start = np.clip(0, low, high)
    order = np.argsort(-abs(a), 0)
    spent = np.take_along_axis(np.where(a > 0, start - low, high - start), order, 0).cumsum(0) + abs(start).sum(0)
    price = np.where(spent >= eps, np.take_along_axis(abs(a), order, 0), 0).max(0)
    return np.where(start == 0, a.clip(-price, price), -np.sign(start) * price)


def _for_l2(a: Array, low: Array, high: Array, eps: float) -> Array:
    """δ = clip(−t·a) for the t at which its length is ε. Each feature starts to move at one t, and stops at another."""
    first, last = np.where(a > 0, -high, low).clip(0), np.where(a > 0, -low, high).clip(0)
    times = np.concatenate([first, last]) / np.tile(abs(a), (2, 1)).clip(1e-100)
    order = np.argsort(times, 0, kind="stable")
    times, still, moving = (
        np.take_along_axis(each, order, 0)
        for each in (times, np.concatenate([-(first**2), last**2]), np.concatenate([a**2, -(a**2)]))
    )
    still = still.cumsum(0) + (np.clip(0, low, high) ** 2).sum(0)
    moving = (moving - moving[::-1].cumsum(0)[::-1]).clip(0)
    inside = (still + moving * times**2 <= eps**2).sum(0, keepdims=True).clip(1) - 1
    t = np.sqrt((eps**2 - np.take_along_axis(still, inside, 0)) / np.take_along_axis(moving, inside, 0))
    return -np.clip(-t * a, low, high) / t  # type: ignore[no-any-return]
