"""A fitted estimator, taken apart into the affine steps that prepare its input and the classifier at their end.

Steps and classifiers are known by their exact types: a subclass may predict in any way it likes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import sepbench

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]

ROUNDING = 1e-11
"""Allowed to each float64 sum, relative to the magnitudes of its terms: the worst case of 90,000 terms."""
SCALERS = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")
SELECTORS = ("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFromModel", "RFE", "RFECV")
PROJECTIONS = ("PCA", "TruncatedSVD")
WRAPPERS = {"GridSearchCV": "best_estimator_", "RandomizedSearchCV": "best_estimator_", "FrozenEstimator": "estimator"}
FAR = 2.0**60
"""So far from the origin that a step's constant is lost beside its slope."""


@dataclass(frozen=True)
class Stage:
    """One step, as rows ↦ rows·`weight`ᵀ + `bias`. `weight` is a sparse matrix."""

    weight: Any
    bias: Floats


@dataclass(frozen=True)
class Fitted:
    """`final` reads the features `columns` after the `steps`, and its class i is sepbench's `labels[i]`."""

    final: Any
    steps: tuple[Any, ...]
    columns: Ints
    labels: Ints

    def prepared(self, rows: Floats) -> Floats:
        """What `final` is given for `rows` (n, columns), by the steps' own arithmetic."""
        for step in self.steps:
            rows = _transformed(step, rows)
        return rows

    @cached_property
    def stages(self) -> list[Stage]:
        """The steps as matrices."""
        from scipy import sparse

        stages, width = [], len(self.columns)
        for step in self.steps:
            if not _is_affine(step):
                raise sepbench.NotApplicable(f"the pipeline's step {type(step).__name__} is not known to be affine")
            bias = _transformed(step, np.zeros((1, width)))[0]
            probes = (FAR * np.eye(min(512, width - start), width, start) for start in range(0, width, 512))
            slopes = [sparse.csr_array((_transformed(step, probe) - bias) / FAR) for probe in probes]
            stages.append(Stage(sparse.vstack(slopes).T.tocsr(), bias))
            width = len(bias)
        return stages


def fitted_of(target: sepbench.Target, knows: Callable[[Any], bool], wanted: str) -> Fitted:
    """The estimator that answers for `target`, if `knows` accepts its last step. `wanted` names what it accepts."""
    source: Any = None if target.model is None else target.model.source
    if not all(hasattr(source, name) for name in ("estimator", "columns", "labels")):
        raise sepbench.NotApplicable(f"the classifier is not {wanted}")
    *steps, final = _chain(source.estimator)
    if not knows(final):
        raise sepbench.NotApplicable(f"{type(final).__name__} is not {wanted}")
    if source.columns is None:
        raise sepbench.NotApplicable("the estimator's columns are not plain features")
    columns, labels = (np.array(list(map(int, each)), dtype=np.int64) for each in (source.columns, source.labels))
    if len(set(columns)) < len(columns):
        raise sepbench.NotApplicable("the estimator reads a feature twice")
    return Fitted(final, tuple(steps), columns, labels)


def kind(thing: object) -> str:
    """The name of a library's own class, or "" for a subclass or an object whose methods were replaced."""
    patched = {"predict", "predict_proba", "decision_function", "transform"} & set(getattr(thing, "__dict__", ()))
    library = type(thing).__module__.partition(".")[0]
    return type(thing).__name__ if library in ("sklearn", "xgboost", "lightgbm") and not patched else ""


def named(estimator: Any, rows: Floats) -> Any:
    """`rows` with the column names that `estimator` was fitted on, if it was."""
    names = getattr(estimator, "feature_names_in_", None)
    if names is None:
        return rows
    import pandas as pd

    return pd.DataFrame(rows, columns=list(names))


def _chain(estimator: Any) -> list[Any]:
    if estimator is None or (isinstance(estimator, str) and estimator == "passthrough"):
        return []
    if kind(estimator) == "Pipeline":
        return [link for _, step in estimator.steps for link in _chain(step)]
    if kind(estimator) in WRAPPERS:
        return _chain(getattr(estimator, WRAPPERS[kind(estimator)]))
    return [estimator]


def _is_affine(step: Any) -> bool:
    name = kind(step)
    if name == "ColumnTransformer":
        parts = (part for _, part, _ in step.transformers_ if not isinstance(part, str))
        return all(_is_affine(link) for part in parts for link in _chain(part))
    if name == "FunctionTransformer":
        return step.func is None
    if name == "SimpleImputer":
        # No input is NaN, so there is nothing to impute.
        return isinstance(step.missing_values, float) and bool(np.isnan(step.missing_values))
    return name in SCALERS + SELECTORS + PROJECTIONS and not getattr(step, "clip", False)


def _transformed(step: Any, rows: Floats) -> Floats:
    result = step.transform(named(step, rows.copy()))
    return np.asarray(result.toarray() if hasattr(result, "toarray") else result, dtype=np.float64)
