"""The defenses as a user meets them: defaults, tuning, limits and the paper's headline effects."""

import numpy as np
import pytest
import torch

import sepbench
from sepbench_defenses.objective import Objective
from sepbench_defenses.partition.tuning import Trials, choose_diameter
from support.partitions import SIX, defend, uniform, wavy


@pytest.fixture(scope="module")
def brittle():
    return sepbench.build("gaussians:d=2", model="brittle")


@pytest.mark.parametrize("spec", SIX)
def test_the_defaults_repair_a_brittle_model(spec, brittle):
    built = sepbench.build(brittle.task, spec, model=brittle.setting.base, eps=0.02)
    points = built.task.test[:500]
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    assert (radius < 0.02).float().mean() < 0.1


def test_the_cube_keeps_the_risk_low_on_the_hard_distribution():
    built = sepbench.build("hard:d=300", "cube:scheme=B,diameter=0.5")
    points = built.task.test[:500]
    assert (built.classifier(points.x) != points.y).float().mean() <= 0.05


@pytest.mark.parametrize("oblivious", [False, True])
@pytest.mark.parametrize("spec", SIX[::2])
def test_a_chosen_diameter_can_be_typed_back_in(spec, oblivious):
    x = uniform(800, 2)
    tuned, _ = defend(spec, x, eps=0.02, oblivious=oblivious)
    fixed, _ = defend(f"{spec},diameter={tuned.chosen()['diameter']}", x, eps=0.02, oblivious=oblivious)
    assert torch.equal(tuned(x[:100]), fixed(x[:100]))
    assert "diameter" not in fixed.chosen()
    assert (tuned(x[:100]) == wavy(x[:100])).float().mean() > 0.8


def test_a_tuned_classifier_is_cold():
    x = uniform(200, 2)
    g, setting = defend("cube:scheme=B", x, eps=0.02)
    spent = setting.base.evaluations
    g(x[:1])
    assert setting.base.evaluations > spent


def test_the_unlabeled_sample_size_limits_scheme_a():
    _, setting = defend("cube:diameter=0.5,unlabeled=70", uniform(500, 2))
    assert setting.base.evaluations == 70


@pytest.mark.parametrize("spec", SIX)
def test_every_protocol_takes_odd_batches(spec):
    x = uniform(100, 2)
    g, setting = defend(f"{spec},diameter=0.5", x, eps=(0.0, 0.05))
    for protocol in ("Certifier", "Searchable", "Redrawable", "Partitioned", "Tuned", "Measured"):
        assert isinstance(g, getattr(sepbench, protocol))
    none, y = x[:0], wavy(x[:0])
    assert g(none).shape == g.cells(none).shape == g.padding(none, 2).shape == (0,)
    assert g.certify(none, y, setting.threat).radius.shape == (0,)
    assert g.candidates(none, y, setting.threat).shape == (0, 2)
    odd = torch.tensor([[torch.nan, 0], [torch.inf, 0], [3e38, -3e38]])
    assert g(odd)[:2].tolist() == [sepbench.ABSTAIN] * 2


@pytest.mark.parametrize(
    ("spec", "dimension", "oblivious", "advice"),
    [
        ("lipschitz", 784, False, "project=k"),
        ("lipschitz:construction=lattice", 11, True, "project=k"),
        ("lipschitz:construction=lazy", 2, False, "--attack oblivious"),
        ("lipschitz:sampler=hit-and-run", 5, True, "sampler=rejection"),
        ("cube:project=3", 2, False, "fewer"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(spec, dimension, oblivious, advice):
    with pytest.raises(sepbench.NotApplicable, match=advice):
        defend(spec, uniform(20, dimension), oblivious=oblivious)


@pytest.mark.parametrize("spec", ["cube:diameter=0", "cube:scheme=C", "lipschitz:p=0.5", "lipschitz:spacing=1.5"])
def test_bad_parameters_are_refused(spec):
    with pytest.raises(sepbench.InputError):
        defend(spec, uniform(20, 2))


@pytest.mark.parametrize(
    ("dimension", "spacing", "construction"),
    [(2, "auto", "lattice"), (4, "auto", "lattice"), (5, "auto", "lazy"), (2, 2, "lazy"), (4, 10, "lazy")],
)
def test_the_oblivious_adversary_meets_lattices_only_if_they_are_cheap_and_alike(dimension, spacing, construction):
    spec = f"lipschitz:scheme=B,diameter=0.5,spacing={spacing}"
    chosen = defend(spec, uniform(50, dimension), oblivious=True)[0].chosen()
    assert (chosen["construction"], chosen.get("spacing", 4)) == (construction, 4)


def test_the_lazy_partition_serves_the_oblivious_adversary_in_any_dimension(monkeypatch):
    x = uniform(50, 784)
    g, setting = defend("lipschitz:scheme=B,diameter=0.01", x, oblivious=True)
    assert g.chosen()["construction"] == "lazy"
    assert (g(x[:10]) == wavy(x[:10])).sum() >= 9
    assert g.certify(x, wavy(x), setting.threat) is None
    monkeypatch.setattr("sepbench_defenses.partition.lazy.MAX_REGIONS", 10)
    with pytest.raises(sepbench.NotApplicable, match="Redraw"):
        g(x)


@pytest.mark.parametrize(
    ("spec", "cause"), [("cube:scheme=B,fallback=true", "fallback"), ("ball-carving:patience=5", "net=online")]
)
def test_a_parameter_without_effect_is_refused(spec, cause):
    with pytest.raises(sepbench.InputError, match=cause):
        sepbench.benchmark("iris", spec, eps=0.1)


def test_the_online_net_stops_sooner_for_a_worse_model():
    x = uniform(5000, 2)
    flawed = defend("ball-carving:diameter=0.2,net=online", x, truth=lambda z: wavy(z + 0.05))[0]
    exact = defend("ball-carving:diameter=0.2,net=online", x)[0]
    assert flawed.chosen()["patience"] < 100 < exact.chosen()["patience"]
    assert flawed.statistics(x)["cells"] < exact.statistics(x)["cells"]


@pytest.mark.parametrize("spec", SIX)
def test_one_feature_and_few_rows_are_enough(spec):
    x = torch.tensor([[0.0], [0.1], [0.1], [0.9], [1.0]])
    g, setting = defend(spec, x, lambda z: (z[:, 0] > 0.5).long(), eps=0.01, classes=2)
    assert (g.certify(x, setting.train.y, setting.threat).radius == 0.01).all()


@pytest.mark.parametrize("spec", ["ball-carving", "cube"])
def test_tuning_looks_again_at_all_the_data_where_a_sample_finds_nothing(spec, monkeypatch):
    """A checkerboard needs a voter in each of its 64 squares, and the sample has 20."""
    x = torch.rand(3000, 2, generator=torch.Generator().manual_seed(0))

    def board(x):
        return (8 * x).floor().sum(1).long() % 2

    def risk():
        built = sepbench.build(sepbench.Task.from_arrays(x, board(x)), spec, model=sepbench.Model(board, 2), eps=0.002)
        return float((built.classifier(built.task.test.x) != built.task.test.y).float().mean())

    with_all = risk()
    monkeypatch.setattr("sepbench_defenses.partition.assembly._TUNING_WORK", 2 * 20**2)
    assert risk() < min(0.35, with_all + 0.1)


def test_tuning_starts_high_enough_for_cubes_to_have_voters():
    x = uniform(600, 100)
    y = (x[:, 0] > 0.5).long()
    built = sepbench.build(
        sepbench.Task.from_arrays(x, y), "cube", model=sepbench.Model(lambda z: (z[:, 0] > 0.5).long(), 2), eps=0.001
    )
    assert (built.classifier(built.task.test.x) == sepbench.ABSTAIN).float().mean() < 0.5


def test_a_constant_answer_does_not_win_by_the_luck_of_the_validation_sample():
    """Of the ten points 40% are in class 0, which holds 25% of the data. Cells of diameter 1 certify 30%."""
    y = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2, 3, 3])
    objective = Objective(sepbench.Split(uniform(10, 2), y), (0.1,), 0.75)

    def laps(diameter):
        wrong = np.arange(10)[:, None] >= ([9, 3] if diameter == 1 else [4, 4] if diameter > 1 else [0, 0])
        yield wrong.astype(float), 0.0

    points = np.array([[0.0, 0.0], [1.0, 0.0]])
    assert choose_diameter(Trials(laps, lambda _: False), points, 2, objective)[0] == 1
