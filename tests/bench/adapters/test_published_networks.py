"""Networks that others trained, from the command line, in the files that their authors saved."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import published
from support.command import results, sepbench

FOLDER = Path(__file__).parents[4] / "shared" / "networks"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the published networks are not here")


def run(out, data, model):
    flags = ["--dataset", f"{FOLDER / data}:test=all", "--scale", "pixels", "--points", 10_000, "--model", model]
    outcome = sepbench("run", *flags, "--norm", "inf", "--eps", 0, "--verifier", "none", "--jobs", 1, "--out", out)
    assert outcome.code == 0 and "warning" not in outcome.err, outcome.err
    (row,) = results(out).itertuples()
    assert "black-box" not in str(row.flags)
    return row


@pytest.mark.parametrize(
    ("weights", "factory", "data", "accuracy"),
    [
        ("wong-kolter-mnist.pth", "mnist", "mnist-test.npz", 0.982),
        ("mnist_cnn_a_adv.model", "mnist", "mnist-200.npz", 0.975),
        ("cifar_cnn_a_mix.model", "Cifar", "cifar-200.npz", 0.79),
        ("spectral_NOR_MLP_B.pth", "perceptron", "mnist-200.npz", 0.79),
    ],
)
def test_a_checkpoint_has_its_published_accuracy(tmp_path, weights, factory, data, accuracy):
    row = run(tmp_path, data, f"{published.__file__}:factory={factory},weights={FOLDER / weights}")
    assert 1 - row.risk == pytest.approx(accuracy)


@pytest.mark.parametrize("name", ["mnist-net_256x2.onnx", "Convnet_maxpool.onnx"])
def test_an_onnx_file_answers_as_onnxruntime_does(tmp_path, name):
    import onnxruntime

    row = run(tmp_path, "mnist-200.npz", FOLDER / name)
    session, data = onnxruntime.InferenceSession(FOLDER / name), np.load(FOLDER / "mnist-200.npz")
    (given,) = session.get_inputs()
    images = (data["x"] / 255).astype("f4").reshape(-1, *given.shape)
    answers = [session.run(None, {given.name: image})[0].argmax() for image in images]
    assert pd.read_csv(tmp_path / "points.csv").clean.tolist() == answers
    assert row.risk == pytest.approx((answers != data["y"]).mean()) and row.risk < 0.1
