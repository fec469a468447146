"""Trees on a table with gaps and categories, against the estimator's own `predict` at every whole-numbered input."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from sepbench_verifiers.estimators.pipeline import Fitted, links, taken, written
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.problems import Problems, Proved, Refuted, Unknown
from sepbench_verifiers.problems.regions import Regions
from sepbench_verifiers.trees.ensemble import Cuts, Ensemble
from sepbench_verifiers.trees.search import TreeSearch
from support.estimators import catboost, lightgbm, xgboost

MOVABLE = np.array([True, False, True, False, True])
UNIT = np.array([1.0, 1, 2, 1, 0.5])
NUMBERS = ["a", "b", "c"]
GRID = np.array([(a, 0, b, 0, c) for a, b, c in itertools.product(range(7), repeat=3)], dtype=float)


def table(classes):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(7, size=(3, 400)).astype(float)
    job, town = rng.choice(["chef", "nurse", "pilot", "clerk", "élève"], 400), rng.choice([30, 10], 400)
    gap = rng.random(400) < 0.2
    score = np.where(gap, 5, a) + np.where(np.isin(job, ["chef", "élève"]), b, 6 - b) + c * (town == 10) / 2
    score = score + 2 * (job == "pilot") + rng.normal(size=400)
    x = pd.DataFrame(
        {"a": np.where(gap, np.nan, a), "job": pd.Categorical(job), "b": b, "town": pd.Categorical(town), "c": c}
    )
    return x, np.searchsorted(np.quantile(score, np.arange(1, classes) / classes), score)


def encoded(final, encoder=None, numbers="passthrough", **options):
    parts = (encoder or OneHotEncoder(), ["job", "town"]), (numbers, NUMBERS)
    return make_pipeline(make_column_transformer(*parts, **options), final)


def forest():
    return ensemble.RandomForestClassifier(8, max_depth=5, random_state=0)


CATEGORIES = {"cat_features": ["job", "town"], "learning_rate": 0.5}
ESTIMATORS = {
    "forest with gaps": (3, lambda: encoded(forest(), OrdinalEncoder())),
    "imputed forest": (
        3,
        lambda: encoded(forest(), numbers=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())),
    ),
    "histogram": (
        3,
        lambda: ensemble.HistGradientBoostingClassifier(max_iter=5, max_depth=4, categorical_features="from_dtype"),
    ),
    "xgboost": (3, lambda: xgboost(enable_categorical=True, max_cat_to_onehot=3)),
    "vector leaves": (3, lambda: encoded(xgboost(multi_strategy="multi_output_tree"))),
    "xgboost softmax of two": (2, lambda: xgboost(enable_categorical=True, objective="multi:softmax", num_class=2)),
    "lightgbm": (3, lambda: lightgbm(min_data_per_group=5, cat_smooth=1)),
    "lightgbm softmax of two": (2, lambda: lightgbm(objective="multiclass", num_class=2)),
    "catboost": (3, lambda: catboost(**CATEGORIES, nan_mode="Max")),
    "catboost on combinations": (2, lambda: catboost(**CATEGORIES, n_estimators=30, max_depth=4, max_ctr_complexity=3)),
    "catboost of any shape": (3, lambda: encoded(catboost(grow_policy="Lossguide"))),
}


def read(estimator, x, movable=MOVABLE):
    *steps, final = links(estimator)
    return Ensemble(Fitted(final, tuple(steps), x[:1], movable, movable))


def search(trees, row, own, target, norm, least, most):
    x = torch.from_numpy(trees.fitted.values(row))
    free = torch.from_numpy(MOVABLE & row.notna().to_numpy())
    ends = (x.new_tensor(end).where(free, x) for end in (least, most))
    region = Regions.around(x, 20.0, norm, *ends, x.new_tensor(UNIT), torch.from_numpy(MOVABLE))
    classes = range(len(trees.offset))

    def beats(rival, other):
        return Inequality({other: 1.0, rival: -1.0}, strict=trees.exact and other < rival)

    clauses = [[beats(rival, own)] for rival in classes if rival != own]
    if target is not None:
        clauses = [[beats(target, other) for other in classes if other != target]]

    def judge(values):
        answer = trees.fitted.final.predict(trees.fitted.prepared(written(row, free[0].numpy(), values[None]))).item()
        return answer != own if target is None else answer == target

    compared = trees.compared(trees.fitted.prepared(row))[0]
    return TreeSearch(Cuts.of(trees, MOVABLE), Problems(region, Conditions.of([clauses])), compared, judge)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_units_limits_and_targets_agree_with_brute_force(name):
    classes, make = ESTIMATORS[name]
    x, y = table(classes)
    estimator, decided = make().fit(x, y), 0
    trees = read(estimator, x)
    for place, point in enumerate([*np.flatnonzero(x.a.isna())[:3], *np.flatnonzero(x.a.notna())[:5]]):
        row = taken(x, np.array([point]))
        values, free = trees.fitted.values(row)[0], MOVABLE & row.notna().to_numpy()[0]
        # At every other point, b may only rise.
        least, most = np.array([0, 0, values[2] * (place % 2), 0, 0]), np.full(5, 6.0)
        grid = np.where(free, GRID, values)[(least <= GRID).all(1)]
        answers = estimator.predict(written(taken(row, np.zeros(len(grid), dtype=int)), free, grid)).flatten()
        own = estimator.predict(row).item()
        for norm, target in itertools.product((1, 2, math.inf), (None, (own + 2) % 3)[: classes - 1]):
            wrong = answers != own if target is None else answers == target
            truth = np.linalg.norm((grid - values) / UNIT, norm, 1)[wrong].min(initial=math.inf)
            found = search(trees, row, own, target, norm, least, most)
            assert isinstance(found.run(radius=truth - 1e-6), Proved)
            if truth < math.inf:
                outcome, decided = found.run(radius=truth + 1e-6), decided + 1
                assert isinstance(outcome, Refuted)
                assert wrong[(grid == outcome.counterexample.numpy()).all(1)].any()
                assert found.upper == pytest.approx(truth)
    assert decided >= 12


def test_a_search_goes_on_from_where_its_budget_ended():
    x, y = table(3)
    estimator = encoded(ensemble.RandomForestClassifier(30, random_state=0)).fit(x, y)
    trees, paused = read(estimator, x), 0
    for point in range(6):
        row = taken(x, np.array([point]))
        whole, stepped = (search(trees, row, estimator.predict(row).item(), None, 1, [0] * 5, [6] * 5) for _ in "ab")
        outcome = whole.run(radius=1.6)
        while isinstance(last := stepped.run(stepped.work + 1, 1.6), Unknown):
            paused += 1
        assert (type(last), stepped.work, stepped.lower) == (type(outcome), whole.work, whole.lower)
    assert paused > 10


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lightgbm(min_data_per_group=5), "column 1 as categories"),
        (lambda: encoded(forest()), "OneHotEncoder is not known to be affine"),
    ],
)
def test_a_category_that_may_move_is_refused(make, reason):
    x, y = table(2)
    x["job"] = pd.Categorical(x.job.cat.codes)
    with pytest.raises(Unsupported, match=reason):
        read(make().fit(x, y), x, np.ones(5, dtype=bool))


def test_xgboost_on_sparse_rows_is_refused_since_it_reads_zero_as_missing():
    x, y = table(2)
    with pytest.raises(Unsupported, match="0 as a missing value"):
        read(encoded(xgboost(), sparse_threshold=1).fit(x, y), x)
