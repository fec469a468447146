"""The user's own model, on the user's own rows, decides; and it is left as it was."""

import copy
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import sepbench
from sepbench.plugins.models import adapted_model
from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.operators.base import Range

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2))
Y = (X[:, 0] > 0) * 1
QUICK = {"attacks": "random-search", "verifiers": "none", "norm": "inf"}


def base_of(model, x=X, y=Y):
    built = sepbench.build(sepbench.Task.from_arrays(x_test=x, y_test=y), model=model)
    return built.setting.base, built.task.test.x


def sign_of_first(scale=1.0):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = scale * torch.tensor([[-1.0, 0], [1, 0]])
    return layer


@pytest.mark.parametrize("scale", ["none", "standard"])
@pytest.mark.parametrize("kind", ["module", "function", "estimator"])
def test_a_model_in_float64_is_given_the_users_own_rows(tmp_path, kind, scale):
    """Each model tells 0.37 from its float32 neighbour, which is larger."""
    x = np.stack([np.tile([0.37, 0.38], 20), 50 + RNG.normal(size=40)], 1)
    y, layer = np.arange(40) % 2, nn.Linear(2, 1).double()
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, 0]]).double(), torch.tensor([-0.37], dtype=torch.float64)
    estimator = LogisticRegression().fit(x, y)
    estimator.coef_, estimator.intercept_ = np.array([[1.0, 0]]), np.array([-0.37])
    model = {"module": layer, "function": lambda rows: rows[:, 0] > 0.37, "estimator": estimator}[kind]
    np.savez(tmp_path / "d.npz", x_test=x, y_test=y)
    task = sepbench.load_task(f"{tmp_path}/d.npz:scale={scale}")
    assert torch.equal(adapted_model(model, task, scaled=False)(task.test.x), task.test.y)


def test_proofs_about_a_module_in_float64_allow_for_the_digits_that_features_lack():
    """Float32 rounds this timestamp by 50, which moves the boundary by 0.5."""
    x, layer = np.column_stack([np.full(60, 1.7e9 + 50), X[:, 0]]), nn.Linear(2, 2).double()
    layer.weight.data = torch.tensor([[0, 0], [-0.01, 1]], dtype=torch.float64)
    layer.bias.data = torch.tensor([0, 1.7e7], dtype=torch.float64)
    base, features = base_of(layer, x, (x[:, 1] > 0.5) * 1)
    low, high = capture(base.source, features).intervals(Range(features.double(), features.double()))[-1]
    assert ((low <= (scores := layer(torch.from_numpy(x)))) & (scores <= high)).all()


def test_a_witness_keeps_its_own_timestamp_though_float32_merges_it_with_others():
    table = pd.DataFrame({"a": X[:, 0], "time": 1_700_000_000 + RNG.permutation(60)})
    y = (table.a + (table.time - table.time.mean()) / 20 > 0) * 1
    model = make_pipeline(StandardScaler(), LogisticRegression(C=100)).fit(table, y)
    rows = sepbench.evaluate(model, table, y, eps=0.5, fixed=["time"], **QUICK)
    points, moved = rows.attrs["details"].examples()
    assert len(points) > 5 and list(moved.time) == list(table.time[points])
    assert (model.predict(moved) != y[points]).all() and rows.risk[0] == pytest.approx(1 - model.score(table, y))


def test_rows_that_only_the_model_can_tell_apart_are_refused():
    x = np.stack([np.zeros(60), 1_700_000_000 + np.arange(60)], 1)
    with pytest.raises(sepbench.InputError, match="beyond float32's seven digits"):
        base_of(lambda rows: rows[:, 1] > 1_700_000_030, x, np.arange(60) > 30)


class Branching(nn.Module):
    """It leans to class 0 in batches whose size `odd` picks out."""

    def __init__(self, odd, last):
        super().__init__()
        self.odd, self.last, self.layer = odd, last, sign_of_first(400)

    def forward(self, x):
        return self.last(self.layer(x - 0.01 * self.odd(len(x))))


@pytest.mark.parametrize(
    ("odd", "last"),
    [(lambda n: n >= 64, nn.Identity()), (lambda n: n >= 64, nn.Softmax(1)), (lambda n: n == 59, nn.Identity())],
)
def test_a_model_that_depends_on_its_batch_gets_no_certificate(odd, last):
    x = (X + np.sign(X))[:59].astype("f")
    row = sepbench.evaluate(Branching(odd, last), x, Y[:59], eps=0.1, attacks="none").iloc[0]
    assert np.isnan(row.adv_risk_certified) and "batch-dependent" in row["flags"]


def test_rounding_is_not_taken_for_a_dependence_on_the_batch():
    """The scores are a thousandth of the terms that they sum."""
    with sepbench.global_seed(0):
        layer, x = nn.Linear(200, 2), 1000 + torch.randn(40, 200)
    layer.bias.data = -1000 * layer.weight.data.sum(1)
    base, _ = base_of(layer, x, layer(x).argmax(1))
    assert not base.flags and isinstance(base.source, nn.Module)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(2), sign_of_first()

    def forward(self, x):
        return self.layer(nn.functional.dropout(self.norm(x), 0.5, self.training))

    def predict(self, rows):
        return self.forward(torch.from_numpy(rows).float()).argmax(1).numpy()


class Hiding(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def locked(net):
    net.lock = threading.Lock()
    return net


@pytest.mark.parametrize(
    "hide",
    [
        lambda net: net,
        locked,
        lambda net: lambda x: net(x),
        lambda net: lambda x: net.forward(x),
        lambda net: net.predict,
        lambda net: Hiding(lambda x: net(x)),
        lambda net: (lambda deep: lambda x: deep[0][0][0][0][0](x))([[[[[net]]]]]),
    ],
)
def test_a_module_in_training_mode_is_scored_in_evaluation_mode_and_left_as_it_was(hide):
    net = Dropping()
    before = copy.deepcopy(net.state_dict())
    base, x = base_of(hide(net), X.astype("f"))
    assert np.array_equal(base(x), Y) and not base.flags
    if base.logits:
        base.logits(x.clone().requires_grad_()).sum().backward()
    assert all(part.training for part in net.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in net.parameters())
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())


def test_an_estimator_that_is_not_fitted_stays_so_and_is_never_fitted_on_the_test_points():
    estimator = LogisticRegression()
    sepbench.build(sepbench.Task.from_arrays(X, Y), model=estimator)
    assert not hasattr(estimator, "coef_")
    with pytest.raises(sepbench.InputError, match="not fitted"):
        sepbench.evaluate(estimator, X, Y, eps=0.1)


GAPPED = np.where(RNG.random(X.shape) < [0, 0.3], np.nan, X)


def test_a_missing_cell_stays_missing_for_a_model_that_takes_it():
    y = Y ^ np.isnan(GAPPED[:, 1])
    model = HistGradientBoostingClassifier(max_iter=10, min_samples_leaf=3).fit(GAPPED, y)
    rows = sepbench.evaluate(model, GAPPED, y, eps=0.3, **QUICK)
    points, moved = rows.attrs["details"].examples()
    assert rows.risk[0] == pytest.approx(1 - model.score(GAPPED, y)) and len(points) > 5
    assert np.array_equal(np.isnan(moved), np.isnan(GAPPED[points])) and (model.predict(moved) != y[points]).all()


@pytest.mark.parametrize(
    ("model", "complaint"), [(sign_of_first(), "does not take missing cells"), (LogisticRegression().fit(X, Y), "NaN")]
)
def test_a_model_that_takes_no_missing_cell_is_refused(model, complaint):
    with pytest.raises(sepbench.InputError, match=complaint) as refusal:
        sepbench.evaluate(model, GAPPED, Y, eps=0.3)
    assert len(str(refusal.value)) < 300


def test_a_function_gets_the_table_where_it_needs_one():
    table = pd.DataFrame({"a": X[:, 0], "job": np.where(X[:, 1] > 0, "chef", "cook")})
    rows = sepbench.evaluate(lambda t: (t.a > 0) & (t.job == "chef"), table, (X > 0).all(1), eps=0, **QUICK)
    assert rows.risk[0] == 0


def test_a_column_of_codes_must_be_fixed():
    table = pd.DataFrame({"a": X[:, 0], "zone": np.arange(60) % 3})
    encoded = make_column_transformer((OneHotEncoder(), ["zone"]), remainder="passthrough")
    model = make_pipeline(encoded, LogisticRegression()).fit(table, Y)
    with pytest.raises(sepbench.InputError, match="fixed=zone"):
        sepbench.evaluate(model, table, Y, eps=0.1)
    assert sepbench.evaluate(model, table, Y, eps=0, fixed=["zone"], **QUICK).risk[0] == pytest.approx(
        1 - model.score(table, Y)
    )
