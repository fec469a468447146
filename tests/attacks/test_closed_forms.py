"""apgd, min-norm, square and surrogate, each alone, where the nearest error can be worked out."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import sepbench
from sepbench_attacks import normals
from sepbench_attacks.guides.guide import View
from sepbench_attacks.losses import Aim
from sepbench_attacks.probe import Probe
from support.arena import NORMS, Arena, WithLogits, at_distance, labels_of, registry
from support.traps import Linear, trap

SIDE = 4


def images(classes, points=24):
    """A linear model of images in [0, 1], with a third of the pixels on the box's edge."""
    generator = torch.Generator().manual_seed(classes)
    x = (1.5 * torch.rand(points + 100, 2, SIDE, SIDE, generator=generator) - 0.25).clamp(0, 1)
    w = torch.randn(classes, 2 * SIDE**2, generator=generator, dtype=torch.float64)
    model = Linear(w, -w.sum(1) / 2)
    y = model(x.flatten(1))
    split = sepbench.Split(x.flatten(1), y)
    names, rest = tuple(map(str, range(classes))), split[points:]
    return sepbench.Task(rest, rest, split[:points], rest.x, names, sepbench.Box(0, 1), x.shape[1:]), model


def in_the_open(task, model, eps, norm):
    return Arena.of(task, sepbench.Model(model.module(), len(model.w)), model.module(), eps, norm)


def breakable(task, model, eps, norm):
    truth = model.breakable(task.test.x, task.test.y, eps, norm, task.box)
    assert truth.any() and not truth.all()
    return truth


EPS = {1: 0.8, 2: 0.4, math.inf: 0.09}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("classes", "loss"), [(2, "ce"), (2, "dlr"), (3, "targeted"), (5, "targeted"), (12, "auto")])
def test_apgd_breaks_exactly_the_breakable_points(classes, loss, norm):
    task, model = images(classes)
    found = in_the_open(task, model, EPS[norm], norm).distances(f"apgd:loss={loss}") <= EPS[norm]
    assert found.equal(breakable(task, model, EPS[norm], norm))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("budget", [1, 3, 9, 10, 14])
def test_the_least_budget_of_apgd_breaks_a_linear_model(budget, norm):
    task, model = images(2)
    found = in_the_open(task, model, EPS[norm], norm).distances(f"apgd:budget={budget}") <= EPS[norm]
    assert found.equal(breakable(task, model, EPS[norm], norm))


def test_the_losses_are_the_published_formulas():
    scores = torch.tensor([[2.0, 5.0, 1.0, -1.0, 4.0]])

    def loss(kind, scale=1.0):
        aim = Aim(kind, torch.tensor([1]), torch.tensor([2]), torch.ones(1))
        return aim(View(scale * scores), slice(None))

    assert loss("dlr").item() == pytest.approx(-(5 - 4) / (5 - 2)) == loss("dlr", 1e4).item()
    assert loss("targeted-dlr").item() == pytest.approx(-(5 - 1) / (5 - (2 + 1) / 2))
    torch.testing.assert_close(nn.functional.softplus(loss("ce")), -scores.log_softmax(1)[:, 1])


def test_apgd_spends_on_points_near_the_boundary_only():
    spent = []
    for margin in (0.101, 1.0):
        task, layer = at_distance(8, margin, points=4)
        spent.append(Arena.of(task, sepbench.Model(layer, 2), layer, 0.1, 2).attack("apgd")[1] / 4)
    assert spent[0] > 500 and spent[1] < 50


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 4])
def test_min_norm_finds_each_distance_within_a_percent(classes, norm):
    task, model = images(classes)
    found = in_the_open(task, model, EPS[norm], norm).distances("min-norm")
    assert found.isfinite().all()
    for row, distance in enumerate(found.tolist()):
        point = task.test[row : row + 1]
        assert not model.breakable(point.x, point.y, 0.99 * distance - 1e-4, norm, task.box)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("flat", [False, True])
def test_square_needs_only_scores(flat, norm):
    """It comes within a third of the best move."""
    task, model = images(2)
    task = replace(task, shape=(task.dimension,)) if flat else task
    scored = WithLogits(model, lambda x: torch.from_numpy(x.detach().numpy() @ model.w.numpy().T) + model.b)
    found = Arena.of(task, scored, model, EPS[norm], norm).distances("square:budget=500") <= EPS[norm]
    assert (breakable(task, model, EPS[norm] * 2 / 3, norm) <= found).all()
    assert (found <= breakable(task, model, EPS[norm], norm)).all()


def test_square_refuses_labels():
    task, model = images(2)
    with pytest.raises(sepbench.NotApplicable, match="no scores"):
        Arena.of(task, model, model, 0.1, 2).attack("square")


@pytest.mark.parametrize("norm", NORMS)
def test_a_surrogate_learns_a_plane_from_its_labels(norm):
    task, hidden, _, typical = trap(20, norm, offset=300, scale=20, points=60)
    found = Arena.of(task, hidden, hidden, typical, norm).distances("surrogate:budget=3000") <= typical
    assert (breakable(task, hidden, 0.8 * typical, norm) <= found).all()


@pytest.mark.parametrize("norm", NORMS)
def test_a_poor_guess_at_the_normal_is_corrected_within_the_budget(norm):
    task, hidden, other, typical = trap(200, norm, points=30)
    ring, (x, y) = Arena.of(task, hidden, hidden, typical, norm), (task.test.x, task.test.y)
    target = sepbench.Target(hidden, ring.setting, task.test)
    target.allow(normals.queries(200) * len(y))
    guess = (hidden.w + 1.5 * other.w)[1 - y] - (hidden.w + 1.5 * other.w)[y]
    errors = normals.correct(
        Probe(target, ring.setting, ring.setting.moves(x), y, normals.queries(200), 0), guess[None], typical
    )
    found = sepbench.distance(errors, x, norm) <= typical
    assert (hidden(errors[found]) != y[found]).all()
    assert found[breakable(task, hidden, (0.7 if norm == 1 else 0.9) * typical, norm)].all()


def test_a_surrogate_finds_the_inside_of_a_sphere():
    x = torch.randn(400, 6, generator=torch.Generator().manual_seed(0))
    radius, eps = float(x.norm(dim=1).median()), 0.4
    sphere = labels_of(lambda z: nn.functional.pad(z.norm(dim=1, keepdim=True) - radius, (1, 0)))
    task = sepbench.Task.from_arrays(x[60:], sphere(x[60:]), x[:60], sphere(x[:60]))
    found = Arena.of(task, sphere, sphere, eps, 2).distances("surrogate:budget=4000") <= eps
    near = (task.test.x.norm(dim=1) - radius).abs() < 0.8 * eps
    assert near.sum() > 10 and found[near].all()


def test_apgd_finds_the_mean_error_under_noise():
    """With input noise σ, a point at this margin from a plane errs at the rate Φ((ε − margin)/σ)."""
    margin, eps, sigma = 0.3, 0.2, 0.25
    task, layer = at_distance(10, margin)

    def noisy(setting):
        return lambda x: setting.base(x + sigma * torch.randn_like(x))

    row = sepbench.benchmark(task, noisy, model=layer, eps=eps, attacks="apgd", registry=registry()).iloc[0]
    assert row.adv_risk == pytest.approx(float(torch.special.ndtr(torch.tensor((eps - margin) / sigma))), abs=0.02)
    assert "no-gradient-or-proof" not in row["flags"]
