"""Estimators of scikit-learn, XGBoost, LightGBM and CatBoost. A saved one is loaded through its library's own class."""

import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepbench.adapters.borrowing import Borrowed
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe, refusing
from sepbench.adapters.readers.extras import extra
from sepbench.adapters.readings import as_names

BOOSTERS = ("xgboost", "lightgbm", "catboost")


def is_estimator(thing: Any) -> bool:
    """Whether it follows scikit-learn, or is a booster. Anything else with `predict` is treated as that function."""
    follows = any(hasattr(type(thing), name) for name in ("get_params", "classes_")) or hasattr(thing, "classes_")
    return _is_booster(thing) or (follows and hasattr(thing, "predict") and not hasattr(thing, "forward"))


def of_estimator(estimator: Any, probe: Probe) -> Original:
    """Its `predict` decides."""
    asked: Any = _Booster(estimator) if _is_booster(estimator) else estimator
    if getattr(asked, "classes_", None) is None or np.ndim(asked.classes_) != 1 or len(asked.classes_) < 2:
        raise probe.refusal(f"holds a {type(estimator).__name__} that is not a fitted classifier.")
    columns = _columns(asked)
    if _library(estimator) == "xgboost":
        _check_categories(estimator if _is_booster(estimator) else estimator.get_booster(), probe)
    # A decision function does not saturate, but that of one class against another has no score for each class.
    methods = ["decision_function"] * (getattr(asked, "decision_function_shape", "") != "ovo") + ["predict_proba"]
    size = 0
    with suppress(Exception):  # Anything may hold what cannot be pickled.
        size = len(pickle.dumps(estimator))
    return Original(
        _guarded(asked.predict, estimator),
        ("array", "frame"),
        classes=as_names(asked.classes_),
        labels=True,
        scores=tuple(_guarded(getattr(asked, name), estimator) for name in methods if hasattr(asked, name)),
        columns=columns,
        width=getattr(asked, "n_features_in_", None) or None,
        estimator=estimator,
        operations=size / 4,
    )


def of_method(method: Any, probe: Probe) -> Original:
    """An estimator's `predict_proba` or the like, which takes what the estimator takes."""
    original = of_estimator(method.__self__, probe)
    if method.__name__ == "predict" and not _is_booster(method.__self__):
        return original
    return replace(original, answer=_guarded(method, method.__self__), labels=False, scores=(), estimator=None)


class _Booster:
    """A booster of XGBoost or LightGBM, which has scores and no labels, with scikit-learn's methods."""

    def __init__(self, booster: Any) -> None:
        self.booster = booster
        if _library(booster) == "xgboost":
            learner = json.loads(booster.save_config())["learner"]
            objective, classes = learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
            self.feature_names_in_, self.n_features_in_ = booster.feature_names, booster.num_features()
        else:
            objective, classes = str(booster.params.get("objective")), booster.num_model_per_iteration()
            self.feature_names_in_, self.n_features_in_ = booster.feature_name(), booster.num_feature()
        classifies = classes > 1 or objective.startswith(("binary", "reg:logistic", "cross_entropy"))
        self.classes_ = np.arange(max(2, classes)) if classifies else None

    def decision_function(self, rows: Any) -> Any:
        if _library(self.booster) == "lightgbm":
            return self.booster.predict(rows, raw_score=True)
        matrix = extra("xgboost", "xgboost").DMatrix(rows, enable_categorical=True, nthread=1)
        return self.booster.predict(matrix, output_margin=True)

    def predict(self, rows: Any) -> NDArray[np.int64]:
        margins = self.decision_function(rows)
        return np.asarray(margins > 0 if margins.ndim == 1 else margins.argmax(1), dtype=np.int64)


def _columns(estimator: Any) -> tuple[str, ...]:
    """LightGBM and CatBoost make up names for the columns of an array."""
    found = (getattr(estimator, name, None) for name in ("feature_names_in_", "feature_name_", "feature_names_"))
    names = next((tuple(map(str, each)) for each in found if each is not None), ())
    made_up = [tuple(f"{prefix}{place}" for place in range(len(names))) for prefix in ("Column_", "")]
    return () if names in made_up[: 1 + (_library(estimator) == "catboost")] else names


def _check_categories(booster: Any, probe: Probe) -> None:
    """Before 3.1, XGBoost kept only the codes of its categories, and takes any table's codes for those."""
    coded = {
        name
        for name, kind in zip(booster.feature_names or (), booster.feature_types or (), strict=False)
        if kind == "c"
    }
    texts = [each for each in probe.schema.columns if each.name in coded and each.kind == "category"]
    recodes = texts and hasattr(booster, "get_categories") and not booster.get_categories().empty()
    if not recodes and (bare := [each.name for each in texts if each.dtype != "category"]):
        raise probe.refusal(
            f"does not say which categories of {bare[0]!r} it knows. Fit it with XGBoost 3.1 or later, or give "
            "`evaluate` a DataFrame in which that column has the dtype that it had in training."
        )


def _guarded(method: Callable[[Any], Any], estimator: Any) -> Callable[[Any], Any]:
    """Someone's own class may hold a torch module."""
    return method if _library(estimator) in ("sklearn", *BOOSTERS) else Borrowed(method)


def _is_booster(thing: object) -> bool:
    return type(thing).__name__ == "Booster" and _library(thing) in BOOSTERS


def _library(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def _read_pickle(path: Path) -> Any:
    import joblib  # type: ignore[import-untyped,unused-ignore]

    with refusing(f"{path.name} cannot be read by joblib."):
        try:
            return joblib.load(path)
        except ModuleNotFoundError as error:
            if error.name in BOOSTERS:
                extra(error.name, error.name)
            raise


def _read_json(path: Path) -> Any:
    with refusing(f"{path.name} cannot be read."):
        of_catboost = b'"features_info"' in path.read_bytes()
    return _read_catboost(path, "json") if of_catboost else _read_xgboost(path)


def _read_xgboost(path: Path) -> Any:
    xgboost = extra("xgboost", "xgboost")
    with refusing(f"{path.name} is not a model that XGBoost saved."):
        booster = xgboost.Booster(model_file=path)
        if json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type") != "classifier":
            return booster
        (classifier := xgboost.XGBClassifier()).load_model(path)
        return classifier


def _read_lightgbm(path: Path) -> Any:
    lightgbm = extra("lightgbm", "lightgbm")
    with refusing(f"{path.name} is not a model that LightGBM saved."):
        return lightgbm.Booster(model_file=path)


def _read_catboost(path: Path, kind: str = "cbm") -> Any:
    catboost = extra("catboost", "catboost")
    with refusing(f"{path.name} is not a classifier that CatBoost saved."):
        return catboost.CatBoostClassifier().load_model(str(path), kind)


READERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), _read_pickle),
    ".json": _read_json,
    ".ubj": _read_xgboost,
    ".txt": _read_lightgbm,
    ".cbm": _read_catboost,
}
