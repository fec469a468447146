import math

import pytest
import torch
from sklearn.datasets import load_breast_cancer
from torch.distributions import Categorical, kl_divergence

import sepbench
from sepbench.plugins.models import build_model
from sepbench_defenses.models import intervals, networks, training
from support.baselines import NORMS, blobs


def risk(base, test):
    return float((base(test.x) != test.y).double().mean())


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_unscaled_features_are_learnt(model):
    x, y = load_breast_cancer(return_X_y=True)
    built = sepbench.build(sepbench.Task.from_arrays(x * 1000 + 5000, y), model=model)
    assert risk(built.classifier, built.task.test) < 0.06


def test_cnn_learns_digits():
    built = sepbench.build("digits", model="cnn:epochs=30")
    assert risk(built.classifier, built.task.test) < 0.06


@pytest.mark.parametrize(
    "spec", ["mlp:epochs=3,noise=0.1", "cnn:epochs=1", "lipnet:epochs=1", "stepnet:epochs=1", "brittle:base=linear"]
)
def test_stored_weights_are_the_whole_model(spec, monkeypatch):
    registry, task, weights = sepbench.Registry(), sepbench.load_task("digits"), {}
    first = build_model(registry, registry.bind("model", spec), task, weights)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda *_: pytest.fail("trained again"))
    monkeypatch.setattr(networks, "train", lambda *_: pytest.fail("trained again"))
    second = build_model(registry, registry.bind("model", spec), task, weights)
    assert torch.equal(first.logits(task.test.x), second.logits(task.test.x))
    assert torch.equal(first(task.test.x), second(task.test.x))


@pytest.mark.parametrize("how", ["noise=0.5", "pgd=0.3,norm=1", "pgd=0.3", "pgd=0.3,norm=inf", "trades=0.3", "ibp=0.3"])
def test_robust_training_ignores_a_perfect_but_fragile_feature(how):
    y = torch.arange(1000) % 2
    spread = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    task = sepbench.Task.from_arrays(torch.stack([0.1 * y, 3 * y + spread], 1), y)
    flipped = sepbench.Split(task.test.x * torch.tensor([-1, 1]) + torch.tensor([0.1, 0]), task.test.y)
    assert risk(sepbench.build(task, model="linear:epochs=40").classifier, flipped) > 0.8
    assert risk(sepbench.build(task, model=f"linear:epochs=40,{how}").classifier, flipped) < 0.15


@pytest.mark.parametrize("norm", NORMS)
def test_training_attack_keeps_its_budget_and_the_box(norm):
    built = sepbench.build(blobs(10, box=True), model="linear:epochs=20")
    x, y, module = built.task.train.x, built.task.train.y, built.setting.base.source
    loss = torch.nn.functional.cross_entropy
    moved = training.ascend(lambda moved: loss(module(moved), y), x, 0.2, norm, built.task.box)
    assert built.task.box.holds(moved).all()
    assert 0.19 < sepbench.distance(moved, x, norm).max() <= 0.2 + 1e-6
    assert loss(module(moved), y) > loss(module(x), y)


@pytest.mark.parametrize(("model", "message"), [("cnn", "needs images"), ("own", "no model of its own")])
def test_a_model_that_does_not_fit_the_task_is_refused_up_front(model, message):
    with pytest.raises(sepbench.InputError, match=message):
        sepbench.Registry().get("model", model).check(blobs(2))


@pytest.mark.parametrize("norm", NORMS)
def test_brittle_is_accurate_and_has_an_error_in_every_small_ball(norm):
    built = sepbench.build("gaussians:d=2", model="brittle:base=linear", eps=0.02, norm=norm)
    x, brittle = built.task.unlabeled, built.setting.base.source
    assert float((brittle(x) != brittle.base(x)).double().mean()) == pytest.approx(0.02, abs=0.004)
    assert not isinstance(built.classifier, sepbench.Certifier)
    for found in built.classifier.candidates(x, brittle.base(x), built.setting.threat):
        assert (brittle(found) != brittle.base(found)).all()
        assert sepbench.distance(found, x, norm).max() < 0.02


def test_brittle_candidates_stay_in_the_box():
    built = sepbench.build(blobs(20, box=True), model="brittle:base=linear", eps=0.1, norm=math.inf)
    test, brittle = built.task.test, built.setting.base.source
    found = built.classifier.candidates(test.x, test.y, built.setting.threat).flatten(0, 1)
    assert built.task.box.holds(found).all()
    assert (brittle(found) != brittle.base(found)).all()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
def test_interval_bounds_hold_under_attack_and_are_exact_for_a_linear_model(model, norm):
    built = sepbench.build("digits", model=f"{model}:epochs=1")
    network, test = built.setting.base.source, built.task.test[:20]
    rival = (test.y[:, None] + 1) % 10

    def lead(x):
        scores = network(x)
        return (scores.gather(1, rival) - scores.gather(1, test.y[:, None]))[:, 0]

    x = test.x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(lead(x).sum(), x)
    found = lead(test.x + sepbench.steepest(test.x, gradient, 0.1, norm, None))
    bound = intervals.worst_logits(network, test.x, test.y, 0.1, norm, None).gather(1, rival)[:, 0]
    assert bound == pytest.approx(found, abs=1e-4) if model == "linear" else (bound >= found).all()


def test_interval_training_makes_the_bounds_prove_something():
    def proved(spec):
        built = sepbench.build("digits", model=spec)
        test = built.task.test
        bounds = intervals.worst_logits(built.setting.base.source, test.x, test.y, 0.1, math.inf, built.task.box)
        return float((bounds.amax(1) <= 0).double().mean())

    assert proved("mlp:epochs=30") < 0.1 < 0.6 < proved("mlp:epochs=30,ibp=0.1,norm=inf")


def test_a_short_interval_training_of_a_deep_network_does_not_collapse():
    built = sepbench.build("digits", model="mlp:depth=4,epochs=20,ibp=0.1,norm=inf,alpha=1")
    assert risk(built.classifier, built.task.test) < 0.3


def test_the_consistency_term_is_that_of_its_paper():
    scores = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    each, mean = Categorical(logits=scores), Categorical(scores.softmax(2).mean(0))
    expected = 7 * kl_divergence(mean, each).mean() + 0.5 * mean.entropy().mean()
    assert float(training.inconsistency(scores, 7)) == pytest.approx(float(expected), rel=1e-5)


def test_consistency_training_makes_noisy_copies_agree():
    def disagreement(spec):
        built = sepbench.build("digits", model=spec)
        x, generator = built.task.test.x.repeat(10, 1), torch.Generator().manual_seed(0)
        first, second = built.setting.base.source(x + 0.5 * torch.randn(2, *x.shape, generator=generator)).softmax(2)
        assert risk(built.classifier, built.task.test) < 0.2
        return float((first - second).abs().sum(1).mean())

    assert disagreement("mlp:epochs=20,noise=0.5,consistency=10") < disagreement("mlp:epochs=20,noise=0.5") * 0.7


@pytest.mark.parametrize(("how", "message"), [("consistency=5", "Give noise"), ("pgd=1,ibp=1", "Give one")])
def test_recipes_that_make_no_sense_are_refused(how, message):
    with pytest.raises(sepbench.InputError, match=message):
        sepbench.benchmark(blobs(2), model=f"mlp:{how}", eps=0.1, points=5)


def test_a_parameter_that_was_added_later_leaves_the_weights_of_older_specs_alone():
    """The name of a stored tensor starts with its model's seed. These were all the parameters in 0.1.0."""
    registry, weights = sepbench.Registry(), {}
    build_model(registry, registry.bind("model", "linear:epochs=1"), blobs(2), weights)
    assert next(iter(weights)).startswith(f"{sepbench.seed_of('linear', 'noise=0,pgd=0,norm=2,epochs=1'):x}.")


@pytest.mark.parametrize("model", ["forest:trees=10", "boosted:rounds=10"])
def test_ensembles_learn_and_come_out_the_same_each_time(model):
    first, second = (sepbench.build("wine", model=model) for _ in range(2))
    anywhere = torch.rand(300, 13, generator=torch.Generator().manual_seed(0))
    assert risk(first.classifier, first.task.test) < 0.1
    assert torch.equal(first.classifier(anywhere), second.classifier(anywhere))
