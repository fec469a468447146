import math

import pytest
import torch

from sepbench import Threat, estimate_separation, load_task
from sepbench_datasets.spherical_code import SphericalCode

SMALL = "train=50,unlabeled=50"


@pytest.mark.parametrize(("d", "risk"), [(50, 0.18877), (100, 0.13447), (200, 0.05960), (300, 0.02371), (500, 0.00335)])
def test_own_model_errs_on_the_origins_ball_alone(d, risk):
    task = load_task(f"hard:d={d},n=8000,{SMALL}")
    wrong = task.own_model(task.test.x) != task.test.y
    assert torch.equal(wrong, task.test.x.norm(dim=1) <= 0.01)
    assert task.facts["base_risk"] == pytest.approx(risk, abs=1e-5)
    assert wrong.float().mean() == pytest.approx(risk, abs=3.5 * math.sqrt(risk / 8000))


@pytest.mark.parametrize("off_support", ["nearest", "negative"])
def test_every_copy_has_the_same_errors_at_its_own_scale(off_support):
    task = load_task(f"hard-multiscale:d=60,scales=8,off_support={off_support},n=6000,{SMALL}")
    x, y = task.test.x.double(), task.test.y
    at_an_origin = torch.zeros(len(y), dtype=torch.bool)
    for copy in range(8):
        origin = torch.zeros(60)
        origin[1] = 10 * 4**copy * (copy > 0)
        radius = (x - origin).norm(dim=1) / 4**copy
        at_an_origin |= radius <= 0.01
        assert ((radius - 1).abs() <= 0.01).sum() == pytest.approx(3000 / 8 * (1 - 0.354), rel=0.25)
    assert torch.equal(task.own_model(task.test.x) != y, at_an_origin)


def test_answers_off_the_support():
    x = torch.tensor([[0.0, 0, 0], [0, 0, 0.02], [0, 0.5, 0], [0, 1, 0], [2.4, 0, 0], [2.6, 0, 0], [4, 0, 0]])
    assert load_task("hard:d=3").own_model(x).tolist() == [0, 1, 1, 1, 1, 0, 0]
    assert load_task("hard:d=3,off_support=negative").own_model(x).tolist() == [0, 0, 0, 1, 0, 0, 0]


def test_answers_do_not_depend_on_the_batch():
    model = load_task(f"hard:d=1000,n=10,{SMALL}").own_model
    x = torch.randn(200, 1000, generator=torch.Generator().manual_seed(0))
    x = 0.01 * x / x.norm(dim=1, keepdim=True)  # On the edge of the ball, where rounding decides.
    assert set(model(x).tolist()) == {0, 1}
    assert torch.equal(model(x), torch.cat([model(row) for row in x.split(1)]))


@pytest.mark.parametrize("d", [10, 30, 50])
def test_listed_vectors_are_far_apart(d):
    code = SphericalCode(d, seed=0)
    vectors = code.members(torch.arange(code.size)).double()
    assert len(vectors) == round(math.exp(0.118 * d))
    assert torch.allclose(vectors.norm(dim=1), torch.ones(code.size).double(), atol=1e-6)
    assert code.smallest_distance() == pytest.approx(float(torch.pdist(vectors).min()), abs=1e-5)
    assert torch.pdist(vectors).min() >= 1.2


def test_unlisted_vectors_are_a_function_of_their_index():
    code = SphericalCode(1000, seed=0)
    first = code.members(torch.tensor([5, 2**61, 5 + 2**32]))
    assert torch.equal(first[:2], code.members(torch.tensor([2**61, 9, 5]))[[2, 0]])
    assert torch.pdist(first).tolist() == pytest.approx([math.sqrt(2)] * 3, abs=0.1)


def test_floor_is_zero_until_the_classes_meet():
    task = load_task(f"hard:d=4,n=400,{SMALL}")
    for eps, floor in ((1.48, 0.0), (2.5, 0.5)):
        assert task.closed_form(2.0, eps) == floor
        assert estimate_separation(task.test.x, task.test.y, eps).lower == pytest.approx(floor, abs=floor / 10)
    assert task.closed_form(2.0, 2.0) is None


@pytest.mark.parametrize("off_support", ["nearest", "negative"])
@pytest.mark.parametrize("name", ["hard", "hard-multiscale"])
def test_no_other_answer_lies_within_the_own_models_radius(name, off_support):
    model = load_task(f"{name}:d=3,off_support={off_support},n=10,{SMALL}").own_model
    line = torch.linspace(-2, 6, 1601)[:, None] * torch.tensor([1.0, 0, 0])
    x = torch.cat([line, line + torch.tensor([0, 0.5, 0])])
    y = model(x)
    truth = torch.cdist(x.double(), x.double()).masked_fill(y[:, None] == y, math.inf).amin(1)
    radius = model.certify(x, y, Threat(2, (1.0,))).radius
    assert (radius <= truth).all()
    assert (truth - radius)[(x[:, 1] == 0) & (x[:, 0] > -0.5) & (x[:, 0] < 4)].max() < 0.011
    assert not model.certify(x, 1 - y, Threat(2, (1.0,))).radius.any()


@pytest.mark.parametrize("name", ["hard", "hard-multiscale"])
def test_no_other_answer_lies_within_the_cores_radius(name):
    core, _ = load_task(f"{name}:d=3,n=10,{SMALL}").own_model.core(torch.ones(3), torch.ones(3))
    x = torch.cartesian_prod(torch.linspace(-2, 14, 81), torch.linspace(-4, 44, 49), torch.zeros(1))
    y = core(x)
    truth = torch.cdist(x.double(), x.double()).masked_fill(y[:, None] == y, math.inf).amin(1)
    assert (core.certify(x, y, Threat(2, (1.0,))).radius <= truth).all()
    assert core.certify(torch.tensor([[0.0, 1, 0]]), torch.tensor([1]), Threat(2, (1.0,))).radius > 2.49
