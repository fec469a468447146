"""A built defense on the user's own rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import sepbench
from sepbench import InputError

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.normal(45, 12, 200), "income": RNG.normal(5e4, 1.5e4, 200)}, index=range(500, 700))
LABELS = np.where((TABLE.age - 45) / 12 + (TABLE.income - 5e4) / 1.5e4 + RNG.normal(size=200) > 0, "paid", "late")
LINE = LogisticRegression(max_iter=1000).fit(TABLE, LABELS)


@pytest.fixture
def loans(tmp_path):
    TABLE.assign(label=LABELS).to_csv(tmp_path / "loans.csv", index=False)
    return tmp_path / "loans.csv"


@pytest.mark.parametrize("words", ["scale=standard", "unit=age:2+income:500"])
def test_labels_are_the_users_and_the_radius_is_in_the_units_of_eps(loans, words):
    built = sepbench.build(f"{loans}:{words}", model=LINE, eps=0.1, norm="inf")
    rows = TABLE[["income", "age"]][:12].assign(note="new")
    pd.testing.assert_series_equal(built.predict(rows), pd.Series(LINE.predict(TABLE[:12]), rows.index))
    assert built.predict(TABLE[:12].to_numpy()).tolist() == built.predict(rows.to_dict("records")).tolist()
    unit = built.task.schema.spread.numpy() if "scale" in words else np.array([2, 500])
    exact = np.abs(LINE.decision_function(TABLE[:12])) / (np.abs(LINE.coef_[0]) @ unit)
    radius = built.radius(rows)
    assert (radius <= exact * (1 + 1e-6)).all() and (radius > 0.98 * exact).all()
    assert len(built.predict(rows[:0])) == len(built.radius(rows[:0])) == 0


@pytest.mark.parametrize("defense", ["voronoi:cells=8", "cube", "pruned-nn"])
def test_no_answer_changes_within_the_radius(defense):
    x = RNG.normal(size=(200, 2))
    task = sepbench.Task.from_arrays(x, np.where(x[:, 0] * x[:, 1] > 0, 7, -1))
    built, rows = sepbench.build(task, defense, model="forest:trees=3", eps=0.1), RNG.normal(size=(8, 2))
    plane = np.stack(np.meshgrid(*[np.linspace(-3, 3, 150)] * 2), -1).reshape(-1, 2)
    rival = built.predict(plane) != built.predict(rows)[:, None]
    nearest = np.where(rival, np.linalg.norm(plane - rows[:, None], axis=2), np.inf).min(1)
    radius = built.radius(rows)
    assert set(built.predict(plane)) <= {-1, 7, None}
    assert (radius <= nearest).all() and (radius > 0.9 * nearest - 0.06).all()


def test_new_rows_reach_a_tree_in_float64():
    x = RNG.normal(size=(3000, 2)).round(2)
    y = np.sin(3 * x).sum(1) + RNG.normal(size=3000) > 0
    model = HistGradientBoostingClassifier(max_iter=10).fit(x[:2000], y[:2000])
    built = sepbench.build(sepbench.Task.from_arrays(x_test=x[-9:], y_test=y[-9:]), model=model)
    assert (model.predict(x) != model.predict(x.astype(np.float32))).any()
    assert np.array_equal(built.predict(x), model.predict(x))


@pytest.mark.parametrize("scale", ["standard", "minmax"])
@pytest.mark.parametrize("count", [1, 100])
def test_rows_in_other_units_are_refused(loans, scale, count):
    built = sepbench.build(f"{loans}:scale={scale}", "voronoi:cells=4", model="linear:epochs=2", eps=0.1)
    features, raw = built.task.train.x[:count], torch.tensor(TABLE.to_numpy()[:count]).float()
    with pytest.raises(InputError, match="look unscaled"):
        built.classifier(raw)
    with pytest.raises(InputError, match="look scaled"):
        built.predict(features)
    numbers = built.classifier(features)
    assert built.predict(built.task.schema.decode(features)).tolist() == [("late", "paid")[i] for i in numbers]
    assert isinstance(built.classifier, sepbench.Certifier)


def test_units_that_are_nearly_alike_are_told_apart_by_many_rows():
    x = RNG.normal(1, 1.2, size=(600, 3))
    task = sepbench.Task.from_arrays(x, x[:, 0] > 1, schema=sepbench.Schema(shape=(3,)).scaled("standard", x))
    built = sepbench.build(task, model="linear:epochs=2")
    with pytest.raises(InputError, match="look unscaled"):
        built.classifier(torch.tensor(x).float())
    for rows in (x, x[x[:, 0] < 0], *x[:30, None]):
        built.predict(rows)


def test_images_come_as_the_file_had_them(tmp_path):
    images = RNG.integers(256, size=(40, 5, 6, 3), dtype=np.uint8)
    np.savez(tmp_path / "d.npz", x=images, y=images[..., 0].mean((1, 2)) > 128)
    built = sepbench.build(f"{tmp_path / 'd.npz'}:scale=pixels", model="linear:epochs=20")
    answers = built.predict(torch.from_numpy(images[built.task.index]))
    assert answers.dtype == torch.bool and torch.equal(answers.long(), built.classifier(built.task.test.x))
    for rows, message in (
        (images / 255, "Multiply by 255"),
        (images * 2.0, "span"),
        (np.moveaxis(images, -1, 1), r"expected shape \(n, 5, 6, 3\)"),
    ):
        with pytest.raises(InputError, match=message):
            built.predict(rows)
    with pytest.raises(InputError, match="look unscaled"):
        built.classifier(255 * built.task.test.x)
