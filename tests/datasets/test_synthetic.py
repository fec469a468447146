import math

import cloudpickle
import pytest
import torch
from scipy.stats import norm as normal

import sepbench
from sepbench import InputError, estimate_separation, load_task

NORMS = (1.0, 2.0, math.inf)


def measured(task, eps, norm=2.0):
    return estimate_separation(task.test.x, task.test.y, eps, norm).lower


@pytest.mark.parametrize("name", ["gaussians", "spheres", "circles", "hard", "hard-multiscale"])
def test_data_depends_on_the_seed_alone_and_survives_shipping(name):
    spec = f"{name}:d=8,train=100,unlabeled=100"
    task = load_task(spec)
    assert task.digest == load_task(spec).digest != load_task(f"{spec},seed=1").digest
    assert torch.equal(task.train.x, load_task(f"{spec},n=7").train.x)
    assert not torch.equal(task.train.x, task.unlabeled)
    assert cloudpickle.loads(cloudpickle.dumps(task)).closed_form(2.0, 0.01) == task.closed_form(2.0, 0.01)
    assert task.test.y.float().mean() == pytest.approx(0.5, abs=0.04)


def test_gaussian_floor_in_the_plane():
    form = load_task("gaussians").closed_form
    assert form(2.0, 0.02) == pytest.approx(normal.cdf(-0.98 / 0.35))
    assert form(2.0, 0.02) == pytest.approx(0.0026, abs=1e-4)
    assert form(2.0, 1.0) == form(2.0, 7.0) == 0.5


@pytest.mark.parametrize("norm", NORMS)
def test_gaussian_closed_form_is_the_best_linear_classifiers_adversarial_risk(norm):
    task = load_task("gaussians:d=5,mean=2,sigma=1,n=200000")
    margin = (2 * task.test.y - 1) * task.test.x.sum(1)
    broken = margin <= 0.5 * sepbench.length(torch.ones(5), sepbench.dual_norm(norm))
    assert broken.float().mean() == pytest.approx(task.closed_form(norm, 0.5), abs=0.003)


@pytest.mark.parametrize("norm", NORMS)
def test_gaussian_closed_form_is_met_by_a_large_sample(norm):
    task = load_task("gaussians:n=6000")
    assert measured(task, 0.5, norm) == pytest.approx(task.closed_form(norm, 0.5), abs=0.02)


def test_spheres_have_their_radii_and_their_step():
    task = load_task("spheres:d=7")
    assert torch.allclose(task.test.x.norm(dim=1), 1 + 0.3 * task.test.y)
    assert [task.closed_form(2.0, eps) for eps in (0.1499, 0.15)] == [0.0, 0.5]


@pytest.mark.parametrize("norm", NORMS)
def test_spheres_agree_with_a_sample_wherever_a_value_is_claimed(norm):
    task = load_task("spheres:n=1000")
    claimed = {eps: task.closed_form(norm, eps) for eps in (0.05, 0.105, 0.13, 0.149, 0.17, 0.22)}
    assert {0.0, 0.5} <= set(claimed.values())
    for eps, value in claimed.items():
        if value is not None:
            assert measured(task, eps, norm) == pytest.approx(value, abs=0.04 if value else 0)


def test_circles_are_turned_without_distortion():
    flat, turned = (load_task(f"circles:d={d},n=300").test for d in (2, 40))
    centres = torch.tensor([[-0.5, 0.0], [0.5, 0.0]])[flat.y]
    assert torch.allclose((flat.x - centres).norm(dim=1), torch.ones(300))
    assert torch.allclose(torch.pdist(flat.x), torch.pdist(turned.x), atol=1e-5)
    assert (turned.x.std(0) > 0.005).all()


@pytest.mark.parametrize(("d", "norm", "eps"), [(2, 2.0, 0.1), (2, 1.0, 0.2), (2, math.inf, 0.1), (16, math.inf, 0.05)])
def test_circles_floor_is_met_by_a_large_sample(d, norm, eps):
    task = load_task(f"circles:d={d},n=6000")
    assert measured(task, eps, norm) == pytest.approx(task.closed_form(norm, eps), abs=0.012)


def test_circles_floor_at_its_ends():
    form = load_task("circles").closed_form
    assert form(2.0, 0.0) == 0.0
    assert form(2.0, 0.51) == 0.5  # A shift by 1 lays one circle on the other.


def test_oversized_tasks_are_refused_before_drawing():
    with pytest.raises(InputError, match="limit is 250,000,000"):
        load_task("gaussians:d=1000,n=1000000000")
