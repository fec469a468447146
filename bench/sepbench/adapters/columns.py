"""Gives an estimator the columns that it was fitted on: by name where both sides have names, and else in order."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from sepbench.adapters.probe import Probe
from sepbench.contracts.schema import Schema


@dataclass(frozen=True)
class Feed:
    """From features to an estimator's input: the given `places` of the features, or of the table if `decoded`.

    With `names` it is a DataFrame. Numbers are float64, or the batch's size would decide answers near the boundary.
    """

    places: tuple[int, ...]
    names: tuple[Hashable, ...] | None = None
    schema: Schema = field(default_factory=Schema)
    decoded: bool = False
    dtype: type = np.float64
    categorical: bool = False
    """Whether text comes as pandas' categories, which XGBoost and LightGBM ask for."""

    @classmethod
    def of_table(
        cls, schema: Schema, places: Sequence[int] | None = None, names: Sequence[Hashable] | None = None
    ) -> "Feed":
        """The table's columns at `places`, called `names`; by default all of them, as they are called."""
        places, names = (range(len(schema.columns)), schema.names) if places is None else (places, names)
        columns, named = [schema.columns[place] for place in places], None if names is None else tuple(names)
        if all(each.kind == "number" and not (each.gaps or (each.fixed and each.whole)) for each in columns):
            return cls(tuple(each.features.start for each in columns), named, schema)
        return cls(tuple(places), named, schema, decoded=True)

    @property
    def plain(self) -> tuple[int, ...] | None:
        """The feature in each column, in float64, if that is all there is to it."""
        if self.schema.spread is not None or self.dtype is not np.float64:
            return None
        if not self.decoded:
            return self.places
        columns = [self.schema.columns[place] for place in self.places]
        simple = all(each.kind != "category" and not each.gaps for each in columns)
        return tuple(each.features.start for each in columns) if simple else None

    def __call__(self, x: Tensor) -> Any:
        if self.decoded:
            return self._table(x)
        rows: Any = self.schema.written(x).take(self.places, 1).astype(self.dtype, copy=False)
        if self.names is None:
            return rows
        import pandas as pd

        return pd.DataFrame(rows, columns=list(self.names), copy=False)

    def _table(self, x: Tensor) -> Any:
        import pandas as pd

        table = self.schema.decode(x).iloc[:, list(self.places)]
        table = table.astype({name: self.dtype for name, dtype in table.dtypes.items() if dtype.kind == "f"})
        columns = [self.schema.columns[place] for place in self.places]
        texts = {each.name: pd.CategoricalDtype([*each.categories]) for each in columns if each.kind == "category"}
        if self.names is None:
            return table.to_numpy() if texts else table.to_numpy(self.dtype, na_value=np.nan)
        return (table.astype(texts) if self.categorical else table).set_axis(list(self.names), axis=1)


def feeds(estimator: Any, probe: Probe, *, own_units: bool) -> Iterator[tuple[Feed, str]]:
    """The inputs that `estimator` may want, likeliest first, each with what is wrong if it does not take it."""
    schema = probe.schema
    if not own_units and schema.spread is not None:
        schema = Schema(tuple(replace(column, whole=False) for column in schema.columns))
    names = _fitted_names(estimator)
    for feed, excuse in (_by_name(names, schema, probe) if names and schema.columns else None) or _in_order(
        getattr(estimator, "n_features_in_", None), names, schema, probe
    ):
        yield feed, excuse
        if feed.decoded:
            yield replace(feed, categorical=True), excuse
        yield replace(feed, dtype=np.float32), excuse


def _by_name(names: list[Hashable], schema: Schema, probe: Probe) -> list[tuple[Feed, str]] | None:
    table = _places(names, schema.names)
    if len(table) < len(names):
        # As `pandas.get_dummies` calls them, or as sepbench does.
        dummies = [
            name
            for column in schema.columns
            for name in [f"{column.name}_{value}" for value in column.categories] or [str(column.name)]
        ]
        features = _places(names, dummies) | _places(names, schema.feature_names)
        if len(features) == len(names):
            return [(Feed(tuple(features[name] for name in names), tuple(names), schema), "")]
    if not table and len(names) == len(schema.columns):
        probe.warnings.append(
            f"{probe.who} was fitted on the columns {names[:6]}, and the data has none of them. "
            f"It was given {list(schema.names[:6])}, in that order."
        )
        return None
    absent = [name for name in names if name not in table]
    # A pipeline may do without a column that it drops anyway.
    excuse = f"was fitted on the columns {absent[:6]}, which the data lacks: it has {list(schema.names[:12])}."
    return [(Feed.of_table(schema, list(table.values()), list(table)), excuse if absent else "")]


def _in_order(count: int | None, names: list[Hashable] | None, schema: Schema, probe: Probe) -> list[tuple[Feed, str]]:
    dimension, named = probe.rows.x.shape[1], tuple(names) if names else None
    options = [Feed(tuple(range(dimension)), named, schema)]
    if schema.columns:
        table = Feed.of_table(schema, range(len(schema.columns)), named)
        options = [table, Feed(tuple(range(schema.columns[-1].features.stop)), named, schema), *options]
    fitting = [(feed, "") for feed in options if count in (None, len(feed.places))]
    if not fitting:
        raise probe.refusal(f"was fitted on {count} features, and the data has {len(options[0].places)}.")
    return fitting


def _fitted_names(estimator: Any) -> list[Hashable] | None:
    names = getattr(estimator, "feature_names_in_", None)
    names = [] if names is None else [str(name) for name in names]
    # LightGBM makes up names for the columns of an array.
    return None if names == [f"Column_{place}" for place in range(len(names))] else list(names)


def _places(wanted: Sequence[Hashable], known: Sequence[Hashable]) -> dict[Hashable, int]:
    """Where each wanted name is, if anywhere. LightGBM writes a name's spaces as underscores."""
    places = {re.sub(r"\s", "_", str(name).strip()): place for place, name in enumerate(known)}
    places |= {str(name): place for place, name in enumerate(known)}
    found = ((name, places.get(str(name), places.get(re.sub(r"\s", "_", str(name).strip())))) for name in wanted)
    return {name: place for name, place in found if place is not None}
