"""What a run tells of a user's own linear model, whose nearest errors have a closed form."""

import contextlib
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from support.command import sepbench

MODEL = """
import torch

def build():
    layer = torch.nn.Linear(3, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[0, 0, 0], [3.0, -4.0, 0]]), torch.zeros(2)
    return layer
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("own"), np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(0, 1, (60, 3)), columns=["income", "debt", "noise"])
    margin = (3 * table.income - 4 * table.debt) / 5
    table.assign(label=np.where(margin > 0, "repays", "defaults")).to_csv(folder / "loans.csv", index=False)
    (folder / "net.py").write_text(MODEL)
    with contextlib.chdir(folder):
        flags = "--dataset loans.csv:test=all --model net.py --eps 0.5 --jobs 1 --out run"
        outcome = sepbench("run", *flags.split())
    assert outcome.code == 0, outcome.err
    return folder / "run", outcome.out, margin


def test_robustness_is_reported_by_class(run):
    folder, out, margin = run
    for name, own in (("repays", margin[margin > 0]), ("defaults", -margin[margin <= 0])):
        risk = f"{100 * (own <= 0.5).mean():.1f}"
        assert re.search(rf"{name} +{len(own)} +0.0% +{risk}% \({risk}\)", out)
        assert f"| `{name}` | {len(own)} | 0.0% | {risk}% ({risk}) |" in (folder / "README.md").read_text()


def test_the_features_that_move_are_listed_and_plotted(run):
    folder, out, margin = run
    near = margin[margin.abs() <= 0.5]
    for name, share, raised in (("income", 0.6, near < 0), ("debt", 0.8, near > 0)):
        up, _, median, _ = re.search(rf"^{name} +(.*)", out, re.MULTILINE)[1].split()
        assert up == f"{raised.mean():.0%}" and float(median) == pytest.approx(share * near.abs().median(), rel=0.1)
    (plot,) = folder.glob("plots/*.features.png")
    assert plot.name in out and Image.open(plot).width > 800
