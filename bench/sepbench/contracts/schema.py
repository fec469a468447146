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
from sepbench.contracts.division import as_array
from sepbench.contracts.errors import InputError, suggest
from sepbench.host.mapped import blocks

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
    blank: Any = math.nan
    """What stood in its missing cells, since an encoder tells None from NaN."""

    def encode(self, cells: "Series[Any]", x: NDArray[np.float64]) -> None:
        """Write the features of `cells` into `x` (n, d)."""
        import pandas as pd

        absent = cells.isna().to_numpy()
        if absent.any() and not self.gaps:
            raise InputError(
                f"column {self.name!r}: row {cells.index[absent][0]} is missing, and no cell of the data was."
            )
        if self.kind == "category":
            codes, held = pd.factorize(cells)
            codes = np.r_[pd.Index(self.categories, dtype=object).get_indexer(pd.Index(held, dtype=object)), -1][codes]
            if (unknown := (codes < 0) & ~absent).any():
                raise InputError(f"column {self.name!r}: {cells.iloc[int(unknown.argmax())]!r} is a new category.")
            x[np.flatnonzero(~absent), self.features.start + codes[~absent]] = 1
            return
        try:
            x[:, self.features.start] = cells.to_numpy(np.float64, na_value=self.fill)
        except (TypeError, ValueError):
            raise InputError(f"column {self.name!r}: expected numbers, got {cells.dtype}.") from None
        if self.marker is not None:
            x[:, self.marker] = absent

    def decode(self, x: NDArray[np.float64]) -> "Series[Any]":
        """The cells that the unscaled features `x` (n, d) stand for; the nearest ones, where they stand for none."""
        import pandas as pd

        own = x[:, self.features.start : self.features.stop]
        if self.kind == "category":
            cells = np.array([*self.categories, self.blank], dtype=object)
            return pd.Series(cells[np.where(self.gaps & (own.max(1) < 0.5), -1, own.argmax(1))], dtype=self.dtype)
        absent = np.zeros(len(x), dtype=bool) if self.marker is None else x[:, self.marker] > 0.5
        if self.kind == "flag":
            return pd.Series(np.where(absent, self.blank, (own[:, 0] > 0.5).astype(object)), dtype=self.dtype)
        numbers = pd.Series(np.where(absent, np.nan, own[:, 0]))
        numbers = numbers.round() if self.fixed and self.whole else numbers
        if self.dtype.kind in "iu" and is_whole(known := numbers.dropna().to_numpy()):
            fits = np.iinfo(getattr(self.dtype, "numpy_dtype", self.dtype))
            if ((known >= fits.min) & (known <= fits.max)).all():
                return numbers.astype(self.dtype)
        return numbers.astype(np.float32) if self.dtype == np.float32 else numbers


@dataclass(frozen=True, eq=False)
class Schema:
    """Features are (value − `shift`) / `spread`. Those of `columns` come first, in order, and then their markers.

    An array has `columns`, numbered from 0, only if it has missing cells. The default is for data with no user.
    """

    columns: tuple[Column, ...] = ()
    shift: Tensor | None = field(default=None, repr=False)
    spread: Tensor | None = field(default=None, repr=False)
    """With `shift`, (d,) float64; both are None if nothing was scaled."""
    channels_last: bool = False
    """Whether the user's images were (height, width, channels), and were turned to channels first."""
    label: str | None = None
    """The name of the column of labels."""
    decimals: NDArray[np.int64] | None = field(default=None, repr=False)
    """With `shift`, the decimal places that each feature had before scaling, or −1 if it had many."""
    captions: tuple[str, ...] = ()
    """What reports call the features of data without `columns`. No model is matched to them."""
    shape: tuple[int, ...] | None = None
    """That of one row of the user's array. None for a table."""
    dtype: type = np.float32
    """np.float32 if that holds the values of the user's array as they are meant, and else np.float64."""
    whole: tuple[int, ...] = ()
    """The features that stand for a user's column of whole numbers. Pixels are not among them."""
    labels: tuple[Any, ...] = ()
    """Each class as the user wrote it: a number, a flag or text. Without them, its name stands for it."""
    left_out: tuple[Hashable, ...] = ()
    """The dates and identifiers of the user's file, which `keep=` would make features."""
    decoded: bool = False
    """Whether the rows were made here from image files, so that the user has never seen their values."""
    divisor: float = 1.0
    """What the values of the user's file were divided by, before anything else: 255 under `scale=pixels`."""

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
        return cls(tuple(columns), whole=tuple(column.features.start for column in columns if column.whole))

    @classmethod
    def of_array(cls, rows: NDArray[Any], training: NDArray[np.int64] | None = None) -> "Schema":
        """The schema of `rows` (n, ...). NaN marks a missing cell, as in a table."""
        flat, schema = rows.reshape(len(rows), -1), cls()
        if any(np.isnan(flat[block]).any() for block in blocks(flat)):
            import pandas as pd

            schema = cls.of(pd.DataFrame(flat), training=training)
        elif rows.ndim == 2:
            likely = np.flatnonzero((flat[:_SAMPLED] == flat[:_SAMPLED].round()).all(0))
            whole = [int(place) for place in likely if is_whole(flat[:, place])]
            if len(whole) < flat.shape[1] and 0 <= flat.min() <= flat.max() <= 1:
                # Among fractions of 1, as in a flattened image, a column of zeros is unlit. It is no count.
                whole = [place for place in whole if flat[:, place].any()]
            schema = cls(whole=tuple(whole))
        return replace(schema, shape=rows.shape[1:], dtype=rows.dtype.type)

    @property
    def table(self) -> bool:
        """Whether the user gave a table, and so `columns` have names."""
        return bool(self.columns) and self.shape is None

    @property
    def scales(self) -> bool:
        """Whether features are in other units than the user's."""
        return self.spread is not None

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

    def encode(self, rows: Any) -> NDArray[Any]:
        """The features (n, d) of the user's rows, which hold no NaN. A table's columns are found by name."""
        return self.scale(self.flatten(rows))

    def flatten(self, rows: Any) -> NDArray[Any]:
        """`encode` before scaling."""
        if not self.table:
            rows = np.moveaxis(as_array(rows), -1, 1) if self.channels_last else as_array(rows)
            rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
            if not self.columns:
                return rows  # type: ignore[no-any-return]
            import pandas as pd

            rows = pd.DataFrame(rows)
        _require(self.names, list(rows.columns), "the table")
        x = np.empty((len(rows), len(self.feature_names)))
        for block in blocks(x):
            cells, features = rows.iloc[block], np.zeros_like(x[block], order="F")
            for column in self.columns:
                column.encode(cells[column.name], features)
            x[block] = features
        return x

    def unflatten(self, values: NDArray[np.float64]) -> Any:
        """The inverse of `flatten`: a DataFrame with the user's dtypes, or an array in their layout and precision.

        A column of integers stays one unless a cell has a fraction. An array of integers comes back as floats.
        """
        if self.table:
            return self._tabulated(values)
        values = self._tabulated(values).to_numpy(np.float64) if self.columns else values
        shape = self.shape or values.shape[1:]
        if self.channels_last:
            values = np.moveaxis(values.reshape(len(values), shape[-1], *shape[:-1]), 1, -1)
        return np.ascontiguousarray(values.reshape(len(values), *shape), self.dtype)

    def decode(self, x: Tensor) -> "DataFrame":
        """The features `x` (n, d) as a table in the user's units. An array's columns are numbered from 0."""
        return self._tabulated(self.written(x))

    def _tabulated(self, values: NDArray[np.float64]) -> "DataFrame":
        import pandas as pd

        return pd.DataFrame({column.name: column.decode(values) for column in self.columns} or values)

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
            missing += within.missing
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

    held, absent = pd.api.types.infer_dtype(cells, skipna=True), cells.isna().to_numpy()
    one, gaps = range(start, start + 1), bool(absent.any())
    blank = cells.iloc[int(absent.argmax())] if gaps and cells.dtype == object else math.nan
    if held == "boolean":
        return Column(name, "flag", one, cells.dtype, fixed=True, gaps=gaps, blank=blank)
    if absent.all() or held in ("integer", "floating", "mixed-integer-float", "decimal"):
        numbers = cells.to_numpy(np.float64, na_value=np.nan)
        if np.isinf(numbers).any():
            raise InputError(f"column {name!r}: row {np.isinf(numbers).argmax()} is infinite.")
        if not gaps:
            return Column(name, "number", one, cells.dtype, fixed, whole=is_whole(numbers))
        known = numbers[~absent]
        seen = known if training is None else numbers[training][~np.isnan(numbers[training])]
        # The lower median is one of the values, so it lies in whatever range they do.
        fill = next((float(np.quantile(each, 0.5, method="lower")) for each in (seen, known) if len(each)), 0.0)
        return Column(name, "number", one, cells.dtype, fixed, whole=is_whole(known), gaps=True, fill=fill)
    categories = tuple(cells.astype("category").cat.categories)
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"column {name!r} has {len(categories):,} categories, and the limit is {MAX_CATEGORIES:,}. Leave it out."
        )
    features = range(start, start + len(categories))
    return Column(name, "category", features, cells.dtype, True, categories, gaps=gaps, blank=blank)


def is_whole(values: NDArray[Any]) -> bool:
    """Whether none has a fraction."""
    return all((values[block] == values[block].round()).all() for block in (slice(_SAMPLED), slice(None)))


def _require(names: Collection[Hashable], known: Collection[Hashable], who: str) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{who}: there is no column {name!r}. {suggest(str(name), map(str, known))}")
