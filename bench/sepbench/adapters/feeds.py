"""From features to what a model takes: the user's own values, in their layout and precision."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sepbench.adapters.layers import Blank, Cast, Permute, Rescale
from sepbench.adapters.original import Form
from sepbench.adapters.probe import Probe
from sepbench.adapters.readings import LAYOUTS, Reading
from sepbench.contracts.domain import CHANNELS
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.schema import Column, Schema

Layers: TypeAlias = tuple[nn.Module, ...]


@dataclass(frozen=True)
class Units:
    """From features to the values that the user gave, times `factor`. A cell that has not moved is exactly theirs."""

    schema: Schema
    own: OwnRows | None = None
    factor: float = 1.0

    @classmethod
    def of(cls, probe: Probe, reading: Reading) -> "Units":
        schema, own = probe.schema, probe.own
        if reading.scaled:
            columns = tuple(map(_as_feature, schema.columns)) if schema.scales else schema.columns
            schema, own = replace(schema, columns=columns, shift=None, spread=None), None if schema.scales else own
        if reading.pixels is None:
            return cls(schema, own)
        if (white := white_of(cls(schema, own).values(probe.rows.x[:256]))) is None:
            raise probe.refusal("takes pixels, and the data's values lie neither in [0, 1] nor in [0, 255].")
        return cls(schema, own, reading.pixels / white)

    @property
    def plain(self) -> bool:
        """Whether the features are the values."""
        return self.own is None and self.factor == 1 and not self.schema.scales

    def values(self, x: Tensor) -> NDArray[np.float64]:
        values = self.schema.written(x)
        values = values if self.own is None else self.own.restore(x, values)
        if self.factor <= 1:
            return values if self.factor == 1 else values / round(1 / self.factor)
        # A pixel that was k/255 is k again, though float32(k/255) times 255 is not.
        levels = (values * self.factor).round()
        same = (levels / self.factor).astype(np.float32) == values.astype(np.float32)
        return np.where(same, levels, values * self.factor)

    def affine(self, dimension: int) -> tuple[Tensor, Tensor]:
        """(spread, shift), each (d,) float64: up to rounding, a value is feature·spread + shift."""
        if self.schema.spread is None or self.schema.shift is None:
            return torch.full((dimension,), self.factor, dtype=torch.float64), torch.zeros(dimension).double()
        return self.schema.spread * self.factor, self.schema.shift * self.factor


@dataclass(frozen=True)
class Feed:
    """Numbers for a model. `layout` only selects and rearranges the values. A frame's columns are called `names`."""

    units: Units
    dimension: int
    layout: Layers
    dtype: torch.dtype
    form: Form
    names: tuple[str, ...] | None = None
    blanks: bool = True
    """Whether a missing cell is NaN, as the user wrote it, and not the number that fills it among the features."""

    def __call__(self, x: Tensor) -> Any:
        rows = x if self.units.plain else torch.from_numpy(self.units.values(x)).to(x.device)
        for layer in self._exact:
            rows = layer.to(x.device)(rows)
        rows = rows.to(self.dtype, copy=True)
        if self.form == "tensor":
            return rows
        if self.form == "array":
            return rows.cpu().numpy()
        import pandas as pd

        return pd.DataFrame(rows.cpu().numpy(), columns=self.names and list(self.names), copy=False)

    @property
    def layers(self) -> Layers:
        """The same map in torch, to within float32's rounding.

        A model in float64 is given digits that the features lack. Proofs allow for those as the rounding of `Rescale`.
        """
        finer = self.units.own is not None and self.dtype == torch.float64
        scales = self.units.schema.scales or self.units.factor != 1
        before = [Rescale(*self.units.affine(self.dimension))] if scales or finer else []
        return (*before, *self._exact, *[Cast(self.dtype)] * (self.dtype != torch.float32))

    @property
    def features(self) -> tuple[int | None, ...]:
        """The feature in each cell of an input."""
        places = nn.Sequential(*self.layout).cpu()(torch.arange(self.dimension)[None])
        return tuple(places.flatten().tolist())

    @cached_property
    def _exact(self) -> Layers:
        gaps = {each.features.start: each.marker for each in self.units.schema.columns if each.marker is not None}
        return (Blank(gaps, self.dimension), *self.layout) if gaps and self.blanks else self.layout


@dataclass(frozen=True)
class TableFeed:
    """Some `columns` of the user's table, with pandas' dtypes: as a frame if they have `names`, and else an array."""

    units: Units
    dimension: int
    columns: tuple[Column, ...]
    names: Sequence[Any] | None
    dtype: torch.dtype
    """That of its columns of floats. Under float64, those that the user has in float32 stay so."""
    categorical: bool = False
    """Whether text comes as pandas' categories, which XGBoost and LightGBM ask for."""

    def __call__(self, x: Tensor) -> Any:
        import pandas as pd

        values, cells = self.units.values(x), {}
        for place, column in enumerate(self.columns):
            cells[place] = column.decode(values)
            if self.categorical and column.kind == "category":
                cells[place] = cells[place].astype(pd.CategoricalDtype([*column.categories]))
            elif self.dtype == torch.float32 and cells[place].dtype == np.float64:
                cells[place] = cells[place].astype(np.float32)
        table = pd.DataFrame(cells, copy=False)
        return table.to_numpy() if self.names is None else table.set_axis(list(self.names), axis=1)

    @property
    def features(self) -> tuple[int | None, ...]:
        """The feature in each column, or None for a category."""
        return tuple(None if column.kind == "category" else column.features.start for column in self.columns)


def white_of(values: NDArray[Any]) -> int | None:
    """The brightest value that these pixels can have, if they are pixels."""
    low, high = values.min(), values.max()
    return None if low < -1e-3 or high > 255.1 else 1 if high <= 1.001 else 255


def own_layout(probe: Probe) -> str | None:
    """Where the user's images have their channels. None unless they are images with several."""
    stored = _stored_layout(probe.shape)
    return stored and (LAYOUTS[1] if probe.schema.channels_last else stored)


def layouts(probe: Probe, layout: str | None, *, flat: bool) -> Iterator[Layers]:
    """The shapes in which a model may take the values, which all hold them in the same order. `flat` rows are first."""
    shape, stored = probe.shape, _stored_layout(probe.shape)
    turned: Layers = ()
    if stored and layout not in (None, stored):
        axes = (2, 3, 1) if stored == LAYOUTS[0] else (3, 1, 2)
        turned = (nn.Unflatten(1, shape), Permute(0, *axes))
    shapes = [shape] if stored else [probe.schema.shape or shape, shape]
    if len(plane := tuple(side for side in shape if side > 1)) == 2 and not stored:
        shapes += [(1, *plane), (*plane, 1), plane]
    shapes = [each for each in dict.fromkeys(shapes) if len(each) > 1 and math.prod(each) == math.prod(shape)]
    shaped = [turned] if turned else [(nn.Unflatten(1, each),) for each in shapes]
    flattened = (*turned, nn.Flatten()) if turned else ()
    yield from [flattened, *shaped] if flat else [*shaped[:1], flattened, *shaped[1:]]


def _stored_layout(shape: tuple[int, ...]) -> str | None:
    if len(shape) != 3 or min(shape) == 1:
        return None
    return LAYOUTS[1] if shape[2] in CHANNELS and shape[2] < shape[0] else LAYOUTS[0]


def _as_feature(column: Column) -> Column:
    """Once scaled, a number is a float."""
    return replace(column, whole=False, dtype=np.dtype(np.float64)) if column.kind == "number" else column
