"""Labelled points that are read in pieces, so that the floor never copies a dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Split
from sepbench.host.mapped import release

PIECE = 2**21
"""How many numbers are read at once."""


@dataclass(frozen=True)
class Points:
    """The `rows` (n,) of the tensors `parts` laid end to end, with their labels `y` (n,)."""

    parts: tuple[Tensor, ...]
    rows: Tensor
    y: Tensor
    bounds: Tensor | None = None
    """(·, 2, d): the box of each row of a single part."""
    unit: Tensor | None = None
    """(d,) float64: what the values are divided by as they are read."""

    @classmethod
    def of(cls, splits: Sequence[Split]) -> "Points":
        y = torch.cat([split.y for split in splits])
        bounds = splits[0].bounds if len(splits) == 1 else None
        return cls(tuple(split.x.detach() for split in splits), torch.arange(len(y), device=y.device), y, bounds)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, chosen: slice | Tensor) -> "Points":
        return replace(self, rows=self.rows[chosen], y=self.y[chosen])

    @property
    def dimension(self) -> int:
        return self.parts[0].shape[1]

    def read(self, columns: slice = slice(None)) -> Tensor:
        """A copy of these points' values in `columns`."""
        if self.unit is not None:
            return replace(self, unit=None).read(columns) / self.unit[columns]
        step, found = max(1, 8 * PIECE // self.dimension), []
        if len(self) <= step:
            return self._read(columns)
        for start in range(0, len(self), step):
            found.append(self[start : start + step]._read(columns))
            release()  # To touch a few columns of a mapped row may bring all of it into memory.
        return torch.cat(found)

    def _read(self, columns: slice) -> Tensor:
        parts = [part[:, columns] for part in self.parts]
        if len(parts) == 1:
            return parts[0].index_select(0, self.rows)
        values, start = parts[0].new_empty(len(self), parts[0].shape[1]), 0
        for part in parts:
            here = (self.rows >= start) & (self.rows < start + len(part))
            values[here] = part.index_select(0, self.rows[here] - start)
            start += len(part)
        return values

    def moves(self, threat: Threat, box: Box | None) -> Moves:
        bounds = None if self.bounds is None else self.bounds[self.rows]
        return Moves.of(Split(self.read(), self.y, bounds), threat, box)

    def pieces(self) -> Iterator[Tensor]:
        """All values, a few whole rows at a time."""
        step = max(1, PIECE // self.dimension)
        for start in range(0, len(self), step):
            yield self[start : start + step].read()
            if start // step % 8 == 7:
                release()

    def sample(self, count: int) -> "Points":
        """A random `count` of the points. It is always the same, and a smaller one is a part of it."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return self if count >= len(self) else self[order[:count].to(self.y.device)]

    def groups(self, box: Box | None) -> Tensor | None:
        """(n,) ids, equal for points that agree wherever no adversary may move them. None if all may be moved."""
        if box is None or not box.fixed:
            return None
        columns = sorted({*box.fixed, *(feature for feature, _ in box.missing)})
        ids = torch.zeros_like(self.y)
        for values in torch.cat([x.where(box.frozen(x), 0)[:, columns] for x in self.pieces()]).T:
            ids = (ids * len(self) + values.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
        return ids
