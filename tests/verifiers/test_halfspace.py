import math

import numpy as np
import pytest
import torch
from scipy import optimize

from sepbench_verifiers.problems.norms import Norm
from support.baselines import NORMS


def by_solver(normal, gap, low, high, norm):
    d, eye = len(normal), np.eye(len(normal))
    if np.maximum(normal * low, normal * high).sum() < gap:
        return math.inf
    if norm == 2:
        inside = optimize.LinearConstraint(normal, gap)
        bounds = optimize.Bounds(low, high)
        return math.sqrt(optimize.minimize(lambda v: v @ v, low, bounds=bounds, constraints=inside, tol=1e-13).fun)
    sizes = eye if norm == 1 else np.ones((d, 1))
    k = sizes.shape[1]
    rows = np.block([[eye, -sizes], [-eye, -sizes], [-normal, np.zeros(k)]])
    bounds = [*zip(low, high, strict=True)] + [(0, None)] * k
    return optimize.linprog([0] * d + [1] * k, rows, [0] * 2 * d + [-gap], bounds=bounds).fun


@pytest.mark.parametrize("norm", NORMS)
def test_matches_a_general_solver(norm):
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(80, 5)) * (rng.random((80, 5)) > 0.2)
    low = rng.uniform(-1, 0.3, (80, 5))
    high = low + rng.uniform(0, 2, (80, 5)) * (rng.random((80, 5)) > 0.1)
    gap = rng.normal(size=80)
    step, length = (t.numpy() for t in Norm(norm).step_into(*map(torch.from_numpy, (normal, gap, low, high))))

    expected = np.array([by_solver(*row, norm) for row in zip(normal, gap, low, high, strict=True)])
    assert 5 < np.isinf(expected).sum() < 40
    assert length == pytest.approx(expected, abs=1e-5)
    assert ((step * normal).sum(1) >= gap - 1e-12)[np.isfinite(expected)].all()
    assert ((low - 1e-12 <= step) & (step <= high + 1e-12)).all()


@pytest.mark.parametrize("flat", [1e-7, 1e-8, 1e-12])
def test_a_flat_feature_finishes_what_a_steep_one_began(flat):
    normal, room = torch.tensor([[1, flat], [1, 2 / flat]], dtype=torch.float64)[:, None]
    _, length = Norm(2).step_into(normal, normal.new_tensor([1.5]), -room, room)
    assert float(length) == pytest.approx(math.hypot(1, 0.5 / flat), rel=1e-12)
