"""True upper bounds on the spectral norms of a network's linear maps. None comes from power iteration."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.operators.maps import Blocks, Conv, Dense, Linear

LEEWAY = 1 + 1e-9
"""For the float64 rounding of an eigenvalue."""
MAX_PRODUCTS = 3e9
"""The most multiplications for one norm or one product of matrices. Beyond it, a cruder bound serves."""


def norm_work(step: Linear) -> float:
    """Of finding the norms that involve one map, in about nanoseconds."""
    products = 0.0
    if isinstance(step, Dense | Blocks):
        products = min(step.weight.shape) * step.weight.numel()
    elif isinstance(step, Conv):
        products = 40 * step.outputs * min(step.weight.shape[:2]) * step.weight.shape[1] * math.prod(step.stride)
    return 0.5 * min(products, 3 * MAX_PRODUCTS) + 500 * step.outputs


def matrix_norm(matrix: Any) -> float:
    """Exact for a dense matrix, and for a sparse one that permutes, scales, copies or pools without overlap."""
    if not min(matrix.shape):
        return 0.0
    small = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    if isinstance(small, np.ndarray) and len(small) * small.size <= 3 * MAX_PRODUCTS:
        return math.sqrt(max(0.0, np.linalg.eigvalsh(small @ small.T)[-1])) * LEEWAY
    # No eigenvalue of a matrix exceeds its largest absolute row sum.
    size = abs(matrix)
    sums = (float((each @ (each.T @ np.ones(each.shape[0]))).max()) for each in (size, size.T))
    return min(math.sqrt(min(sums)), math.sqrt((size * size).sum())) * LEEWAY


def conv_norm(conv: Conv, torus: tuple[int, int] | None = None) -> float:
    """The norm of the same convolution on a torus, which is that of its worst frequency (Sedghi et al. 2019).

    By default the torus holds the padded image, and then the convolution is a part of the matrix on it.
    """
    weight = conv.weight.cpu().numpy()
    sides = torus or tuple(side + 2 * pad for side, pad in zip(conv.shape[1:], conv.padding, strict=True))
    (down, right), (outputs, inputs) = conv.stride, weight.shape[:2]
    height, width = -(-sides[0] // down), -(-sides[1] // right)
    # With a stride, each offset within it acts as a channel of a smaller image.
    rows, columns = -(-conv.span[0] // down), -(-conv.span[1] // right)
    taps = np.zeros((outputs, inputs, rows * down, columns * right))
    taps[:, :, : conv.span[0] : conv.dilation[0], : conv.span[1] : conv.dilation[1]] = weight
    taps = taps.reshape(conv.groups, -1, inputs, rows, down, columns, right).transpose(3, 5, 0, 1, 2, 4, 6)
    taps = taps.reshape(rows, columns, conv.groups, outputs // conv.groups, -1)
    short, long = sorted(taps.shape[3:])
    if rows * columns == 1:
        height = width = 1
    if 4 * height * width * conv.groups * short**2 * long > MAX_PRODUCTS:
        # Each input is read by at most rows·columns outputs.
        return math.sqrt(rows * columns) * max(map(matrix_norm, weight.reshape(*taps.shape[2:4], -1)))
    taps = taps if taps.shape[3] == short else taps.swapaxes(3, 4)
    largest = 0.0
    for first in range(height // 2 + 1):
        line = np.tensordot(np.exp(2j * np.pi * first * np.arange(rows) / height), taps, 1)
        for second in range(width):
            matrices = np.tensordot(np.exp(2j * np.pi * second * np.arange(columns) / width), line, 1)
            largest = max(largest, float(np.linalg.eigvalsh(matrices @ matrices.conj().swapaxes(1, 2)).max()))
    return math.sqrt(largest) * LEEWAY


@dataclass(frozen=True, eq=False)
class Filter:
    """A convolution, after a linear map that stretches by at most `gain`. `torus` is the image that it wraps round."""

    conv: Conv | None
    gain: float
    torus: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class Chain:
    """A product of linear maps: a dense or sparse `matrix`, after a `filter` if there is one.

    Matrices are multiplied out, since the norm of a product may be far below the product of the norms.
    """

    matrix: Any
    filter: Filter | None = None

    @classmethod
    def identity(cls, size: int, before: Filter | None = None) -> "Chain":
        from scipy import sparse

        return cls(sparse.csr_array(sparse.identity(size)), before)

    @cached_property
    def norm(self) -> float:
        if self.filter is None:
            return matrix_norm(self.matrix)
        conv, gain, matrix = self.filter.conv, self.filter.gain, self.matrix
        if conv is None:
            return gain * matrix_norm(matrix)
        if not isinstance(matrix, np.ndarray) and matrix.nnz:
            # A batch norm scales whole channels, which the kernel can take over.
            scale = abs(matrix).max(0).toarray().reshape(len(conv.weight), -1).max(1)
            conv = replace(conv, weight=conv.weight * conv.weight.new_tensor(scale)[:, None, None, None])
            shrunk = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
            matrix = matrix.multiply(shrunk.repeat(conv.outputs // len(scale))[None]).tocsr()
        return gain * matrix_norm(matrix) * conv_norm(conv, self.filter.torus)

    @property
    def column_norm(self) -> float:
        """The most that a vector of ℓ1 length 1 is stretched, in ℓ2."""
        if self.filter is None:
            return math.sqrt((self.matrix * self.matrix).sum(0).max()) * LEEWAY
        return self.norm

    def then(self, step: Linear) -> "Chain":
        """`step` applied to this chain's output."""
        if isinstance(step, Conv):
            torus = self._torus(step)
            return Chain.identity(step.outputs, Filter(step, self.norm if torus is None else 1.0, torus))
        if isinstance(step, Blocks):
            return Chain.identity(step.outputs, Filter(None, self.norm * matrix_norm(step.weight.cpu().numpy())))
        matrix, dense = _matrix_of(step), isinstance(self.matrix, np.ndarray)
        if (dense or isinstance(step, Dense)) and self._products(step, dense) > MAX_PRODUCTS:
            return Chain(matrix, Filter(None, self.norm))
        return Chain(matrix @ self.matrix, self.filter)

    def plus(self, other: "Chain") -> "Chain":
        """The sum of two chains from the same input."""
        if self.filter is other.filter:
            return Chain(self.matrix + other.matrix, self.filter)
        return Chain.identity(self.matrix.shape[0], Filter(None, self.norm + other.norm))

    def _products(self, step: Linear, dense: bool) -> float:
        if dense:
            return float(step.outputs * self.matrix.shape[1] * (step.inputs if isinstance(step, Dense) else 50))
        return float(50 * step.outputs * self.matrix.shape[1])

    def _torus(self, conv: Conv) -> tuple[int, int] | None:
        """The image's sides, if this chain only pads it circularly, by no more than `conv` then takes off again."""
        matrix, (channels, height, width) = self.matrix, conv.shape
        if self.filter is not None or isinstance(matrix, np.ndarray) or conv.padding != (0, 0):
            return None
        if (np.diff(matrix.indptr) != 1).any() or (matrix.data != 1).any():
            return None
        index = matrix.indices.reshape(conv.shape)
        rows, columns = len(np.unique(index[0, :, 0])), len(np.unique(index[0, 0]))
        tile = index[:, :rows, :columns]
        wraps = (index == tile[:, np.arange(height) % rows][:, :, np.arange(width) % columns]).all()
        covered = tuple(side * step for side, step in zip(conv.output_shape[1:], conv.stride, strict=True))
        distinct = len(np.unique(tile)) == channels * rows * columns
        return (rows, columns) if wraps and distinct and covered == (rows, columns) else None


def _matrix_of(step: Linear) -> Any:
    from scipy import sparse

    if isinstance(step, Dense):
        return step.weight.cpu().numpy()
    rows, columns, values = (each.cpu().numpy() for each in step.entries)
    return sparse.csr_array((values, (rows, columns)), (step.outputs, step.inputs))
