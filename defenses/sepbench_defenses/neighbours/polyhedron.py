"""The shortest ℓ2 step into one rival site's region, inside the box.

With faces a_k·δ ≥ b_k and any weights λ ≥ 0, half the squared length of such a step is at least
L(λ) = λ·b + min over the box of (‖δ‖²/2 − Σ λ_k a_k·δ), and the minimiser is Σ λ_k a_k clipped to the box. Newton's
method raises L until it is tight. The bound is recomputed from λ, so the solver is not trusted.
"""

import copy
import math

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
FACES_ADDED = 8
RIDGE = 1e-10
"""Keeps Newton's system solvable where faces outnumber the coordinates that are free to move."""
PATIENCE = 25


class Polyhedron:
    """The steps between `low` and `high` that bring the origin nearer to `rival` than to all rows of `own`.

    `sizes` are the squared lengths of `own`. `bound` is a proven lower bound on a step's length, and `step` the
    estimate of the shortest.
    """

    def __init__(self, rival: Array, own: Array, sizes: Array, low: Array, high: Array) -> None:
        self.rival, self.own, self.low, self.high = rival, own, low, high
        self.gaps = (rival @ rival - sizes) / 2
        self.faces, self.weights = np.empty(0, dtype=np.intp), np.empty(0)
        self.step, self.bound = np.zeros(len(rival)), 0.0
        self.scale = float(np.linalg.norm(rival)) or 1.0

    def tighten(self) -> bool:
        """Add faces that `step` violates, and take a Newton step. False if `step` is the shortest, or none helps."""
        missing = self._missing(self.step)
        worst = np.argsort(-missing)[:FACES_ADDED]
        worst = worst[missing[worst] > 1e-9 * self.scale**2]
        if not len(worst) and np.linalg.norm(self.step) <= self.bound + 1e-9 * self.scale:
            return False
        fresh = worst[~(worst[:, None] == self.faces).any(1)]
        faces, weights = np.concatenate([self.faces, fresh]), np.concatenate([self.weights, np.zeros(len(fresh))])
        normals = self.rival - self.own[faces]
        lengths = np.linalg.norm(normals, axis=1) + 1e-300
        normals, levels = normals / lengths[:, None], self.gaps[faces] / lengths
        change = self._newton(normals, levels, weights) - weights
        for _ in range(PATIENCE):
            trial = weights + change
            pull = trial @ normals
            step = pull.clip(self.low, self.high)
            size = math.sqrt(step @ step)
            value = trial @ levels - pull @ step + size**2 / 2 - 1e-13 * (trial @ np.abs(levels) + trial.sum() * size)
            if value > self.bound**2 / 2 * (1 + 1e-15):
                self.faces, self.weights = faces[trial > 0], trial[trial > 0]
                self.step, self.bound = step, math.sqrt(2 * value)
                return True
            change /= 4
        return False

    def inside(self, hair: float) -> Array | None:
        """A step near `step` that is `hair` inside each face, so that it survives rounding; None if none is found."""
        lengths = np.linalg.norm(self.rival - self.own, axis=1)
        if ((self.low <= self.rival) & (self.rival <= self.high)).all():
            short = (self._missing(self.step) + hair * lengths).clip(min=0)
            share = float((short / (short + (lengths**2 / 2 - hair * lengths).clip(min=1e-300))).max())
            return self.step + share * (self.rival - self.step)
        # The way to the rival is barred, so search again with every face moved in.
        inner = copy.copy(self)
        inner.gaps = self.gaps + 2 * hair * lengths
        for _ in range(PATIENCE):
            if (self._missing(inner.step) + hair * lengths <= 0).all():
                return inner.step
            if not inner.tighten():
                break
        return None

    def _newton(self, normals: Array, levels: Array, weights: Array) -> Array:
        """The weights that maximise L if no coordinate meets or leaves a wall, by non-negative least squares."""
        from scipy.optimize import nnls

        pull = weights @ normals
        free = normals[:, (self.low <= pull) & (pull <= self.high) & (self.low < self.high)]
        try:
            root = np.linalg.cholesky(free @ free.T + RIDGE * np.eye(len(weights)))
            target = weights @ root + np.linalg.solve(root, levels - normals @ self.step)
            best: Array = self.scale * nnls(root.T, target / self.scale)[0]
        except (RuntimeError, ValueError):
            return weights
        return best

    def _missing(self, step: Array) -> Array:
        """By how much `step` fails each bisector."""
        missing: Array = self.gaps - self.rival @ step + self.own @ step
        return missing
