"""One question put to a partition: which of these points can be moved by ε into a cell of another label?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, Mask, length
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.schemes import UNKNOWN
from sepbench_verifiers.problems.norms import L2, Norm
from sepbench_verifiers.problems.regions import Regions

INSIDE = 1 - 2.5e-4
"""Witnesses spend this share of ε, since an error on the very surface of the ball is lost to any rounding."""
_PURSUIT_STEPS = 16


@dataclass(frozen=True)
class Reach:
    """The moves δ open to each point within `budget`. The points have one `Moves.widest`, and are on the CPU."""

    moves: sepbench.Moves
    budget: float
    frame: Frame

    @cached_property
    def x(self) -> Floats:
        return self.moves.x.double().numpy()

    @property
    def norm(self) -> Norm:
        return self.moves.norm

    @cached_property
    def eps(self) -> float:
        """The radius of a plain ball that holds every move."""
        return self.budget * float(self.moves.widest[0])

    @property
    def round(self) -> bool:
        """Whether the moves are all of an ℓ2 ball, which looks the same in any frame."""
        return self.norm == L2 and self.moves.free

    @cached_property
    def regions(self) -> Regions:
        return self.moves.regions(self.budget)

    @cached_property
    def weights(self) -> Floats:
        """(n, d): a move is in reach if, times these, it is no longer than `eps`. They are 1 without units."""
        unit = self.regions.unit
        return np.broadcast_to(1.0, self.x.shape) if unit is None else float(self.moves.widest[0]) / unit.numpy()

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
        return self.regions.low.numpy(), self.regions.high.numpy()

    @property
    def dimension(self) -> int:
        """In how many directions z can change, or 1 if in none."""
        box = self.moves.box
        return max(1, min(self.frame.dimension, self.frame.inputs - len(box.fixed if box else ())))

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

    def size(self, rows: Ints, changes: Floats) -> Floats:
        """The length of each change of z of the points `rows`, to be held against the radius of `outline`."""
        weighted = self.frame.axes is None and self.regions.unit is not None
        return length(changes * self.weights[rows] if weighted else changes, self.outline[1])

    def radius(self, p: float) -> float:
        """A bound on the ℓp length of the change of z."""
        if self.frame.axes is None:
            return self.eps * self.norm.ratio(p, self.dimension)
        return self.eps * self.frame.stretch(self.norm, p)

    def support(self, rows: int | slice, directions: Floats) -> Floats:
        """(points, directions) upper bounds on direction · (change of z). Exact in ℓ∞, or without a box."""
        pulls = self.frame.backward(directions)
        low, high = self.limits
        boxed = high[rows] @ np.maximum(pulls, 0).T + low[rows] @ np.minimum(pulls, 0).T
        if self.regions.unit is not None:  # The least weights serve all these points.
            pulls = pulls / np.atleast_2d(self.weights[rows]).min(0)
        bound: Floats = np.minimum(boxed, self.eps * length(pulls, self.norm.dual))
        return bound

    def steepest(self, rows: Ints, directions: Floats) -> Floats:
        """For each of `rows`, a move that goes as far as it can along its direction in z."""
        pulls = torch.from_numpy(self.frame.backward(directions))
        moves: Floats = self.regions[torch.from_numpy(rows)].steepest(pulls).numpy()
        return moves

    def toward(self, rows: Ints, changes: Floats) -> Floats:
        """For each of `rows`, a move that changes z as nearly as it can by `changes` (Frank–Wolfe)."""
        if self.frame.axes is None or self.round:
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
        """Whether each label is an error for its row. A detector's abstention is none, and an unknown label may be."""
        target = self.reach.moves.rules.target
        wrong: Mask = (labels != self.y[rows]) & ((labels != sepbench.ABSTAIN) | (not self.may_abstain))
        wrong &= target is None or (labels == target) | (labels == UNKNOWN)
        return wrong

    def offer(self, rows: Ints, moves: Floats) -> None:
        """Keep the moves that get another label from the classifier itself, once in budget and in float32."""
        if not len(rows):
            return
        allowed, budget = self.reach.moves[torch.from_numpy(rows)], self.reach.budget
        # A whole step is worth all of ε, and no rounding takes it off the surface.
        eps = budget if allowed.rules.whole else budget * INSIDE
        moved = allowed.shrink(allowed.x + torch.from_numpy(moves), eps, outward=True).float()
        inputs = moved.double().numpy()
        wrong = np.flatnonzero(self.wrong(self._predict(inputs), rows) & np.isfinite(inputs).all(1))[::-1]
        self.witness[rows[wrong]], self.broken[rows[wrong]] = inputs[wrong], True
