"""Each dependency at work. `.ci/lowest-versions` runs this with the oldest that are allowed."""

import joblib
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.ensemble import GradientBoostingClassifier

from sepbench import estimate_separation, evaluate, load_task
from support.command import results, sepbench


@pytest.mark.parametrize("words", [[], ["run"], ["verify"], ["new"]])
def test_help(words):
    outcome = sepbench(*words, "--help")
    assert outcome.code == 0 and "--help" in outcome.out


def test_a_wrong_flag_is_named():
    outcome = sepbench("run", "--out", "unused", "--jobs", 0)
    assert outcome.code == 2 and "--jobs" in outcome.err


def test_from_files_to_a_leaderboard(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3)).round(3)
    lines = [f"{a},{b},{c},{'thé' if a + b > 0 else 'café'}" for a, b, c in x]
    for name, part in (("data.csv", lines[:45]), ("test.csv", lines[45:])):
        (tmp_path / name).write_text("\n".join(["a,b,c,label", *part]), "cp1252")
    x, lines, data = x[:45], lines[:45], f"{tmp_path / 'data.csv'}:test={tmp_path / 'test.csv'}"
    trees = GradientBoostingClassifier(n_estimators=20, random_state=0).fit(x, [line.split(",")[3] for line in lines])
    joblib.dump(trees, tmp_path / "trees.joblib")
    flags = ["--dataset", data, "--model", tmp_path / "trees.joblib", "--model", "linear"]
    flags += ["--defense", "undefended", "--defense", "ball-carving:diameter=3", "--eps", 0.3, "--points", 10]
    outcome = sepbench("run", *flags, "--attack", "strong:effort=0.1", "--jobs", 1, "--out", tmp_path / "run")
    assert outcome.code == 0 and len(results(tmp_path / "run")) == 4, outcome.err
    assert sepbench("verify", tmp_path / "run").code == 0
    assert sepbench("leaderboard", tmp_path / "run", "--out", tmp_path / "site").code == 0


def test_a_floor_that_needs_scipys_integer_solver():
    rng = np.random.default_rng(0)
    x, y = torch.tensor(rng.normal(size=(150, 8))).float(), torch.tensor(rng.integers(4, size=150))
    floor = estimate_separation(x, y, eps=1.3, norm=2)
    assert 0.5 < floor.lower == floor.upper


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("xgboost", "XGBClassifier", {"n_jobs": 1}),
        ("lightgbm", "LGBMClassifier", {"n_jobs": 1, "verbose": -1}),
        ("catboost", "CatBoostClassifier", {"thread_count": 1, "verbose": 0, "allow_writing_files": False}),
    ],
)
def test_a_boosters_trees_are_read(library, name, options):
    """On one feature, a fine grid finds every error."""
    x = np.random.default_rng(0).normal(size=(200, 1))
    y = (np.sin(3 * x[:, 0]) > 0) * 1
    model = getattr(pytest.importorskip(library), name)(n_estimators=3, max_depth=3, **options).fit(x, y)
    broken = [
        (model.predict(row + np.linspace(-0.2, 0.2, 2001)[:, None]) != label).any()
        for row, label in zip(x, y[:20], strict=False)
    ]
    assert evaluate(model, x[:20], y[:20], eps=0.2, attacks="none").adv_risk_certified[0] == np.mean(broken)


def test_a_folder_of_images(tmp_path):
    for number in range(8):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (255 * (number % 2), 0, 0)).save(tmp_path / str(number % 2) / f"{number}.png")
    test = load_task(str(tmp_path)).test
    assert test.x[:, 0].tolist() == test.y.tolist()
