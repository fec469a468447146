"""Users' estimators on their own rows, through the public calls, against their own `predict` at every allowed input."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sepbench

QUICK = {"attacks": "known-errors", "verifiers": "auto:effort=2"}
"""The counterexamples of a verifier that is named count."""
NUMBERS = ["income", "age", "loans"]
UNIT = {"income": 2, "loans": 0.5}
STEPS = np.array(list(itertools.product(range(-6, 7), range(4), range(-1, 2))))
"""Every move within ε = 3 or less, where age only rises."""


def table():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.integers([40, 20, 0], [60, 30, 5], (330, 3)), columns=NUMBERS).astype({"income": float})
    x["job"] = rng.choice(["chef", "nurse", "pilot"], len(x))
    scores = np.stack([x.income / 4 - 12, x.age / 2 - 12 + (x.job == "chef"), x.loans - 2.0], 1)
    x.loc[::7, "income"] = np.nan
    return x, np.array(["good", "late", "lost"])[(scores + rng.normal(size=scores.shape) / 3).argmax(1)]


def pipeline(final):
    parts = (OneHotEncoder(), ["job"]), (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS)
    return make_pipeline(make_column_transformer(*parts), final)


def nearest(model, x, norm, target):
    """For each row, the least length of a move to an error."""
    moved = x.loc[x.index.repeat(len(STEPS))]
    moved[NUMBERS] += np.tile(STEPS, (len(x), 1))
    answers, own = model.predict(moved).reshape(len(x), -1), model.predict(x)[:, None]
    wrong = (answers != own) & (target is None or answers == target)
    return np.where(wrong, np.linalg.norm(STEPS / [2, 1, 0.5], norm, 1), math.inf).min(1)


@pytest.mark.parametrize(
    ("final", "norm", "target"),
    [
        (LogisticRegression(), 1, "lost"),
        (LogisticRegression(), 2, None),
        (LogisticRegression(), math.inf, "late"),
        (RandomForestClassifier(10, max_depth=5, random_state=0), 2, "late"),
    ],
)
def test_a_pipeline_is_exact_under_the_whole_threat_model(final, norm, target):
    x, y = table()
    model, x = pipeline(final).fit(x[:300], y[:300]), x[300:]
    threat = {"unit": UNIT, "integers": NUMBERS, "increase": ["age"], "target": target}
    rows = sepbench.evaluate(model, x, model.predict(x), eps=[1, 2, 2.9], norm=norm, **threat, **QUICK)
    expected = [np.mean(nearest(model, x, norm, target) <= eps) for eps in rows.eps]
    assert 0 < expected[0] < expected[-1]
    assert rows.adv_risk.tolist() == rows.adv_risk_certified.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_target_is_reached_where_it_beats_every_class(dtype):
    """Class 2 beats class 0 from y > x on, and class 1 only from y > −x on. The nearest such input is the origin."""
    model = LogisticRegression().fit(np.eye(3, 2, dtype=dtype), [0, 1, 2])
    model.coef_[:], model.intercept_[:] = [[1, 0], [-1, 0], [0, 1]], 0
    found = sepbench.radii(model, np.array([[0.3, -0.4]], dtype), [0], norm=2, target=2, **QUICK).iloc[0]
    assert 0.497 < found.lower < 0.5 <= found.upper < 0.503


def test_a_certificate_holds_around_the_float64_row_and_not_its_float32_copy():
    """The split is at 0.37 exactly, and float32(0.37) lies beyond it."""
    x = np.column_stack([np.repeat([0.36, 0.38], 40), np.linspace(0, 1, 80)])
    model = HistGradientBoostingClassifier(max_iter=5).fit(x, x[:, 0] > 0.37)
    x = np.array([[0.37, 0.5], [0.375, 0.5]])
    options = {"eps": 0.001, "norm": "inf", **QUICK}
    assert model.predict(x).tolist() == [False, True]
    assert sepbench.certify(model, x, [True, True], fixed=[0], **options).tolist() == [False, True]
    assert sepbench.certify(model, x, [False, True], fixed=[0], **options).tolist() == [True, True]
    assert sepbench.certify(model, x, [False, True], decrease=[0], **options).tolist() == [True, True]
    assert sepbench.certify(model, x, [False, True], **options).tolist() == [False, True]


@pytest.mark.parametrize("fitted", [True, False])
def test_trees_keep_their_certificate_under_scaling(fitted, tmp_path):
    x, y = table()
    x.assign(label=y).to_csv(path := tmp_path / "loans.csv", index=False)
    model = pipeline(RandomForestClassifier(10, max_depth=5, random_state=0))
    x[300:].assign(label=y[300:]).to_csv(test := tmp_path / "test.csv", index=False)
    threat = "scale=standard,unit=income:2+loans:0.5,increase=age"
    spec = (
        f"{test}:test=all,{threat},reals=income+age+loans" if fitted else f"{path}:{threat},integers=income+age+loans"
    )
    model = model.fit(x[:300], y[:300]) if fitted else "boosted:rounds=5"
    rows = sepbench.benchmark(spec, model=model, eps=[1.1, 2], norm=1, **QUICK)
    assert (rows.adv_risk == rows.adv_risk_certified).all()
    assert rows.risk[0] < rows.adv_risk[0] < rows.adv_risk[1] < 1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_perceptron_is_certified_as_far_as_no_input_of_a_grid_breaks_it():
    rng = np.random.default_rng(0)
    x = rng.normal(50, 10, (220, 2))
    network = MLPClassifier((8,), max_iter=60, learning_rate_init=0.05, random_state=0)
    model, x = make_pipeline(StandardScaler(), network).fit(x[:200], np.abs(x[:200] - 50).sum(1) > 15), x[200:]
    grid, own = x[:, None] + np.array(list(itertools.product(np.linspace(-3, 3, 31), repeat=2))), model.predict(x)
    safe = (model.predict(grid.reshape(-1, 2)).reshape(len(x), -1) == own[:, None]).all(1)
    assert 0 < safe.sum() < len(x)
    assert sepbench.certify(model, x, own, eps=3, norm="inf", **QUICK).tolist() == safe.tolist()
