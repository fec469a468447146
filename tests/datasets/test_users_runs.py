"""Users' files through the command line, with models of their own, against closed forms."""

import joblib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from sepbench import InputError, benchmark
from support.command import results, sepbench

REDNESS = """
import torch

class Redness(torch.nn.Module):
    def forward(self, x):
        weight = torch.tensor([[-1.0, 0, 1], [1, 0, -1]])
        return torch.conv2d(x, weight[..., None, None]).mean((2, 3))

def build():
    return Redness()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(folder, *flags):
    outcome = sepbench("run", *flags, "--norm", "inf", "--jobs", 1, "--out", folder)
    assert outcome.code == 0, outcome.err
    (row,) = results(folder).itertuples()
    return row, pd.read_csv(folder / "points.csv"), outcome.err


def test_a_pipeline_meets_its_own_table_and_only_free_cells_move(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 3)).round(2), columns=["age", "income", "debt"])
    table["job"] = rng.choice(["chef", "clerk"], 40)
    y = table.age + table.income - table.debt + (table.job == "chef") > 0.5
    table.loc[::3, "income"] = np.nan
    columns = make_column_transformer((SimpleImputer(), ["age", "income", "debt"]), (OneHotEncoder(), ["job"]))
    joblib.dump(pipeline := make_pipeline(columns, LogisticRegression()).fit(table, y), "pipeline.joblib")
    table.assign(sample_id=range(40), target=y).iloc[:, ::-1].to_csv("credit.csv", sep=";", decimal=",")

    spec = f"credit.csv:test=all,ignore=sample_id,fixed=age,ranges=debt:..{table.debt.max()}"
    flags = "--scale minmax --model pipeline.joblib:scaled=false --eps 0.1 --attack square:budget=100"
    row, points, said = run(tmp_path / "out", "--dataset", spec, *flags.split())
    _, income, debt = np.abs(pipeline[-1].coef_[0][:3])
    span = 0.1 * (table[["income", "debt"]].max() - table[["income", "debt"]].min())
    room = np.where(y, np.minimum(span.debt, table.debt.max() - table.debt), span.debt)
    margin = (2 * y - 1) * pipeline.decision_function(table)
    assert row.risk == (margin <= 0).mean()
    assert row.adv_risk == (margin <= income * span.income * table.income.notna() + debt * room).mean()
    assert points["index"].tolist() == list(range(40))
    assert "The label is column 'target'" in said


@pytest.mark.parametrize("dataset", ["photos", "photos.npz:scale=pixels"])
def test_a_trained_network_is_scored_on_all_the_images(tmp_path, dataset):
    leads = np.array([-30, -20, -7, 5, 3, 6, 9, 40])
    y, images = np.arange(8) // 4, np.full((8, 5, 6, 3), 100, np.uint8)
    images[..., 0] = 100 + leads[:, None, None]
    np.savez("photos.npz", x_test=images, y_test=y)
    for place, image in enumerate(images):
        (folder := tmp_path / "photos" / ["blue", "red"][y[place]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{place}.png")
    (tmp_path / "redness.py").write_text(REDNESS)
    row, points, _ = run(tmp_path / "out", "--dataset", dataset, "--model", "redness.py", "--eps", "4/255")
    assert (row.n, row.risk, row.adv_risk) == (8, 1 / 8, 4 / 8)  # An attack closes a lead of up to 8 grey levels.
    assert sorted(points["index"][points.upper <= 4.001 / 255]) == [2, 3, 4, 5]


@pytest.mark.parametrize("model", ["linear:epochs=30", "forest:trees=5"])
def test_a_model_that_is_trained_here_meets_the_pixels_in_the_order_that_it_learnt(model):
    y, images = np.arange(60) % 2, np.random.default_rng(0).random((60, 4, 5, 3)) / 5
    images[:, :2, :, 2] += 0.8 * y[:, None, None]
    images[:, 2:, :, :2] += 0.8 * (1 - y[:, None, None, None])
    np.savez("images.npz", x=images, y=y)
    assert benchmark("images.npz", model=model, eps=0, attacks="known-errors", verifiers="none").risk[0] == 0


def test_a_pipeline_may_drop_an_identifier_and_a_model_that_reads_one_is_told_how_to_keep_it():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    table, y = table.reset_index(names="CaseId"), table.a > table.b
    table.assign(label=y).to_csv("cases.csv", index=False)
    model = make_pipeline(make_column_transformer(("passthrough", ["a", "b"])), LogisticRegression()).fit(table, y)
    with pytest.warns(UserWarning, match="'CaseId' is an identifier"):
        row = benchmark("cases.csv:test=all", model=model, eps=0.3, attacks="none").iloc[0]
        with pytest.raises(InputError, match="keep=CaseId"):
            benchmark("cases.csv:test=all", model=LogisticRegression().fit(table, y), eps=0.3)
    margin = (2 * y - 1) * model.decision_function(table) / np.linalg.norm(model[-1].coef_)
    assert row.adv_risk_certified == (margin <= 0.3).mean()
