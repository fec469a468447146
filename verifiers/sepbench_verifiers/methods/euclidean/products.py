"""The products of affine forms that a semidefinite program holds to be at least 0, and which to add next.

It starts from α(1 − α), β(1 − β) and −αβ for each neuron, which imply the triangle of linear bounds, and from some
faces of the box. Each round adds the face and the products of two neurons that the last solution breaks most.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.methods.euclidean.interior import Iterate, Semidefinite
from sepbench_verifiers.methods.euclidean.lifting import Lifting

PARALLEL = 1e-7
"""A face's normal that lies this close to the basis is not added to it."""
CUTS = 2
"""Products added in a round, for each neuron."""


@dataclass(frozen=True, eq=False)
class Products:
    """For the margin of one `clause` of a lifting. `pairs` (2, k) number the rows of `factors`.

    Each of the `faces` (k, 1 + d) is an affine form in the step that lies in [0, 1].
    """

    lifting: Lifting
    clause: int
    faces: Floats
    pairs: Ints

    @classmethod
    def first(cls, lifting: Lifting, clause: int, downhill: Floats) -> "Products":
        """With the face that stops a step in the direction `downhill`."""
        step = downhill / max(float(np.linalg.norm(downhill)), 1e-300)
        for _ in range(6):
            step = step / max(float(np.linalg.norm(step.clip(lifting.low, lifting.high))), 0.5)
        return cls(lifting, clause, _face(lifting, step), np.zeros((2, 0), dtype=np.int64))

    @cached_property
    def basis(self) -> Floats:
        """(d, r) orthonormal. The program's vector holds the step's coordinates in it."""
        basis = self.lifting.basis
        for normal in self.faces[:, 1:]:
            rest = normal - basis @ (normal @ basis)
            if np.linalg.norm(rest) > PARALLEL:
                rest -= basis @ (rest @ basis)
                basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
        return basis

    @cached_property
    def factors(self) -> Any:
        """A sparse matrix from (1, α, β, faces) to 1, α, β, τ, 1 − α, 1 − β, −β and the faces.

        Each has its greatest error added, so it is at least 0; but for −β, which is so only where α is not 0.
        """
        from scipy import sparse

        lifting, n, faces = self.lifting, self.lifting.neurons, len(self.faces)
        off = lifting.error[:n] / lifting.depth
        matrix = np.zeros((1 + 6 * n + faces, 1 + 2 * n + faces))
        matrix[:, 0] = np.concatenate([[1], 0 * off, off, 1 + off, np.ones(n), 1 + off, off, [2 * PARALLEL] * faces])
        signs = [[1, 0], [0, 1], [-1, -1], [-1, 0], [0, -1], [0, -1]]
        matrix[1 : 1 + 6 * n, 1 : 1 + 2 * n] = np.kron(signs, np.eye(n))
        matrix[1 + 6 * n :, 1 + 2 * n :] = np.eye(faces)
        return sparse.csr_array(matrix)

    @property
    def scale(self) -> float:
        """The margin is this many times the program's objective."""
        lifting, row = self.lifting, self.lifting.neurons + self.clause
        slope = np.linalg.norm(np.append(lifting.by_step[row], lifting.by_neuron[row]))
        return float(max(slope, abs(lifting.constant[row]) / 1e6, 1e-100))

    @cached_property
    def program(self) -> Semidefinite:
        lifting, n, ball = self.lifting, self.lifting.neurons, self.basis.shape[1]
        chosen = np.append(np.arange(n), n + self.clause)
        parts = [lifting.constant[chosen], lifting.by_step[chosen] @ self.basis, lifting.by_neuron[chosen]]
        rows, one, alpha = np.column_stack(parts), np.eye(1, 1 + ball + n), np.eye(n, 1 + ball + n, 1 + ball)
        beta = (lifting.height[:, None] * alpha - rows[:n]) / lifting.depth[:, None]
        faces = np.column_stack([self.faces[:, 0], self.faces[:, 1:] @ self.basis, np.zeros((len(self.faces), n))])
        objective = (rows[n] - one[0] * lifting.error[n + self.clause]) / self.scale
        a, b, _, not_a, not_b, minus_b = 1 + np.arange(6 * n).reshape(6, n)
        sides = 1 + 6 * n + np.arange(len(faces))
        own = [[[0], [0]], [a, not_a], [b, not_b], [a, minus_b], [0 * sides, sides]]
        first, second = np.concatenate([*own, self.pairs], 1)
        forms = np.concatenate([one, alpha, beta, faces])
        return Semidefinite(objective, ball, forms, self.factors[first], self.factors[second])

    def start(self) -> Floats:
        """Prices whose Lagrangian is positive definite, of about the size that they have at the optimum."""
        program, n = self.program, self.lifting.neurons
        others = len(self.faces) + self.pairs.shape[1]
        prices: Floats = np.repeat([0, 1, 3, 0.02, 1 + 0.3 * n], [1, 2 * n, n, others, 1]) * 4 / max(n, 1)
        # Without the products of different forms the matrix is definite, so this ends.
        for _ in range(60):
            matrix = program.lagrangian(prices)
            if len(matrix) == 1 or np.linalg.eigvalsh(matrix[1:, 1:])[0] > 0.1 / max(n, 1):
                break
            prices[1 + 2 * n : -1] /= 2
        least = matrix[0, 0] - matrix[0, 1:] @ np.linalg.solve(matrix[1:, 1:], matrix[1:, 0])
        prices[0] = least - (abs(least) + 1) / len(matrix)
        return prices

    def step(self, solution: Iterate) -> Floats:
        """The solution's mean step (d,), in units of ε."""
        mean = solution.root @ solution.root[0]
        step: Floats = self.basis @ mean[1 : 1 + self.basis.shape[1]] / mean[0]
        return step

    def tightened(self, solution: Iterate) -> "Products":
        """With the face and the products that `solution` breaks, and without those that it has no use for."""
        n, faces, prices = self.lifting.neurons, len(self.faces), solution.prices
        pushes, paid = prices[1 + 3 * n : 1 + 3 * n + faces], prices[1 + 3 * n + faces : -1]
        # Where the step would lie if the faces did not push it back.
        free = self.step(solution) - pushes @ self.faces[:, 1:] / (2 * prices[-1])
        usable = np.r_[: 1 + 3 * n, 1 + 6 * n : 1 + 6 * n + faces]
        vectors = self.factors[usable] @ (self.program.forms @ solution.root)
        # A breach counts for more between neurons that matter, as the price of their αβ tells.
        own = np.sqrt(prices[1 + 2 * n : 1 + 3 * n])
        usual = np.full(1 + faces, own.sum() / max(n, 1))
        weight = np.concatenate([usual[:1], own, own, own, usual[1:]])
        breach = np.triu(-(vectors @ vectors.T) * weight * weight[:, None], 1).flatten()
        worst = np.argsort(-breach)[: CUTS * n]
        added = usable[np.stack(np.unravel_index(worst[breach[worst] > 0], (len(usable), len(usable))))]
        left, right = (each @ solution.root for each in self.program.factors)
        kept = self.pairs[:, paid > np.einsum("ij,ij->i", left, right)[1 + 3 * n + faces :]]
        pairs = np.unique(np.concatenate([kept, added], 1), axis=1)
        return replace(self, faces=np.concatenate([self.faces, _face(self.lifting, free)]), pairs=pairs)


def _face(lifting: Lifting, step: Floats) -> Floats:
    """(0 or 1, 1 + d): the limits of the box that `step` breaks, added up in proportion."""
    inside = step.clip(lifting.low, lifting.high)
    normal = (inside - step) * (lifting.low < lifting.high)
    if not (length := np.linalg.norm(normal)) > 1e-3:
        return np.zeros((0, 1 + len(step)))
    face: Floats = np.append(-normal @ inside, normal)[None] / (length - normal @ inside)
    return face
