import math
from itertools import combinations

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import sepbench
from sepbench_defenses.baselines.nearest import plugin
from sepbench_defenses.objective import subsample
from support.baselines import NORMS, blobs, correct_points, nearest_errors, share_undecided, witness_distances

GRID = (0.02, 0.05, 0.1, 0.2)
UNUSED = sepbench.Model(lambda x: pytest.fail("pruned-nn asked the base model"), 3)


def build(task, spec="pruned-nn:eps=0.03", eps=GRID, norm=2.0):
    return sepbench.build(task, spec, model=UNUSED, eps=eps, norm=norm)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("d", [2, 12])
def test_unpruned_it_is_the_nearest_neighbour(norm, d):
    task = blobs(d, shift=1000.0)
    peer = KNeighborsClassifier(1, p=norm, algorithm="ball_tree").fit(task.train.x.double(), task.train.y)
    answers = build(task, "pruned-nn:eps=0", norm=norm).classifier(task.test.x)
    assert answers.tolist() == peer.predict(task.test.x.double()).tolist()


@pytest.mark.parametrize("norm", NORMS)
def test_it_keeps_a_largest_separated_subset(norm):
    task = blobs(2, 2, n=24)
    sites = build(task, "pruned-nn:eps=0.25", norm=norm).classifier.sites

    def separated(x, y):
        return bool(((torch.cdist(x, x, p=norm) > 0.5) | (y[:, None] == y)).all())

    assert separated(sites.x, sites.y)
    assert len(sites.y) < len(task.train)
    larger = combinations(range(len(task.train)), len(sites.y) + 1)
    assert not any(separated(task.train.x[list(rows)], task.train.y[list(rows)]) for rows in larger)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("box", [False, True])
@pytest.mark.parametrize(("d", "steps"), [(2, 81), (3, 25)])
def test_certificate_agrees_with_brute_force(norm, box, d, steps):
    built = build(blobs(d, box=box), norm=norm)
    points, threat = correct_points(built, 50), built.setting.threat
    truth, _ = nearest_errors(built.classifier, points, GRID[-1], norm, built.task.box, steps)
    radius, distance = built.classifier.certify(points.x, points.y, threat).radius, witness_distances(built, points)
    assert 0 < truth.isfinite().sum() < len(points)
    assert (radius <= truth).all()
    assert share_undecided(radius, distance, threat) <= (0 if norm == 2 else 0.15)
    if norm == 2:
        assert (distance <= truth + 1e-5).all()


@pytest.mark.parametrize("options", [{"box": True}, {"scale": 100.0, "shift": 1e4}])
def test_l2_search_meets_its_certificate_in_many_dimensions(options):
    scale = options.get("scale", 1.0)
    built = build(blobs(30, **options), eps=5 * scale)
    points = correct_points(built, 60)
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    distance = witness_distances(built, points)
    assert (radius < distance).all()
    assert (distance < radius + 1e-3 * scale).all()


@pytest.mark.parametrize(("norm", "eps"), [(1.0, (1.0, 2.0, 3.0)), (math.inf, (0.05, 0.1, 0.2))])
def test_l1_and_linf_brackets_are_narrow_in_many_dimensions(norm, eps):
    built = build(blobs(30, box=True), eps=eps, norm=norm)
    points, threat = correct_points(built, 100), built.setting.threat
    radius, distance = built.classifier.certify(points.x, points.y, threat).radius, witness_distances(built, points)
    assert (radius < distance).all()
    assert distance.isfinite().sum() > 30
    assert share_undecided(radius, distance, threat) < 0.35


@pytest.mark.parametrize("norm", NORMS)
def test_pruning_down_to_one_class_certifies_that_class_everywhere(norm):
    built = build(blobs(2), "pruned-nn:eps=50", norm=norm)
    points = correct_points(built, 10)
    assert (built.classifier.certify(points.x, points.y, built.setting.threat).radius >= GRID[-1]).all()
    assert witness_distances(built, points).isinf().all()


def test_a_dense_graph_is_subsampled_and_the_size_recorded(monkeypatch):
    monkeypatch.setattr(plugin, "AUTO_EDGES", 1000)
    task = blobs(2)
    assert build(task, "pruned-nn:eps=50").classifier.chosen() == {"points": len(task.train) // 4}


def test_auto_prunes_overlapping_classes():
    assert build(blobs(2, n=1500)).classifier.chosen().keys() == {"points"}
    assert build(blobs(2, n=1500), "pruned-nn").classifier.chosen()["eps"] in GRID


def test_l2_search_settles_each_eps_among_thousands_of_equally_near_rivals():
    built = build(sepbench.load_task("hard:d=300"), "pruned-nn:eps=0", eps=(1.0, 2.0))
    points, threat = correct_points(built, 30), built.setting.threat
    radius, distance = built.classifier.certify(points.x, points.y, threat).radius, witness_distances(built, points)
    assert (distance <= 2).any()
    assert (radius <= distance).all()
    assert share_undecided(radius, distance, threat) == 0


@pytest.mark.parametrize("outlier", [1e8, 1e10])
def test_an_outlier_changes_no_answer_and_no_radius(outlier):
    task, found = blobs(12, 2), []
    for value in (100.0, outlier):
        task.train.x[subsample(task.train.x, 1), 0] = value
        built = build(task, "pruned-nn:eps=0")
        radius = built.classifier.certify(task.test.x, task.test.y, built.setting.threat).radius
        found.append((built.classifier(task.test.x), radius))
    assert torch.equal(found[0][0], found[1][0])
    assert found[1][1] == pytest.approx(found[0][1], abs=1e-6)


def test_a_cluster_too_far_out_for_float64_gets_no_false_certificate():
    task = blobs(12, 2)
    task.train.x[torch.arange(len(task.train)) % 3 > 0, 0] = 1e9
    built = build(task, "pruned-nn:eps=0")
    x = task.test.x[:20]
    y = built.classifier(x)
    radius = built.classifier.certify(x, y, built.setting.threat).radius
    steps = GRID[-1] * sepbench.sample_ball(100, 12, 2, torch.Generator().manual_seed(0))
    changed = built.classifier((x[:, None] + steps).flatten(0, 1).float()).view(len(x), -1) != y[:, None]
    assert changed.any()
    assert not (changed & (sepbench.length(steps, 2) < radius[:, None])).any()
