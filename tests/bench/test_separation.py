import itertools
import json
import math

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from scipy.spatial.distance import cdist
from scipy.stats import norm as normal
from sklearn.datasets import load_digits

from sepbench import Box, Task, Threat, TooDense, conflicts, estimate_separation, load_task, vertex_cover
from sepbench.separation import integer, pairs, whole
from support.command import sepbench

NORMS = [1, 2, math.inf]


def all_conflicts(x, y, eps, norm):
    apart = cdist(x, x, "minkowski", p=norm)
    return {(i, j) for i, j in np.argwhere(apart <= 2 * eps).tolist() if y[i] < y[j]}


def smallest_cover(edges, n):
    for size in range(n + 1):
        for chosen in map(set, itertools.combinations(range(n), size)):
            if all(i in chosen or j in chosen for i, j in edges):
                return size
    raise AssertionError


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 3, 5])
def test_against_brute_force(norm, classes):
    rng = np.random.default_rng(classes)
    for _ in range(25):
        n, eps = int(rng.integers(4, 12)), rng.uniform(0.05, 0.5)
        x, y = rng.random((n, 2)), rng.integers(classes, size=n)
        edges = all_conflicts(x, y, eps, norm)
        estimate = estimate_separation(torch.tensor(x), torch.tensor(y), eps, norm)
        truth = smallest_cover(edges, n) / n
        assert estimate.lower == truth == estimate.upper
        if edges:
            incidence = np.eye(n)[np.array(list(edges))].sum(1)
            relaxed = estimate_separation(torch.tensor(x), torch.tensor(y), eps, norm, relaxed=True)
            assert relaxed.lower * n == pytest.approx(linprog(np.ones(n), -incidence, -np.ones(len(edges))).fun)
            members = vertex_cover(np.array(list(edges), dtype=np.int32), n).members
            assert all(members[i] or members[j] for i, j in edges)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e7, 1), (0, 1e25), (0, 1e-25)])
@pytest.mark.parametrize(("d", "share"), [(3, 0.01), (150, 0.01), (150, 0.5), (300, 0.0055)])
def test_trees_and_blocks_survive_any_offset_or_scale(norm, offset, scale, d, share, monkeypatch):
    monkeypatch.setattr(pairs, "BLOCK", 64)
    rng = np.random.default_rng(0)
    x = rng.random((200, d)) if d < 300 else rng.random((200, 3)) @ rng.random((3, d))
    x, y = offset + scale * x, rng.choice(4, 200, p=[0.5, 0.35, 0.1, 0.05])
    eps = np.quantile(cdist(x, x, "minkowski", p=norm), share + 1e-5) / 2 * (1 + 1e-6)
    found = conflicts(torch.tensor(x), torch.tensor(y), eps, norm)
    assert sorted(map(tuple, found.tolist())) == sorted(all_conflicts(x, y, eps, norm)) != []


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("eps", [0, 0.01, 1.7e308])
def test_a_tree_survives_outliers_duplicates_and_any_eps(norm, eps, monkeypatch):
    monkeypatch.setattr(pairs, "BLOCK", 64)
    monkeypatch.setattr(pairs, "_PAIRS", 500)
    rng = np.random.default_rng(0)
    x, y = rng.integers(30, size=(150, 2)) * 0.0071, rng.integers(3, size=150)
    x[:4] = 3e38
    found = conflicts(torch.tensor(x), torch.tensor(y), eps, norm)
    assert sorted(map(tuple, found.tolist())) == sorted(all_conflicts(x, y, eps, norm)) != []


@pytest.mark.parametrize("block", [64, 2048])
@pytest.mark.parametrize("norm", NORMS)
def test_conflicting_points_agree_wherever_they_cannot_move(norm, block, monkeypatch):
    """Feature 0 is fixed, and so is feature 1 where feature 2 marks it as missing."""
    monkeypatch.setattr(pairs, "BLOCK", block)
    rng = np.random.default_rng(0)
    x, y = rng.integers(2, size=(300, 4)) * 0.01, rng.integers(3, size=300)
    x[:, 3] = rng.random(300)
    free = all_conflicts(x, y, 0.05, norm)
    same = {(i, j) for i, j in free if (x[i] == x[j])[[0, 1, 2] if x[i, 2] else [0, 2]].all()}
    found = conflicts(torch.tensor(x), torch.tensor(y), 0.05, norm, box=Box(0, 1, fixed=[0], missing=[(1, 2)]))
    assert set(map(tuple, found.tolist())) == same < free
    assert estimate_separation(torch.tensor(x), torch.tensor(y), 9, norm, box=Box(0, 1, fixed=range(4))).upper == 0


@pytest.mark.parametrize("programs", [0, 16])
def test_the_integer_cover_agrees_with_a_plain_program(programs, monkeypatch):
    monkeypatch.setattr(integer, "MAX_PROGRAMS", programs)
    rng, open_ = np.random.default_rng(0), 0
    for density in np.linspace(0.08, 0.3, 8):
        part = np.argwhere(np.triu(rng.random((30, 30)) < density, 1))
        incidence = LinearConstraint(np.eye(30)[part].sum(1), 1)
        truth = 2 * round(milp(np.ones(30), constraints=incidence, integrality=1, bounds=Bounds(0, 1)).fun)
        edges = np.concatenate([part, part + 30]).astype(np.int32)
        cover = integer.minimum_cover(edges, 60)
        assert cover.members[edges].any(1).all()
        assert vertex_cover(edges, 60).lower <= cover.lower <= truth <= cover.members.sum()
        open_ += cover.lower < cover.members.sum()
    assert bool(open_) == (programs == 0)


@pytest.mark.parametrize(("eps", "norm", "cover"), [(1.25, 2, 169), (0.45, math.inf, 164)])
def test_the_floor_passes_one_half(eps, norm, cover):
    """The sizes are those that scipy's `milp` finds from the edges alone."""
    points = load_task("digits").test[:300]
    estimate = estimate_separation(points.x, points.y, eps, norm)
    assert estimate.lower == estimate.upper == cover / 300


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEPBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(whole, "_known", {})
    return tmp_path / "cache"


def test_the_floor_of_all_uses_every_point_and_is_computed_once(cache, monkeypatch):
    task = load_task("digits")
    floor = whole.floor_of_all(task, Threat(2, (1.01,)))
    assert (floor.n, floor.lower) == (1797, 537 / 1797)
    assert whole.floor_of_all(task, Threat(2, (1.01,)), relaxed=True).lower == 529.5 / 1797
    monkeypatch.setattr(whole, "_known", {})
    monkeypatch.setattr(whole, "_compute", None)
    assert whole.floor_of_all(task, Threat(2, (1.01,))) == floor


def test_the_floor_of_all_outlives_a_damaged_or_unwritable_cache(cache, monkeypatch):
    task = load_task("iris")
    floor = whole.floor_of_all(task, Threat(2, (0.1,)))
    (stored,) = cache.glob("floors/*.json")
    stored.write_text('{"eps": 0.1')
    for folder in (cache, stored / "under a file"):
        monkeypatch.setenv("SEPBENCH_CACHE", str(folder))
        whole._known.clear()
        assert whole.floor_of_all(task, Threat(2, (0.1,))) == floor


@pytest.mark.parametrize(("limit", "value", "d"), [("MAX_EDGES", 5000, 2), ("MAX_WORK", 1e8, 30)])
def test_past_its_limits_the_floor_of_all_takes_a_subsample(limit, value, d, cache, monkeypatch):
    monkeypatch.setattr(whole, limit, value)
    x = np.zeros((3000, d))
    x[:, 0] = np.random.default_rng(0).normal(np.arange(3000) % 2 * 2 - 1)
    floor = whole.floor_of_all(Task.from_arrays(x, np.arange(3000) % 2), Threat(2, (0.3,)))
    assert 200 < floor.n < 2000
    assert floor.lower == pytest.approx(normal.cdf(-0.7), abs=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("level", [1, 4, 16])
def test_rounding_does_not_decide_ties_between_pixels(dtype, level):
    pixels = np.arange(256)[:, None]
    y = pixels[:, 0] // 3 % 2
    found = conflicts(torch.tensor(pixels).to(dtype) / 255, torch.tensor(y), level / 255, math.inf)
    assert set(map(tuple, found.tolist())) == all_conflicts(pixels, y, level, math.inf)


def test_a_near_miss_in_float64_is_no_tie():
    x, y = torch.tensor([[0.0], [1.0 + 1e-10]], dtype=torch.float64), torch.tensor([0, 1])
    assert estimate_separation(x, y, 0.5).lower == 0


@pytest.mark.parametrize(("eps", "edges", "bound", "truth"), [(0.8, 322, 96, 96), (1.01, 8686, 529.5, 537)])
def test_digits(eps, edges, bound, truth):
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    estimate = estimate_separation(x, y, eps)
    assert len(conflicts(x, y, eps, 2)) == edges
    assert estimate.lower == estimate.upper == truth / 1797
    assert estimate_separation(x, y, eps, relaxed=True).lower == bound / 1797


def test_gaussians_approach_the_closed_form():
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(12_000) % 2
    x = torch.randn(len(y), 2, generator=generator) + torch.tensor([1.0, 0.0]) * (2 * y[:, None] - 1)
    assert estimate_separation(x, y, 0.3).lower == pytest.approx(normal.cdf(-0.7), abs=0.012)


def test_a_dense_graph_is_refused_with_a_subsample_that_fits():
    x, y = torch.zeros(40_000, 2), torch.arange(40_000) % 2
    with pytest.raises(TooDense, match="--points") as error:
        conflicts(x, y, 1.0, 2)
    assert int(str(error.value).split()[-1].rstrip(".")) ** 2 / 4 < 20_000_000


def test_the_command_uses_every_row_of_a_file(tmp_path):
    np.savez(tmp_path / "four.npz", x=[[0.0], [1.0], [5.0]], y=[0, 1, 0], x_test=[[9.0]], y_test=[1])
    outcome = sepbench("separation", tmp_path / "four.npz", "--eps", 2, "--eps", 0.5, "--eps", 0.4, "--json")
    # 0 and 1 meet at ½ only if the column may hold fractions, and nobody has said whether it may.
    assert json.loads(outcome.out) == [
        {"eps": eps, "n": 4, "lower": lower, "upper": upper}
        for eps, lower, upper in [(2, 0.5, 0.5), (0.5, 0, 0.25), (0.4, 0, 0)]
    ]
    declared = sepbench("separation", f"{tmp_path / 'four.npz'}:reals=0", "--eps", 0.5, "--json")
    assert json.loads(declared.out) == [{"eps": 0.5, "n": 4, "lower": 0.25, "upper": 0.25}]


def test_the_command_takes_a_fraction():
    assert json.loads(sepbench("separation", "iris", "--eps", "1/8", "--json").out)[0]["eps"] == 0.125


def test_the_command_states_a_subsample():
    assert "A random 50 of" in sepbench("separation", "digits", "--eps", 1, "--points", 50).out
