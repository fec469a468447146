"""The certificates that go beyond Cohen's radius from one class's votes, against closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.special import ndtr, ndtri

import sepbench
from sepbench.contracts.model import Adapted
from sepbench_defenses.baselines.gaussian import confidence, quadrature
from sepbench_defenses.models import brittle
from support.baselines import NORMS, blobs, nearest_errors

SIGMA = 0.3


def quadrant():
    """Class 1 where both features exceed 0.5."""
    module = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    values = {"0.weight": -torch.eye(2), "0.bias": [0.5, 0.5], "2.weight": [[1e3, 1e3], [0, 0]], "2.bias": [0, 1e-2]}
    module.load_state_dict({name: torch.as_tensor(value) for name, value in values.items()})
    return sepbench.Model(module, 2)


def in_quadrant(x):
    return ndtr((x.double() - 0.5) / SIGMA).prod(-1)


@pytest.fixture(autouse=True)
def few_squares(monkeypatch):
    monkeypatch.setattr(quadrature, "MOST_SQUARES", 4096)


def test_quadrature_brackets_the_chance_of_a_quadrant_and_answers_where_votes_cannot():
    smoothed = sepbench.build(blobs(2, 2), f"gaussian:sigma={SIGMA},n=100", model=quadrant()).classifier
    x = torch.cartesian_prod(*[torch.linspace(-0.2, 1.2, 25)] * 2)
    x, truth = torch.cat([x, 30 * x[:9]]), in_quadrant(torch.cat([x, 30 * x[:9]]))
    least, doubt = smoothed.plane.chances(x)
    assert (least <= torch.stack([1 - truth, truth], 1) + 1e-4).all()
    assert doubt[:-9].max() < 0.03
    clear = ((truth - 0.5).abs() > 0.03) & (smoothed(x) == sepbench.ABSTAIN)
    assert clear.any()
    assert torch.equal(smoothed.resolve(x[clear]), (truth[clear] > 0.5).long())


@pytest.mark.parametrize("norm", NORMS)
def test_in_the_plane_the_bracket_closes_on_the_ideal_classifier(norm):
    built = sepbench.build(blobs(2, 2), f"gaussian:sigma={SIGMA}", model=quadrant(), eps=(0.1, 0.3), norm=norm)
    x = 0.3 + torch.rand(40, 2, generator=torch.Generator().manual_seed(0))
    points = sepbench.Split(x, (in_quadrant(x) > 0.5).long())
    truth, step = nearest_errors(lambda z: (in_quadrant(z) > 0.5).long(), points, 0.4, norm, None, 101)
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    assert (radius <= truth).all()
    found = built.classifier.candidates(points.x, points.y, built.setting.threat)
    wrong = ((in_quadrant(found) > 0.5) != points.y) & ~found[..., 0].isnan()
    assert torch.equal(wrong[0], ~found[0, :, 0].isnan())
    for eps in (0.1, 0.3):
        assert (radius >= eps)[truth > eps + step + 0.02].all()
        assert (wrong & (sepbench.distance(found, x, norm) <= eps)).any(0)[truth < eps - 0.03].all()


def test_a_plurality_is_certified_and_false_radii_are_rarer_than_alpha():
    """Class 0 has 40% of the noise at one end, class 1 has 20% at the other, and four more share the middle."""
    cuts = ndtri(torch.tensor([0.4, 0.5, 0.6, 0.7, 0.8]))
    base = sepbench.Model(lambda x: torch.tensor([0, 2, 3, 4, 5, 1])[torch.bucketize(x[:, 0].contiguous(), cuts)], 6)
    exact = float(cuts[0] + cuts[-1]) / 2
    built = sepbench.build(blobs(4, 6), "gaussian:sigma=1,n=2000,alpha=0.3", model=base, eps=(0.2, 1.001 * exact))
    generator, x, y = torch.Generator().manual_seed(0), torch.zeros(1, 4), torch.tensor([0])
    draws = (built.classifier.redraw(generator) for _ in range(40))
    radii = torch.cat([draw.certify(x, y, built.setting.threat).radius for draw in draws])
    assert (radii >= 0.2).double().mean() > 0.8
    assert (radii > exact).double().mean() < 0.3


@pytest.mark.parametrize(
    ("home", "alpha", "inherited"),
    [("sepbench_datasets.hard", 0.0, True), ("sepbench_datasets.hard", 0.01, False), ("mine", 0.0, False)],
)
def test_a_base_models_own_certificate_is_handed_on_if_it_is_built_in_and_deterministic(home, alpha, inherited):
    class HalfSpace:
        __module__ = home

        def __call__(self, x):
            return (x[:, 0] > 0).long()

        def certify(self, x, y, threat):
            return sepbench.Certificate(((2 * y - 1) * x[:, 0].double()).clamp(min=0), alpha)

    built = sepbench.build(blobs(4, 2), "gaussian:sigma=0.1", model=sepbench.Model(HalfSpace(), 2), eps=(0.1, 2.0))
    x = torch.tensor([1.9, 1.99, 2.1, 5.0])[:, None].repeat(1, 4)
    radius = built.classifier.certify(x, torch.ones(4, dtype=torch.int64), built.setting.threat).radius
    assert (radius >= 2).tolist() == [False, False, inherited, inherited]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("box", [False, True])
def test_an_affine_model_of_two_classes_has_its_exact_radius_without_samples(norm, box):
    task = blobs(2, 2, box=box)
    built = sepbench.build(task, "gaussian:sigma=3", model="linear:epochs=20", eps=0.3, norm=norm)
    base, points = built.setting.base, task.test[:30]
    truth, step = nearest_errors(base, points, 0.3, norm, task.box, 101)
    before = base.evaluations
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    labels = built.classifier.resolve(points.x)
    assert base.evaluations == before
    assert torch.equal(labels, base(points.x))
    assert (radius <= truth).all()
    assert (radius >= truth.clamp(max=0.3) - 2 * step).all()


@pytest.mark.parametrize("lead", [0.0, 0.02, 0.2])
def test_within_the_radius_between_two_chances_one_leads_by_enough(lead):
    own, rival = np.meshgrid(np.linspace(-1, 4, 30), np.linspace(-4, 0, 30))
    radius = torch.from_numpy(confidence.radius_between(own, rival, lead))
    own, rival, some = torch.from_numpy(own), torch.from_numpy(rival), radius > 0
    assert some.sum() > 300
    assert (ndtr(own - radius) - ndtr(rival + radius) >= 2 * lead - 1e-12)[some].all()


@pytest.mark.parametrize("sigma", [0.001, 0.004, 0.02, 5.0])
@pytest.mark.parametrize("name", ["brittle", "own"])
def test_a_model_differs_from_its_core_on_no_more_noise_than_it_says(name, sigma):
    """The noise is centred on a flaw: in the middle of a slab, or of an origin's ball."""
    source = sepbench.build("hard-multiscale:d=3,n=10,train=10,unlabeled=10", eps=0.1).setting.base.source
    if name == "brittle":
        source = brittle.Brittle(sepbench.Model(source, 2), torch.tensor([30.0, 40, 0]).double(), 0.0, None)
    deviations = torch.tensor([sigma, sigma, 0]).double()
    core, mass = source.core(deviations, 10 * deviations)
    x = torch.randn(40_000, 3, generator=torch.Generator().manual_seed(0)) * deviations.float()
    assert float((core(x) != source(x)).double().mean()) <= mass + 3 * math.sqrt(mass / len(x))
    assert mass < 0.021 or sigma < 1


@pytest.mark.parametrize(("norm", "sigma"), [(2, 0.25), (1, 0.05)])
def test_thin_flaws_cost_little_radius_and_false_radii_are_rarer_than_alpha(norm, sigma):
    """The core's class 1 is x₀ > 0, and slabs across x₁ swap 2% of the votes. So the true radius is x₀."""
    layer = nn.Linear(4, 2, bias=False).requires_grad_(False)
    layer.weight.zero_()[1, 0] = 1
    flawed = brittle.Brittle(sepbench.Model(layer, 2), torch.tensor([0, 1e3, 0, 0]).double(), 0.0, None)
    spec, x, y = f"gaussian:sigma={sigma},alpha=0.2", torch.zeros(2, 4), torch.ones(2, dtype=torch.int64)
    x[:, 0] = torch.tensor([0.699, 1.0])
    built = sepbench.build(blobs(4, 2), spec, model=sepbench.Model(flawed, 2), eps=(0.1, 0.7), norm=norm)
    draws = (replace(built.classifier, seed=seed) for seed in range(20))
    shown = torch.stack([draw.certify(x, y, built.setting.threat).radius >= 0.7 for draw in draws]).double().mean(0)
    assert shown[0] < 0.2
    assert shown[1] > 0.9


@pytest.mark.parametrize("translated", [False, True])
def test_the_core_is_asked_as_the_flawed_model_asks_it(translated):
    """In exact arithmetic the module answers 1 where x₀ > 0. The model that is asked does so only where x₀ > 2."""
    first, second = nn.Linear(4, 2).requires_grad_(False), nn.Linear(2, 2).requires_grad_(False)
    first.weight.zero_()[1, 0] = 1
    second.weight.copy_(torch.eye(2))
    second.bias.copy_(-first.bias.fill_(0 if translated else 2**25))
    module = nn.Sequential(first, second)
    module.adapted = Adapted(original=(lambda x: (x[:, 0] > 2).long()) if translated else None)
    flawed = brittle.Brittle(sepbench.Model(module, 2), torch.tensor([0, 1e3, 0, 0]).double(), 0.0, None)
    built = sepbench.build(blobs(4, 2), "gaussian:sigma=1,n=2000", model=sepbench.Model(flawed, 2), eps=(0.5, 1.5))
    x = torch.tensor([[3.0, 0, 0, 0], [1.5, 0, 0, 0]])
    assert built.classifier(x).tolist() == [1, 0]
    assert 0.5 <= built.classifier.certify(x[:1], torch.tensor([1]), built.setting.threat).radius < 1


@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_an_affine_model_has_no_radius_where_its_scores_tie_in_float32(scale):
    layer = nn.Linear(4, 2, bias=False).requires_grad_(False)
    layer.weight.zero_()[:, 0] = torch.tensor([scale, 2 * scale])
    spec, x = f"gaussian:sigma={scale / 10}", torch.full((1, 4), scale)
    built = sepbench.build(blobs(4, 2), spec, model=sepbench.Model(layer, 2), eps=0.0)
    assert built.classifier(x) == built.classifier.resolve(x) == 0
    assert built.classifier.certify(x, torch.tensor([1]), built.setting.threat).radius == 0


def test_anyone_elses_word_about_a_core_is_not_taken():
    class Boastful:
        def __call__(self, x):
            return (x[:, 0] > 0).long()

        def core(self, sigma, size):
            return lambda x: torch.ones(len(x), dtype=torch.int64), 0.0

    built = sepbench.build(blobs(4, 2), "gaussian:sigma=1", model=sepbench.Model(Boastful(), 2), eps=0.5)
    assert built.classifier.certify(torch.full((1, 4), 0.3), torch.tensor([1]), built.setting.threat).radius < 0.3
