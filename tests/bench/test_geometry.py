import math

import pytest
import torch
from scipy.stats import kstest

from sepbench import Box, distance, generator_for, global_seed, length, sample_ball, shrink


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize(("offset", "box"), [(0, None), (5000, None), (0, Box(-0.1, 1.1))])
def test_shrink_never_overshoots_and_wastes_little(norm, offset, box):
    generator = generator_for("shrink")
    x = torch.rand(500, 20, generator=generator) + offset
    pulled = shrink(x, x + 3 * torch.randn(500, 20, generator=generator), 0.3, norm, box)
    assert pulled.dtype == torch.float32
    assert 0.28 < distance(pulled, x, norm).min() <= distance(pulled, x, norm).max() <= 0.3
    assert box is None or box.holds(pulled).all()


@pytest.mark.parametrize("norm", [1, 2, 3, math.inf])
def test_ball_samples_are_those_of_rejection_from_the_cube(norm):
    drawn = sample_ball(4000, 3, norm, generator_for("ball"))
    cube = torch.rand(30_000, 3, generator=generator_for("cube"), dtype=torch.float64) * 2 - 1
    kept = cube[length(cube, norm) <= 1]
    for statistic in (lambda v: v[:, 0], lambda v: length(v, 2), lambda v: v.prod(1)):
        assert kstest(statistic(drawn), statistic(kept)).pvalue > 1e-3


def test_global_seed_repeats_and_restores():
    before = torch.get_rng_state()
    with global_seed(3):
        first = torch.rand(3)
    with global_seed(3):
        assert torch.equal(torch.rand(3), first)
    assert torch.equal(torch.get_rng_state(), before)
