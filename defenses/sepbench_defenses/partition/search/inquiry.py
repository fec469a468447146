"""One question put to a partition: which of these points can be moved by ε into a cell of another label?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

import sepbench
from sepbench_defenses.bracket import room_around
from sepbench_defenses.partition.arrays import Floats, Ints, Mask, length
from sepbench_defenses.partition.frame import Frame

INSIDE = 1 - 2.5e-4
"""Witnesses spend this share of ε, since an error on the very surface of the ball is lost to any rounding."""
_PURSUIT_STEPS = 16


@dataclass(frozen=True)
class Reach:
    """The moves δ open to each point x: ‖δ‖ ≤ `eps` in ℓ`norm`, and x + δ in the box."""

    x: Floats
    eps: float
    norm: float
    box: sepbench.Box | None
    frame: Frame

    @cached_property
    def z(self) -> Floats:
        return self.frame.coordinates(self.x)

    @cached_property
    def tolerance(self) -> float:
        """Far above the rounding error of a float64 coordinate or distance here, and far below float32's."""
        return 1e-11 * (float(length(self.x, 2).max(initial=0) + length(self.z, 2).max(initial=0)) + self.radius(2))

    @cached_property
    def limits(self) -> tuple[Floats, Floats]:
        """(n, d) lower and upper bounds on each coordinate of δ."""
        low, high = room_around(torch.from_numpy(self.x), self.eps, self.box)
        return low.numpy(), high.numpy()

    @property
    def dimension(self) -> int:
        """In how many directions z can change, or 1 if in none."""
        return max(1, min(self.frame.dimension, self.frame.inputs - len(self.box.fixed if self.box else ())))

    @cached_property
    def extent(self) -> tuple[Floats, Floats]:
        """(n, k) lower and upper bounds on the change of each coordinate of z."""
        if self.frame.axes is None:
            return self.limits
        axes = np.eye(self.frame.dimension)
        return -self.support(slice(None), -axes), self.support(slice(None), axes)

    @property
    def outline(self) -> tuple[float, float]:
        """The radius and p of an ℓp ball that holds every change of z. With `extent`, exact unless projected."""
        return (self.eps, self.norm) if self.frame.axes is None else (self.radius(2), 2.0)

    def radius(self, p: float) -> float:
        """A bound on the ℓp length of the change of z."""
        if self.frame.axes is None:
            return self.eps * sepbench.norm_ratio(self.norm, p, self.dimension)
        return self.eps * self.frame.stretch(self.norm, p)

    def support(self, rows: int | slice, directions: Floats) -> Floats:
        """(points, directions) upper bounds on direction · (change of z). Exact in ℓ∞, or without a box."""
        pulls = self.frame.backward(directions)
        low, high = self.limits
        boxed = high[rows] @ np.maximum(pulls, 0).T + low[rows] @ np.minimum(pulls, 0).T
        bound: Floats = np.minimum(boxed, self.eps * length(pulls, sepbench.dual_norm(self.norm)))
        return bound

    def steepest(self, rows: Ints, directions: Floats) -> Floats:
        """For each of `rows`, a move that goes as far as it can along its direction in z."""
        pulls = self.frame.backward(directions)
        low, high = self.limits
        room = torch.from_numpy(np.where(pulls > 0, high[rows], -low[rows]))
        moves: Floats = sepbench.steepest_within(torch.from_numpy(pulls), room, self.eps, self.norm).numpy()
        return moves

    def toward(self, rows: Ints, changes: Floats) -> Floats:
        """For each of `rows`, a move that changes z as nearly as it can by `changes` (Frank–Wolfe)."""
        if self.frame.axes is None or (self.norm == 2 and self.box is None):
            return self.frame.backward(changes)
        moves = np.zeros((len(rows), self.frame.inputs))
        for _ in range(_PURSUIT_STEPS):
            missing = changes - self.frame.forward(moves)
            step = self.steepest(rows, missing) - moves
            effect = self.frame.forward(step)
            share = np.einsum("ij,ij->i", missing, effect) / np.maximum(length(effect, 2) ** 2, 1e-300)
            moves += share.clip(0, 1)[:, None] * step
        return moves


class Inquiry:
    """The state of the question. Searches mark points `safe`, and `offer` moves that may break them."""

    def __init__(
        self, reach: Reach, y: Ints, predict: Callable[[Floats], Ints], *, thorough: bool, may_abstain: bool
    ) -> None:
        self.reach, self.y, self.thorough, self.may_abstain = reach, y, thorough, may_abstain
        self._predict = predict
        self.safe = np.zeros(len(y), dtype=bool)
        self.broken = np.zeros(len(y), dtype=bool)
        self.witness = np.full(reach.x.shape, np.nan)

    @property
    def undecided(self) -> Mask:
        return ~(self.safe | self.broken)

    def wrong(self, labels: Ints, rows: Ints | int) -> Mask:
        """Whether each label is an error for its row. A detector's abstention is none."""
        wrong: Mask = (labels != self.y[rows]) & ((labels != sepbench.ABSTAIN) | (not self.may_abstain))
        return wrong

    def offer(self, rows: Ints, moves: Floats) -> None:
        """Keep the moves that get another label from the classifier itself, once in budget and in float32."""
        if not len(rows):
            return
        reach = self.reach
        x = torch.from_numpy(reach.x[rows])
        moved = sepbench.shrink(x.float(), x + torch.from_numpy(moves), reach.eps * INSIDE, reach.norm, reach.box)
        inputs = moved.double().numpy()
        wrong = np.flatnonzero(self.wrong(self._predict(inputs), rows) & np.isfinite(inputs).all(1))[::-1]
        self.witness[rows[wrong]], self.broken[rows[wrong]] = inputs[wrong], True
