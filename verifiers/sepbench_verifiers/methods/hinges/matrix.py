"""A matrix that multiplies blocks of columns quickly, whether it is dense or sparse."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

SPARSE = {torch.float32: 1.6, torch.float64: 3.5}
"""How much more an entry costs in a sparse product than in a dense one."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """The float64 `value` at each (`row`, `column`), and 0 elsewhere. Products have the precision of the columns."""

    row: Tensor
    column: Tensor
    value: Tensor
    shape: tuple[int, int]
    _forms: dict[torch.dtype, Tensor | Callable[[Tensor], Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def entries(self) -> float:
        """What one column costs, in the entries of a dense matrix."""
        return min(self.shape[0] * self.shape[1], SPARSE[torch.float32] * len(self.value))

    @cached_property
    def transposed(self) -> "Matrix":
        return Matrix(self.column, self.row, self.value, (self.shape[1], self.shape[0]))

    @cached_property
    def magnitude(self) -> "Matrix":
        return Matrix(self.row, self.column, self.value.abs(), self.shape)

    def rows(self, chosen: Tensor) -> Tensor:
        """Some rows, written out as the columns of a float64 tensor."""
        distinct, again = chosen.unique(return_inverse=True)
        place = chosen.new_full((self.shape[0],), -1).index_copy_(0, distinct, torch.arange(len(distinct)).to(chosen))
        at = place[self.row]
        (kept,) = (at >= 0).nonzero().T
        written = self.value.new_zeros(len(distinct), self.shape[1])
        return written.index_put_((at[kept], self.column[kept]), self.value[kept])[again].T

    def __matmul__(self, columns: Tensor) -> Tensor:
        form = self._form(columns.dtype)
        return form @ columns if isinstance(form, Tensor) else form(columns)

    def add_product(self, columns: Tensor, total: Tensor) -> None:
        """`total` += self @ `columns`."""
        form = self._form(columns.dtype)
        total.addmm_(form, columns) if isinstance(form, Tensor) else total.add_(form(columns))

    def _form(self, dtype: torch.dtype) -> Tensor | Callable[[Tensor], Tensor]:
        if dtype not in self._forms:
            value = self.value.to(dtype)
            if self.shape[0] * self.shape[1] <= SPARSE[dtype] * len(value):
                self._forms[dtype] = value.new_zeros(self.shape).index_put_((self.row, self.column), value)
            else:
                self._forms[dtype] = self._sparse(value)
        return self._forms[dtype]

    def _sparse(self, value: Tensor) -> Callable[[Tensor], Tensor]:
        order = self.row.int().argsort(stable=True)
        starts = torch.nn.functional.pad(self.row.bincount(minlength=self.shape[0]).cumsum(0), (1, 0)).int()
        index, value = self.column[order].int(), value[order]
        if value.dtype == torch.float32:
            # A sum of weighted rows is a sparse product, and torch does this one three times as fast as its own.
            return lambda columns: torch.embedding_bag(columns, index, starts[:-1], per_sample_weights=value)[0]
        with warnings.catch_warnings(action="ignore"):
            return torch.sparse_csr_tensor(starts, index, value, self.shape, check_invariants=False).matmul
