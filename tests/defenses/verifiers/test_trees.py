"""The tree verifier against brute force with the estimator's own `predict`, and against a mixed-integer program."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from sklearn import ensemble, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import sepbench
from sepbench_defenses.verifiers import trees
from support.estimators import SMALL, Source, catboost, lightgbm, run, xgboost

NORMS = [1.0, 2.0, math.inf]
(SEARCH,) = trees.methods(1)


def scaled():
    parts = [("a", preprocessing.StandardScaler(), [2]), ("b", preprocessing.MinMaxScaler((-3, 7)), [0])]
    return ColumnTransformer(parts, remainder="passthrough")


ESTIMATORS = {
    "tree": lambda: DecisionTreeClassifier(max_depth=5, random_state=0),
    "forest": lambda: ensemble.RandomForestClassifier(**SMALL),
    "full forest": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "extra": lambda: ensemble.ExtraTreesClassifier(**SMALL),
    "bagging": lambda: ensemble.BaggingClassifier(
        DecisionTreeClassifier(max_depth=3), 4, max_features=2, random_state=0
    ),
    "adaboost": lambda: ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), n_estimators=5, random_state=0
    ),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**SMALL),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=5, max_depth=3, min_samples_leaf=3),
    "xgboost": xgboost,
    "dart": lambda: xgboost(booster="dart", rate_drop=0.5),
    "lightgbm": lightgbm,
    "raw xgboost": lambda: xgboost(objective="binary:logitraw"),
    "catboost": catboost,
    "scaled forest": lambda: make_pipeline(scaled(), ensemble.RandomForestClassifier(**SMALL)),
    "scaled xgboost": lambda: make_pipeline(preprocessing.RobustScaler(), xgboost()),
}


def data(d, classes, levels, seed=0, n=120):
    """Noisy classes on a grid of tenths, which float32 cannot hold exactly. Points then lie on thresholds."""
    rng = np.random.default_rng(seed)
    x = (rng.integers(levels, size=(n, d)) / 10 - 0.1).astype(np.float32).astype(np.float64)
    score = x @ rng.normal(size=d) + 0.03 * rng.normal(size=n)
    return x, np.searchsorted(np.quantile(score, np.arange(1, classes) / classes), score)


def steps_of(estimator, x):
    """For each feature, the float32 values on both sides of each step in the scores, found with no look inside."""
    score = getattr(estimator, "decision_function", estimator.predict_proba)
    feature, ends, parts = np.arange(x.shape[1]), np.tile([x.min() - 0.003, x.max() + 0.004], (x.shape[1], 1)), 40
    for _ in range(8):
        grid = np.linspace(*ends.T, parts + 1, axis=1).astype(np.float32).astype(np.float64)
        rows = np.tile(x, (*grid.shape, 1, 1))
        rows[np.arange(len(grid)), :, :, feature] = grid[:, :, None]
        scores = score(rows.reshape(-1, x.shape[1])).reshape(*grid.shape, -1)
        which, at = (np.diff(scores, axis=1) != 0).any(2).nonzero()
        feature, ends, parts = feature[which], np.stack([grid[which, at], grid[which, at + 1]], 1), 20
    return [ends[feature == each].flatten() for each in range(x.shape[1])]


def brute_force(source, point, steps, box):
    """The distance in each norm to the nearest error, over every combination of values next to a step."""
    low, high = (end.tolist() for end in sepbench.limits(point, box))
    axes = [
        sorted({value, *(step for step in map(float, each) if least <= step <= most)})
        for value, each, least, most in zip(point.tolist(), steps, low, high, strict=True)
    ]
    grid = torch.tensor(list(itertools.product(*axes)))
    wrong = grid[source(grid) != source(point[None])]
    return [float(sepbench.distance(wrong, point, norm).min()) if len(wrong) else math.inf for norm in NORMS]


def assert_exact(source, points, truth, norm, radii, box):
    radius, found = run(SEARCH, source, points, norm, radii, box)
    truth = torch.as_tensor(truth, dtype=torch.float64)
    assert (radius < truth + 1e-10).all()
    assert (found >= truth - 1e-10).all()
    for eps in radii:
        assert torch.equal(radius >= eps, truth > eps)
        assert torch.equal(found <= eps, truth <= eps)
    return radius, found


@pytest.mark.parametrize(
    ("name", "classes"),
    [*zip(ESTIMATORS, itertools.cycle([3, 2])), ("boosting", 2), ("histogram", 3), ("xgboost", 2), ("lightgbm", 2)],
)
def test_every_library_is_exact_at_its_own_thresholds(name, classes):
    x, y = data(3, classes, 4)
    estimator = ESTIMATORS[name]().fit(x, y)
    source, points = Source(estimator, range(3), range(classes)), torch.tensor(x[:5]).float()
    box = sepbench.Box([-0.1, -math.inf, -0.1], [0.2, 0.2, math.inf], fixed=[1] if classes == 3 else [])
    steps = steps_of(estimator, np.unique(x, axis=0))
    truth = np.array([brute_force(source, point, steps, box) for point in points])
    assert np.isfinite(truth).any()
    for norm, distances in zip(NORMS, truth.T, strict=True):
        # Errors are float32 inputs, and proofs cover the reals between those too.
        near = distances[np.isfinite(distances) & (distances > 1e-6)].round(6)
        radii = tuple(np.unique([*(near - 1e-6), *(near + 1e-6), 0.501]))
        assert_exact(source, points, distances, norm, radii, box)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_bare_boosters_columns_and_labels_in_another_order(name):
    x, y = data(2, 3, 5)
    estimator = ESTIMATORS[name]().fit(x, y)
    booster = estimator.get_booster() if name == "xgboost" else estimator.booster_
    source, points = Source(booster, (2, 0), (3, 0, 1)), torch.tensor(x[:8, [1, 1, 0]]).float()
    first, second = steps_of(estimator, np.unique(x, axis=0))
    truth = [brute_force(source, point, [second, [], first], None)[1] for point in points]
    assert_exact(source, points, truth, 2.0, (0.03, 0.07, 0.12, 0.21), None)


def test_early_stopping_drops_the_later_trees():
    x, y = data(2, 2, 5)
    estimator = xgboost(n_estimators=30, early_stopping_rounds=5, learning_rate=1)
    estimator.fit(x, y, eval_set=[(x[:40], np.where(np.arange(40) % 5, y[:40], 1 - y[:40]))], verbose=False)
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    source, points = Source(estimator, range(2), range(2)), torch.tensor(x[:5]).float()
    steps = steps_of(estimator, np.unique(x, axis=0))
    assert_exact(
        source, points, [brute_force(source, each, steps, None)[0] for each in points], 1.0, (0.05, 0.25), None
    )


def test_a_tie_that_rounding_decides_is_put_to_the_estimator():
    x = np.array([[0.0], [0.0], [1.0], [1.0], [2.0], [2.0], [3.0], [3.0]])
    estimator = xgboost(n_estimators=1, min_child_weight=0, base_score=0.5).fit(x, [0, 0, 0, 1, 0, 1, 1, 1])
    assert estimator.predict([[1.0]], output_margin=True) == 0
    radius, found = run(SEARCH, Source(estimator, [0], range(2)), torch.zeros(1, 1), 2.0, (2.5, 3.5))
    assert (radius.item(), found.item()) == (2.5, 3.0)


def mixed_integer(forest, point, norm):
    """The distance to the nearest error of a binary forest whose leaves are impure, by Kantchelian et al.'s program."""
    own, grown = int(forest.predict(point[None])[0]), [tree.tree_ for tree in forest.estimators_]
    splits = sorted({(f, t) for tree in grown for f, t in zip(tree.feature, tree.threshold, strict=True) if f >= 0})
    size = len(splits) + sum(tree.node_count for tree in grown) + 1
    rows, cost, margin, constant, start = [], np.zeros(size), np.zeros(size), 0.0, len(splits)

    def add(low, high, *terms):
        rows.append((np.bincount([at for at, _ in terms], [weight for _, weight in terms], size), low, high))

    for tree in grown:
        add(1, 1, (start, 1))
        for node, (left, right) in enumerate(zip(tree.children_left, tree.children_right, strict=True)):
            if left < 0:
                margin[start + node] = tree.value[node, 0, 1 - own] - tree.value[node, 0, own]
                continue
            above = splits.index((tree.feature[node], tree.threshold[node]))
            add(0, 0, (start + node, -1), (start + left, 1), (start + right, 1))
            add(-np.inf, 0, (start + right, 1), (above, -1))
            add(-np.inf, 1, (start + left, 1), (above, 1))
        start += tree.node_count
    for at, (feature, threshold) in enumerate(splits):
        gap, (before, after) = threshold - point[feature], (dict(enumerate(splits)).get(at + k) for k in (-1, 1))
        if before and before[0] == feature:
            add(0, 1, (at - 1, 1), (at, -1))
        if norm == math.inf:
            add(max(0, -gap), np.inf, (size - 1, 1), (at, -gap))
            continue
        nearer = before if gap >= 0 else after
        paid = max(0, (nearer[1] - point[feature]) * np.sign(gap)) if nearer and nearer[0] == feature else 0
        cost[at] = np.sign(gap) * (abs(gap) ** norm - paid**norm)
        constant -= min(0, cost[at])
    cost[-1] = 1
    matrix, low, high = zip(*rows, (margin, 0, np.inf), strict=True)
    binary = np.arange(size) < len(splits)
    found = milp(
        cost,
        constraints=LinearConstraint(np.array(matrix), low, high),
        integrality=binary,
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    )
    return (found.fun + constant) ** (1 if norm == math.inf else 1 / norm)


@pytest.mark.parametrize("norm", NORMS)
def test_a_forest_in_twelve_dimensions_agrees_with_a_mixed_integer_program(norm):
    rng = np.random.default_rng(1)
    x = rng.random((300, 12)).astype(np.float32).astype(np.float64)
    y = x.sum(1) + rng.normal(size=300) > 6
    forest = ensemble.RandomForestClassifier(8, max_depth=3, min_samples_leaf=10, random_state=0).fit(x, y)
    points = x[np.abs(forest.predict_proba(x)[:, 0] - 0.5).argsort()[-40::10]]
    truth = np.array([mixed_integer(forest, point, norm) for point in points])
    radii = tuple(np.unique([*(truth - 1e-5), *(truth + 1e-5)]))
    source = Source(forest, range(12), range(2))
    radius, found = run(SEARCH, source, torch.tensor(points).float(), norm, radii)
    assert radius.numpy() == pytest.approx(truth, abs=2e-5)
    assert found.numpy() == pytest.approx(truth, abs=2e-5)
    hurried, _ = run(replace(SEARCH, budget=3e4), source, torch.tensor(points).float(), norm, radii)
    assert (hurried <= radius).all()
    assert (hurried < radius).any()


class Cautious(ensemble.RandomForestClassifier):
    def predict(self, x):
        return self.predict_proba(x)[:, 1] > 0.9


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (lambda: Cautious(3), "Cautious is not an ensemble of trees"),
        (lambda: make_pipeline(PCA(), DecisionTreeClassifier()), "pipeline mixes features"),
        (lambda: make_pipeline(preprocessing.Normalizer(), DecisionTreeClassifier()), "Normalizer is not known"),
        (lambda: xgboost(missing=0), "0 as a missing value"),
        (lambda: xgboost(booster="gblinear", max_depth=None), "gblinear"),
        (lambda: lightgbm(zero_as_missing=True), "0 as a missing value"),
        (lambda: lightgbm(linear_tree=True), "linear models"),
    ],
)
def test_what_cannot_be_read_is_named(estimator, reason):
    x, y = data(3, 2, 4)
    with pytest.raises(sepbench.NotApplicable, match=reason):
        run(SEARCH, Source(estimator().fit(x, y), range(3), range(2)), torch.tensor(x[:2]).float(), 2.0, (0.1,))


def test_a_model_that_answers_otherwise_than_its_trees_is_refused():
    class Shifted(Source):
        def __call__(self, x):
            return super().__call__(x + 1e-6)

    x, y = data(3, 2, 4)
    source = Shifted(DecisionTreeClassifier().fit(x, y), range(3), range(2))
    with pytest.raises(sepbench.NotApplicable, match="not those of its trees"):
        run(SEARCH, source, torch.tensor(x[:2]).float(), 2.0, (0.1,))


def test_a_fixed_column_that_the_model_rounds_is_probed_at_its_own_values():
    class Rounded(Source):
        def __call__(self, x):
            return super().__call__(torch.column_stack([x[:, :2], x[:, 2].round()]))

    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=(200, 2)), random.integers(0, 7, 200)])
    source = Rounded(DecisionTreeClassifier(random_state=0).fit(x, x.sum(1) > 3), range(3), range(2))
    box = sepbench.Box([-math.inf] * 3, math.inf, fixed=[2])
    radius, found = run(SEARCH, source, torch.tensor(x[:20]).float(), 2.0, (0.3,), box)
    assert ((radius >= 0.3) ^ (found <= 0.3)).all()
