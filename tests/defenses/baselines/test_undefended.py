import copy
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

import sepbench
from support.baselines import NORMS, blobs, correct_points, nearest_errors, share_undecided

GRID = (0.02, 0.05, 0.1, 0.2)


@cache
def trained(model, d, classes=3, **options):
    built = sepbench.build(blobs(d, classes, **options), model=model)
    return built.task, built.setting.base


def brackets(built, points, effort=1):
    """What the verifiers alone prove and find at the threat's ε: each point's radius, and its nearest error."""
    threat, task = built.setting.threat, replace(built.task, test=points, index=None, rows=None)
    rows = sepbench.benchmark(
        task,
        model=built.setting.base,
        eps=threat.eps,
        norm=threat.norm,
        attacks="none",
        verifiers=f"auto:effort={effort}",
    )
    return torch.tensor(rows.attrs["details"].points[["lower", "upper"]].to_numpy()).unbind(1)


def radii(built, points):
    return brackets(built, points)[0]


def wrap(module, task, **threat):
    return sepbench.build(task, model=sepbench.Model(module.eval().requires_grad_(False), task.classes), **threat)


@pytest.mark.parametrize("norm", NORMS)
def test_linear_radius_is_the_margin_over_the_dual_norm(norm):
    task, base = trained("linear", 20, 4, scale=50.0, shift=1000.0)
    built = sepbench.build(task, model=base, eps=500.0, norm=norm)
    points = correct_points(built, 100)
    exact = copy.deepcopy(base.source).double()
    weight = torch.autograd.functional.jacobian(exact, points.x[:1].double())[0, :, 0]
    scores = exact(points.x.double())
    slopes = sepbench.length(weight[points.y][:, None] - weight, sepbench.dual_norm(norm))
    expected = ((scores.gather(1, points.y[:, None]) - scores) / slopes).nan_to_num(math.inf).amin(1)

    ends = sepbench.radii(base, points.x, points.y, norm=norm)
    radius, distance = torch.tensor(ends.to_numpy()).unbind(1)
    assert (radius <= expected).all()
    assert radius == pytest.approx(expected, rel=0.005, abs=0.05)
    assert distance == pytest.approx(expected, rel=0.005, abs=0.05)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("model", "width"), [("linear", 0.0), ("mlp:width=24", 0.05)])
@pytest.mark.parametrize(("d", "box", "steps"), [(2, False, 101), (2, True, 101), (3, True, 31)])
def test_certificate_agrees_with_brute_force(norm, model, width, d, box, steps):
    task, base = trained(model, d, box=box)
    built = sepbench.build(task, model=base, eps=GRID, norm=norm)
    points = correct_points(built, 60)
    truth, _ = nearest_errors(base, points, GRID[-1], norm, task.box, steps)
    radius, distance = brackets(built, points)
    assert 0 < truth.isfinite().sum() < len(points)
    assert (radius <= truth).all()
    assert share_undecided(radius, distance, built.setting.threat) <= width


def attack(base, points, eps, norm, box):
    """The errors met by projected gradient ascent, as a mask."""
    moved, broken = points.x, torch.zeros(len(points), dtype=torch.bool)
    for _ in range(30):
        moved = moved.detach().requires_grad_()
        scores = base.logits(moved)
        margin = scores.scatter(1, points.y[:, None], -math.inf).amax(1) - scores.gather(1, points.y[:, None])[:, 0]
        (slope,) = torch.autograd.grad(margin.sum(), moved)
        slope = slope.sign() if norm == math.inf else nn.functional.normalize(slope**3 if norm == 1 else slope, norm)
        moved = sepbench.shrink(points.x, moved.detach() + eps / 3 * slope, eps, norm, box)
        broken |= base(moved) != points.y
    return broken


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("model", ["mlp:depth=3,width=32", "cnn:epochs=10"])
def test_relu_bound_survives_attack_and_is_not_vacuous(norm, model):
    task, base = on_digits(model)
    unit = {1: 0.4, 2: 0.15, math.inf: 0.025}[norm]
    built = sepbench.build(task, model=base, eps=(unit, 2 * unit, 3 * unit), norm=norm)
    points = correct_points(built, 40)
    radius, _ = brackets(built, points, effort=0.05)
    assert (radius >= unit).double().mean() > 0.6
    broken = [attack(base, points, eps, norm, task.box) for eps in built.setting.threat.eps]
    assert broken[-1].any()
    for eps, mask in zip(built.setting.threat.eps, broken, strict=True):
        assert not (mask & (radius >= eps)).any()


@cache
def on_digits(model):
    built = sepbench.build("digits", model=model)
    return built.task, built.setting.base


def test_certificate_allows_for_float32_cancellation():
    """The exact scores are (0, x₀), but the forward pass rounds x₀ + 1e6 to sixteenths."""
    module = nn.Sequential(nn.Linear(2, 1), nn.Linear(1, 2))
    values = {"0.weight": [[1.0, 0.0]], "0.bias": [1e6], "1.weight": [[0.0], [1.0]], "1.bias": [0.0, -1e6]}
    module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    built = wrap(module, blobs(2, 2), eps=10.0)
    assert built.classifier(torch.tensor([[0.02, 0.0]])) == 0
    assert 2 < radii(built, sepbench.Split(torch.tensor([[5.0, 0.0]]), torch.tensor([1]))) < 5 - 0.02


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(2 * x)


def hooked():
    layer = nn.Linear(2, 3)
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


@pytest.mark.parametrize("make", [lambda: Doubled(2, 3), hooked])
def test_a_layer_is_certified_for_what_it_does_and_not_for_its_type(make):
    with sepbench.global_seed(0):
        built = wrap(make(), blobs(2), eps=50.0)
    x = built.task.test.x[:20]
    points = sepbench.Split(x, built.classifier(x))
    radius, distance = brackets(built, points)
    assert radius == pytest.approx(distance, rel=0.003, abs=1e-3)


def is_certified(module):
    built = wrap(module, blobs(2), eps=0.01)
    return radii(built, built.task.test[:30]).any()


def test_it_is_the_base_model_itself():
    built = wrap(nn.Linear(2, 3), blobs(2))
    assert built.classifier is built.setting.base


def test_a_black_box_offers_nothing():
    classifier = sepbench.build(blobs(2), model=sepbench.Model(lambda x: (x[:, 0] > 0).long(), 3)).classifier
    assert not isinstance(classifier, sepbench.Differentiable | sepbench.Certifier | sepbench.Searchable)


def test_a_unit_switched_off_by_an_infinite_bias_gets_no_certificate():
    module = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))
    module[0].bias.data[0] = -math.inf
    assert not is_certified(module)


class Coarse(torch.Tensor):
    """A weight that rounds the layer's input, as those of quantisation libraries do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        args = (args[0].round(), *args[1:]) if function is nn.functional.linear else args
        return super().__torch_function__(function, types, args, kwargs)


def test_a_plain_layer_with_a_quantised_weight_gets_no_certificate():
    layer = nn.Linear(2, 3)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Coarse))
    assert torch.equal(layer(torch.zeros(1, 2)), layer(torch.full((1, 2), 0.4)))
    assert not is_certified(layer)


def test_a_filter_pruned_to_zero_is_certified_as_if_it_were_absent():
    conv, last = nn.Conv2d(1, 2, 3, bias=False), nn.Linear(72, 2)
    conv.weight.data[0], conv.weight.data[1] = 0, 1
    last.weight.data[0], last.weight.data[1], last.bias.data[:] = 0, 1, 0
    module = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), conv, nn.ReLU(), nn.Flatten(), last)
    built = wrap(module, blobs(64, 2), eps=(0.5, 1.5), norm=math.inf)
    assert 0.5 <= radii(built, sepbench.Split(torch.ones(1, 64), torch.tensor([1]))) < 1
