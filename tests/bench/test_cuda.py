"""Every built-in defense on a GPU. These tests skip where there is none."""

import pytest
import torch

from support.command import results, sepbench

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SUITE = """
defense = ["undefended", "gaussian", "kernel", "pruned-nn", "cube:scheme=B", "ball-carving", "lipschitz:project=2"]
points = 60
[[experiment]]
dataset = "gaussians"
model = ["linear", "brittle"]
attack = ["strong", "oblivious:k=2"]
eps = [0.1, 0.5]
[[experiment]]
dataset = "digits"
model = "cnn:pgd=0.1,epochs=5"
norm = [2, "inf"]
eps = [0.05, 0.4]
[[experiment]]
dataset = "wine"
defense = "undefended"
attack = ["pgd", "fmn", "ddn", "carlini-wagner", "deepfool", "ead", "hop-skip-jump", "boundary"]
norm = [1, 2]
eps = 0.3
"""


def test_a_run_is_bracketed_and_verifies(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    outcome = sepbench("run", tmp_path / "suite.toml", "--device", "cuda", "--out", tmp_path / "out")
    assert outcome.code == 0, [line for line in outcome.err.splitlines() if line.startswith("failed")]
    rows = results(tmp_path / "out").query("not oblivious")
    assert (rows.separation <= rows.adv_risk).all() and not (rows.adv_risk > rows.adv_risk_certified).any()
    checked = sepbench("verify", tmp_path / "out", "--device", "cuda")
    assert checked.code == 0, checked.out


@pytest.mark.parametrize("norm", ["1", "2", "inf"])
def test_the_floor_is_that_of_the_cpu(norm):
    flags = ["separation", "digits:split=all", "--norm", norm, "--json", "--eps", {"1": 4, "2": 1, "inf": 0.375}[norm]]
    assert sepbench(*flags, "--device", "cuda").out == sepbench(*flags).out != ""
