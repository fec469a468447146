"""The default verifier as a whole, and each of its methods on random networks beyond six dimensions."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from torch import nn

import sepbench
from sepbench.speed.networks import ROWS, Choice, networks
from sepbench_defenses.verifiers.auto import auto
from sepbench_verifiers.graph.capture import capture
from support.estimators import run
from support.networks import Net, inputs
from support.oracle import least_margin

METHODS = {method.name: method for method in auto(None)}
BOX = sepbench.Box(0, 1)
PUBLISHED = Path(__file__).parents[4] / "shared" / "networks"


def perceptron(seed, x):
    """Of a random shape, with its biases set so that every neuron switches among the inputs `x`."""
    random, layers = np.random.default_rng(seed), []
    for before, after in pairwise([x.shape[1], *random.integers(3, 7, random.integers(1, 4)).tolist(), 3]):
        layer = nn.Linear(before, after).requires_grad_(False)
        layer.weight.copy_(torch.from_numpy(random.normal(size=(after, before))))
        layer.bias.zero_().sub_(nn.Sequential(*layers, layer)(x).mean(0))
        layers += [layer, nn.LeakyReLU(0.1) if random.random() < 0.3 else nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("seed", range(6))
def test_no_method_passes_the_oracle_and_the_complete_ones_reach_it(seed):
    norm, x = (1.0, math.inf)[seed % 2], inputs(30, seed, dimension=7 + 4 * seed)
    module, radii = perceptron(seed, x), tuple(1.5**step * (0.004 if norm == 1 else 0.001) for step in range(18))
    x = x[module(x).topk(2).values.diff().flatten().argsort()[[12]]]
    proved = {}
    for name, method in METHODS.items():
        try:
            proved[name] = float(run(method, module, x, norm, radii, BOX)[0])
        except sepbench.NotApplicable:
            continue
    assert {"lipschitz", "intervals", "linear-bounds", "branch-and-bound", "mixed-integer"} <= set(proved)
    graph, label = capture(module, x), int(module(x).argmax())

    def margin(eps):
        return least_margin(graph, x[0], label, eps, norm, *sepbench.limits(x[0].double(), BOX))

    assert min(proved.values()) > 0
    assert margin(max(proved.values())) > 0
    assert proved["branch-and-bound"] == proved["mixed-integer"] < radii[-1]
    assert margin(min(eps for eps in radii if eps > proved["mixed-integer"])) < 0


def test_intervals_prove_what_a_sloping_line_loses():
    """relu(x) + 0.1 is positive, but on [−1, 2] the line of least area below the ReLU is x."""
    module = nn.Sequential(nn.Linear(8, 1), nn.ReLU(), nn.Linear(1, 2)).requires_grad_(False)
    for parameter, values in zip(module.parameters(), ([1 / 8] * 8, [0], [1, 0], [0.1, 0]), strict=True):
        parameter.copy_(torch.tensor(values).view_as(parameter))
    flat, sloping = (
        run(METHODS[name], module, torch.full((1, 8), 0.5), math.inf, (1.5,))[0]
        for name in ("intervals", "linear-bounds")
    )
    assert flat == 1.5 and sloping == pytest.approx(0.6, abs=1e-4)


def residual_network(x, y):
    def forward(f, x):
        h = f[1](f[0](x)).relu()
        return f[5]((h + f[4](f[3](f[2](h).relu()))).relu())

    with torch.random.fork_rng():
        torch.manual_seed(0)
        norms, inner = [nn.BatchNorm1d(16) for _ in range(2)], [nn.Linear(16, 16) for _ in range(2)]
        module = Net(forward, nn.Linear(2, 16), norms[0], *inner, norms[1], nn.Linear(16, 2))
    for _ in range(60):
        loss = nn.functional.cross_entropy(module(x), y)
        for parameter, slope in zip(module.parameters(), torch.autograd.grad(loss, module.parameters()), strict=True):
            parameter.data -= 0.3 * slope
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("kind", ["residual", "forest"])
def test_the_bracket_closes_in_the_plane_on_what_a_grid_finds(kind, norm):
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    y, eps = (x[:, 1] > (2 * x[:, 0]).sin()).long(), 0.3
    forest = RandomForestClassifier(9, max_depth=5, random_state=0)
    model = residual_network(x, y) if kind == "residual" else forest.fit(x.numpy(), y.numpy())
    x, y = x[:40], y[:40]
    (row,) = sepbench.evaluate(model, x, y, eps=eps, norm=norm, attacks="strong:audit=0").itertuples()
    assert row.adv_risk == row.adv_risk_certified

    square = torch.cartesian_prod(*[torch.linspace(-1, 1, 61)] * 2)
    probes = (x[:, None] + eps * square / sepbench.length(square, norm).clamp(min=1).float()[:, None]).flatten(0, 1)
    labels = model(probes).argmax(1) if kind == "residual" else torch.from_numpy(model.predict(probes.numpy()))
    broken = int((labels.view(len(x), -1) != y[:, None]).any(1).sum())
    assert 5 < broken <= round(row.adv_risk * len(x)) <= broken + 1


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published networks")
def test_each_point_of_a_published_network_gets_a_proof_or_a_witness():
    """Projected gradient descent breaks points 73 and 151 of Wong and Kolter's network, and not 211 or 444."""
    module, images, _ = ROWS["wong-kolter"].load(PUBLISHED)
    module, x = nn.Sequential(nn.Unflatten(1, (1, 28, 28)), module), images[[73, 151, 211, 444]].flatten(1)
    radius, found = run(METHODS["branch-and-bound"], module, x, math.inf, (0.1,), BOX)
    assert (radius >= 0.1).tolist() == (found > 0.1).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (Choice(), "--networks DIR"),
        (Choice(Path(), ["wong"]), "no row 'wong'"),
        (Choice(Path(), points="-3"), "give N"),
        (Choice(Path(), ["mnist-cnn"]), "lacks these pairs of files: mnist_cnn_a_adv.model and mnist-200.npz"),
    ],
)
def test_the_table_of_published_networks_names_what_is_wrong(choice, message):
    with pytest.raises(sepbench.InputError, match=message):
        networks(choice, "cpu")
