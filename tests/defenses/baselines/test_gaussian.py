import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import sepbench
from sepbench.contracts.model import Adapted
from sepbench_defenses.baselines.gaussian import confidence, inheritance, noise
from support.baselines import NORMS, blobs

D = 4
TASK = blobs(D, 2)


def half_space(opaque=False):
    """Class 1 where x₀ > 0. Smoothing changes none of its answers, and the true radius is |x₀|."""
    if opaque:
        return sepbench.Model(lambda x: (x[:, 0] > 0).long(), 2)
    layer = nn.Linear(D, 2, bias=False).requires_grad_(False)
    layer.weight.zero_()[:, 0] = torch.tensor([-1, 1])
    return sepbench.Model(nn.Sequential(layer, nn.ReLU()), 2)  # An affine model would be decided without samples.


def at(margins):
    x = torch.zeros(len(margins), D)
    x[:, 0] = torch.as_tensor(margins)
    return x, (x[:, 0] > 0).long()


def build(spec, base=None, **threat):
    return sepbench.build(TASK, spec, model=base or half_space(), **threat)


@pytest.mark.parametrize(
    ("hits", "n", "radius"),
    [(100, 100, 1.5005), (1000, 1000, 2.4633), (10**4, 10**4, 3.1986), (10**5, 10**5, 3.8115), (99_000, 10**5, 2.29)],
)
def test_reference_radii(hits, n, radius):
    assert confidence.lower_radius(np.array([hits]), n, 0.001) == pytest.approx(radius, abs=1e-4)
    if hits == n:
        built = build(f"gaussian:sigma=2,n={n},radii=full", eps=1.0)
        certificate = built.classifier.certify(*at([100.0]), built.setting.threat)
        assert certificate.radius == pytest.approx(2 * radius, abs=2e-4)
        assert certificate.alpha == 0.001


@pytest.mark.parametrize("n", [12, 24, 100, 10_000, 99_999])
def test_stages_spend_alpha_at_most_once(n):
    sizes, chances = zip(*confidence.stages(n, 0.001), strict=True)
    assert list(sizes) == sorted(set(sizes))
    assert sizes[-1] == n
    assert sum(chances) <= 0.001 * (1 + 1e-12)


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_staged_certificate_is_sound_close_to_the_margin_and_cheap(norm, opaque, monkeypatch):
    monkeypatch.setattr(inheritance, "WORK", 0)
    ratio = 2 if norm == math.inf else 1
    built = build("gaussian:sigma=0.5", half_space(opaque), eps=(0.25 / ratio, 0.5 / ratio), norm=norm)
    x, y = at(torch.linspace(-2, 2, 400))
    radius = built.classifier.certify(x, y, built.setting.threat).radius * ratio
    assert (radius <= x[:, 0].abs()).all()
    for eps in (0.25, 0.5):
        assert (radius >= eps)[x[:, 0].abs() > eps + 0.05].all()
    assert built.setting.base.evaluations < 1500 * len(x)


def test_false_certificates_and_wrong_answers_are_rarer_than_alpha():
    built = build("gaussian:sigma=1,n=500,alpha=0.2", half_space(opaque=True), eps=(0.3, 0.5, 0.52))
    generator, false, wrong = torch.Generator().manual_seed(0), 0, 0
    for _ in range(150):
        smoothed = built.classifier.redraw(generator)
        false += int(smoothed.certify(*at([0.5]), built.setting.threat).radius > 0.5)
        wrong += int(smoothed(at([1e-4])[0]) == 0)
    assert 0 < false < 0.2 * 150
    assert 0 < wrong < 0.2 * 150


@pytest.mark.parametrize("norm", NORMS)
def test_a_linear_base_hands_its_radius_on_whatever_sigma(norm):
    x, y = at([0.28, 0.29, 0.32, 0.5, 30.0])
    for sigma in (0.2, 2):
        built = build(f"gaussian:sigma={sigma}", eps=(0.3, 25.0), norm=norm)
        radius = built.classifier.certify(x, y, built.setting.threat).radius
        assert (radius <= x[:, 0]).all()
        assert (radius[2:] >= torch.tensor([0.3, 0.3, 25], dtype=torch.float64)).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("pocket", [False, True])
def test_nothing_is_handed_on_from_a_translation_that_differs_between_the_centres(norm, pocket):
    """With a `pocket`, the user's model answers 0 where |x₁| > 1. Noise alone never gets there from x₁ = 0."""
    module = type("Translation", (nn.Sequential,), {})(half_space().source)
    module.adapted = Adapted(original=lambda x: ((x[:, 0] > 0) & ~(pocket & (x[:, 1].abs() > 1))).long())
    built = build("gaussian:sigma=0.05", sepbench.Model(module, 2), eps=(0.01, 3.0), norm=norm)
    radius = built.classifier.certify(*at([5.0, 6.0]), built.setting.threat).radius
    assert (radius >= 0.01).all()
    assert (radius >= 3).tolist() == [not pocket] * 2


def test_the_base_models_own_radius_is_not_handed_on_where_smoothing_shrinks_a_class():
    """Class 1 is the slab |x₀| < 1. Under σ = 1.2 it has a majority only for |x₀| < 0.798."""
    module = nn.Sequential(nn.Linear(D, 2), nn.ReLU(), nn.Linear(2, 2)).requires_grad_(False)
    values = {
        "0.weight": [[1.0, 0, 0, 0], [-1, 0, 0, 0]],
        "0.bias": [0, 0],
        "2.weight": [[1, 1], [0, 0]],
        "2.bias": [0, 1],
    }
    module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    built = build("gaussian:sigma=1.2", sepbench.Model(module, 2), eps=(0.1, 0.3, 0.85), norm=math.inf)
    x, _ = at(torch.linspace(0, 0.78, 14))
    radius = built.classifier.certify(x, torch.ones(len(x), dtype=torch.int64), built.setting.threat).radius
    assert (radius <= 0.798 - x[:, 0]).all()
    assert radius[0] >= 0.1


def test_the_judge_abstains_only_near_the_boundary_and_ignores_the_batch():
    smoothed = build("gaussian:sigma=0.5").classifier
    x, y = at([-1, -0.1, -1e-4, 1e-4, 0.1, 1])
    assert smoothed(x).tolist() == [0, 0, sepbench.ABSTAIN, sepbench.ABSTAIN, 1, 1]
    assert torch.equal(smoothed.stand_in()(x), y)
    assert torch.equal(smoothed.logits(x).argmax(1), y)
    x, _ = at(torch.linspace(-0.05, 0.05, 40))
    fresh = build("gaussian:sigma=0.5").classifier
    assert torch.equal(smoothed(x), torch.cat([fresh(row) for row in x.split(1)]))


def test_pushing_noise_through_the_first_layer_or_redrawing_blocks_changes_no_vote(monkeypatch):
    task = blobs(D, shift=100.0)
    base = sepbench.build(task, model="mlp:epochs=50").setting.base

    def radii(model):
        built = sepbench.build(task, "gaussian:sigma=0.2,n=3000,radii=full", model=model, eps=0.1)
        return built.classifier.certify(task.test.x, task.test.y, built.setting.threat).radius

    pushed = radii(base)
    monkeypatch.setattr(noise, "KEPT", 100)
    assert pushed.max() > 0.2
    assert radii(sepbench.Model(lambda x: base(x), 3)) == pytest.approx(pushed, abs=2e-3)


def test_logits_only_where_the_base_has_them():
    assert not isinstance(build("gaussian:sigma=1", half_space(opaque=True)).classifier, sepbench.Differentiable)


def test_a_base_that_abstains_gives_an_abstention_and_no_radius():
    built = build("gaussian:sigma=1", sepbench.Model(lambda x: torch.full((len(x),), sepbench.ABSTAIN), 2), eps=0.1)
    assert built.classifier(at([1.0])[0]) == sepbench.ABSTAIN
    assert built.classifier.certify(*at([1.0]), built.setting.threat).radius == 0


def test_too_few_samples_are_refused_with_a_number_that_is_enough():
    with pytest.raises(sepbench.InputError, match=r"n=100 can never certify eps=1 .* Use n=\d+") as refusal:
        build("gaussian:sigma=0.5,n=100", eps=(0.1, 1.0))
    needed = int(str(refusal.value).split("Use n=")[1].split(",")[0])
    built = build(f"gaussian:sigma=0.5,n={needed}", eps=1.0)
    assert built.classifier.certify(*at([100.0]), built.setting.threat).radius > 1
    with pytest.raises(sepbench.InputError):
        build(f"gaussian:sigma=0.5,n={needed * 4 // 5}", eps=1.0)


def test_a_chosen_n_can_be_typed_back_in_though_an_eps_is_out_of_reach():
    chosen = build("gaussian:sigma=1", eps=(3.5, 9.0)).classifier.chosen()["n"]
    assert build(f"gaussian:sigma=1,n={chosen}", eps=(3.5, 9.0)).classifier.n == chosen
    with pytest.raises(sepbench.InputError, match=r"can never certify eps=3\.5"):
        build("gaussian:sigma=1,n=10000", eps=(1.0, 3.5, 9.0))


def test_resolve_decides_a_linear_model_where_the_judge_abstains():
    smoothed = build("gaussian:sigma=5,n=10000").classifier
    x, y = at([-0.05, -0.02, -0.01, 0.01, 0.02, 0.05])
    assert (smoothed(x) == sepbench.ABSTAIN).all()
    assert torch.equal(smoothed.resolve(x), y)
    assert smoothed.resolve(at([0.0])[0]) == sepbench.ABSTAIN
    assert smoothed.resolve(x[:0]).shape == (0,)


def test_resolve_errs_less_often_than_alpha_where_opposite_samples_agree():
    """Three shells about the origin hold 33%, 34% and 33% of the noise, and x + z and x − z are in the same one."""
    cuts = torch.special.ndtri(torch.tensor([0.665, 0.835]))
    base = sepbench.Model(lambda x: torch.bucketize(x[:, 0].abs(), cuts), 3)
    smoothed = sepbench.build(blobs(D), "gaussian:sigma=1,n=500,alpha=0.3", model=base).classifier
    generator = torch.Generator().manual_seed(0)
    answers = torch.cat([smoothed.redraw(generator).resolve(torch.zeros(1, D)) for _ in range(100)])
    assert ((answers == 0) | (answers == 2)).sum() < 0.3 * 100
    assert smoothed.resolve(at([1.0])[0]) == 2


def test_auto_sigma_is_not_fooled_by_lucky_votes():
    built = sepbench.build("breast-cancer", "gaussian", eps=(0.1, 0.3, 0.8, 1.2), norm=1, seed=2)
    assert 0.2 < built.classifier.chosen()["sigma"] < 0.5
    assert (built.classifier(built.task.test.x) != built.task.test.y).double().mean() < 0.05


def test_auto_n_grows_to_what_is_reachable():
    for opaque, n in ((True, 10_000), (False, 50_000)):
        assert build("gaussian:sigma=1", half_space(opaque), eps=(1.0, 9.0)).classifier.chosen() == {"n": n}
    built = build("gaussian:sigma=1", half_space(opaque=True), eps=(3.5, 9.0))
    assert 3.5 < built.classifier.certify(*at([100.0]), built.setting.threat).radius < 3.54
    with pytest.raises(sepbench.InputError, match="can never certify eps=9"):
        build("gaussian:sigma=1", eps=(0.0, 9.0))


@pytest.mark.parametrize("spec", ["gaussian", "gaussian:n=200"])
def test_auto_sigma_can_certify_what_is_asked(spec):
    built = sepbench.build(blobs(D, 2, scale=100.0), spec, model="linear:epochs=50", eps=(5.0, 10.0))
    test = built.task.test
    assert (built.classifier.certify(test.x, test.y, built.setting.threat).radius >= 10).double().mean() > 0.4
    assert 2 < built.classifier.chosen()["sigma"] < 30


@pytest.mark.parametrize("norm", NORMS)
def test_candidates_break_a_linear_model_wherever_its_margin_allows(norm):
    task = blobs(20, 2, box=True)
    eps = {1: (2.0, 4.0), 2: (0.6, 0.9), math.inf: (0.15, 0.25)}[norm]
    plain = sepbench.build(task, model="linear:epochs=50", eps=eps[-1], norm=norm)
    x, y = task.test.x, task.test.y
    margin = torch.tensor(sepbench.radii(plain.classifier, x, y, norm=norm, box=task.box, attacks="none").lower)
    built = sepbench.build(task, "gaussian:sigma=0.6", model=plain.setting.base, eps=eps, norm=norm)
    found = built.classifier.candidates(x, y, built.setting.threat)
    found = found.where(found.isfinite(), x)
    wrong = torch.stack([(plain.classifier(each) != y) & task.box.holds(each) for each in found])
    for budget in eps:
        breakable = margin < 0.95 * budget
        assert breakable.any()
        assert (wrong & (sepbench.distance(found, x, norm) <= budget)).any(0)[breakable].all()


def test_a_glance_keeps_the_errors_and_drops_the_rest_for_few_samples():
    built = build("gaussian:sigma=1", half_space(opaque=True))
    x, y = at([-2, -0.3, -0.03, 0.03, 0.3, 2])
    assert built.classifier.may_err(x, 1 - y).all()
    assert not built.classifier.may_err(x, y).any()
    assert built.setting.base.evaluations < 1000 * 2 * len(x)


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_pushing_noise_through_a_convolution_changes_no_vote(order):
    with sepbench.global_seed(0):
        layers = [nn.Unflatten(1, (2, 3, 4)), nn.Conv2d(2, 5, 2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(100, 3)]
        base, x = (
            sepbench.Model(nn.Sequential(*layers).to(memory_format=order).requires_grad_(False), 3),
            torch.randn(7, 24),
        )
    voter = noise.Voter.of(base, 0 * x[:1], None)
    whole = replace(voter, affine=None, tail=None)
    pushed, plain = (noise.Bank(each, 2.0, 0).votes(each.head(x), 0, 1500) for each in (voter, whole))
    assert voter.affine is not None
    assert (plain[:, 1:] > 20).all()
    assert (pushed - plain).abs().max() <= 1


def test_an_outlier_in_the_training_data_does_not_swallow_the_noise():
    task = blobs(D, 2)
    task.train.x[0, 0] = 1e9
    built = sepbench.build(task, "gaussian:sigma=0.5", model=half_space(), eps=(0.05, 1.0))
    assert 0.05 <= built.classifier.certify(*at([0.2]), built.setting.threat).radius <= 0.2


def test_radii_hold_when_the_first_layer_rounds_as_coarsely_as_the_noise():
    """The hidden unit is x₀ + 1e6, in steps of 1/16, so class 1 begins at x₀ = 1/32."""
    module = nn.Sequential(nn.Linear(D, 1), nn.ReLU(), nn.Linear(1, 2)).requires_grad_(False)
    values = {"0.weight": [[1.0, 0, 0, 0]], "0.bias": [1e6], "2.weight": [[0.0], [1.0]], "2.bias": [0.0, -1e6]}
    module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    built = build("gaussian:sigma=0.05,radii=full", sepbench.Model(module, 2), eps=0.01)
    x, _ = at(torch.linspace(-0.05, 0.1, 31))
    margin = x[:, 0] - 1 / 32
    radius = built.classifier.certify(x, (margin > 0).long(), built.setting.threat).radius
    assert (radius <= margin.abs()).all()
    assert (radius > margin.abs() - 0.01).all()


def test_sampling_goes_on_until_eps_zero_is_settled():
    built = build("gaussian:sigma=0.5", eps=0.0)
    assert (built.classifier.certify(*at(torch.linspace(0.1, 0.6, 20)), built.setting.threat).radius > 0).all()
