"""The trees of XGBoost and LightGBM, as scikit-learn classifiers or as bare boosters."""

import json
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.estimators.pipeline import kind, numbers, refuse, single
from sepbench_verifiers.operators.base import UNIT
from sepbench_verifiers.trees.readers.forms import Reading, Tree, bits, for_output, paired

XGBOOST_OBJECTIVES = (
    "binary:logistic",
    "binary:logitraw",
    "binary:hinge",
    "reg:logistic",
    "multi:softprob",
    "multi:softmax",
)
LIGHTGBM_ZERO = float(np.float32(1e-35))
"""LightGBM reads any value this small as 0."""


def xgboost(model: Any) -> Reading:
    wrapped = kind(model) != "Booster"
    booster = model.get_booster() if wrapped else model
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, body, shape = learner["objective"]["name"], learner["gradient_booster"], learner["learner_model_param"]
    refuse(objective not in XGBOOST_OBJECTIVES, f"XGBoost's objective {objective} is not supported")
    refuse(body["name"] == "gblinear", "the booster is gblinear, which has no trees")
    refuse(int(shape.get("num_target", 1)) > 1, "the trees have several outputs")
    forest, outputs = body.get("gbtree", body)["model"], max(1, int(shape["num_class"]))
    # The wrapper stops at the best round, and a bare booster does not.
    best = booster.attr("best_iteration") if wrapped else None
    count = len(forest["trees"]) if best is None else forest["iteration_indptr"][int(best) + 1]
    grown = zip(forest["trees"][:count], forest["tree_info"], body.get("weight_drop", [1.0] * count), strict=False)
    trees = [_xgboost_tree(tree, index, outputs, weight) for tree, index, weight in grown]
    known = {place: _xgboost_names(each) for place, each in enumerate(forest.get("cats", {}).get("enc", []))}
    missing = float(np.float32(model.missing if wrapped and model.missing is not None else np.nan))

    def codes(place: int, _: int, names: list[Any]) -> list[int]:
        # It garbles names that are not ASCII, and versions before 3.1 store none. Such a category keeps its own number.
        return [known.get(place, {}).get(name, own) for own, name in enumerate(names)]

    def absent(rows: Any) -> float | None:
        return 0.0 if hasattr(rows, "toarray") else None if np.isnan(missing) else missing

    def scores(rows: Any) -> Floats:
        margins = (
            model.predict(rows, output_margin=True) if wrapped else model.inplace_predict(rows, predict_type="margin")
        )
        # The wrapper compares whatever the objective gives with 0.5, even a raw margin.
        return paired(margins.astype(np.float64) - 0.5 * (wrapped and objective == "binary:logitraw"))

    return Reading(trees, scores, single, lambda rows: _coded(rows, codes), absent=absent, unit=UNIT, boosted=True)


def _xgboost_tree(tree: Mapping[str, Any], index: int, outputs: int, weight: float) -> Tree:
    conditions = np.array(tree["split_conditions"], dtype=np.float32)
    # XGBoost goes left below a threshold, not at it.
    threshold = np.nextafter(conditions, np.float32(-np.inf)).astype(np.float64)
    keys = ("split_indices", "left_children", "right_children", "default_left")
    column, left, right, missing_left = (np.array(tree[key], dtype=np.int64) for key in keys)
    if int(tree["tree_param"]["size_leaf_vector"]) > 1:
        value = single(np.reshape(tree["base_weights"], (-1, outputs)))
    else:
        value = for_output(conditions, index, outputs)
    sets = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    members = {
        node: np.array(tree["categories"][start : start + size]) for node, start, size in sets if left[node] >= 0
    }
    # It sends the members of a set to the right.
    turned = np.isin(np.arange(len(left)), list(members))
    left, right = np.where(turned, right, left), np.where(turned, left, right)
    return Tree(column, threshold, left, right, weight * value, (missing_left != 0) ^ turned, members)


def _xgboost_names(stored: Mapping[str, Any]) -> dict[Any, int]:
    names = stored["values"]
    if "offsets" in stored:
        text = np.array(names, dtype=np.int64).astype(np.uint8).tobytes()
        names = [text[start:stop].decode(errors="replace") for start, stop in pairwise(stored["offsets"])]
    return {name: code for code, name in enumerate(names)}


def lightgbm(model: Any) -> Reading:
    booster = model if kind(model) == "Booster" else model.booster_
    header, *blocks = (
        dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
        for block in booster.model_to_string().partition("end of trees")[0].split("\nTree=")
    )
    objective, *options = header.get("objective", "custom").split()
    refuse(objective not in ("binary", "cross_entropy", "multiclass"), f"LightGBM's {objective} is not supported")
    refuse(any(float(each[8:]) < 0.01 for each in options if each.startswith("sigmoid:")), "the sigmoid is too flat")
    outputs = int(header["num_tree_per_iteration"])
    trees = [_lightgbm_tree(block, number % outputs, outputs) for number, block in enumerate(blocks)]
    zero_is_missing = any(int(each) >> 2 == 1 for block in blocks for each in block["decision_type"].split())

    def codes(_: int, order: int, names: list[Any]) -> list[int]:
        known = {name: code for code, name in enumerate((booster.pandas_categorical or {order: names})[order])}
        return [known.get(name, -1) for name in names]

    return Reading(
        trees,
        lambda rows: paired(booster.predict(rows, raw_score=True)),
        lambda values: np.where(np.abs(values) <= LIGHTGBM_ZERO, 0.0, values),
        lambda rows: _coded(rows, codes),
        absent=lambda _: 0.0 if zero_is_missing else None,
        boosted=True,
    )


def _lightgbm_tree(block: Mapping[str, str], index: int, outputs: int) -> Tree:
    refuse(block.get("is_linear", "0") != "0", "the trees have linear models in their leaves")
    keys = ("split_feature", "left_child", "right_child", "decision_type", "cat_boundaries", "cat_threshold")
    column, left, right, decision, ends, words = (np.array(block.get(key, "").split(), dtype=np.int64) for key in keys)
    threshold, value = (np.array(block[key].split(), dtype=np.float64) for key in ("threshold", "leaf_value"))
    categorical = decision & 1 == 1
    sets = zip(categorical.nonzero()[0].tolist(), threshold[categorical].astype(np.int64), strict=True)
    members = {node: bits(words[ends[at] : ends[at + 1]]) for node, at in sets}
    # A split that met no missing value in training reads one as 0.
    missing_left = np.where(decision >> 2 == 0, threshold >= 0, decision & 2 == 2) & ~categorical
    # Leaves are numbered apart, as the complements of negative children. Here they follow the splits.
    left, right = (np.where(child < 0, len(column) + ~child, child) for child in (left, right))
    end, value = (0, len(value)), for_output(np.pad(value, (len(column), 0)), index, outputs)
    left, right = np.pad(left, end, constant_values=-1), np.pad(right, end)
    return Tree(np.pad(column, end), np.pad(threshold, end), left, right, value, np.pad(missing_left, end), members)


def _coded(rows: Any, codes: Callable[[int, int, list[Any]], list[int]]) -> Floats:
    """`rows` as numbers. `codes` numbers a column's categories, given its place among all columns and among such."""
    if hasattr(rows, "iloc"):
        rows = rows.copy()
        for order, place in enumerate(np.flatnonzero([dtype == "category" for dtype in rows.dtypes]).tolist()):
            cells = rows.iloc[:, place].cat
            coded = np.array([*codes(place, order, list(cells.categories)), -1])[cells.codes]
            rows.isetitem(place, np.where(coded < 0, np.nan, coded))
    return numbers(rows)
