"""A matrix that multiplies blocks of columns quickly, whether it is dense or sparse."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

SPARSE = 2.5
"""How much more an entry costs in a sparse product than in a dense one."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """The float64 `value` at each (`row`, `column`), and 0 elsewhere. Products have the precision of the columns."""

    row: Tensor
    column: Tensor
    value: Tensor
    shape: tuple[int, int]
    _forms: dict[torch.dtype, tuple[Tensor, ...]] = field(default_factory=dict, init=False)

    @cached_property
    def entries(self) -> float:
        """What one column costs, in the entries of a dense matrix."""
        return min(self.shape[0] * self.shape[1], SPARSE * len(self.value))

    @cached_property
    def transposed(self) -> "Matrix":
        return Matrix(self.column, self.row, self.value, (self.shape[1], self.shape[0]))

    @cached_property
    def magnitude(self) -> "Matrix":
        return Matrix(self.row, self.column, self.value.abs(), self.shape)

    def rows(self, chosen: Tensor) -> Tensor:
        """Some distinct rows, written out as the columns of a float64 tensor."""
        place = chosen.new_full((self.shape[0],), -1).index_copy_(0, chosen, torch.arange(len(chosen)).to(chosen))
        at = place[self.row]
        kept = at >= 0
        return self.value.new_zeros(self.shape[1], len(chosen)).index_put_(
            (self.column[kept], at[kept]), self.value[kept]
        )

    def __matmul__(self, columns: Tensor) -> Tensor:
        form = self._form(columns.dtype)
        if len(form) == 1:
            return form[0] @ columns
        index, starts, weights = form
        # A sum of weighted rows is a sparse product, and torch does this one twice as fast as its own.
        return torch.embedding_bag(columns, index, starts, per_sample_weights=weights)[0]

    def add_product(self, columns: Tensor, total: Tensor) -> None:
        """`total` += self @ `columns`."""
        form = self._form(columns.dtype)
        total.addmm_(form[0], columns) if len(form) == 1 else total.add_(self @ columns)

    @cached_property
    def _order(self) -> Tensor:
        return self.row.argsort(stable=True)

    def _form(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if dtype not in self._forms:
            value = self.value.to(dtype)
            if self.entries == self.shape[0] * self.shape[1]:
                self._forms[dtype] = (value.new_zeros(self.shape).index_put_((self.row, self.column), value),)
            else:
                counts = self.row.bincount(minlength=self.shape[0])
                self._forms[dtype] = (self.column[self._order], counts.cumsum(0) - counts, value[self._order])
        return self._forms[dtype]
