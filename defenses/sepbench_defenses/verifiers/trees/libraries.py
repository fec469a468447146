"""Reads the trees of scikit-learn, XGBoost and LightGBM into one form, each with its own way to compare and to add."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import Floats, Ints, kind, named

SINGLE = 2.0**-24
DOUBLE = 2.0**-53
LIGHTGBM_ZERO = float(np.float32(1e-35))
"""LightGBM reads any value this small as 0."""
LONE_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")


@dataclass(frozen=True)
class FittedTree:
    """Node 0 is the root. A row goes `left` where its `column` is at most the `threshold`. A leaf's `left` is −1.

    A leaf adds its `value` (nodes, classes) to the classes' scores.
    """

    column: Ints
    threshold: Floats
    left: Ints
    right: Ints
    value: Floats


@dataclass(frozen=True)
class Reading:
    """An estimator whose answer is the class with the highest sum over `trees`, plus a constant if `boosted`.

    Attributes:
        seen: the number that a tree compares, for a value of the input. It never decreases.
        scores: the estimator's own sums (n, classes) for (n, columns) inputs.
        unit: the relative error of one of its additions.
        boosted: whether scores pass through a link function. If not, the first of equal classes wins.
        repeatable: whether it adds its trees in a fixed order.
    """

    trees: list[FittedTree]
    seen: Callable[[Floats], Floats]
    scores: Callable[[Floats], Floats]
    unit: float = DOUBLE
    boosted: bool = False
    repeatable: bool = True


def is_known(estimator: Any) -> bool:
    return kind(estimator) in READERS


def read(estimator: Any, classes: int) -> Reading:
    """Raises `NotApplicable` for options under which the answer is no such sum."""
    return READERS[kind(estimator)](estimator, classes)


def _single(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _refuse(condition: object, reason: str) -> None:
    if condition:
        raise sepbench.NotApplicable(reason)


def _grown(estimator: Any, value: Floats, columns: Ints | None = None) -> FittedTree:
    tree = estimator.tree_
    column = np.maximum(tree.feature, 0)
    column = column if columns is None else columns[column]
    return FittedTree(column, tree.threshold, tree.children_left, tree.children_right, value)


def _shares(estimator: Any, classes: int) -> Floats:
    """Each node's share of each class."""
    _refuse(kind(estimator) not in LONE_TREES, f"the ensemble is made of {type(estimator).__name__}, not of trees")
    _refuse(estimator.n_outputs_ != 1, "the trees have several outputs")
    shares: Floats = estimator.tree_.value[:, 0]
    if shares.shape[1] < classes:
        # A bagged tree may not have met every class.
        shares = shares @ np.eye(classes)[estimator.classes_]
    return shares


def _votes(estimator: Any, classes: int) -> Floats:
    votes: Floats = np.eye(classes)[_shares(estimator, classes).argmax(1)]
    return votes


def _for_class(value: Any, index: int, classes: int) -> Floats:
    """The values of a boosted tree, which serves one class. With two classes, the first one's score is 0."""
    return np.outer(np.asarray(value, dtype=np.float64), np.eye(classes)[1 if classes == 2 else index])


def _paired(margins: Any) -> Floats:
    scores = np.asarray(margins, dtype=np.float64).reshape(len(margins), -1)
    return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


def _lone_tree(tree: Any, classes: int) -> Reading:
    def scores(rows: Floats) -> Floats:
        votes: Floats = np.eye(classes)[tree.predict_proba(named(tree, rows)).argmax(1)]
        return votes

    return Reading([_grown(tree, _votes(tree, classes))], _single, scores)


def _forest(forest: Any, classes: int) -> Reading:
    bagged = kind(forest) == "BaggingClassifier"
    columns = forest.estimators_features_ if bagged else [None] * len(forest.estimators_)
    trees = [_grown(tree, _shares(tree, classes), own) for tree, own in zip(forest.estimators_, columns, strict=True)]
    repeatable = forest.n_jobs in (None, 1)
    return Reading(
        trees, _single, lambda rows: forest.predict_proba(named(forest, rows)) * len(trees), repeatable=repeatable
    )


def _adaboost(model: Any, classes: int) -> Reading:
    _refuse(getattr(model, "algorithm", "") == "SAMME.R", "AdaBoost uses SAMME.R, which is not a sum of votes")
    weights = model.estimator_weights_ / model.estimator_weights_.sum()
    trees = []
    for tree, weight in zip(model.estimators_, weights, strict=False):
        value = weight * (_votes(tree, classes) * classes - 1) / (classes - 1)
        trees.append(_grown(tree, value - value[:, :1] if classes == 2 else value))
    return Reading(trees, _single, lambda rows: _paired(model.decision_function(named(model, rows))), boosted=True)


def _gradient_boosting(model: Any, classes: int) -> Reading:
    _refuse(model.init not in (None, "zero"), "the boosting starts from another estimator")
    trees = [
        _grown(tree, _for_class(model.learning_rate * tree.tree_.value[:, 0, 0], index, classes))
        for stage in model.estimators_
        for index, tree in enumerate(stage)
    ]
    return Reading(trees, _single, lambda rows: _paired(model.decision_function(named(model, rows))), boosted=True)


def _histogram_boosting(model: Any, classes: int) -> Reading:
    _refuse(model.is_categorical_ is not None, "the trees have categorical features")
    trees = []
    for stage in model._predictors:
        for index, predictor in enumerate(stage):
            nodes = predictor.nodes
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
            value = _for_class(nodes["value"], index, classes)
            trees.append(FittedTree(nodes["feature_idx"], nodes["num_threshold"], left, nodes["right"], value))
    return Reading(trees, np.asarray, lambda rows: _paired(model.decision_function(named(model, rows))), boosted=True)


def _xgboost(model: Any, classes: int) -> Reading:
    import xgboost

    wrapped = kind(model) != "Booster"
    _refuse(wrapped and model.missing is not None and not np.isnan(model.missing), "a number stands for missing values")
    booster = model.get_booster() if wrapped else model
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, body = learner["objective"]["name"], learner["gradient_booster"]
    known = ("binary:logistic", "reg:logistic", "binary:hinge", "multi:softprob", "multi:softmax")
    _refuse(objective not in known, f"XGBoost's objective {objective} is not supported")
    _refuse(body["name"] == "gblinear", "the booster is gblinear, which has no trees")
    forest = body.get("gbtree", body)["model"]
    # The wrapper stops at the best round, and a bare booster does not.
    best = booster.attr("best_iteration") if wrapped else None
    count = len(forest["trees"]) if best is None else forest["iteration_indptr"][int(best) + 1]
    weights = body.get("weight_drop", [1.0] * count)
    trees = []
    for tree, index, weight in zip(forest["trees"][:count], forest["tree_info"], weights, strict=False):
        _refuse(any(tree["split_type"]), "the trees have categorical features")
        _refuse(int(tree["tree_param"]["size_leaf_vector"]) > 1, "XGBoost's leaves hold vectors")
        numbers = np.array(tree["split_conditions"], dtype=np.float32)
        # XGBoost goes left below a threshold, not at it.
        threshold = np.nextafter(numbers, np.float32(-np.inf)).astype(np.float64)
        column, left, right = (np.array(tree[key]) for key in ("split_indices", "left_children", "right_children"))
        trees.append(FittedTree(column, threshold, left, right, weight * _for_class(numbers, index, classes)))

    def scores(rows: Floats) -> Floats:
        given = rows if wrapped else xgboost.DMatrix(rows)
        return _paired(model.predict(given, output_margin=True, validate_features=False))

    return Reading(trees, _single, scores, SINGLE, boosted=True)


def _lightgbm(model: Any, classes: int) -> Reading:
    booster = model if kind(model) == "Booster" else model.booster_
    header, *blocks = (
        dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
        for block in booster.model_to_string().partition("end of trees")[0].split("\nTree=")
    )
    objective, *options = header.get("objective", "custom").split()
    _refuse(objective not in ("binary", "cross_entropy", "multiclass"), f"LightGBM's {objective} is not supported")
    _refuse(any(float(each[8:]) < 0.01 for each in options if each.startswith("sigmoid:")), "the sigmoid is too flat")
    trees = []
    for number, block in enumerate(blocks):
        _refuse(block.get("is_linear", "0") != "0", "the trees have linear models in their leaves")
        keys = ("split_feature", "left_child", "right_child", "decision_type")
        column, left, right, decision = (np.array(block[key].split(), dtype=np.int64) for key in keys)
        threshold, value = (np.array(block[key].split(), dtype=np.float64) for key in ("threshold", "leaf_value"))
        _refuse((decision & 1).any(), "the trees have categorical features")
        _refuse((decision >> 2 == 1).any(), "a number stands for missing values")
        # Leaves are numbered apart, as the complements of negative children. Here they follow the splits.
        left, right = (np.where(child < 0, len(column) + ~child, child) for child in (left, right))
        value = _for_class(np.pad(value, (len(column), 0)), number % classes, classes)
        end = (0, len(value) - len(column))
        left = np.pad(left, end, constant_values=-1)
        trees.append(FittedTree(np.pad(column, end), np.pad(threshold, end), left, np.pad(right, end), value))

    def seen(values: Floats) -> Floats:
        return np.where(np.abs(values) <= LIGHTGBM_ZERO, 0.0, values)

    return Reading(trees, seen, lambda rows: _paired(booster.predict(rows, raw_score=True)), boosted=True)


def _booster(model: Any, classes: int) -> Reading:
    return (_xgboost if type(model).__module__.startswith("xgboost") else _lightgbm)(model, classes)


READERS: dict[str, Callable[[Any, int], Reading]] = {
    **dict.fromkeys(LONE_TREES, _lone_tree),
    **dict.fromkeys(("RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier"), _forest),
    "AdaBoostClassifier": _adaboost,
    "GradientBoostingClassifier": _gradient_boosting,
    "HistGradientBoostingClassifier": _histogram_boosting,
    **dict.fromkeys(("XGBClassifier", "XGBRFClassifier", "LGBMClassifier", "Booster"), _booster),
}
