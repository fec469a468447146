"""An estimator must answer as it does on the user's own table, however that is ordered, scaled or encoded."""

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, minmax_scale
from torch import nn

import sepbench

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RNG.normal(size=(300, 3)) * [10, 1, 3] + [40, 0, -5], columns=["age", "net worth", "debt"])
MIXED = NUMBERS.assign(
    job=RNG.choice(["chef", "nurse", "pilot"], 300),
    owner=RNG.random(300) < 0.5,
    debt=NUMBERS.debt.mask(RNG.random(300) < 0.2),
)
Y = np.where(
    (NUMBERS.age - 40) / 10 + NUMBERS["net worth"] + (MIXED.job == "chef") - MIXED.debt.isna() > 0, "yes", "no"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(table, estimator, options="", model=""):
    table.assign(label=Y)[:150].to_csv("table.csv", index=False)
    table.assign(label=Y)[150:].to_csv("test.csv", index=False)
    joblib.dump(estimator, "model.joblib")
    return sepbench.build(f"table.csv:test=test.csv,label=label{options}", model=f"model.joblib{model}")


def answers_as(made, expected):
    found = np.array(made.task.class_names)[made.setting.base(made.task.test.x)]
    return np.array_equal(found, expected[150:][made.task.index])


def pipeline():
    columns = make_column_transformer(
        (OneHotEncoder(), ["job", "owner"]), (SimpleImputer(add_indicator=True), list(NUMBERS))
    )
    return make_pipeline(columns, LogisticRegression(max_iter=500))


@pytest.mark.parametrize("scale", ["", ",scale=minmax", ",scale=standard"])
def test_columns_are_found_by_name_and_in_their_own_units(scale):
    fitted = LogisticRegression().fit(NUMBERS, Y)
    made = built(MIXED[["job"]].join(NUMBERS.iloc[:, ::-1]), fitted, scale)
    assert answers_as(made, fitted.predict(NUMBERS))
    assert made.setting.base.source.features == (5, 4, 3)


@pytest.mark.parametrize("scale", ["", ",scale=minmax"])
def test_a_pipeline_gets_categories_flags_and_missing_cells(scale):
    fitted = pipeline().fit(MIXED.assign(unused=0), Y)
    assert answers_as(built(MIXED.iloc[:, ::-1], fitted, scale), fitted.predict(MIXED))


def test_a_pipeline_that_is_not_fitted_is_fitted_on_the_table():
    made = built(MIXED, pipeline())
    assert (made.setting.base(made.task.test.x) == made.task.test.y).double().mean() > 0.9


def test_dummies_are_found_by_their_names():
    table = NUMBERS.assign(job=MIXED.job)
    dummies = pd.get_dummies(table, drop_first=True)
    fitted = LogisticRegression(max_iter=500).fit(dummies, Y)
    assert answers_as(built(table.iloc[:, ::-1], fitted), fitted.predict(dummies))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_boosters_get_their_own_categories(library, bare):
    table = MIXED.astype({"job": pd.CategoricalDtype(["pilot", "chef", "nurse"])})
    if library == "xgboost":
        fitted = pytest.importorskip(library).XGBClassifier(n_estimators=5, enable_categorical=True)
    else:
        fitted = pytest.importorskip(library).LGBMClassifier(n_estimators=15, verbose=-1, min_data_per_group=5)
    expected = np.array(["no", "yes"])[fitted.fit(table, (Y == "yes") * 1).predict(table)]
    model = (fitted.get_booster() if library == "xgboost" else fitted.booster_) if bare else fitted
    assert answers_as(built(MIXED.iloc[:, ::-1], model), expected)


def test_columns_under_other_names_must_be_declared():
    fitted = LogisticRegression().fit(NUMBERS.set_axis(list("abc"), axis=1), Y)
    with pytest.raises(sepbench.InputError, match=r"Say columns=debt\+net worth\+age if"):
        built(NUMBERS.iloc[:, ::-1], fitted)
    made = built(NUMBERS.iloc[:, ::-1], fitted, model=":columns=age+net worth+debt")
    assert answers_as(made, fitted.predict(NUMBERS.set_axis(list("abc"), axis=1)))


def test_a_missing_column_is_named():
    with pytest.raises(sepbench.InputError, match=r"fitted on the columns \['debt'\], which the data lacks"):
        built(NUMBERS.rename(columns={"debt": "dept"}), LogisticRegression().fit(NUMBERS, Y))


def test_a_model_that_was_fitted_on_scaled_values_must_say_so():
    fitted = LogisticRegression(C=100).fit(minmax_scale(NUMBERS), Y)
    with pytest.raises(sepbench.InputError, match="Say scaled=true if"):
        built(NUMBERS, fitted, ",scale=minmax")
    made = built(NUMBERS, fitted, ",scale=minmax", ":scaled=true")
    assert np.array_equal(made.setting.base(made.task.test.x), fitted.predict(made.task.test.x.double()) == "yes")


def test_a_module_sees_its_own_units_and_eps_is_in_the_scaled_ones():
    NUMBERS.assign(label=(NUMBERS.age > 40) * 1).to_csv("table.csv", index=False)
    layer, task = nn.Linear(3, 1), sepbench.load_task("table.csv:test=all,scale=minmax")
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, 0, 0]]), torch.tensor([-40.0])
    row = sepbench.benchmark(task, model=layer, eps=0.1, attacks="pgd", verifiers="none").iloc[0]
    near = (NUMBERS.age[task.index.numpy()] - 40).abs() <= 0.1 * float(task.schema.spread[0])
    assert (row.risk, row.adv_risk) == (0, pytest.approx(near.mean()))


def test_evaluate_moves_only_the_free_numbers_of_a_table():
    fitted, table, y = pipeline().fit(MIXED, Y), MIXED[:30], Y[:30]
    row = sepbench.evaluate(
        fitted, table.iloc[:, ::-1], y, eps=0.5, norm="inf", fixed=["age"], attacks="square:budget=60"
    ).iloc[0]
    corners = [
        table.assign(**{"net worth": table["net worth"] + a, "debt": table.debt + b})
        for a in (-0.5, 0.5)
        for b in (-0.5, 0.5)
    ]
    assert row.risk == pytest.approx(np.mean(fitted.predict(table) != y))
    assert row.adv_risk == pytest.approx(np.any([fitted.predict(corner) != y for corner in corners], 0).mean())


def test_a_table_of_float32_is_certified():
    table = NUMBERS.assign(age=NUMBERS.age + 1000).astype("float32").assign(owner=MIXED.owner)
    fitted = LogisticRegression(max_iter=500).fit(table, Y)
    row = sepbench.evaluate(fitted, table[:40], Y[:40], eps=0.5, attacks="random-search").iloc[0]
    margins = np.where(Y == "yes", 1, -1) * fitted.decision_function(table) / np.linalg.norm(fitted.coef_[0, :3])
    assert row.adv_risk_certified == pytest.approx(np.mean(margins[:40] <= 0.5))


class Single(LogisticRegression):
    """It takes float32 only, as a wrapped network does."""

    def predict(self, table):
        assert table.age.dtype == np.float32
        return super().predict(table)


@pytest.mark.parametrize("table", [NUMBERS, NUMBERS.assign(owner=MIXED.owner)])
def test_an_estimator_that_needs_float32_gets_it(table):
    fitted = Single().fit(table, Y)
    made = built(table, fitted)
    assert answers_as(made, fitted.predict(table.astype("float32"))) and made.setting.base.source.dtype is np.float32
