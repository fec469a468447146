import itertools
import json
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from scipy.stats import norm as normal
from sklearn.datasets import load_digits

from sepbench import TooDense, conflicts, estimate_separation, vertex_cover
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
def test_the_graph_spans_blocks_and_survives_any_offset_or_scale(norm, offset, scale):
    rng = np.random.default_rng(0)
    x, y = offset + scale * rng.random((4500, 3)), rng.choice(3, 4500, p=[0.5, 0.4, 0.1])
    found = conflicts(torch.tensor(x), torch.tensor(y), 0.02 * scale, norm)
    assert set(map(tuple, found.tolist())) == all_conflicts(x, y, 0.02 * scale, norm) != set()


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
    assert json.loads(outcome.out) == [
        {"eps": eps, "n": 4, "lower": share, "upper": share} for eps, share in [(2, 0.5), (0.5, 0.25), (0.4, 0)]
    ]


def test_the_command_states_a_subsample():
    assert "A random 50 of" in sepbench("separation", "digits", "--eps", 1, "--points", 50).out
