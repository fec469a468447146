"""How a user's data became features, and the way back: columns, categories, missing cells, scaling and layout."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError, suggest

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_CATEGORIES = 1000
_MOST_DECIMALS = 6
_SAMPLED = 1000


@dataclass(frozen=True)
class Column:
    """One column of a table, and the features that stand for it.

    A number is one feature, and so is a flag (True or False). A category is one 0/1 feature for each of its values,
    all 0 where the cell is missing. A number or flag with missing cells holds `fill` there, and 1 in its `marker`.
    """

    name: Hashable
    kind: Literal["number", "flag", "category"]
    features: range
    dtype: Any
    """The column's dtype in pandas."""
    fixed: bool
    """Whether no adversary may change it. Flags and categories are always fixed."""
    categories: tuple[Any, ...] = ()
    whole: bool = False
    """Whether every value is an integer."""
    gaps: bool = False
    """Whether any cell is missing."""
    fill: float = 0.0
    marker: int | None = None

    def encode(self, cells: "Series[Any]", x: NDArray[np.float64]) -> None:
        """Write the features of `cells` into `x` (n, d)."""
        import pandas as pd

        absent = cells.isna().to_numpy()
        if absent.any() and not self.gaps:
            raise InputError(f"column {self.name!r}: row {absent.argmax()} is missing, and no cell of the data was.")
        if self.kind == "category":
            codes = pd.Index(self.categories, dtype=object).get_indexer(pd.Index(cells, dtype=object))
            if (unknown := (codes < 0) & ~absent).any():
                raise InputError(f"column {self.name!r}: {cells.iloc[int(unknown.argmax())]!r} is a new category.")
            x[np.flatnonzero(~absent), self.features.start + codes[~absent]] = 1
            return
        x[:, self.features.start] = np.where(absent, self.fill, _numbers(cells))
        if self.marker is not None:
            x[:, self.marker] = absent

    def decode(self, x: NDArray[np.float64]) -> "Series[Any]":
        """The cells that the unscaled features `x` (n, d) stand for; the nearest ones, where they stand for none."""
        import pandas as pd

        own = x[:, self.features.start : self.features.stop]
        if self.kind == "category":
            cells = np.array([*self.categories, np.nan], dtype=object)
            return pd.Series(cells[np.where(self.gaps & (own.max(1) < 0.5), -1, own.argmax(1))], dtype=self.dtype)
        absent = np.zeros(len(x), dtype=bool) if self.marker is None else x[:, self.marker] > 0.5
        if self.kind == "flag":
            return pd.Series(np.where(absent, np.nan, (own[:, 0] > 0.5).astype(object)), dtype=self.dtype)
        numbers = pd.Series(np.where(absent, np.nan, own[:, 0]))
        if self.fixed and self.whole:
            return numbers.round().astype(self.dtype)
        return numbers.astype(np.float32) if self.dtype == np.float32 else numbers


@dataclass(frozen=True, eq=False)
class Schema:
    """Features are (value − `shift`) / `spread`. Those of `columns` come first, in order, and then their markers.

    Arrays have no `columns`. The default is for data that is as the user gave it.
    """

    columns: tuple[Column, ...] = ()
    shift: Tensor | None = field(default=None, repr=False)
    spread: Tensor | None = field(default=None, repr=False)
    """With `shift`, (d,) float64; both are None if nothing was scaled."""
    channels_last: bool = False
    """Whether the user's images were (height, width, channels). Features are always channels first."""
    label: str | None = None
    """The name of the column of labels."""
    decimals: NDArray[np.int64] | None = field(default=None, repr=False)
    """With `shift`, the decimal places that each feature had before scaling, or −1 if it had many."""
    captions: tuple[str, ...] = ()
    """What reports call the features of data without `columns`. No model is matched to them."""

    @classmethod
    def of(
        cls, table: "DataFrame", fixed: Collection[Hashable] = (), training: NDArray[np.int64] | None = None
    ) -> "Schema":
        """The schema of a table of features. Missing cells are filled with the median of the rows `training`."""
        if table.columns.has_duplicates:
            raise InputError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}.")
        _require(fixed, list(table.columns), "fixed")
        columns: list[Column] = []
        for name, cells in table.items():
            start = columns[-1].features.stop if columns else 0
            columns.append(_column(name, cells, start, name in fixed, training))
        if not columns:
            raise InputError("there is no column of features.")
        marked = [place for place, column in enumerate(columns) if column.gaps and column.kind != "category"]
        for marker, place in enumerate(marked, columns[-1].features.stop):
            columns[place] = replace(columns[place], marker=marker)
        return cls(tuple(columns))

    @property
    def names(self) -> tuple[Hashable, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A name for each feature of a table: `age`, `job=chef`, `income is missing`."""
        names = [
            name
            for column in self.columns
            for name in [f"{column.name}={value}" for value in column.categories] or [str(column.name)]
        ]
        return (*names, *(f"{column.name} is missing" for column in self.columns if column.marker is not None))

    def scaled(self, how: Literal["minmax", "standard"], training: NDArray[np.float64]) -> "Schema":
        """This schema, scaling numbers by the unscaled features `training` (n, d). A constant is only shifted."""
        span = np.ptp(training, axis=0)
        shift, spread = (training.min(0), span) if how == "minmax" else (training.mean(0), training.std(0))
        # Equal values can have a standard deviation of 1e-17, so it is the range that tells a constant.
        spread = np.where(span > 0, spread, 1.0)
        shift[self._indicators], spread[self._indicators] = 0.0, 1.0
        decimals, sample = np.full(len(span), -1), training[:_SAMPLED]
        for places in reversed(range(_MOST_DECIMALS + 1)):
            decimals[(sample.round(places) == sample).all(0)] = places
        return replace(self, shift=torch.from_numpy(shift), spread=torch.from_numpy(spread), decimals=decimals)

    def scale(self, values: NDArray[Any]) -> NDArray[Any]:
        """Features from `values` (..., d) in the user's units."""
        if self.shift is None or self.spread is None:
            return values
        return (values - self.shift.numpy()) / self.spread.numpy()  # type: ignore[no-any-return]

    def unscale(self, x: Tensor) -> Tensor:
        """The features `x` (..., d) in the user's units, computed in float64 and returned in the dtype of `x`."""
        if self.shift is None or self.spread is None:
            return x
        return (x.double() * self.spread.to(x.device) + self.shift.to(x.device)).to(x.dtype)

    def written(self, x: Tensor) -> NDArray[np.float64]:
        """`unscale(x)` for a tree, whose thresholds are often values of the data: 57, and not 56.9999997.

        A value is taken as the user would have written it, wherever that has the same float32 feature.
        """
        x = x.detach().cpu()
        values = self.unscale(x.double()).numpy()
        if self.shift is None or self.decimals is None:
            return values
        power = 10.0**self.decimals
        rounded = (values * power).round() / power
        same = (self.decimals >= 0) & (self.scale(rounded).astype(np.float32) == x.float().numpy())
        return np.where(same, rounded, values)

    def values(self, x: Tensor) -> Tensor:
        """What a network of the user's takes: `unscale(x)` without the markers. Affine, and differentiable."""
        return self.unscale(x)[..., : self.columns[-1].features.stop if self.columns else None]

    def encode(self, table: "DataFrame") -> NDArray[np.float64]:
        """The features (n, d) of a table, whose columns are found by name. They hold no NaN."""
        _require(self.names, list(table.columns), "the table")
        x = np.zeros((len(table), len(self.feature_names)))
        for column in self.columns:
            column.encode(table[column.name], x)
        return self.scale(x)

    def decode(self, x: Tensor) -> "DataFrame":
        """The table that the features `x` (n, d) stand for, with the user's names, units, dtypes and missing cells.

        Integer columns that an adversary may move come back as floats. An array's columns are numbered from 0.
        """
        import pandas as pd

        values = self.written(x)
        if not self.columns:
            return pd.DataFrame(values)
        return pd.DataFrame({column.name: column.decode(values) for column in self.columns})

    def box(
        self, ranges: Mapping[Hashable, tuple[float, float]] | None = None, within: Box | None = None
    ) -> Box | None:
        """What an adversary may do to a table's features, or None if it may do anything.

        `ranges` bound columns of numbers, in the user's units. `within` bounds their features, after scaling.
        """
        ranges, indicators = ranges or {}, self._indicators
        fixed = [feature for column in self.columns if column.fixed for feature in column.features]
        missing = [(column.features.start, column.marker) for column in self.columns if column.marker is not None]
        if not (ranges or fixed or missing):
            return within
        numbers = {column.name: column.features.start for column in self.columns if column.kind == "number"}
        _require(ranges, numbers, "ranges")
        ends = np.tile([[-math.inf], [math.inf]], len(self.feature_names))
        for name, span in ranges.items():
            ends[:, numbers[name]] = span
        low, high = torch.from_numpy(self.scale(ends))
        if within is not None:
            outer = within.ends(low)
            low, high, fixed = low.maximum(outer[0]), high.minimum(outer[1]), [*fixed, *within.fixed]
        low[indicators], high[indicators] = 0, 1
        return Box(low, high, fixed, missing)

    @property
    def _indicators(self) -> list[int]:
        """The features that are always 0 or 1."""
        own = [feature for column in self.columns if column.kind != "number" for feature in column.features]
        return own + [column.marker for column in self.columns if column.marker is not None]


def _column(
    name: Hashable, cells: "Series[Any]", start: int, fixed: bool, training: NDArray[np.int64] | None
) -> Column:
    import pandas as pd

    held, gaps = pd.api.types.infer_dtype(cells, skipna=True), bool(cells.isna().any())
    one = range(start, start + 1)
    if held == "boolean":
        return Column(name, "flag", one, cells.dtype, fixed=True, gaps=gaps)
    if cells.isna().all() or held in ("integer", "floating", "mixed-integer-float", "decimal"):
        numbers = _numbers(cells)
        if np.isinf(numbers).any():
            raise InputError(f"column {name!r}: row {np.isinf(numbers).argmax()} is infinite.")
        known = numbers[~np.isnan(numbers)]
        seen = known if training is None else numbers[training][~np.isnan(numbers[training])]
        # The lower median is one of the values, so it lies in whatever range they do.
        fill = next((float(np.quantile(each, 0.5, method="lower")) for each in (seen, known) if len(each)), 0.0)
        return Column(name, "number", one, cells.dtype, fixed, whole=not (known % 1).any(), gaps=gaps, fill=fill)
    categories = tuple(cells.astype("category").cat.categories)
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"column {name!r} has {len(categories):,} categories, and the limit is {MAX_CATEGORIES:,}. Leave it out."
        )
    return Column(name, "category", range(start, start + len(categories)), cells.dtype, True, categories, gaps=gaps)


def _numbers(cells: "Series[Any]") -> NDArray[np.float64]:
    return cells.to_numpy(np.float64, na_value=np.nan)


def _require(names: Collection[Hashable], known: Collection[Hashable], who: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{who}: there is no column {name!r}. {suggest(str(name), map(str, known))}")
