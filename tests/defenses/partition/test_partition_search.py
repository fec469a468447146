"""Certificates and witnesses, against dense brute force."""

import math

import numpy as np
import pytest
import torch

import sepbench
from sepbench_defenses.partition.search.regions import lune_distance
from support.partitions import SIX, defend, uniform, wavy

NORMS = [1.0, 2.0, math.inf]
UNIT = sepbench.Box(0, 1)
EPS = (0.02, 0.05, 0.1)


def bracket(g, x, y, threat, box):
    """(n, ε) masks of the certified and the broken, with each witness checked."""
    radius, witness = g.certify(x, y, threat).radius, g.candidates(x, y, threat)
    found = ~witness.isnan().any(1)
    assert witness.dtype == torch.float32
    assert (g(witness[found]) != y[found]).all()
    assert box is None or box.holds(witness[found]).all()
    eps = torch.tensor(threat.eps, dtype=torch.float64)
    certified, broken = radius[:, None] >= eps, sepbench.distance(witness, x, threat.norm)[:, None] <= eps
    assert not (certified & broken).any()
    return certified, broken


def brute_force(g, x, y, threat, box):
    """(n, ε): whether a dense grid of the ball, or of its surface, holds another label."""
    dimension = x.shape[1]
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 30 if dimension == 2 else 10, dtype=torch.float64)] * dimension)
    size = sepbench.length(grid, threat.norm)[:, None]
    moves = torch.cat([grid[size[:, 0] < 1], grid / size])
    columns = []
    for eps in threat.eps:
        moved = sepbench.shrink(x, x + eps * moves[:, None], eps, threat.norm, box)
        columns.append((g(moved.flatten(0, 1)).view(len(moves), -1) != y).any(0))
    return torch.stack(columns, 1)


def near_the_walls(count, dimension, seed):
    return (uniform(count, dimension, seed) * 1.2 - 0.1).clamp(0, 1)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("dimension", "box"), [(2, None), (2, UNIT), (3, UNIT)])
@pytest.mark.parametrize("spec", SIX)
def test_the_search_is_exact_in_few_dimensions(spec, dimension, box, norm):
    g, setting = defend(
        f"{spec},diameter={0.3 * dimension},votes=5", uniform(600, dimension), eps=EPS, norm=norm, box=box
    )
    x = near_the_walls(16, dimension, seed=1)
    y = g(x).clamp(min=0)
    certified, broken = bracket(g, x, y, setting.threat, box)
    assert not (certified & brute_force(g, x, y, setting.threat, box)).any()
    assert (certified | broken).all()
    assert certified.any()
    assert broken.any()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("box", [None, UNIT])
@pytest.mark.parametrize("name", ["cube:", "ball-carving:", "lipschitz:", "lipschitz:p=1,"])
def test_the_search_is_sound_and_nearly_exact_under_a_projection(name, box, norm):
    data = uniform(600, 3) * torch.tensor([1, 1, 0.6]) + 0.3 * uniform(600, 3)[:, :1] * torch.tensor([0, 0, 1])
    g, setting = defend(f"{name}diameter=0.6,project=2", data, eps=EPS, norm=norm, box=box)
    x = near_the_walls(16, 3, seed=2)
    y = g(x).clamp(min=0)
    certified, broken = bracket(g, x, y, setting.threat, box)
    assert not (certified & brute_force(g, x, y, setting.threat, box)).any()
    assert (~certified & ~broken).sum() <= (0 if name == "cube:" or (norm == 2 and box is None) else 2)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("box", [None, UNIT])
@pytest.mark.parametrize("spec", ["ball-carving:", "ball-carving:project=2,", "lipschitz:p=2,", "lipschitz:p=inf,"])
def test_the_search_for_many_dimensions_never_contradicts_the_exact_one(spec, box, norm, monkeypatch):
    x = near_the_walls(40, 3, seed=3)
    g, setting = defend(f"{spec}diameter=0.9", uniform(600, 3), eps=EPS, norm=norm, box=box)
    y = g(x).clamp(min=0)
    exactly_certified, exactly_broken = bracket(g, x, y, setting.threat, box)
    monkeypatch.setattr("sepbench_defenses.partition.search.searcher._SUBDIVIDE_FIRST", 0)
    monkeypatch.setattr("sepbench_defenses.partition.search.searcher._SUBDIVIDE_LAST", 0)
    g, _ = defend(f"{spec}diameter=0.9", uniform(600, 3), eps=EPS, norm=norm, box=box)
    certified, broken = bracket(g, x, y, setting.threat, box)
    assert not (certified & exactly_broken).any()
    assert not (broken & exactly_certified).any()
    assert (certified | broken).float().mean() > 0.8


@pytest.mark.parametrize("dimensions_split", [0, 3])
@pytest.mark.parametrize("spec", SIX[::2])
def test_a_detector_is_certified_up_to_its_wrong_answers(spec, dimensions_split, monkeypatch):
    monkeypatch.setattr("sepbench_defenses.partition.search.searcher._SUBDIVIDE_FIRST", dimensions_split)
    x = uniform(40, 2)
    g, setting = defend(f"{spec},diameter=0.25", x, eps=EPS)
    x, y, threat = x[g(x) >= 0], g(x)[g(x) >= 0], sepbench.Threat(2, EPS, rejection="allowed")
    certified, broken = bracket(g, x, y, threat, None)

    def accepted(moved):
        return g(moved).where(g(moved) >= 0, y.repeat(len(moved) // len(y)))

    assert not (certified & brute_force(accepted, x, y, threat, None)).any()
    assert (g(g.candidates(x, y, threat)[broken[:, -1]]) >= 0).all()
    assert (certified | broken).all()
    assert certified.sum() > bracket(g, x, y, setting.threat, None)[0].sum()


def test_the_distance_to_a_lune_matches_a_grid():
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 301)] * 2), -1).reshape(-1, 2)
    for between in (0.3, 1.0, 1.9, 2.5):
        lune = grid[(np.hypot(*grid.T) <= 1) & (np.hypot(*(grid - [between, 0]).T) >= 1)]
        x = rng.uniform(-2, 3, (60, 2))
        exact = lune_distance(np.hypot(*x.T), np.hypot(*(x - [between, 0]).T), np.array(between), 1.0)
        gridded = np.array([np.hypot(*(lune - point).T).min() for point in x])
        assert (exact <= gridded + 1e-12).all()
        assert (gridded - exact).max() < 0.04


@pytest.mark.parametrize("scheme", "AB")
@pytest.mark.parametrize(
    ("dataset", "diameter", "eps"), [("digits", 4, (0.1, 0.5)), ("breast-cancer", 1.5, (0.05, 0.3))]
)
def test_the_bracket_closes_on_real_data(dataset, diameter, eps, scheme):
    built = sepbench.build(dataset, f"ball-carving:scheme={scheme},diameter={diameter}", model="linear", eps=eps)
    points = built.task.test[:100]
    certified, broken = bracket(built.classifier, points.x, points.y, built.setting.threat, built.task.box)
    assert (~certified & ~broken).sum(0).max() <= 1
    assert certified.any()


def test_the_bracket_closes_on_a_plane_turned_into_more_dimensions():
    turn = torch.linalg.qr(uniform(12, 12)).Q[:2]
    g, setting = defend("ball-carving:diameter=0.5", uniform(3000, 2) @ turn, lambda x: wavy(x @ turn.T), eps=EPS)
    x = uniform(100, 2, seed=1) @ turn
    certified, broken = bracket(g, x, g(x).clamp(min=0), setting.threat, None)
    assert (~certified & ~broken).sum(0).max() <= 1


@pytest.mark.parametrize("norm", NORMS)
def test_a_capped_cube_search_stays_sound(norm):
    def base(x):
        return (x[:, 0] > 0.5).long()

    x = uniform(30, 64)
    g, setting = defend("cube:scheme=B,diameter=0.3,p=inf", x, base, eps=(0.001, 0.02, 0.3), norm=norm, classes=2)
    y = g(x)
    certified, _ = bracket(g, x, y, setting.threat, None)
    for column, eps in enumerate(setting.threat.eps):
        moved = x.clone()
        moved[:, 0] += 0.999 * eps * (1 - 2 * y)
        assert not (certified[:, column] & (g(moved) != y)).any()
    assert certified[:, 0].sum() > 20


def test_a_witness_survives_float32_far_from_the_origin():
    data = uniform(2000, 2) + 300
    for name in ("cube", "ball-carving", "lipschitz"):
        g, setting = defend(f"{name}:diameter=0.5", data, lambda x: wavy(x - 300), eps=EPS)
        certified, broken = bracket(g, data[:100], g(data[:100]), setting.threat, None)
        assert (~certified & ~broken).sum() <= 2


def test_candidates_reuse_the_search_of_certify(monkeypatch):
    x = uniform(50, 2)
    g, setting = defend("ball-carving:diameter=0.5", x, eps=EPS)
    y = g(x)
    everything = g.candidates(x, y, setting.threat)
    monkeypatch.setattr("sepbench_defenses.partition.search.Searcher.search", None)
    assert torch.equal(g.candidates(x[5:20], y[5:20], setting.threat).nan_to_num(9), everything[5:20].nan_to_num(9))


@pytest.mark.parametrize("eps", [1e200, 1.7e308])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dimension", [2, 8])
def test_a_huge_eps_certifies_nothing(dimension, norm, eps):
    x = uniform(100, dimension)
    g, setting = defend("ball-carving:diameter=0.8", x, eps=eps, norm=norm)
    assert not g.certify(x[:2], g(x[:2]), setting.threat).radius.any()


def network(dimension):
    with sepbench.global_seed(0):
        module = torch.nn.Sequential(torch.nn.Linear(dimension, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    module.requires_grad_(False)[2].bias[1] -= module(uniform(200, dimension)).diff().median()
    return module


def cubes_with_limits(monkeypatch, first, most, norm, eps, diameter, box=None):
    """The bracket of one and the same classifier, when `first` and then `most` cells may be listed for a point."""
    monkeypatch.setattr("sepbench_defenses.partition.search.cubes.cell_limit", lambda *_, **__: first)
    monkeypatch.setattr("sepbench_defenses.partition.search.cubes._MOST_CELLS", most)
    monkeypatch.setattr("sepbench_defenses.partition.search.cubes.climb", lambda *_: None)
    x, base = uniform(60, 4), network(4)
    spec = f"cube:scheme=B,diameter={diameter},p=inf,votes=1"
    g, setting = defend(spec, x, base, eps=eps, norm=norm, box=box, classes=2, truth=lambda x: base(x).argmax(1))
    return bracket(g, x, g(x), setting.threat, box)


@pytest.mark.parametrize("norm", NORMS)
def test_a_proof_on_the_base_model_agrees_with_the_votes_of_all_cells(norm, monkeypatch):
    """With one vote a cell, the least stray answer of the base model would show."""
    listed, broken = cubes_with_limits(monkeypatch, 4096, 0, norm, (0.01, 0.05), 0.06)
    inherited, _ = cubes_with_limits(monkeypatch, 0, 0, norm, (0.01, 0.05), 0.06)
    assert (listed | broken).all()
    assert broken.any()
    assert not (inherited & ~listed).any()
    assert inherited.sum() > listed.sum() / 2


@pytest.mark.parametrize("box", [None, UNIT])
@pytest.mark.parametrize("norm", NORMS)
def test_cells_that_vote_only_until_one_is_wrong_give_the_same_bracket(norm, box, monkeypatch):
    eager = cubes_with_limits(monkeypatch, 4096, 0, norm, (0.1, 0.2), 0.25, box)
    lazy = cubes_with_limits(monkeypatch, 0, 4096, norm, (0.1, 0.2), 0.25, box)
    assert all(map(torch.equal, eager, lazy))
    assert all(side.any() for side in lazy)


@pytest.mark.parametrize(("norm", "built_in"), [*((norm, True) for norm in NORMS), (2.0, False)])
def test_only_a_built_in_models_certificate_proves_more_cells_than_can_be_listed(norm, built_in):
    class HalfSpace:
        __module__ = "sepbench_datasets.hard" if built_in else "mine"

        def __call__(self, x):
            return (x[:, 0] > 0.5).long()

        def certify(self, x, y, threat):
            return sepbench.Certificate(((2 * y - 1) * (x[:, 0].double() - 0.5)).clamp(min=0))

    x = uniform(40, 64)
    g, setting = defend("cube:scheme=B,diameter=0.1", x, HalfSpace(), eps=0.1, norm=norm, classes=2)
    certified, _ = bracket(g, x, g(x), setting.threat, None)
    assert torch.equal(certified[:, 0], ((x[:, 0] - 0.5).abs() > 0.2) & built_in)
