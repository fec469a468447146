"""A primal-dual interior-point method for semidefinite programs whose constraints are products of two affine forms.

It uses Nesterov and Todd's scaling and Mehrotra's corrector. It only proposes multipliers, and
`Semidefinite.bound` decides.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats

MAX_ITERATIONS = 30
DAMPING = 0.8
"""The share of the way to the cone's boundary that a step goes."""
STRIP = 64
"""Columns of Newton's matrix that are worked out together, so that their parts stay in the cache."""


@dataclass(frozen=True)
class Semidefinite:
    """Minimise `objective`·v over vectors v with v[0] = 1 and entries in [−1, 1], relaxed to a matrix X = vvᵀ.

    The next `ball` entries of v have length at most 1. With f = `forms`·v, each entry of (`left`·f)·(`right`·f) is at
    least 0. `left` and `right` are sparse, and their first rows pick f[0] = v[0], whose square is 1 exactly.
    There is a price for each product, and a last one for the ball.
    """

    objective: Floats
    ball: int
    forms: Floats
    left: Any
    right: Any

    @cached_property
    def sphere(self) -> Floats:
        """The diagonal of the ball's quadratic form, 1 − ‖·‖²."""
        return np.repeat([1.0, -1.0, 0.0], [1, self.ball, len(self.objective) - self.ball - 1])

    @cached_property
    def factors(self) -> tuple[Floats, Floats]:
        return self.left @ self.forms, self.right @ self.forms

    def lagrangian(self, prices: Floats) -> Floats:
        """The matrix of the objective less the constraints. If positive semidefinite, `prices[0]` is a bound."""
        left, right = self.factors
        matrix = (left.T * -prices[:-1]) @ right
        matrix[0] += self.objective
        result: Floats = (matrix + matrix.T) / 2 - np.diag(prices[-1] * self.sphere)
        return result

    def bound(self, prices: Floats) -> float:
        """A lower bound on the objective that holds for any `prices`, allowing for float64's own rounding."""
        prices = np.append(prices[0], prices[1:].clip(min=0))
        matrix, (left, right) = self.lagrangian(prices), (np.linalg.norm(each, axis=1) for each in self.factors)
        if not np.isfinite(matrix).all():
            return -math.inf
        terms = np.abs(prices[:-1]) @ (left * right) + prices[-1] + np.abs(self.objective).sum()
        least = min(0.0, np.linalg.eigvalsh(matrix)[0]) - 2.0**-50 * (len(prices) + len(matrix)) * terms
        return float(prices[0] + least * (len(matrix) - self.ball + 1))


def iteration_work(size: int, count: int) -> float:
    """Of one iteration with `count` products of vectors of that `size`, in about nanoseconds."""
    return 0.06 * (16 * size**3 + 4 * count * size**2 + count**3 / 6) + 12 * count**2 + 150 * size**2 + 5e5


@dataclass(frozen=True)
class Iterate:
    """`prices` are feasible. X = `root`·`root`ᵀ has the objective `value`, and lacks `miss` of being feasible."""

    prices: Floats
    root: Floats
    value: float
    miss: float


@dataclass(frozen=True)
class Direction:
    """Changes to X and to the products' values, then to the Lagrangian and to the prices."""

    moments: Floats
    surplus: Floats
    lagrangian: Floats
    prices: Floats


def iterates(program: Semidefinite, prices: Floats) -> Iterator[Iterate]:
    """Ever better solutions, until the arithmetic gives out. The Lagrangian of `prices` must be positive definite."""
    try:
        root = np.linalg.inv(np.linalg.cholesky(program.lagrangian(prices))).T
        mean = 1 / float(root[0] @ root[0])
        root, surplus = root * math.sqrt(mean), np.append(0, mean / prices[1:])
        for _ in range(MAX_ITERATIONS):
            newton = _Newton(program, root, surplus, prices)
            step = newton.corrected()
            forward, back = newton.lengths(step, DAMPING)
            root = newton.frame @ np.linalg.cholesky(np.diag(newton.level) + forward * step.moments)
            surplus, prices = surplus + forward * step.surplus, prices + back * step.prices
            miss = (1 - forward) * float(np.abs(newton.residual * prices).sum())
            yield Iterate(prices, root, float(program.objective @ root @ root[0]), miss)
    except np.linalg.LinAlgError:
        return


class _Newton:
    """The equations of one iteration, in the `frame` in which both X and the Lagrangian are diag(`level`)."""

    def __init__(self, program: Semidefinite, root: Floats, surplus: Floats, prices: Floats) -> None:
        from scipy.linalg import lapack

        squares, axes = np.linalg.eigh(root.T @ program.lagrangian(prices) @ root)
        if not squares[0] > 0:
            raise np.linalg.LinAlgError
        self.level, self.surplus, self.prices = np.sqrt(squares), surplus, prices
        self.frame = root @ (axes / np.sqrt(self.level))
        forms, self.ball = program.forms @ self.frame, (self.frame.T * program.sphere) @ self.frame
        self.left, self.right = program.left @ forms, program.right @ forms
        self.wanted = np.eye(1, len(prices))[0]
        self.reciprocal = np.append(0, 1 / prices[1:])
        present = np.append((self.left * self.right) @ self.level, self.ball.diagonal() @ self.level)
        self.residual = self.wanted + surplus - present

        gram, matrix = forms @ forms.T, np.empty((len(prices), len(prices)))
        with_left, with_right = program.left @ gram, program.right @ gram
        for strip in (slice(start, start + STRIP) for start in range(0, len(with_left), STRIP)):
            by_left, by_right = (np.ascontiguousarray(each[strip].T) for each in (with_left, with_right))
            products, mixed = program.left @ by_left, program.left @ by_right
            products *= program.right @ by_right
            mixed *= program.right @ by_left
            products += mixed
            np.multiply(products, 0.5, out=matrix[:-1, :-1][:, strip])
        matrix[-1] = matrix[:, -1] = self.measured(self.ball)
        np.fill_diagonal(matrix, matrix.diagonal() * (1 + 1e-12) + surplus * self.reciprocal)
        self.factor, failed = lapack.dpotrf(matrix.T, lower=1, clean=0, overwrite_a=1)
        if failed:
            raise np.linalg.LinAlgError

    def measured(self, matrix: Floats) -> Floats:
        """Each constraint's value at X = `matrix`."""
        return np.append(np.einsum("ij,ij->i", self.left @ matrix, self.right), np.vdot(self.ball, matrix))

    def corrected(self) -> Direction:
        """A step toward the optimum shows how far to aim, and which second-order terms to cancel."""
        level, nothing = self.level, np.zeros_like(self.prices)
        first = self._toward(np.zeros_like(self.ball), nothing, nothing)
        forward, back = self.lengths(first, 1.0)
        gap = level @ level + self.surplus @ self.prices
        hoped = np.vdot(np.diag(level) + forward * first.moments, np.diag(level) + back * first.lagrangian)
        hoped += (self.surplus + forward * first.surplus) @ (self.prices + back * first.prices)
        centre = max(0.0, hoped / gap) ** 4 * gap / (len(level) + len(nothing))
        cross = first.moments @ first.lagrangian
        target = np.diag(centre / level) - (cross + cross.T) / (level[:, None] + level)
        return self._toward(target, self.measured(target), (centre - first.surplus * first.prices) * self.reciprocal)

    def lengths(self, step: Direction, damping: float) -> tuple[float, float]:
        """How much of a step X can take, and how much the prices can."""
        forward = max(self._fall(step.moments), float((-step.surplus[1:] / self.surplus[1:]).max()))
        back = max(self._fall(step.lagrangian), float((-step.prices * self.reciprocal).max()))
        return damping / max(forward, damping), damping / max(back, damping)

    def _toward(self, target: Floats, reached: Floats, aim: Floats) -> Direction:
        """X + dX + dZ becomes `target`, which measures `reached`, and the same for the surpluses becomes `aim`."""
        from scipy.linalg import lapack

        change = lapack.dpotrs(self.factor, self.wanted - reached + aim, lower=1)[0]
        half = (self.left.T * (change[:-1] / -2)) @ self.right
        shift = half + half.T - change[-1] * self.ball
        surplus = aim - self.surplus * (1 + change * self.reciprocal)
        return Direction(target - np.diag(self.level) - shift, surplus, shift, change)

    def _fall(self, change: Floats) -> float:
        """The reciprocal of the longest step along `change` that keeps diag(`level`) positive definite."""
        from scipy.linalg import lapack

        scaled = change / np.sqrt(self.level[:, None] * self.level)
        if not np.isfinite(scaled).all():
            raise np.linalg.LinAlgError
        return -float(lapack.dsyevr(scaled.T, compute_v=0, range="I", il=1, iu=1, lower=1)[0][0])
