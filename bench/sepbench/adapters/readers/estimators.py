"""Estimators as joblib, pickle, XGBoost and LightGBM save them."""

from pathlib import Path
from typing import Any

from sepbench.adapters.probe import refusing
from sepbench.adapters.readers.extras import extra


def read_pickle(path: Path) -> Any:
    import joblib  # type: ignore[import-untyped,unused-ignore]

    with refusing(f"{path.name} cannot be read by joblib."):
        try:
            return joblib.load(path)
        except ModuleNotFoundError as error:
            if error.name in ("xgboost", "lightgbm"):
                extra(error.name, error.name)
            raise


def read_xgboost(path: Path) -> Any:
    xgboost = extra("xgboost", "xgboost")
    with refusing(f"{path.name} is not a model that XGBoost saved."):
        booster = xgboost.Booster(model_file=path)
    # XGBClassifier answers with the trees up to the best round of early stopping, and a bare booster with all.
    stopped = booster.attr("scikit_learn") and booster.attr("best_iteration")
    return booster[: int(stopped) + 1] if stopped else booster


def read_lightgbm(path: Path) -> Any:
    lightgbm = extra("lightgbm", "lightgbm")
    with refusing(f"{path.name} is not a model that LightGBM saved."):
        return lightgbm.Booster(model_file=path)
