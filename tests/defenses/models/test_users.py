import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LinearRegression, LogisticRegression
from torch import nn

import sepbench
from support.baselines import blobs

SOURCE = """
from sklearn.ensemble import RandomForestClassifier
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))

def one_logit():
    layer = nn.Linear(2, 1)
    layer.weight.data[:], layer.bias.data[:] = 1.0, -1.0
    return layer

def probability():
    return nn.Sequential(one_logit(), nn.Sigmoid())

def in_place():
    return nn.Sequential(nn.Hardtanh(7, 8, inplace=True), one_logit())

def forest():
    return RandomForestClassifier(15)

def corner(x):
    return (x.sub_(0.5)[:, 0, 0, 0] > 0).long()

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)
    return tmp_path


def given(x, y):
    """With test points of their own, as a trained model needs."""
    half = len(x) // 2
    return sepbench.Task.from_arrays(x[:half], y[:half], x[half:], y[half:], box="none")


def flat(dimension, classes):
    rows = blobs(dimension, classes).rows
    return given(rows.x, rows.y)


@pytest.fixture
def images():
    rows = blobs(16).rows
    return given(rows.x.view(-1, 1, 4, 4), np.array(["cat", "dog", "eel"])[rows.y])


@pytest.fixture
def network():
    scope = {}
    exec(SOURCE, scope)
    with sepbench.global_seed(0):
        return scope["build"]().eval()


def base_of(task, spec):
    return sepbench.build(task, model=spec).setting.base


def test_factory_with_weights_is_evaluated_in_shape_and_certified(images, network):
    save_file(network.state_dict(), "w.safetensors")
    spec, x = "net.py:factory=build,weights=w.safetensors,classes=cat+dog+eel", images.test.x.view(-1, 1, 4, 4)
    assert torch.equal(base_of(images, spec).logits(x.flatten(1)), network(x))
    y = np.array(["cat", "dog", "eel"])[network(x).argmax(1)]
    task = sepbench.Task.from_arrays(x_test=x[:9], y_test=y[:9], box="none")
    assert sepbench.benchmark(task, model=spec, eps=1e-3, attacks="none").adv_risk_certified[0] == 0


def test_single_logit_has_the_exact_radius():
    x = torch.randn(9, 2, generator=torch.Generator().manual_seed(0))
    radii = sepbench.radii("net.py:factory=one_logit", x, (x.sum(1) > 1).long(), attacks="none")
    assert list(radii.lower) == pytest.approx((x.sum(1) - 1).abs() / 2**0.5, rel=0.01)


@pytest.mark.parametrize("batch", [None, torch.export.Dim("n"), torch.export.Dim("n", min=4, max=16)])
def test_export_takes_any_batch_and_has_gradients(images, network, batch):
    program = torch.export.export(network, (torch.zeros(5, 1, 4, 4),), dynamic_shapes=[{0: batch} if batch else None])
    torch.export.save(program, "net.pt2")
    base = base_of(images, "net.pt2")
    for count in (1, 5, 23):
        x = images.test.x[:count].clone().requires_grad_()
        ours, theirs = base.logits(x), network(x.view(-1, 1, 4, 4))
        assert torch.allclose(ours, theirs, atol=1e-6)
        assert torch.allclose(*(torch.autograd.grad(s.sum(), x)[0] for s in (ours, theirs)), atol=1e-6)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(16)])
def test_export_in_training_mode_is_refused(images, layer):
    network = nn.Sequential(nn.Flatten(), layer, nn.Linear(16, 3))
    torch.export.save(torch.export.export(network, (torch.zeros(5, 1, 4, 4),)), "net.pt2")
    with pytest.raises(sepbench.InputError, match="training mode"):
        base_of(images, "net.pt2")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("labels", [["cat", "dog", "eel"], [0, 1, 2], [0.0, 1.0, 2.0]])
def test_estimator_labels_map_to_the_classes(images, labels):
    table = pd.DataFrame(images.train.x.numpy()).add_prefix("pixel")
    joblib.dump(LogisticRegression().fit(table, np.array(labels)[images.train.y]), "clf.joblib")
    assert (base_of(images, "clf.joblib")(images.test.x) == images.test.y).double().mean() > 0.95


def test_numeric_labels_match_by_name_and_never_by_place():
    rows = blobs(16).rows
    joblib.dump(LogisticRegression().fit(rows.x, rows.y * 4 + 2), "clf.joblib")
    task = given(rows.x, rows.y * 4 + 2)
    assert (base_of(task, "clf.joblib")(task.test.x) == task.test.y).double().mean() > 0.95
    joblib.dump(LogisticRegression().fit(rows.x, rows.y), "clf.joblib")
    with pytest.raises(sepbench.InputError, match="answers with the labels"):
        base_of(given(rows.x, rows.y + 1), "clf.joblib")


def test_unfitted_estimator_is_fitted_the_same_way_each_time(images):
    first, second = (base_of(images, "net.py:factory=forest") for _ in range(2))
    anywhere = torch.rand(500, 16, generator=torch.Generator().manual_seed(0))
    assert (first(images.test.x) == images.test.y).double().mean() > 0.9
    assert torch.equal(first(anywhere), second(anywhere))


def test_function_gets_a_shaped_copy(images):
    x = images.test.x.clone()
    assert torch.equal(base_of(images, "net.py:function=corner")(x), (images.test.x[:, 0] > 0.5).long())
    assert torch.equal(x, images.test.x)


@pytest.mark.parametrize(
    ("spec", "classes", "message"),
    [
        ("net.py:factory=biuld", 2, "Did you mean 'build'"),
        ("net.py", 2, r"fails on a float32 batch of shape \(3, 2\)"),
        ("net.py:factory=one_logit", 3, "scores only 2 classes"),
        ("net.py:factory=nothing", 2, "gave NoneType"),
        ("net.py:factory=one_logit,weights=junk.pt2", 2, "not a file of weights"),
        ("net.py:factory=one_logit,weights=part.safetensors", 2, "bias"),
        ("net.py:factory=forest,weights=part.safetensors", 2, "needs a torch module"),
        ("junk.pt2", 2, "not a torch.export file"),
        ("junk.joblib", 2, "cannot be read"),
        ("regressor.joblib", 2, "not a scikit-learn classifier"),
        ("wide.joblib", 2, "fitted on 3 features"),
    ],
)
def test_bad_models_are_refused_with_the_cause(folder, spec, classes, message):
    for name in ("junk.pt2", "junk.joblib"):
        (folder / name).write_text("not a model")
    save_file({"weight": torch.zeros(1, 2)}, "part.safetensors")
    joblib.dump(LinearRegression(), "regressor.joblib")
    joblib.dump(LogisticRegression().fit(np.eye(3), [0, 1, 1]), "wide.joblib")
    with pytest.raises(sepbench.InputError, match=message):
        base_of(flat(2, classes), spec)
