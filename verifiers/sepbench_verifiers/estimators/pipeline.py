"""A fitted estimator, taken apart into the steps that prepare its input and the classifier at their end.

*Rows* are an array or a DataFrame, as the estimator is given them. Columns that move must pass through affine steps.
The others may pass through any step, since what it makes of them at a point stays the same around that point.
Steps and classifiers are known by their exact types: a subclass may predict in any way it likes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.operators.base import FINE_UNIT, UNIT

LIBRARIES = ("sklearn", "xgboost", "lightgbm", "catboost")
SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "RFE", "RFECV")
PROJECTIONS = ("PCA", "TruncatedSVD")
WRAPPERS = {"GridSearchCV": "best_estimator_", "RandomizedSearchCV": "best_estimator_", "FrozenEstimator": "estimator"}
FAR = 2.0**60
"""So far from the origin that a step's constant is lost beside its slope."""


@dataclass(frozen=True)
class Slopes:
    """Some columns as `weight`·x + `bias`, for the estimator's input x. Matrices are sparse.

    Each is computed with at most `roundings` roundings, of terms whose magnitudes add up to `size`·|x| + `least`.
    A column whose row of `size` is empty does not move, and nothing else is said of it.
    """

    weight: Any
    bias: Floats
    size: Any
    least: Floats
    roundings: int = 0

    @classmethod
    def constant(cls, count: int, inputs: int) -> "Slopes":
        from scipy import sparse

        nothing = sparse.csr_array((count, inputs))
        return cls(nothing, np.zeros(count), nothing, np.zeros(count))

    def __getitem__(self, rows: Ints) -> "Slopes":
        return Slopes(self.weight[rows], self.bias[rows], self.size[rows], self.least[rows], self.roundings)


@dataclass(frozen=True)
class Rescaling:
    """A first step for an estimator that takes its `numeric` columns scaled and rounded to float32, in `dtype`."""

    numeric: Bools
    shift: Floats
    spread: Floats
    dtype: type

    def transform(self, rows: Any) -> Any:
        return self.rewritten(rows, single((_numeric(rows, self.numeric) - self.shift) / self.spread), self.dtype)

    def rewritten(self, rows: Any, values: Floats, dtype: type = np.float64) -> Any:
        """`rows` with these `values` in the numeric cells that are not missing."""
        return written(rows, self.numeric, np.where(np.isnan(_numeric(rows, self.numeric)), np.nan, values), dtype)


@dataclass(frozen=True, eq=False)
class Fitted:
    """The classifier `final`, after the `steps`. `sample` is one row. Its `movable` columns are some `numeric` ones."""

    final: Any
    steps: tuple[Any, ...]
    sample: Any
    numeric: Bools
    movable: Bools

    def values(self, rows: Any) -> Floats:
        """(n, columns): the numbers in `rows`, with 0 for a cell that is missing or is no number."""
        return np.nan_to_num(_numeric(rows, self.numeric))

    def prepared(self, rows: Any) -> Any:
        """What `final` is given for `rows`, by the steps' own arithmetic."""
        for step in self.steps:
            rows = step.transform(rows.copy())
        return rows

    def seen(self, columns: Ints, values: Floats, outputs: Ints) -> Floats:
        """What each of the prepared columns `outputs` holds, if the one column that it depends on has that value."""
        if not self.steps:
            return np.where(self._single[columns], single(values), values)
        order, place = columns.argsort(kind="stable"), np.empty_like(columns)
        place[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
        grid = self.values(self.sample).repeat(place.max(initial=0) + 1, 0)
        grid[place, columns] = values
        rows = written(
            taken(self.sample, np.zeros(len(grid), dtype=np.int64)), np.isin(np.arange(grid.shape[1]), columns), grid
        )
        wanted, which = np.unique(outputs, return_inverse=True)
        return numbers(self.prepared(rows), wanted)[place, which]

    @cached_property
    def slopes(self) -> Slopes:
        """The prepared columns. Raises `Unsupported` unless they are affine in those that move."""
        from scipy import sparse

        each, zero = sparse.csr_array(sparse.diags(self.numeric.astype(np.float64))), np.zeros(len(self.numeric))
        slopes = self._after(list(self.steps), Slopes(each, zero, each, zero))
        return slopes or Slopes.constant(self.prepared(self.sample).shape[1], len(zero))

    @property
    def unit(self) -> float:
        """The relative error of one rounding in the steps."""
        rescaled = any(isinstance(step, Rescaling) for step in self.steps)
        return UNIT if rescaled or self._single.any() or _are_single(self.prepared(self.sample)).any() else FINE_UNIT

    @cached_property
    def _single(self) -> Bools:
        return _are_single(self.sample)

    def _after(self, steps: list[Any], before: Slopes | None) -> Slopes | None:
        """None stands for any number of columns that do not move."""
        for step in steps:
            if before is None or not before.size.nnz:
                return None
            if kind(step) == "ColumnTransformer":
                before = self._side_by_side(step, before)
            elif (after := _affine(step, before)) is None and (before.size @ self.movable).any():
                raise Unsupported(f"the pipeline's step {type(step).__name__} is not known to be affine")
            else:
                before = after
        return before

    def _side_by_side(self, step: Any, before: Slopes) -> Slopes:
        from scipy import sparse

        refuse(step.transformer_weights, "the pipeline's ColumnTransformer has weights")
        parts = []
        for name, part, _ in step.transformers_:
            if count := (place := step.output_indices_[name]).stop - place.start:
                columns = np.array(step._transformer_to_input_indices[name])
                if len(before.bias) != step.n_features_in_:  # The table lacks columns that the step drops.
                    columns = self.sample.columns.get_indexer(step.feature_names_in_[columns])
                after = self._after(links(part), before[columns])
                parts.append(after or Slopes.constant(count, len(self.numeric)))
        return Slopes(
            sparse.csr_array(sparse.vstack([part.weight for part in parts])),
            np.concatenate([part.bias for part in parts]),
            sparse.csr_array(sparse.vstack([part.size for part in parts])),
            np.concatenate([part.least for part in parts]),
            max(part.roundings for part in parts),
        )


def refuse(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def kind(thing: object) -> str:
    """The name of a library's own class, or "" for a subclass or an object whose methods were replaced."""
    patched = {"predict", "predict_proba", "decision_function", "transform"} & set(getattr(thing, "__dict__", ()))
    return type(thing).__name__ if library(thing) in LIBRARIES and not patched else ""


def library(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def links(estimator: Any) -> list[Any]:
    """The steps of `estimator` in order, out of any pipelines and searches that hold them."""
    if estimator is None or (isinstance(estimator, str) and estimator == "passthrough"):
        return []
    if kind(estimator) == "Pipeline":
        return [link for _, step in estimator.steps for link in links(step)]
    if kind(estimator) in WRAPPERS:
        return links(getattr(estimator, WRAPPERS[kind(estimator)]))
    return [] if kind(estimator) == "FunctionTransformer" and estimator.func is None else [estimator]


def single(values: Floats) -> Floats:
    """`values` rounded to float32."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def taken(rows: Any, places: Ints) -> Any:
    return rows.iloc[places].reset_index(drop=True) if hasattr(rows, "iloc") else rows[places]


def numbers(rows: Any, columns: Ints | slice = slice(None)) -> Floats:
    """Some columns of an array, a sparse matrix or a DataFrame, with NaN where a cell is missing."""
    if hasattr(rows, "iloc"):
        return np.array(rows.iloc[:, columns].to_numpy(np.float64, na_value=np.nan))
    return np.array((rows.toarray() if hasattr(rows, "toarray") else rows)[:, columns], dtype=np.float64)


def written(rows: Any, columns: Bools, values: Floats, dtype: type | None = None) -> Any:
    """A copy of `rows` whose `columns` are those of `values`. Without a `dtype`, they are float64 unless float32."""
    dtypes = [dtype or (np.float32 if narrow else np.float64) for narrow in _are_single(rows)]
    if not hasattr(rows, "iloc"):
        rows = rows.astype(object if rows.dtype == object else dtypes[0])
        rows[:, columns] = values[:, columns]
        return rows
    rows = rows.copy()
    for column in columns.nonzero()[0].tolist():
        rows.isetitem(column, values[:, column].astype(dtypes[column]))
    return rows


def _numeric(rows: Any, columns: Bools) -> Floats:
    values = np.zeros(rows.shape)
    values[:, columns] = numbers(rows, columns.nonzero()[0])
    return values


def _are_single(rows: Any) -> Bools:
    dtypes = rows.dtypes if hasattr(rows, "iloc") else [rows.dtype] * rows.shape[1]
    return np.array([str(each).lower() == "float32" for each in dtypes])


def _affine(step: Any, before: Slopes) -> Slopes | None:
    """The columns after `step`, by probing it with numbers. None unless its type is affine."""
    import pandas as pd
    from scipy import sparse

    def transformed(rows: Floats) -> Floats:
        names = getattr(step, "feature_names_in_", None)
        return numbers(step.transform(rows if names is None else pd.DataFrame(rows, columns=list(names))))

    name, width = kind(step), len(before.bias)
    # A missing cell does not move, and one that moves is never missing.
    imputes = name == "SimpleImputer" and bool(pd.isna(step.missing_values)) and step.statistics_.dtype != object
    if not (imputes or isinstance(step, Rescaling) or name in SCALERS + SELECTORS + PROJECTIONS) or getattr(
        step, "clip", False
    ):
        return None
    if name in PROJECTIONS and not np.diff(before.size.indptr).all():
        return None
    if isinstance(step, Rescaling):
        weight, bias = sparse.csr_array(sparse.diags(1 / step.spread)), -step.shift / step.spread
    else:
        bias = transformed(np.zeros((1, width)))[0]
        probes = (FAR * np.eye(min(512, width - start), width, start) for start in range(0, width, 512))
        weight = sparse.csr_array(sparse.vstack([sparse.csr_array((transformed(x) - bias) / FAR) for x in probes]).T)
    least = np.abs(transformed(np.full((1, width), np.nan))[0] if imputes else bias)
    if name == "PCA":
        # Its constant is a sum too, whose terms may cancel.
        least = abs(weight) @ np.abs(step.mean_)
    return Slopes(
        weight @ before.weight,
        weight @ before.bias + bias,
        abs(weight) @ before.size,
        abs(weight) @ before.least + least,
        before.roundings + int(np.diff(weight.indptr).max()) + 4,
    )
