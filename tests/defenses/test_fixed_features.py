"""Every defense under a box with a range for each feature, fixed features, and a feature fixed in some rows."""

import math
from dataclasses import replace

import pytest
import torch

import sepbench
from support.baselines import NORMS, blobs, correct_points, share_undecided, witness_distances
from support.partitions import SIX

GRID = (0.04, 0.1, 0.2)
FIXED = range(2, 9)
BOX = sepbench.Box([0, -math.inf, *[0] * 7], [math.inf, *[1] * 8], fixed=FIXED, missing=[(1, 8)])
EXACT = ["cube:diameter=0.6,p=inf", "ball-carving:diameter=2.5", "ball-carving:scheme=B,diameter=2.5,votes=5"]
SOUND = ["ball-carving:diameter=1,project=2", "kernel:sigma=0.1", "pruned-nn:eps=0.03", "voronoi:cells=15"]


@pytest.fixture(scope="module")
def table():
    """Features 0 and 1 move, but 1 does not where feature 8 marks it as missing."""
    rows = blobs(9, box=True).rows
    rows.x[:, 8] = (rows.x[:, 8] > 0.7).float()
    task = sepbench.Task.from_arrays(rows.x * torch.tensor([1, 1, *[0.3] * 6, 1]), rows.y, box=BOX)
    return task, sepbench.build(task, model="linear:epochs=50").setting.base


@pytest.fixture(autouse=True)
def brief_training(monkeypatch):
    monkeypatch.setattr("sepbench_defenses.partition.prototypes.LEAST_STEPS", 10)


def nearest_errors(classifier, points, norm):
    plane = torch.cartesian_prod(*[torch.linspace(-GRID[-1], GRID[-1], 31)] * 2)
    x = points.x[:, None]
    moved = (x + torch.nn.functional.pad(plane, (0, 7))).clamp(*sepbench.limits(x, BOX))
    wrong = classifier(moved.flatten(0, 1)).view(len(x), -1) != points.y[:, None]
    return sepbench.distance(moved, x, norm).where(wrong, math.inf).amin(1)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("spec", EXACT + SOUND)
def test_brackets_agree_with_brute_force_over_what_may_move(table, spec, norm):
    built = sepbench.build(table[0], spec, model=table[1], eps=GRID, norm=norm)
    points, threat = correct_points(built, 30), built.setting.threat
    radius, truth = (
        built.classifier.certify(points.x, points.y, threat).radius,
        nearest_errors(built.classifier, points, norm),
    )
    found = built.classifier.candidates(points.x, points.y, threat)
    assert (truth < GRID[-1]).any()
    assert (radius <= truth).all()
    assert (found.isnan() | (found == points.x))[BOX.frozen(points.x)].all()
    exact = spec in EXACT or (norm == 2 and spec in SOUND[2:])
    assert share_undecided(radius, witness_distances(built, points), threat) <= (0 if exact else 0.2)


@pytest.mark.parametrize("norm", NORMS)
def test_gaussian_leaves_fixed_features_without_noise(table, norm):
    """The base reads a fixed feature to two digits, which any noise would spoil."""
    base = sepbench.Model(lambda x: ((x[:, 0] > 0.5).long() + (x[:, 2] * 100).long()) % 3, 3)
    built = sepbench.build(table[0], "gaussian:sigma=0.2", model=base, eps=GRID, norm=norm)
    x = table[0].test.x[:40]
    margin = (x[:, 0] - 0.5).abs() / (math.sqrt(2) if norm == math.inf else 1)
    radius = built.classifier.certify(x, base(x), built.setting.threat).radius
    assert (radius <= margin).all()
    assert (radius >= 0.1)[margin > 0.12].all()


def test_pruning_keeps_points_that_differ_in_a_fixed_feature(table):
    built = sepbench.build(table[0], "pruned-nn:eps=50", model=table[1])
    assert len(built.classifier.sites.y) > 0.9 * len(table[0].train)


@pytest.mark.parametrize("spec", [*SIX[::2], "voronoi", "kernel", "pruned-nn", "gaussian"])
def test_test_points_alone_are_refused_with_the_reason(table, spec):
    setting = sepbench.build(table[0], model=table[1], eps=0.1).setting
    none = setting.train[:0]
    with pytest.raises(sepbench.NotApplicable, match=r"needs \w+ data"):
        sepbench.Registry().bind("defense", spec)(replace(setting, train=none, validation=none, unlabeled=none.x))
