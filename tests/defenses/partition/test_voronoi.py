"""Partition smoothing over learned cells."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, linprog, minimize

import sepbench
from sepbench.plugins.weights import fitter
from sepbench_defenses.neighbours.window import OPEN
from sepbench_defenses.partition import polyhedra, prototypes
from support.baselines import NORMS, blobs, correct_points, nearest_errors, share_undecided, witness_distances
from support.partitions import REGISTRY, defend, uniform, wavy

GRID = (0.03, 0.1, 0.2)


@pytest.fixture(autouse=True)
def brief_training(monkeypatch):
    monkeypatch.setattr(prototypes, "LEAST_STEPS", 20)


def nearest_mean(task):
    means = torch.stack([task.train.x[task.train.y == c].mean(0) for c in range(task.classes)])
    return sepbench.Model(lambda x: torch.cdist(x, means).argmin(1), task.classes)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("scheme", "box"), [("A", True), ("B", False)])
def test_the_bracket_agrees_with_brute_force(scheme, box, norm):
    task = blobs(2, box=box)
    built = sepbench.build(task, f"voronoi:scheme={scheme}", model=nearest_mean(task), eps=GRID, norm=norm)
    g, points, threat = built.classifier, correct_points(built, 40), built.setting.threat
    truth, _ = nearest_errors(g, points, GRID[-1], norm, task.box, 41)
    radius = g.certify(points.x, points.y, threat).radius
    assert 0 < truth.isfinite().sum() < len(points)
    assert (radius <= truth).all()
    assert (g.padding(points.x, norm) <= truth).all()
    assert share_undecided(radius, witness_distances(built, points), threat) <= (0 if norm == 2 else 0.05)


def distance_by_scipy(sites, x, label, norm):
    """The least of one quadratic or linear program for each rival site, inside the unit box."""
    z, d, best = sites.x.numpy() - x, len(x), math.inf
    own = z[sites.y == label]
    for rival in z[sites.y != label]:
        normals, levels = rival - own, (rival @ rival - (own**2).sum(1)) / 2
        if norm == 2:
            faces = LinearConstraint(normals, levels)
            found = minimize(
                lambda v: (v @ v, 2 * v),
                np.zeros(d),
                jac=True,
                constraints=faces,
                bounds=Bounds(-x, 1 - x),
                method="SLSQP",
                tol=1e-12,
            )
            best = min(best, math.sqrt(found.fun) if found.success else math.inf)
        else:
            sizes = np.eye(d) if norm == 1 else np.ones((d, 1))
            k = sizes.shape[1]
            rows = np.block([[-normals, np.zeros((len(own), k))], [np.eye(d), -sizes], [-np.eye(d), -sizes]])
            bounds = [*zip(-x, 1 - x, strict=True), *[(0, None)] * k]
            found = linprog(np.r_[np.zeros(d), np.ones(k)], rows, np.r_[-levels, np.zeros(2 * d)], bounds=bounds)
            best = min(best, found.fun if found.success else math.inf)
    return best


@pytest.mark.parametrize(("norm", "reach"), [(2, 2), (1, 3), (math.inf, 0.4)])
def test_radii_agree_with_scipy_where_many_features_lie_on_the_walls(norm, reach):
    x = (uniform(300, 16) * 3 - 1).clamp(0, 1)
    grid = tuple(reach * k / 8 for k in range(1, 9))
    g, setting = defend("voronoi:cells=12", x, eps=grid, norm=norm, box=sepbench.Box(0, 1))
    x, y = x[:6], g(x[:6])
    truth = np.array([distance_by_scipy(g.sites, *pair, norm) for pair in zip(x.double().numpy(), y, strict=True)])
    radius = g.certify(x, y, setting.threat).radius.numpy()
    assert (radius <= truth + 1e-7).all()
    assert (radius >= np.minimum(truth, reach) - (1e-5 if norm == 2 else 1.05 * grid[0])).all()


@pytest.mark.parametrize(("margin", "method"), [("bisector", prototypes), ("polyhedron", polyhedra)])
def test_learning_widens_the_margins(margin, method, monkeypatch):
    x, shares = uniform(600, 6), []
    monkeypatch.setattr(prototypes, "LEAST_STEPS", 100)
    for rate in (0.0, method.RATE):
        monkeypatch.setattr(method, "RATE", rate)
        g, setting = defend(
            f"voronoi:cells=10,margin={margin}", x[:400], lambda z: (z[:, 0] > 0.5).long(), eps=0.1, classes=2
        )
        radius = g.certify(x[400:], (x[400:, 0] > 0.5).long(), setting.threat).radius
        shares.append(float((radius >= 0.1).double().mean()))
    best = float(((x[400:, 0] - 0.5).abs() >= 0.1).double().mean())
    assert shares[0] + 0.05 < shares[1] == pytest.approx(best, abs=0.05)


def test_the_best_mixture_of_faces_is_as_far_as_their_polyhedron(monkeypatch):
    monkeypatch.setattr(polyhedra, "_SWEEPS", 40)
    normals, gaps = uniform(20, 8).double().view(5, 4, 8) - 0.3, uniform(5, 4).double()
    _, found = polyhedra.best_mixture((normals @ normals.mT).permute(1, 2, 0), gaps.T)
    for faces, levels, distance in zip(normals.numpy(), gaps.numpy(), found.tolist(), strict=True):
        nearest = minimize(lambda v: v @ v, np.zeros(8), constraints=LinearConstraint(faces, levels), tol=1e-12)
        assert distance == pytest.approx(math.sqrt(nearest.fun), rel=1e-3)


def test_a_margin_near_the_radius_counts_the_walls_of_the_box():
    x, normals = (uniform(20, 100) * 3 - 1).clamp(0, 1), uniform(40, 100)[20:] - 0.5
    gaps = (normals * sepbench.steepest(x, normals, 1.1, 2, sepbench.Box(0, 1))).sum(1)
    assert (gaps / normals.norm(dim=1) < 1).all()
    margins = polyhedra.margins_near(1.0, normals, gaps, x, sepbench.Box(0, 1), OPEN)[0]
    assert margins == pytest.approx(torch.full((20,), 1.1), abs=0.01)


def test_a_warp_moves_a_corner_of_its_grid_by_that_many_pixels():
    rows, columns = torch.meshgrid(torch.arange(10.0), torch.arange(16.0), indexing="ij")
    ramps = sepbench.Split(torch.stack([rows, columns]).flatten().repeat(2000, 1), torch.zeros(2000).long())
    (bent,) = prototypes.warped(iter([ramps]), (2, 10, 16), 0.5, None, torch.Generator().manual_seed(0))
    moves = (bent.x - ramps.x).view(-1, 2, 10, 16)[:, :, 3, 5]
    assert moves.std(0) == pytest.approx(torch.tensor([0.5, 0.5]), rel=0.1)
    assert moves.mean(0).abs().max() < 0.05


@pytest.mark.parametrize(
    ("spec", "norm", "error"), [("warp=1", 2, sepbench.InputError), ("margin=polyhedron", 1, sepbench.NotApplicable)]
)
def test_a_training_that_does_not_fit_the_task_is_refused(spec, norm, error):
    with pytest.raises(error, match="Use "):
        defend(f"voronoi:{spec}", uniform(20, 2), eps=0.1, norm=norm)


def test_a_given_radius_stands_for_the_grid():
    x = uniform(200, 3)
    given, same, other = (
        defend(spec, x, eps=eps)[0].sites.x
        for spec, eps in [("voronoi:radius=0.1", 0.3), *(("voronoi", e) for e in (0.1, 0.3))]
    )
    assert torch.equal(given, same) and not torch.equal(given, other)


def test_jitter_moves_a_point_only_as_its_label_varies_and_within_the_box():
    x = uniform(200, 2)
    y = torch.arange(200) % 2
    x[torch.arange(200), y] = 0.5
    data, generator = sepbench.Split(x, y), torch.Generator().manual_seed(0)
    batch = next(prototypes.jittered_batches(data, 0.5, sepbench.Box(0, 1), generator))
    assert (batch.x.gather(1, batch.y[:, None]) == 0.5).all()
    assert (batch.x.min(), batch.x.max()) == (0, 1)


def test_it_reads_no_label_and_its_sites_are_stored(monkeypatch):
    x = uniform(200, 3)
    g, setting = defend("voronoi", x, eps=0.05)
    none, stored, built = setting.train[:0], {}, []
    for _ in range(2):
        blind = replace(setting, train=none, validation=none, fit=fitter(stored, 0, x.device))
        built.append(REGISTRY.bind("defense", "voronoi")(replace(blind, generator=torch.Generator().manual_seed(0))))
        monkeypatch.setattr("sepbench_defenses.partition.learned.learn_sites", None)
    assert all(torch.equal(each.sites.x, g.sites.x) for each in built)


def test_each_cell_has_the_plurality_of_its_points():
    x = uniform(4000, 2)
    g, _ = defend("voronoi:cells=9", x, eps=0.2)
    cells = g.cells(x)
    for cell in cells.unique():
        assert (g(x[cells == cell]) == wavy(x[cells == cell]).bincount().argmax()).all()


@pytest.mark.parametrize("base", [lambda z: (z[:, 0] > 0.5).long() - 1, lambda z: (z[:, 0] > 9).long()])
@pytest.mark.parametrize("spec", ["voronoi", "voronoi:scheme=B", "voronoi:margin=polyhedron"])
def test_few_rows_one_answer_and_abstentions_are_enough(spec, base):
    x = torch.tensor([[0.0], [0.1], [0.1], [0.9], [1.0]])
    g, setting = defend(spec, x, base, eps=(0.0, 0.01), classes=2)
    assert torch.equal(g(x), base(x))
    assert (g.certify(x[3:], base(x[3:]), setting.threat).radius == 0.01).all()
    assert g(torch.tensor([[math.nan], [math.inf]])).tolist() == [sepbench.ABSTAIN] * 2
    assert g(x[:0]).shape == g.padding(x[:0], 2).shape == (0,)


def test_ball_carving_can_take_its_centres_from_learned_cells():
    x = uniform(400, 2)
    g, _ = defend("ball-carving:net=learned,diameter=0.5", x, eps=0.02)
    assert g.statistics(x)["cells"] <= len(x) / prototypes.POINTS_PER_SITE
    assert (g(x) == wavy(x)).double().mean() > 0.7
