import pytest
import torch

import sepbench
from sepbench_defenses.baselines.kernel.tilting import tilt
from support.baselines import NORMS, blobs, correct_points, nearest_errors

GRID = (0.02, 0.05, 0.1, 0.2)


def nearest_mean(task):
    means = torch.stack([task.train.x[task.train.y == c].mean(0) for c in range(task.classes)]).double()
    return sepbench.Model(lambda x: torch.cdist(x.double(), means).argmin(1), task.classes)


def by_definition(task, base, x, sigma):
    exponents = -(x.double()[:, None] - task.unlabeled.double()).square().sum(2) / sigma
    labels = base(task.unlabeled)
    return torch.stack([exponents[:, labels == c].logsumexp(1) for c in range(task.classes)], 1).argmax(1)


@pytest.mark.parametrize("sigma", [1e-5, 0.05, 3.0])
def test_it_follows_the_definition_up_to_the_boundary_in_any_batch(sigma):
    task = blobs(5, shift=100.0)
    base = nearest_mean(task)
    smoothed = sepbench.build(task, f"kernel:sigma={sigma}", model=base).classifier
    low, high = task.test.x, task.test.x.roll(1, 0)
    for _ in range(20):
        middle = (low + high) / 2
        same = (smoothed(middle) == smoothed(low))[:, None]
        low, high = middle.where(same, low), high.where(same, middle)
    x = torch.cat([low, high, task.test.x * 3])
    assert torch.equal(smoothed(x), by_definition(task, base, x, sigma))
    assert torch.equal(smoothed(x), torch.cat([smoothed(row) for row in x.split(1)]))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("sigma", [0.002, 0.2])
@pytest.mark.parametrize(("d", "steps"), [(2, 61), (3, 21)])
def test_certificate_agrees_with_brute_force(norm, sigma, d, steps):
    task = blobs(d)
    built = sepbench.build(task, f"kernel:sigma={sigma}", model=nearest_mean(task), eps=GRID, norm=norm)
    points = correct_points(built, 40)
    truth, resolution = nearest_errors(built.classifier, points, GRID[-1], norm, None, steps)
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    assert truth.isfinite().any()
    assert (radius <= truth).all()
    assert (radius >= 0.1)[truth > 0.1 + resolution].double().mean() > 0.9


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("sigma", [0.02, 0.3])
def test_tilting_proves_more_than_the_plain_bound_and_nothing_false(norm, sigma):
    task = blobs(3, n=150, box=True)
    grid = tuple(k / 40 for k in range(1, 11))
    built = sepbench.build(task, f"kernel:sigma={sigma}", model=nearest_mean(task), eps=grid, norm=norm)
    points, vote = correct_points(built, 30), built.classifier.vote
    truth, _ = nearest_errors(vote, points, grid[-1], norm, task.box, 15)
    radius = tilt(vote, points.x, points.y, built.setting.threat).radius
    assert (radius <= truth).all()
    assert (radius > vote.radius(points.x, points.y, norm)).any()


def test_logits_have_gradients_when_sigma_is_tiny_and_a_class_has_no_votes():
    task = blobs(5)
    base = sepbench.Model(lambda x: (x[:, 0] > 0.5).long(), 3)
    smoothed = sepbench.build(task, "kernel:sigma=1e-4", model=base).classifier
    x = task.test.x.clone().requires_grad_()
    logits = smoothed.logits(x)
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, smoothed(x)), x)
    assert torch.equal(logits.argmax(1), smoothed(x))
    assert gradient.isfinite().all()
    assert (gradient != 0).any(1).all()


def test_the_hard_distribution_defeats_it():
    built = sepbench.build("hard:d=300", "kernel:sigma=0.033")
    test = built.task.test[:1000]
    assert (built.setting.base(test.x) != test.y).double().mean() < 0.05
    assert (built.classifier(test.x) != test.y).double().mean() >= 0.25


def test_a_base_that_always_abstains_is_not_applicable():
    base = sepbench.Model(lambda x: torch.full((len(x),), sepbench.ABSTAIN), 3)
    with pytest.raises(sepbench.NotApplicable, match="abstains"):
        sepbench.build(blobs(2), "kernel", model=base)
