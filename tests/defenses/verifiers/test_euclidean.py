"""The ℓ2 bounds against exact distances, found by a quadratic program for each pattern of the ReLUs."""

import itertools
import math

import clarabel
import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

import sepbench
from sepbench_defenses.verifiers import euclidean
from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.methods.euclidean.spectral import Chain, conv_norm
from sepbench_verifiers.methods.euclidean.stretch import Stretch
from sepbench_verifiers.operators.maps import Conv
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.problems.regions import Regions
from support import networks
from support.estimators import run

LIPSCHITZ, BALLS, SEMIDEFINITE = euclidean.methods(1)
BOXES = [None, sepbench.Box(0, 1), sepbench.Box([0] * 4 + [-math.inf] * 4, [1] * 8, fixed=[2])]


def seeded(make, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return make().eval().requires_grad_(False)


def exact_distance(module, x, box):
    """For two classes, and two hidden layers."""
    (first, a), (second, b), (last, c) = ((each.weight.double(), each.bias.double()) for each in module[::2])
    sign = 2 * int(module(x).argmax()) - 1
    low, high = ((end - x.double()).clamp(-100, 100) for end in sepbench.limits(x, box))
    settings, each, least = clarabel.DefaultSettings(), torch.eye(len(x)).double(), math.inf
    settings.verbose = False
    for pattern in itertools.product([0.0, 1.0], repeat=len(a) + len(b)):
        on, later = torch.tensor(pattern).double().split([len(a), len(b)])
        z = torch.column_stack([first, first @ x.double() + a])
        w = (second * on) @ z + torch.outer(b, torch.eye(len(x) + 1)[-1])
        margin = sign * ((last[1] - last[0]) * later @ w + (c[1] - c[0]) * torch.eye(len(x) + 1)[-1])
        # Each row, applied to (δ, 1), is at most 0.
        rows = torch.cat([(1 - 2 * on)[:, None] * z, (1 - 2 * later)[:, None] * w, margin[None]])
        matrix, limit = torch.cat([rows[:, :-1], each, -each]), torch.cat([-rows[:, -1], high, -low])
        problem = (sparse.csc_matrix(each), np.zeros(len(x)), sparse.csc_matrix(matrix), limit.numpy())
        found = clarabel.DefaultSolver(*problem, [clarabel.NonnegativeConeT(len(limit))], settings).solve()
        least = min(least, np.linalg.norm(found.x)) if "Solved" in str(found.status) else least
    return least


@pytest.mark.parametrize(("seed", "box"), list(enumerate(BOXES)))
def test_no_bound_passes_the_exact_distance_and_the_semidefinite_one_comes_near(seed, box):
    module = seeded(
        lambda: nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), seed
    )
    x = networks.inputs(40, seed, 8)
    for layer in module[::2]:
        layer.weight *= 3
        layer.bias -= module[: list(module).index(layer) + 1](x).mean(0)
    x = x[module(x).diff().abs().flatten().argsort()[[12, 24]]]
    for point in x:
        truth = exact_distance(module, point, box)
        radii = tuple(truth * share for share in (0.5, 0.8, 1.00001))
        proved = [float(run(method, module, point[None], 2.0, radii, box)[0]) for method in euclidean.methods(1)]
        assert 0 < proved[0] < truth
        assert radii[0] <= proved[1] < truth
        assert proved[2] == radii[1]


def nearest_error(module, x, norm, box):
    """The distance to an error, which bisection and Frank–Wolfe steps make nearly the least."""
    y, best = module(x).argmax(1), torch.full((2, len(x)), math.inf).double()
    start, label, rival = x.expand(2, -1, -1), y.expand(2, -1), (y + torch.tensor([[1], [2]])) % 3
    low, eps, moved = torch.zeros_like(best), torch.ones_like(best), start.clone()
    for _ in range(9):
        for step in range(8):
            scores = module(moved.requires_grad_().flatten(0, 1)).view(2, len(x), -1)
            lead = scores.gather(2, rival[..., None]) - scores.gather(2, label[..., None])
            best = best.minimum(sepbench.distance(moved.detach(), start, norm).where(lead[..., 0] > 0, math.inf))
            (gradient,) = torch.autograd.grad(lead.sum(), moved)
            moved = moved.detach().lerp(start + sepbench.steepest(start, gradient, eps, norm, box), 2 / (step + 2))
        low = eps.where(best > eps * 1.001, low)
        eps = ((low + best) / 2).minimum(2 * eps)
    return best.amin(0)


@pytest.mark.parametrize("name", networks.NETWORKS)
def test_no_bound_passes_an_attack_on_any_operator(name):
    module, x, box = networks.network(name), networks.inputs(12), sepbench.Box(0, 1)
    upper = nearest_error(module, x, 2.0, box)
    radius, _ = run(LIPSCHITZ, module, x, 2.0, (10.0,), box)
    assert ((radius > 0) & (radius < upper)).all()
    if name in networks.PIECEWISE_LINEAR and upper.isfinite().any():
        row = upper.nan_to_num(posinf=0).argmax()
        radii = (float(upper[row]) / 4, float(upper[row]) * 1.00001)
        for method in (BALLS, SEMIDEFINITE):
            assert run(method, module, x[row][None], 2.0, radii, box)[0] == radii[0]


@pytest.mark.parametrize("activation", [nn.Softplus(4), nn.GELU(), nn.Tanh(), nn.SiLU()])
def test_any_curve_gets_a_lipschitz_bound_and_a_better_ball_bound(activation):
    module = seeded(
        lambda: nn.Sequential(nn.Linear(16, 48), activation, nn.Linear(48, 48), activation, nn.Linear(48, 3))
    )
    x = networks.inputs(6)
    for layer in module[::2]:
        layer.weight *= 2
    upper = nearest_error(module, x, 2.0, None)
    product, _ = run(LIPSCHITZ, module, x, 2.0, (10.0,))
    assert ((product > 0) & (product < upper)).all()
    for point, least, most in zip(x[:, None], product.tolist(), upper.tolist(), strict=True):
        assert 1.2 * least <= run(BALLS, module, point, 2.0, (1.2 * least, min(most * 1.00001, 10)))[0] < most


def test_a_network_with_a_product_has_no_lipschitz_constant():
    module = seeded(
        lambda: networks.Net(lambda layers, x: layers[0](x) * layers[1](x), nn.Linear(16, 3), nn.Linear(16, 3))
    )
    with pytest.raises(sepbench.NotApplicable, match="no Lipschitz constant"):
        run(LIPSCHITZ, module, networks.inputs(2), 2.0, (0.1,))


@pytest.mark.parametrize("norm", [1.0, math.inf])
def test_other_norms(norm):
    module, x = networks.network("mlp"), networks.inputs(12)
    upper = nearest_error(module, x, norm, None)
    radius, _ = run(LIPSCHITZ, module, x, norm, (10.0,))
    assert ((radius > 0) & (radius < upper)).all()
    if norm == 1:
        assert (radius > 1.2 * run(LIPSCHITZ, module, x, 2.0, (10.0,))[0]).all()
        radius, _ = run(BALLS, module, x, norm, tuple(upper.quantile(torch.tensor([0.1, 0.5]).double()).tolist()))
        assert (radius < upper).all()
        assert radius.any()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((4, 2, 3, 3), {"padding": (1, 1)}),
        ((3, 2, 4, 3), {"stride": (2, 3), "padding": (1, 0)}),
        ((4, 1, 2, 3), {"dilation": (3, 2), "groups": 2, "stride": (2, 1)}),
        ((5, 2, 1, 1), {"stride": (2, 2)}),
    ],
)
def test_a_convolutions_norm_is_just_above_that_of_its_matrix(kernel, options, monkeypatch):
    conv = Conv(torch.randn(kernel, generator=torch.Generator().manual_seed(0)).double(), (2, 11, 10), **options)
    truth = float(torch.linalg.matrix_norm(conv(torch.eye(conv.inputs).double()), 2))
    assert truth <= conv_norm(conv) < 1.15 * truth
    monkeypatch.setattr("sepbench_verifiers.methods.euclidean.spectral.MAX_PRODUCTS", 0)
    assert truth <= Chain.identity(conv.inputs).then(conv).norm < 4 * truth


def constant_of(module, dimension):
    x = networks.inputs(2, dimension=dimension)
    return float(Stretch(capture(module, x), L2).movements(Regions.around(x, 1.0, L2)).moved[-1].slope[0])


@pytest.mark.parametrize("stride", [1, 2])
def test_circular_padding_and_batch_norm_cost_nothing(stride):
    module = seeded(
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 6, 4)),
            nn.Conv2d(2, 3, 3, stride, 1, padding_mode="circular"),
            nn.BatchNorm2d(3),
            nn.Flatten(),
        )
    )
    module[2].weight.copy_(torch.tensor([0.1, -3, 1]))
    truth = float(torch.linalg.matrix_norm(module(torch.eye(48)) - module(torch.zeros(1, 48)), 2))
    assert constant_of(module, 48) == pytest.approx(truth, rel=1e-4)


def residual_network(size):
    def forward(layers, x):
        for layer in layers:
            x = x - size / torch.linalg.matrix_norm(layer.weight, 2) ** 2 * (layer(x).relu() @ layer.weight)
        return x

    return seeded(lambda: networks.Net(forward, *(nn.Linear(16, 24) for _ in range(3))))


def test_layers_that_are_1_lipschitz_by_construction_are_recognised():
    assert constant_of(residual_network(2), 16) == pytest.approx(1, abs=1e-3)
    assert constant_of(residual_network(3), 16) == pytest.approx(2**3, abs=1e-2)
    assert constant_of(residual_network(-1), 16) == pytest.approx(2**3, abs=1e-2)
    for name in ("max-min", "sort"):
        module = networks.network(name)
        product = math.prod(float(torch.linalg.matrix_norm(layer.weight, 2)) for layer in module.layers)
        assert constant_of(module, 16) == pytest.approx(product, rel=1e-4)


def test_float32_rounding_is_allowed_for():
    """In float32 the sum with 2²⁰ moves in steps of 1/8, so the label changes at 0.3125 and not at 0.35."""
    module = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2)).requires_grad_(
        False
    )
    numbers = ([1], [2**20], [1], [-(2**20)], [0, 1], [0.35, 0])
    for parameter, values in zip(module.parameters(), numbers, strict=True):
        parameter.copy_(torch.tensor(values).view_as(parameter))
    assert module(torch.tensor([[0.32]])).argmax() == 1
    for method in euclidean.methods(1):
        assert run(method, module, torch.zeros(1, 1), 2.0, (0.33,))[0] < 0.32
