"""Each light dependency at work. `.ci/lowest-versions` runs this with the oldest that are allowed."""

import joblib
import numpy as np
import pytest
from PIL import Image
from sklearn.ensemble import GradientBoostingClassifier

from sepbench import load_task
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


def test_a_folder_of_images(tmp_path):
    for number in range(8):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (255 * (number % 2), 0, 0)).save(tmp_path / str(number % 2) / f"{number}.png")
    test = load_task(str(tmp_path)).test
    assert test.x[:, 0].tolist() == test.y.tolist()
