import itertools
import math

import numpy as np
import pytest

from sepbench_defenses.partition.grid import integer_points


@pytest.mark.parametrize("p", [1, 2, math.inf])
@pytest.mark.parametrize(("radius", "slack"), [(0, 0.5), (0.05, 0.5), (0.3, 0.5), (1.2, 0.5), (1.2, 0)])
@pytest.mark.parametrize("limit", [3, 10_000])
def test_the_integer_points_in_reach_are_those_of_a_whole_grid(p, radius, slack, limit):
    rng = np.random.default_rng(0)
    at = rng.uniform(-1, 1, (40, 4))
    low, high = (at + sign * (slack + radius * rng.choice([0, 0.4, 1], at.shape)) for sign in (-1, 1))
    grid = np.array(list(itertools.product(range(-3, 4), repeat=4)))
    reached = np.linalg.norm(np.maximum(np.abs(grid - at[:, None]) - slack, 0), p, axis=2) <= radius
    reached &= ((low[:, None] <= grid) & (grid <= high[:, None])).all(2)

    rows, points, crowded = integer_points(
        at, low, high, radius=radius, p=p, slack=slack, groups=np.arange(len(at)), limit=limit
    )

    if slack:  # Every part of a point can then be completed, so the count never falls.
        assert np.array_equal(crowded, reached.sum(1) > limit)
    expected_rows, places = (reached & ~crowded[:, None]).nonzero()
    assert np.array_equal(rows, expected_rows)
    assert np.array_equal(points, grid[places])


def test_a_point_near_two_faces_of_a_cube_in_many_dimensions_reaches_four_cubes():
    at = np.full((1, 500), 7.0)
    at[0, [3, 400]] = 7.45, 6.55
    _, points, crowded = integer_points(
        at, at - 0.6, at + 0.6, radius=0.1, p=2, slack=0.5, groups=np.arange(1), limit=4
    )
    assert not crowded.any()
    assert points[:, [3, 400]].tolist() == [[7, 6], [7, 7], [8, 6], [8, 7]]
    assert (np.delete(points, [3, 400], 1) == 7).all()
