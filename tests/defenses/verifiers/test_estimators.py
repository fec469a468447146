"""Linear estimators, against the distance to a plane that is measured from their own `decision_function`."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from sklearn import linear_model, preprocessing, svm
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import sepbench
from sepbench_defenses.verifiers import estimators
from sepbench_defenses.verifiers.estimators import perceptron_graph
from support.estimators import Source, asked, run

(EXACT,) = estimators.methods(1)
D = 8
LINEAR = {
    "logistic": linear_model.LogisticRegression,
    "svm": svm.LinearSVC,
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier(random_state=0),
    "lda": LinearDiscriminantAnalysis,
    "scaled": lambda: make_pipeline(preprocessing.StandardScaler(), SelectKBest(k=6), svm.LinearSVC()),
    "projected": lambda: make_pipeline(preprocessing.MinMaxScaler(), PCA(4, whiten=True), svm.LinearSVC()),
    "searched": lambda: GridSearchCV(linear_model.RidgeClassifier(), {"alpha": [0.1, 10]}, cv=2),
}


def fitted(estimator, classes):
    rng = np.random.default_rng(0)
    y = np.arange(90) % classes
    x = (rng.random((classes, D))[y] + 0.3 * rng.normal(size=(90, D))).clip(0, 1).astype(np.float32)
    return Source(estimator.fit(x.astype(np.float64), y), range(D), range(classes)), torch.tensor(x[:9])


def planes(estimator, point):
    """For each rival, the margin at `point` and its gradient."""
    scores = estimator.decision_function(point.double().numpy() + np.eye(D + 1, D, -1))
    scores = np.stack([0 * scores, scores], 1) if scores.ndim == 1 else scores
    margins = np.delete(scores[:, [scores[0].argmax()]] - scores, scores[0].argmax(), 1)
    return zip(margins[0], (margins[1:] - margins[0]).T, strict=True)


@pytest.mark.parametrize(
    ("name", "classes"), [*((name, classes) for name in LINEAR for classes in (2, 3)), ("kernel", 2)]
)
def test_the_radius_and_the_witness_meet_at_the_closed_form(name, classes):
    source, x = fitted(LINEAR.get(name, lambda: svm.SVC(kernel="linear"))(), classes)
    for norm, dual in ((1.0, math.inf), (2.0, 2), (math.inf, 1)):
        truth = [min(gap / np.linalg.norm(w, dual) for gap, w in planes(source.estimator, point)) for point in x]
        radius, found = run(EXACT, source, x, norm, (10.0,))
        assert (radius.numpy() < truth).all()
        assert radius.numpy() == pytest.approx(truth, abs=1e-6)
        assert found.numpy() == pytest.approx(truth, abs=1e-6)


def test_limits_and_fixed_features_agree_with_a_linear_program():
    source, x = fitted(LINEAR["scaled"](), 3)
    box = sepbench.Box(0, 1, fixed=[0, 3])
    radius, found = run(EXACT, source, x, 1.0, (8.0,), box)
    for point, proved, distance in zip(x, radius, found, strict=True):
        low, high = sepbench.limits(point.double(), box)
        room = [(0, float(each)) for each in torch.cat([high - point, point - low])]
        ways = [linprog(np.ones(2 * D), [[*w, *-w]], [-gap], bounds=room) for gap, w in planes(source.estimator, point)]
        truth = min(way.fun for way in ways if way.success)
        assert (proved.item(), distance.item()) == pytest.approx((truth, truth), abs=1e-6)


def test_one_against_one_is_safe_while_the_label_wins_every_duel():
    source, x = fitted(svm.SVC(kernel="linear", decision_function_shape="ovo"), 3)
    duels = source.estimator.decision_function(x.double().numpy()) / np.linalg.norm(source.estimator.coef_, axis=1)
    signs = np.array([[1, 1, np.nan], [-1, np.nan, 1], [np.nan, -1, -1]])[source(x)]
    radius, _ = run(EXACT, source, x, 2.0, (10.0,))
    assert radius.numpy() == pytest.approx(np.nanmin(duels * signs, 1).clip(0), abs=1e-6)


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (svm.SVC(), "SVC is not a linear estimator"),
        (make_pipeline(preprocessing.PolynomialFeatures(), svm.LinearSVC()), "PolynomialFeatures"),
        (make_pipeline(preprocessing.MinMaxScaler(clip=True), svm.LinearSVC()), "MinMaxScaler"),
    ],
)
def test_what_is_not_linear_is_named(estimator, reason):
    with pytest.raises(sepbench.NotApplicable, match=reason):
        run(EXACT, *fitted(estimator, 2), 2.0, (0.1,))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("activation", "labels"), [("relu", (3, 0, 1)), ("logistic", (1, 0))])
def test_a_perceptron_becomes_a_graph_with_its_own_probabilities(activation, labels):
    network = MLPClassifier((6, 5), activation=activation, max_iter=5, random_state=0)
    source, x = fitted(make_pipeline(preprocessing.StandardScaler(), network), len(labels))
    source.labels, source.features, wide = labels, range(D, 0, -1), torch.cat([x, x[:, :1]], 1).flip(1)
    graph = perceptron_graph(*asked(source, wide, 2.0, (0.1,)))
    shares = source.estimator.predict_proba(x.double().numpy())
    assert graph(wide)[:, list(labels)].softmax(1).numpy() == pytest.approx(shares, abs=1e-12)
    assert torch.equal(graph(wide).argmax(1), source(wide))
