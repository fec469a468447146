"""Reads each library's trees into one form. A reader raises `Unsupported` for whatever it does not implement."""

from collections.abc import Callable
from typing import Any

from sepbench_verifiers.estimators.pipeline import kind, library
from sepbench_verifiers.trees.readers import boosters, oblivious, scikit
from sepbench_verifiers.trees.readers.forms import Reading

Reader = Callable[[Any], Reading]

READERS: dict[str, dict[str, Reader]] = {
    "sklearn": {
        **dict.fromkeys(scikit.LONE_TREES, scikit.lone_tree),
        **dict.fromkeys(("RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier"), scikit.forest),
        "AdaBoostClassifier": scikit.adaboost,
        "GradientBoostingClassifier": scikit.gradient_boosting,
        "HistGradientBoostingClassifier": scikit.histogram_boosting,
    },
    "xgboost": dict.fromkeys(("XGBClassifier", "XGBRFClassifier", "Booster"), boosters.xgboost),
    "lightgbm": dict.fromkeys(("LGBMClassifier", "Booster"), boosters.lightgbm),
    "catboost": {"CatBoostClassifier": oblivious.catboost},
}


def reader_of(estimator: Any) -> Reader | None:
    return READERS.get(library(estimator), {}).get(kind(estimator))
