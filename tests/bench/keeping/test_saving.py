"""A defense that is saved, or was part of a run, comes back with the same labels and radii."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from torch import nn

import sepbench
from sepbench import InputError
from sepbench.plugins.origin import is_built_in
from support import command

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.integers(20, 60, 80), "debt": RNG.normal(size=80), "job": RNG.choice(["a", "b"], 80)})
LABELS = np.where(TABLE.age / 10 + TABLE.debt + (TABLE.job == "a") > 4.5, "paid", "late")
TABLE.loc[::9, "debt"] = np.nan
X = RNG.normal(size=(80, 2))
TASK = sepbench.Task.from_arrays(X, 3 + 2 * (X[:, 0] > 0))
DEFENSES = [plugin.name for plugin in sepbench.Registry().all("defense") if is_built_in(plugin.factory)]


@pytest.fixture(autouse=True)
def loans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.assign(label=LABELS).to_csv("loans.csv", index=False)


def same(built, loaded, rows, tolerance=0):
    assert list(loaded.predict(rows)) == list(built.predict(rows))
    radius = built.radius(rows[:4])
    assert np.allclose(loaded.radius(rows[:4]), radius, rtol=tolerance, atol=0) and radius.max() > 0


@pytest.mark.parametrize("defense", [*DEFENSES, "cube:scheme=B", "ball-carving:net=learned"])
def test_every_defense_comes_back(defense):
    built = sepbench.build(TASK, defense, model="linear:epochs=20", eps=[0.1, 0.3], seed=3)
    same(built, sepbench.load(built.save("kept")), RNG.normal(size=(100, 2)))


def test_voronoi_comes_back_in_a_new_process_without_its_file(tmp_path):
    built = sepbench.build("loans.csv:scale=standard,increase=age", "voronoi:cells=9", model="forest:trees=3", eps=0.2)
    built.save("kept")
    (tmp_path / "loans.csv").rename("new.csv")
    script = "import json, pandas, sepbench; b, t = sepbench.load('kept'), pandas.read_csv('new.csv')[:9]; "
    script += "print(json.dumps([b.predict(t).tolist(), b.radius(t).tolist()]))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    rows = pd.read_csv("new.csv")[:9]
    assert json.loads(printed) == [built.predict(rows).tolist(), built.radius(rows).tolist()]
    assert {file.name for file in (tmp_path / "kept").glob("[!.]*")} == {
        "defense.json",
        "data.npz",
        "weights.safetensors",
    }
    assert not any(array.dtype.hasobject for array in np.load("kept/data.npz").values())


def test_a_tasks_own_model_comes_back():
    built = sepbench.build("hard:d=8,n=20,train=40,unlabeled=40", "kernel", eps=0.1)
    same(built, sepbench.load(built.save("kept")), built.task.test.x)


@pytest.mark.parametrize("model", ["file", "unfitted"])
def test_a_users_estimator_is_saved_without_a_pickle(tmp_path, model):
    columns = make_column_transformer((SimpleImputer(), ["age", "debt"]), (OneHotEncoder(), ["job"]))
    joblib.dump(make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS), "model.joblib")
    built = sepbench.build("loans.csv", model="model.joblib" if model == "file" else RandomForestClassifier(3), eps=0.1)
    built.save("kept")
    (tmp_path / "model.joblib").unlink()
    assert all(name.endswith((".json", ".npy")) for name in zipfile.ZipFile("kept/model.skops").namelist())
    same(built, sepbench.load("kept"), TABLE)


def test_a_users_module_is_saved_as_onnx_and_can_be_saved_again():
    class Net(nn.Module):
        def forward(self, x):
            return x.relu() @ torch.tensor([[-1.0, 1], [0.1, 0]]) + torch.tensor([0.1, 0])

    built = sepbench.build(TASK, model=Net(), eps=0.1)
    same(built, sepbench.load(sepbench.load(built.save("kept")).save("again")), X, tolerance=0.02)


def test_a_network_keeps_its_layout_and_its_mode():
    images = RNG.random((40, 5, 6, 3), dtype=np.float32)
    np.savez("images.npz", x=images, y=np.arange(40) % 2)
    net = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(90), nn.Linear(90, 2)).eval()
    net[2].bias.data -= net(torch.from_numpy(images)).mean(0).detach()
    built = sepbench.build("images.npz", model=net)
    for each in (sepbench.load(built.save("kept")), built):
        assert each.predict(images).tolist() == net(torch.from_numpy(images)).argmax(1).tolist()


def test_a_model_that_is_code_is_left_out_and_checked_when_it_is_given_again(tmp_path):
    def rule(x):
        return 3 + 2 * (x[:, 0] > 0)

    piped = make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression()).fit(X, rule(X))
    for model in (piped, rule):
        built = sepbench.build(TASK, "kernel", model=model, eps=0.1)
        with pytest.raises(InputError, match="model=False"):
            built.save("kept")
    assert not (tmp_path / "kept").exists()
    same(built, sepbench.load(built.save("kept", model=False), model=rule), X)
    with pytest.raises(InputError, match="Give it as model="):
        sepbench.load("kept")
    with pytest.raises(InputError, match="other answers than were saved"):
        sepbench.load("kept", model=lambda x: rule(x - 0.5))


def test_only_sepbenchs_own_files_are_replaced(tmp_path):
    built = sepbench.build(TASK, model="linear:epochs=1")
    built.save(built.save("kept"))
    (tmp_path / "data.npz").write_text("mine")
    with pytest.raises(InputError, match=r"data\.npz is not a file that"):
        built.save(".")
    assert (tmp_path / "data.npz").read_text() == "mine" and not (tmp_path / "defense.json").exists()


def test_a_damaged_or_newer_folder_is_refused(tmp_path):
    manifest = sepbench.build(TASK, model="linear:epochs=1").save("kept") / "defense.json"
    fields = json.loads(manifest.read_text())
    (tmp_path / "net.py").write_text("raise SystemExit")
    for change, message in (
        ({"format": 2}, "has format 2"),
        ({"task": {}}, "not a whole saved defense"),
        ({"files": dict.fromkeys(fields["files"], "0")}, "data.npz has changed"),
        ({"model": {"kind": "spec", "spec": "net.py"}}, "reads the file net.py"),
    ):
        manifest.write_text(json.dumps(fields | change))
        with pytest.raises(InputError, match=message):
            sepbench.load("kept")
    with pytest.raises(InputError, match="no saved defense or run"):
        sepbench.load("nowhere")


def test_a_runs_defense_is_the_one_that_was_scored(tmp_path):
    flags = "--dataset loans.csv --scale minmax --model linear --defense voronoi:cells=6 --defense cube --eps 0.1"
    assert command.sepbench("run", *flags.split(), "--attack", "none", "--jobs", 1, "--out", "run").code == 0
    with pytest.raises(InputError, match=r"2 such defenses.*defense='cube'"):
        sepbench.load("run")
    built, rows = sepbench.load("run", "voronoi"), command.results(tmp_path / "run").set_index("defense")
    tested = built.task.index.numpy()
    right = built.predict(TABLE.iloc[tested]) == LABELS[tested]
    assert 1 - right.mean() == pytest.approx(rows.risk["voronoi"])
    assert 1 - (right & (built.radius(TABLE.iloc[tested]) >= 0.1)).mean() == pytest.approx(
        rows.adv_risk_certified["voronoi"]
    )
    same(built, sepbench.load(built.save("kept")), TABLE)


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_an_earlier_releases_run_gives_its_defense(stored):
    run = Path(__file__).parents[1] / "stored" / stored
    built, rows = sepbench.load(run, "cube"), pd.read_csv(run / "results.csv")
    row = rows[(rows.defense == "cube") & (rows.adversary == "strong")].iloc[0]
    test = built.task.test[: row.n]
    assert (built.predict(test.x) != np.take(built.task.class_names, test.y)).mean() == pytest.approx(row.risk)
