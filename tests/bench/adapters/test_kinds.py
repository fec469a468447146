"""Every kind of model through the command on two workers, `evaluate` and `benchmark`, against a closed form."""

import warnings
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sepbench
from support import command, kinds

EPS = 0.055
Y = np.arange(24) % 2
X = (kinds.CENTRE + 0.05 * (np.random.default_rng(0).normal(size=(24, 4)) + (2 * Y[:, None] - 1) * kinds.W)).astype(
    "f4"
)
IMAGES = X.reshape(-1, 1, 2, 2)
FACTORIES = "Net Convolution Locked one_logit sigmoid softmax pair dictionary squeezed half double in_place normed"
WITH_GRADIENTS = [*FACTORIES.split(), "checkpoint", "script.pt", "export.pt2", "net.onnx", "resnet"]
TREES = ["xgboost.joblib", "xgboost.json", "lightgbm.pkl", "lightgbm.txt"]
KINDS = [*WITH_GRADIENTS, "through_numpy", "rule", "numpy_scores", "pipeline.joblib", *TREES]


def save_estimators(folder):
    import lightgbm
    import xgboost

    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, Y)
    pipeline[1].coef_ = (kinds.W * pipeline[0].scale_)[None]
    pipeline[1].intercept_ = np.array([kinds.W @ (pipeline[0].mean_ - kinds.CENTRE)])
    y = np.arange(80) % 2
    # XGBoost splits at the least value on the right, and LightGBM midway.
    xgb = xgboost.XGBClassifier(n_estimators=2).fit(np.outer(kinds.CENTRE + y - 1, kinds.STUMP), y)
    lgb = lightgbm.LGBMClassifier(n_estimators=2, verbose=-1).fit(np.outer(0.25 + 0.5 * y, kinds.STUMP), y)
    xgb.save_model(folder / "xgboost.json")
    lgb.booster_.save_model(folder / "lightgbm.txt")
    fitted = {"pipeline.joblib": pipeline, "xgboost.joblib": xgb, "lightgbm.pkl": lgb}
    for name, estimator in fitted.items():
        joblib.dump(estimator, folder / name)
    return fitted | {"xgboost.json": xgb.get_booster(), "lightgbm.txt": lgb.booster_}


def save_resnet(folder):
    """A ResNet whose first convolution is the rule, on normalised pixels, and whose other layers pass it on."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(num_channels=1, embedding_size=2, hidden_sizes=[2], depths=[1], layer_type="basic")
    resnet = ResNetForImageClassification(config).requires_grad_(False)
    for weight in resnet.parameters():
        weight.mul_(weight.ndim == 1)
    resnet.resnet.embedder.embedder.convolution.weight[:, 0, 3:5, 3:5] = kinds.layer().weight.data.view(2, 2, 2)
    resnet.classifier[1].weight.copy_(torch.eye(2))
    resnet.classifier[1].bias.zero_()
    resnet.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 2, "image_mean": [0.5], "image_std": [0.2]}'
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each kind, its spec and the object that a notebook would hold."""
    folder, example = tmp_path_factory.mktemp("kinds"), (torch.zeros(1, 1, 2, 2),)
    with warnings.catch_warnings(action="ignore"):
        objects = {name: getattr(kinds, name)() for name in [*FACTORIES.split(), "through_numpy"]}
        specs = {name: f"{kinds.__file__}:factory={name}" for name in objects}
        for name in ("rule", "numpy_scores"):
            objects[name], specs[name] = getattr(kinds, name), f"{kinds.__file__}:function={name}"
        (folder / "blank.py").write_text("from torch import nn\nbuild = lambda: nn.Linear(4, 2)\n")
        torch.save({"epoch": 3, "state_dict": torch.nn.DataParallel(kinds.layer()).state_dict()}, folder / "w.pth")
        objects["checkpoint"], specs["checkpoint"] = kinds.layer(), f"{folder}/blank.py:weights={folder}/w.pth"
        objects["script.pt"] = torch.jit.script(kinds.Convolution())
        objects["script.pt"].save(folder / "script.pt")
        objects["export.pt2"] = torch.export.export(kinds.Convolution().eval(), example)
        torch.export.save(objects["export.pt2"], folder / "export.pt2")
        torch.onnx.export(kinds.Convolution(), example, folder / "net.onnx", dynamo=False)
        save_resnet(folder / "resnet")
        objects |= save_estimators(folder) | {name: folder / name for name in ("net.onnx", "resnet")}
    return folder, {name: (specs.get(name, str(folder / name)), objects[name]) for name in KINDS}


@pytest.fixture(scope="module")
def run(saved):
    folder, models = saved
    np.savez(folder / "data.npz", x_test=IMAGES, y_test=Y)
    flags = [flag for spec, _ in models.values() for flag in ("--model", spec)]
    options = ["--eps", EPS, "--attack", "normal", "--verifier", "none", "--seeds", 2, "--jobs", 2]
    plugin = ["--plugin", Path(__file__).with_name("normal_attack.py")]
    outcome = command.sepbench(
        "run", "--dataset", folder / "data.npz", *flags, *options, *plugin, "--out", folder / "run"
    )
    assert outcome.code == 0, outcome
    return command.results(folder / "run")


@pytest.mark.parametrize("kind", KINDS)
def test_each_door_gives_the_closed_form(saved, run, kind):
    spec, model = saved[1][kind]
    normal = kinds.STUMP if kind in TREES else kinds.W
    margins = (2 * Y - 1) * ((X - kinds.CENTRE) @ normal) / np.linalg.norm(normal)
    assert np.abs(margins[:, None] - [0, EPS]).min() > 5e-4  # Half precision decides no point.
    task = sepbench.Task.from_arrays(x_test=IMAGES, y_test=Y)
    registry = sepbench.Registry([Path(__file__).with_name("normal_attack.py")])
    options = {"eps": EPS, "attacks": [registry.get("attack", "normal").factory], "verifiers": "none"}
    filed = run[run.model == spec]
    assert len(filed) == 2
    for rows in (
        filed,
        sepbench.evaluate(model, IMAGES, Y, **options),
        sepbench.benchmark(task, model=model, **options),
    ):
        assert list(rows.risk) == pytest.approx([(margins <= 0).mean()] * len(rows))
        assert list(rows.adv_risk) == pytest.approx([(margins <= EPS).mean()] * len(rows))
        assert rows["flags"].fillna("").str.contains("black-box").all() == (kind in ("through_numpy", "numpy_scores"))


@pytest.mark.parametrize("kind", KINDS)
def test_scores_on_any_batch_and_gradients_where_they_are_due(saved, kind):
    task = sepbench.Task.from_arrays(x_test=IMAGES, y_test=Y)
    base = sepbench.build(task, model=saved[1][kind][0]).setting.base
    assert (base.logits is not None, base.scores is not None) == (kind in WITH_GRADIENTS, kind != "rule")
    for size in (1, 2, 7) if base.scores else ():
        x = task.test.x[:size].clone().requires_grad_()
        assert torch.equal(base.scores(x).argmax(1), base(task.test.x)[:size])
        if base.logits:
            (gradient,) = torch.autograd.grad(base.logits(x).diff().sum(), x)
            assert torch.cosine_similarity(gradient, torch.from_numpy(kinds.W)).min() > 0.9999
        assert torch.equal(x, task.test.x[:size])
