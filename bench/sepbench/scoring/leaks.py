"""Catches a defense that has come by its test points, or has changed the data that it was lent."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench.contracts.overlap import row_hashes
from sepbench.contracts.setting import Setting
from sepbench.host.mapped import blocks

_LEAST, _MOST = 8, 256
"""Test points that are looked for. A few could be there by chance."""


def holds_test_points(arrays: Iterable[Any], x: Tensor, setting: Setting) -> bool:
    """Whether most rows of `x` are among the rows of `arrays`. Those that are in the setting's data do not count."""
    wanted = _hashes(x[:_MOST], setting.dimension).unique()

    def among(some: Iterable[Any]) -> Tensor:
        return torch.isin(wanted, torch.cat([wanted[:0], *(_hashes(array, setting.dimension) for array in some)]))

    held = among(arrays)
    if int(held.sum()) < _LEAST:
        return False
    unseen = ~among(_lent(setting)[:3])
    return int((held & unseen).sum()) >= max(_LEAST, int(unseen.sum()) / 2)


def marks(setting: Setting) -> list[Tensor]:
    """Copies of some rows of the setting's data, from all over it."""
    return [data[:: 1 + len(data) // _MOST].clone() for data in _lent(setting)]


def _lent(setting: Setting) -> list[Tensor]:
    return [setting.train.x, setting.validation.x, setting.unlabeled, setting.train.y, setting.validation.y]


def _hashes(array: Any, dimension: int) -> Tensor:
    """(n,) one number for each row, as float32. An array whose rows are not inputs has none."""
    real = array.dtype.kind in "fiub" if isinstance(array, np.ndarray) else array.layout == torch.strided
    found = [torch.zeros(0, dtype=torch.int64)]
    if real and array.ndim > 1 and np.prod(array.shape[1:]) == dimension:
        for rows in blocks(array):
            part = torch.from_numpy(array[rows].astype(np.float32)) if isinstance(array, np.ndarray) else array[rows]
            found.append(row_hashes(part.reshape(-1, dimension)))
    return torch.cat(found)
