"""Model kinds × layouts × dtypes × label codings, through `evaluate` and `run`, against each model's own answers.

In each, the risk is the model's own error, and the model itself gets every adversarial example wrong.
"""

import json
import warnings
from dataclasses import dataclass
from itertools import product

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sepbench
from support import command

pytestmark = pytest.mark.filterwarnings("ignore")
EPS, ATTACK = 0.15, "random-search:budget=16"
LAYOUTS = {"rows": (12,), "table": (12,), "channels-first": (3, 2, 2), "channels-last": (2, 2, 3)}
CODINGS = {"places": [0, 1, 2], "numbers": [-3, 5, 40], "text": ["ant", "bee", "cow"], "flags": [False, True]}
KINDS = ("module", "function", "onnx", "pipeline", "histogram", "xgboost", "lightgbm", "catboost")
DATA = [
    (layout, dtype, list(CODINGS)[(place + 2 * turn) % 4])
    for (place, layout), (turn, dtype) in product(enumerate(LAYOUTS), enumerate(("float32", "float64")))
]
CROSSED = [(data, kind) for i, data in enumerate(DATA) for j, kind in enumerate(KINDS) if (i // 2 + i + j) % 2]
"""Every kind meets every layout, every coding and both dtypes; and every layout and coding meets both dtypes."""
MODULE = """
import torch
def build():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, {width})).to(torch.{dtype})
"""
FUNCTION = """
import numpy as np
def rule(x):
    scores = np.asarray(x).reshape(len(x), -1) @ np.array({weight}).T + np.array({bias})
    return np.array({labels})[scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0) * 1]
"""


@dataclass
class Case:
    """`model` is for `evaluate`, and `spec` for `run`. `own` gives its labels for the user's rows, in its own way."""

    x: object
    y: np.ndarray
    dataset: str
    model: object
    spec: str
    own: object


def flat(x):
    return x if isinstance(x, pd.DataFrame) else x.reshape(len(x), -1)


def data_of(folder, layout, dtype, coding):
    """Two decimals put many values on a tree's thresholds, and none is exact in float32."""
    rng, labels = np.random.default_rng(len(layout + dtype + coding)), np.array(CODINGS[coding])
    places = rng.integers(len(labels), size=330)
    x = (0.5 + rng.normal(0, 0.08, (3, 12))[places] + rng.normal(0, 0.15, (330, 12))).clip(0, 1).round(2).astype(dtype)
    x, y = x.reshape(-1, *LAYOUTS[layout]), labels[places]
    if layout != "table":
        np.savez(folder / "data.npz", x_test=x[300:], y_test=y[300:])
        return x, places, labels, f"{folder}/data.npz"
    x = pd.DataFrame(x).add_prefix("c")
    x.assign(label=y)[300:].to_parquet(folder / "data.parquet", index=False)
    return x, places, labels, f"{folder}/data.parquet:test=all"


def networks(folder, x, places, labels):
    """One linear rule, as a module, a function and an ONNX file. With two classes it has one score."""
    import onnxruntime

    rows, fitted = np.asarray(x), LogisticRegression().fit(np.asarray(flat(x))[:300], places[:300])
    scope, dtype = {}, rows.dtype.name
    weight, bias = fitted.coef_.tolist(), fitted.intercept_.tolist()
    sources = {
        "module": MODULE.format(width=len(bias), dtype=dtype),
        "function": FUNCTION.format(weight=weight, bias=bias, labels=labels.tolist()),
    }
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
        exec(source, scope)
    module = scope["build"]()
    module.load_state_dict({"1.weight": torch.tensor(fitted.coef_), "1.bias": torch.tensor(fitted.intercept_)})
    torch.save(module.state_dict(), folder / "weights.pth")
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False}
    torch.onnx.export(module, (torch.tensor(rows[:1]),), folder / "net.onnx", **options)
    session = onnxruntime.InferenceSession(folder / "net.onnx")

    def labelled(scores):
        return labels[scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0) * 1]

    def by_torch(z):
        return labelled(module(torch.tensor(np.asarray(z))).detach().numpy())

    yield "module", module, f"{folder}/module.py:weights={folder}/weights.pth", by_torch
    yield "function", scope["rule"], f"{folder}/function.py:function=rule", scope["rule"]
    path = folder / "net.onnx"
    yield "onnx", path, str(path), lambda z: labelled(session.run(None, {"x": np.asarray(z)})[0])


def estimators(folder, x, places, labels):
    import catboost
    import lightgbm
    import xgboost

    x, y, places = flat(x)[:300], labels[places[:300]], places[:300]
    named = {
        "pipeline": make_pipeline(StandardScaler(), LogisticRegression()),
        "histogram": HistGradientBoostingClassifier(max_iter=4, max_depth=3, max_bins=32),
        "lightgbm": lightgbm.LGBMClassifier(n_estimators=4, max_depth=3, n_jobs=1, verbose=-1),
        "catboost": catboost.CatBoostClassifier(4, depth=3, thread_count=1, verbose=0, allow_writing_files=False),
    }
    for kind, estimator in named.items():
        estimator.fit(x, y)
        path = folder / (f"{kind}.cbm" if kind == "catboost" else f"{kind}.joblib")
        estimator.save_model(path) if kind == "catboost" else joblib.dump(estimator, path)
        yield kind, estimator, str(path), lambda z, fitted=estimator: fitted.predict(flat(z)).ravel()
    # XGBoost knows only the places of the classes. For labels that are other numbers, it must be told.
    booster = xgboost.XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1).fit(x, places)
    booster.save_model(folder / "trees.json")
    spec = f"{folder}/trees.json" + f":classes={'+'.join(map(str, labels))}" * bool(labels[0] == -3)
    yield "xgboost", spec, spec, lambda z: labels[booster.predict(flat(z))]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for data in DATA:
            folder = tmp_path_factory.mktemp("data")
            x, places, labels, dataset = data_of(folder, *data)
            for kind, *model in (*networks(folder, x, places, labels), *estimators(folder, x, places, labels)):
                found[data, kind] = Case(x[300:], labels[places[300:]], dataset, *model)
    return found


@pytest.fixture(scope="module")
def run(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    suite = [f'defense = "undefended"\nattack = "{ATTACK}"\nverifier = "none"\nnorm = "inf"\neps = {EPS}']
    for data in DATA:
        specs = [cases[case].spec for case in CROSSED if case[0] == data]
        suite.append(
            f"[[experiment]]\ndataset = {json.dumps(cases[data, KINDS[0]].dataset)}\nmodel = {json.dumps(specs)}"
        )
    (folder / "suite.toml").write_text("\n".join(suite))
    outcome = command.sepbench("run", folder / "suite.toml", "--jobs", 1, "--out", folder / "out")
    assert outcome.code == 0, outcome
    return folder / "out"


def assert_true(case, row, points, moved):
    """`moved` has an adversarial example for each of the `points`."""
    truth, given = case.y.astype(str), np.asarray(case.x)[points]
    assert row.risk == pytest.approx(np.mean(case.own(case.x).astype(str) != truth))
    assert len(points) and (case.own(moved).astype(str) != truth[points]).all()
    assert np.asarray(moved).dtype == given.dtype and np.abs(np.asarray(moved) - given).max() <= EPS + 1e-7


@pytest.mark.parametrize(("data", "kind"), CROSSED, ids=lambda each: each if each in KINDS else "-".join(each))
def test_the_original_agrees_through_both_doors(cases, run, data, kind):
    case = cases[data, kind]
    rows = sepbench.evaluate(case.model, case.x, case.y, eps=EPS, norm="inf", attacks=ATTACK, verifiers="none")
    points, moved = rows.attrs["details"].examples()
    assert_true(case, rows.iloc[0], points, moved)

    (row,) = command.results(run).query("model == @case.spec").itertuples()
    with np.load(run / "records" / f"{row.record}.npz") as record:
        within = record["witness_level"] == 0
        points, witnesses = record["witness_point"][within], torch.from_numpy(record["witness"][within])
    assert_true(case, row, points, sepbench.load_task(case.dataset).rows_of(witnesses, torch.from_numpy(points)))
