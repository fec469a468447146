"""Scikit-learn's trees. All but those of the histogram method compare in float32."""

from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.estimators.pipeline import kind, numbers, refuse, single
from sepbench_verifiers.trees.readers.forms import Reading, Tree, bits, for_output, paired

LONE_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")


def lone_tree(tree: Any) -> Reading:
    votes = _votes(tree, int(np.max(tree.n_classes_)))
    return Reading(
        [_grown(tree, votes)], lambda rows: np.eye(votes.shape[1])[tree.predict_proba(rows).argmax(1)], single
    )


def forest(model: Any) -> Reading:
    columns = getattr(model, "estimators_features_", [None] * len(model.estimators_))
    grown = zip(model.estimators_, columns, strict=True)
    trees = [_grown(tree, _shares(tree, len(model.classes_)), own) for tree, own in grown]
    return Reading(
        trees, lambda rows: model.predict_proba(rows) * len(trees), single, repeatable=model.n_jobs in (None, 1)
    )


def adaboost(model: Any) -> Reading:
    refuse(getattr(model, "algorithm", "") == "SAMME.R", "AdaBoost uses SAMME.R, which is not a sum of votes")
    weights, classes, trees = model.estimator_weights_ / model.estimator_weights_.sum(), len(model.classes_), []
    for tree, weight in zip(model.estimators_, weights, strict=False):
        value = weight * (_votes(tree, classes) * classes - 1) / (classes - 1)
        trees.append(_grown(tree, value - value[:, :1] if classes == 2 else value))
    return Reading(trees, lambda rows: paired(model.decision_function(rows)), single, boosted=True)


def gradient_boosting(model: Any) -> Reading:
    refuse(model.init not in (None, "zero"), "the boosting starts from another estimator")
    trees = [
        _grown(tree, for_output(model.learning_rate * tree.tree_.value[:, 0, 0], index, len(stage)))
        for stage in model.estimators_
        for index, tree in enumerate(stage)
    ]
    return Reading(trees, lambda rows: paired(model.decision_function(rows)), single, boosted=True)


def histogram_boosting(model: Any) -> Reading:
    trees = []
    for stage in model._predictors:
        for index, predictor in enumerate(stage):
            nodes, sets = predictor.nodes, predictor.raw_left_cat_bitsets
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
            members = {int(at): bits(sets[nodes["bitset_idx"][at]]) for at in nodes["is_categorical"].nonzero()[0]}
            value, missing = for_output(nodes["value"], index, len(stage)), nodes["missing_go_to_left"] != 0
            trees.append(
                Tree(nodes["feature_idx"], nodes["num_threshold"], left, nodes["right"], value, missing, members)
            )
    encoded, origin = numbers, None
    if model.is_categorical_ is not None:
        # Its own encoder numbers the categories, and puts their columns first.
        encoded, origin = model._preprocessor.transform, (~model.is_categorical_).argsort(kind="stable")
    return Reading(
        trees, lambda rows: paired(model.decision_function(rows)), encoded=encoded, origin=origin, boosted=True
    )


def _grown(estimator: Any, value: Floats, columns: Ints | None = None) -> Tree:
    tree = estimator.tree_
    column = np.maximum(tree.feature, 0)
    column = column if columns is None else columns[column]
    return Tree(column, tree.threshold, tree.children_left, tree.children_right, value, tree.missing_go_to_left != 0)


def _shares(estimator: Any, classes: int) -> Floats:
    """Each node's share of each class."""
    refuse(kind(estimator) not in LONE_TREES, f"the ensemble is made of {type(estimator).__name__}, not of trees")
    refuse(estimator.n_outputs_ != 1, "the trees have several outputs")
    shares: Floats = estimator.tree_.value[:, 0]
    if shares.shape[1] < classes:
        # A bagged tree may not have met every class.
        shares = shares @ np.eye(classes)[estimator.classes_]
    return shares


def _votes(estimator: Any, classes: int) -> Floats:
    votes: Floats = np.eye(classes)[_shares(estimator, classes).argmax(1)]
    return votes
