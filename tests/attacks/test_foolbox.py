"""One test for each behaviour of Foolbox that would weaken an attack, crash it or harm the user's model."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import sepbench
from support.arena import NORMS, Arena, WithLogits, at_distance, labels_of

MINIMAL_L2 = ("fmn", "ddn", "deepfool", "carlini-wagner", "hop-skip-jump", "boundary")


def plane(d, eps=0.5, norm=2, margin=0.2, **options):
    task, layer = at_distance(d, margin, **options)
    return Arena.of(task, labels_of(layer), layer, (eps / 10, eps), norm)


def test_pgd_breaks_every_barely_vulnerable_point_in_784_dimensions():
    assert (plane(784, 0.22, points=64).distances("pgd") <= 0.22).all()


@pytest.mark.parametrize("name", MINIMAL_L2)
@pytest.mark.parametrize(("offset", "margin", "box"), [(-5000, 20, None), (300, 0.2, sepbench.Box(290, 310))])
def test_distances_are_right_far_outside_the_unit_cube(name, offset, margin, box):
    distances = plane(4, 2.5 * margin, margin=margin, offset=offset, box=box).distances(name) / margin
    assert distances.min() > 0.999
    assert distances.median() < 1.02
    assert distances.max() < 1.15


def test_hop_skip_jump_finds_the_same_distance_in_any_batch():
    ring = plane(16, points=256)
    first = [float(ring.distances("hop-skip-jump:budget=2000", slice(size))[0]) for size in (1, 16, 256)]
    assert first == pytest.approx([first[0]] * 3, rel=1e-3)
    assert first[0] == pytest.approx(0.2, rel=0.03)


def test_hop_skip_jump_batches_its_gradient_samples():
    ring, calls = plane(64), []
    counted = replace(ring, classifier=lambda x: calls.append(len(x)) or ring.classifier(x))
    assert counted.attack("hop-skip-jump", slice(1))[1] > 8 * len(calls)


@pytest.mark.parametrize("norm", [2, math.inf])
def test_hop_skip_jump_is_sharp_in_the_plane(norm):
    ring = plane(2, norm=norm)
    exact = 0.2 / sepbench.length(ring.setting.base.source.weight[0].detach(), sepbench.dual_norm(norm))
    assert ring.distances("hop-skip-jump").max() < 1.01 * exact


@pytest.mark.parametrize("name", ["hop-skip-jump", "boundary", "hyperplane"])
def test_a_point_without_a_start_does_not_spoil_its_batch(name):
    ring = replace(plane(4), classifier=lambda x: torch.zeros(len(x), dtype=torch.int64))
    candidates, _ = ring.attack(f"{name}:budget=100")
    assert torch.equal(candidates[0, :, 0].isnan(), ring.points.y == 0)


@pytest.mark.parametrize("name", ["hop-skip-jump", "boundary"])
def test_a_random_model_trips_no_assertion(name):
    ring, generator = plane(4), torch.Generator().manual_seed(0)
    noisy = replace(ring, classifier=lambda x: ring.classifier(x + 0.02 * torch.randn(x.shape, generator=generator)))
    candidates, _ = noisy.attack(f"{name}:budget=400")
    assert sepbench.distance(candidates, ring.points.x, 2).median() < 0.3


def test_a_sampled_defense_is_attacked_through_frozen_noise():
    ring = plane(4)

    class Smoothed:
        def __call__(self, x):
            raise AssertionError("attacks must leave the fresh noise to the judge")

        def stand_in(self):
            return ring.classifier

    candidates, _ = replace(ring, classifier=Smoothed()).attack("hop-skip-jump")
    assert (ring.classifier(candidates[0]) != ring.points.y).all()


@pytest.mark.parametrize("name", ["pgd", "fmn", "deepfool"])
def test_scores_without_a_gradient_fall_back_on_the_base_model(name):
    ring = plane(8)
    masked = replace(ring, classifier=WithLogits(ring.classifier, lambda x: torch.eye(2)[ring.classifier(x)]))
    assert (masked.distances(name) <= 0.5).all()
    with pytest.raises(sepbench.NotApplicable, match="the defense has no gradient"):
        masked.attack(f"{name}:gradients=defense")


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_the_size_of_the_logits_does_not_matter(factor):
    ring = plane(8)
    scaled = replace(ring, classifier=WithLogits(ring.classifier, lambda x: factor * ring.setting.base.source(x)))
    for name in ("fmn", "ddn", "deepfool"):
        assert scaled.distances(name).max() < 0.21


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", ["pgd", "random-search", "midpoints"])
def test_candidates_stay_within_eps_and_the_box(name, norm):
    task, layer = at_distance(3, 0.2, offset=100)
    box = sepbench.Box(float(task.test.x.min()), float(task.test.x.max()))
    ring = Arena.of(task, labels_of(layer), layer, 0.5, norm)
    candidates, _ = replace(ring, setting=replace(ring.setting, box=box)).attack(name)
    offered = candidates[..., 0].isfinite()
    assert offered.any()
    assert sepbench.distance(candidates, task.test.x, norm)[offered].max() <= 0.5
    assert box.holds(candidates[offered]).all()


def test_the_global_generators_are_neither_used_nor_disturbed():
    ring, results = plane(4), []
    for seed in (1, 2):
        with sepbench.global_seed(seed):
            before = torch.get_rng_state(), np.random.get_state()[1]
            results.append(ring.attack("boundary:budget=100")[0])
            assert torch.equal(torch.get_rng_state(), before[0])
            assert (np.random.get_state()[1] == before[1]).all()
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["pgd", "fmn", "ddn", "deepfool", "carlini-wagner"])
def test_a_users_module_is_left_as_it_was(name):
    ring = plane(4)
    layer = ring.setting.base.source
    ring = replace(ring, points=sepbench.Split(ring.points.x, ring.points.y.int()))
    with torch.no_grad():
        assert ring.distances(f"{name}:budget=150").isfinite().all()
    assert layer.training
    assert all(weight.grad is None and weight.requires_grad for weight in layer.parameters())


def test_foolbox_is_imported_late_and_without_git():
    script = (
        "import sys, sepbench_attacks; assert 'foolbox' not in sys.modules;"
        "from sepbench_attacks.foolbox import adapter; adapter.load_foolbox()"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {"PATH": ""}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_carlini_wagner_moves_features_that_start_on_a_bound():
    x, y = torch.arange(40.0)[:, None].remainder(2).repeat(1, 4), torch.arange(40) % 2
    task = sepbench.Task.from_arrays(x[4:], y[4:], x[:4], y[:4], box=sepbench.Box(0, 1))

    def logits(z):
        return torch.stack([2 - z.sum(1), z.sum(1) - 2], 1)

    ring = Arena.of(task, WithLogits(labels_of(logits), logits), labels_of(logits), 1.5, 2)
    assert ring.distances("carlini-wagner").tolist() == pytest.approx([1.0] * 4, rel=0.02)
