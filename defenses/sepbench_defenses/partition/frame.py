"""The coordinates in which a partition is drawn: the input's own, or its top principal components."""

from dataclasses import dataclass

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, blocks, length
from sepbench_verifiers.problems.norms import L1, L2


def principal_axes(points: Floats) -> tuple[Floats, Floats, Floats]:
    """The mean (d,), the variances (r,) in descending order, and their orthonormal axes (r, d)."""
    mean = points.mean(0, dtype=np.float64)
    if len(points) < points.shape[1]:
        _, singular, axes = np.linalg.svd(points - mean, full_matrices=False)
        variances = singular**2
    else:
        parts = (points[rows] - mean for rows in blocks(*points.shape))
        variances, columns = np.linalg.eigh(sum(part.T @ part for part in parts))
        variances, axes = variances[::-1], columns.T[::-1]
    # Libraries differ in the sign that they give an axis.
    signs = np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(1)])
    return mean, np.maximum(variances, 0) / len(points), np.ascontiguousarray(axes * signs[:, None])


@dataclass(frozen=True)
class Frame:
    """Maps inputs x (n, d) to z = axes·(x − mean), of shape (n, k). Without `axes`, z = x."""

    inputs: int
    axes: Floats | None = None
    mean: Floats | float = 0.0

    @classmethod
    def principal(cls, points: Floats, components: int) -> "Frame":
        if components > min(points.shape):
            raise sepbench.NotApplicable(
                f"project={components}: {len(points)} unlabeled points in {points.shape[1]} dimensions have only "
                f"{min(points.shape)} principal components. Use fewer."
            )
        mean, _, axes = principal_axes(points)
        return cls(points.shape[1], axes[:components].copy(), mean)

    @property
    def dimension(self) -> int:
        return self.inputs if self.axes is None else len(self.axes)

    def coordinates(self, x: Floats) -> Floats:
        """z for each row, bit for bit the same in any batch, which a BLAS product would not be."""
        if self.axes is None:
            return x
        z = np.empty((len(x), self.dimension))
        for rows in blocks(*x.shape):
            z[rows] = np.einsum("nd,kd->nk", x[rows] - self.mean, self.axes)
        return z

    def lift(self, z: Floats) -> Floats:
        """The input with coordinates z that lies in the principal subspace."""
        return z if self.axes is None else np.einsum("nk,kd->nd", z, self.axes) + self.mean

    def forward(self, moves: Floats) -> Floats:
        """How moves of the input change z."""
        return moves if self.axes is None else moves @ self.axes.T

    def backward(self, moves: Floats) -> Floats:
        """The moves of the input, shortest in ℓ2, that change z as given."""
        return moves if self.axes is None else moves @ self.axes

    def stretch(self, norm: float, p: float) -> float:
        """A bound on the ℓp length of the change in z when the input moves by 1 in ℓ`norm`."""
        if self.axes is None:
            return sepbench.norm_ratio(norm, p, self.inputs)
        if norm == L1:  # Exact, since the ball's corners are the features' own axes.
            return float(length(self.axes.T, p).max())
        by_axis = float(length(length(self.axes, sepbench.dual_norm(norm)), p))
        through_l2 = sepbench.norm_ratio(norm, L2, self.inputs) * L2.ratio(p, self.dimension)
        return min(by_axis, through_l2)
