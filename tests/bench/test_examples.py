"""The manual's examples, run as they are written."""

import shlex

import joblib
import pandas as pd
import pytest
import torch

from support.command import results, sepbench
from support.manual import blocks, follow


def test_a_table_goes_from_its_csv_to_a_gate(tmp_path, monkeypatch):
    _, (run, show) = follow("example-table.md", tmp_path, monkeypatch)
    (row,) = results(tmp_path / "robustness").itertuples()
    assert "by class" in run.out and "answer: approved" in show.out
    assert list(tmp_path.glob("robustness/plots/*.features.png"))

    # Every split of the trees is on one feature, so a fine grid of the two that move finds the broken rows.
    table, model = pd.read_csv("loans.csv"), joblib.load("model.joblib")
    steps = pd.MultiIndex.from_product([range(0, 301, 10), range(-10, 11)], names=["more", "share"]).to_frame(False)
    grid = table.reset_index().merge(steps, "cross")
    grid = grid.assign(income=grid.income + grid.more, debt=grid.debt * (1 + grid.share / 200))
    approved = pd.Series(model.predict(grid) == "approved").groupby(grid["index"]).any()
    lost = (model.predict(table) != table.label) | (approved & (table.label == "denied"))
    assert row.risk < row.adv_risk == row.adv_risk_certified == pytest.approx(lost.mean())

    (step,) = blocks("example-table.md", "yaml")
    command = shlex.split(step.split("run: >")[1].split("- if:")[0])[1:]
    command[command.index("--min-certified") + 1] = 1.01 - row.adv_risk_certified
    missed = sepbench(*command)
    assert missed.code == 3 and "1 already done" in missed.err


def test_a_cnn_goes_from_its_checkpoint_to_examples_and_a_curve(tmp_path, monkeypatch):
    with torch.random.fork_rng():
        names, _ = follow("example-cnn.md", tmp_path, monkeypatch)
    model, x, y, moved, found, safe = (names[name] for name in ("model", "x", "y", "moved", "found", "safe"))
    assert list(tmp_path.glob("curve/plots/*.curve.png")) and list(tmp_path.glob("curve/examples/*.png"))
    assert torch.equal(model(moved).argmax(1) != y, found) and (moved - x).abs().max() <= 0.08 + 1e-6
    assert found.any() and safe.any() and not (found & safe).any()
    points = pd.read_csv(tmp_path / "curve" / "points.csv")
    assert (points.lower[found.numpy()] <= 0.08).all() and (points.upper[safe.numpy()] >= 0.08).all()
    assert (points.upper / points.lower).median() < 1.05


def test_arrays_are_scored_above_their_floor(tmp_path, monkeypatch):
    follow("your-data.md", tmp_path, monkeypatch)
    (row,) = results(tmp_path / "runs" / "blobs").itertuples()
    assert row.risk < 0.3 and row.separation <= row.adv_risk <= row.adv_risk_certified


def test_the_python_calls_agree(tmp_path, monkeypatch):
    names, _ = follow("python-api.md", tmp_path, monkeypatch)
    assert list(names["rows"].eps) == [0.1, 0.3] and names["witnesses"].shape[1] == 13
    assert names["found"].mean() == pytest.approx(names["rows"].adv_risk[1])
    assert (names["safe"] == (names["table"].lower >= 0.3)).all()
    assert (names["labels"] == names["y"][:5]).all() and (names["radii"] > 0).all()
