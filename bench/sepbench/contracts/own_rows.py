"""The way back from float32 features to the very values that the user gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.overlap import row_hashes
from sepbench.host.mapped import blocks

_MOVES: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("moves", default=None)


@contextmanager
def moved_from(x: Tensor, origins: Tensor) -> Iterator[None]:
    """Meanwhile, each row of `x` is known to come from the test point in that row of `origins`.

    Float32 merges timestamps that are a minute apart, and an adversarial example must keep its own point's.
    """
    token = _MOVES.set((x, origins))
    try:
        yield
    finally:
        _MOVES.reset(token)


@dataclass(frozen=True, eq=False)
class OwnRows:
    """The features `x` (n, d) of the test points, which were made from the given `rows` (n,) of `values`.

    float32(0.37) is above 0.37, and a tree may split at 0.37. So a model is given the value, and not the feature.
    """

    x: Tensor
    values: NDArray[Any]
    rows: NDArray[np.int64]
    _guests: list["OwnRows"] = field(default_factory=list)

    @classmethod
    def of(cls, x: Tensor, values: NDArray[Any], rows: NDArray[np.int64]) -> "OwnRows | None":
        """None if the features are the values."""
        if all(np.array_equal(x[block].numpy(), values.take(rows[block], 0)) for block in blocks(x)):
            return None
        return cls(x, values, rows)

    @contextmanager
    def joined_by(self, x: Tensor, values: NDArray[Any]) -> Iterator[None]:
        """Meanwhile, new rows with the features `x` and these `values` are restored too."""
        self._guests.append(OwnRows(x.cpu(), values, np.arange(len(x))))
        try:
            yield
        finally:
            self._guests.pop()

    def restore(self, x: Tensor, values: NDArray[Any], points: Tensor | None = None) -> NDArray[np.float64]:
        """`values` (m, d), with the user's own wherever a cell of `x` (m, d) equals one in that column of the data.

        Where several values share a feature, that of the row's own point is taken: of `points`, or as `_points` finds.
        """
        x, values = x.detach().cpu().float(), values.astype(np.float64)
        points = self._points(x) if points is None else points.cpu()
        same = (x == self.x[points]).numpy()
        np.copyto(values, self.values[self.rows[points.numpy()]], where=same)
        if not same.all():
            keys, known = self._cells
            wanted = _keys(x)[~same]
            found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            values[~same] = np.where(keys[found] == wanted, known[found], values[~same])
        return self._guests[-1].restore(x, values) if self._guests else values

    def twins(self) -> Tensor:
        """The features of the points that have those of an earlier one, and other values."""
        first = _find(self.x, self._hashes).numpy()
        later = np.flatnonzero(first != np.arange(len(first)))
        return self.x[later[(self.values[self.rows[later]] != self.values[self.rows[first[later]]]).any(1)]]

    def _points(self, x: Tensor) -> Tensor:
        """The point that each row was `moved_from`; or else an equal one or, where that matters, the nearest."""
        if (moves := _MOVES.get()) and len(moves[0]):
            moved, origins = (each.detach().cpu().float() for each in moves)
            places = _find(x, row_hashes(moved).sort(stable=True))
            x = origins[places].where((moved[places] == x).all(1, keepdim=True), x)
        points = _find(x, self._hashes)
        if len(self._merged) and len(lost := (x != self.x[points]).any(1).nonzero()[:, 0]):
            lost = lost[torch.from_numpy(np.isin(_keys(x[lost]), self._merged).any(1))]
            for part in lost.split(1 + 2**22 // len(self.x)):
                points[part] = torch.cdist(x[part], self.x, p=1).argmin(1)
        return points

    @cached_property
    def _hashes(self) -> tuple[Tensor, Tensor]:
        hashes, order = row_hashes(self.x).sort(stable=True)
        return hashes, order

    @cached_property
    def _merged(self) -> NDArray[np.int64]:
        """The keys of the cells that stand for several whole numbers. Other values merge only by chance."""
        keys, known = self._cells
        found = []
        for at in blocks(self.x):
            values = self.values[self.rows[at]]
            large = np.abs(values) >= 2**24
            wanted = _keys(self.x[at])[large]
            found.append(wanted[known[np.searchsorted(keys, wanted)] != values[large]])
        return np.unique(np.concatenate(found))

    @cached_property
    def _cells(self) -> tuple[NDArray[np.int64], NDArray[Any]]:
        """The distinct cells' sorted keys, and their values. Pixels have few, however many images there are."""
        parts = [_distinct(_keys(self.x[at]).ravel(), self.values[self.rows[at]].ravel()) for at in blocks(self.x)]
        return _distinct(np.concatenate([keys for keys, _ in parts]), np.concatenate([values for _, values in parts]))


def _find(x: Tensor, among: tuple[Tensor, Tensor]) -> Tensor:
    """The place of each row of `x` among rows with these sorted hashes and places, if it is there."""
    hashes, order = among
    return order[torch.searchsorted(hashes, row_hashes(x)).clamp(max=len(order) - 1)]


def _keys(x: Tensor) -> NDArray[np.int64]:
    """A number for each cell of `x` (m, d), from its column and its bits."""
    return ((torch.arange(x.shape[1]) << 33) + x.contiguous().view(torch.int32)).numpy()


def _distinct(keys: NDArray[np.int64], values: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[Any]]:
    keys, first = np.unique(keys, return_index=True)
    return keys, values[first]
