import itertools
import json
import math
import pickle

import pytest
import torch

from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm
from sepbench_verifiers.problems.ranking import greatest
from sepbench_verifiers.problems.regions import Regions

NORMS = [L1, L2, LINF]


def test_a_norm_is_its_order():
    assert (Norm(2), Norm(math.inf).dual, L1.dual, Norm(3).dual) == (2, 1, math.inf, pytest.approx(1.5))
    assert json.dumps([L1, L2]) == "[1.0, 2.0]"
    assert pickle.loads(pickle.dumps(LINF)).is_box
    with pytest.raises(NotImplementedError, match="ℓ3"):
        Norm(3).project(*torch.zeros(3, 1, 2), 1.0)


def samples(norm):
    generator = torch.Generator().manual_seed(0)
    x, unit, room = torch.rand(3, 6, 3, generator=generator, dtype=torch.float64)
    unit[0, 1] = 0
    regions = Regions.around(x, torch.linspace(0, 1, 6), norm, x - room * (room > 0.3), 1.2, 2 * unit)
    steps = torch.tensor(list(itertools.product(torch.linspace(0, 1, 31).tolist(), repeat=3)), dtype=torch.float64)
    moves = torch.lerp(regions.low[:, None], regions.high[:, None], steps)
    return regions, moves, torch.randn(6, 4, 3, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize("norm", NORMS)
def test_the_lowest_value_is_that_of_a_fine_grid(norm):
    regions, moves, normal = samples(norm)
    inside = regions.length(moves) <= regions.eps[:, None] + 1e-12
    least = (normal @ moves.mT).where(inside[:, None], math.inf).amin(2)
    bound, step = regions.lowest(normal)
    assert ((least - 0.08 < bound) & (bound <= least + 1e-9)).all()
    assert torch.allclose((normal * step).sum(2), bound, atol=0.02)
    assert torch.equal(regions.lowest(normal[:, 1])[0], bound[:, 1])
    columns = norm.lowest(normal[5].T, regions.low[5:].T, regions.high[5:].T, 9.0, dim=0)[0]
    assert torch.allclose(columns, (normal[5] @ moves[5].T).amin(1), atol=1e-4)


def test_a_whole_l1_ball_is_lowest_at_one_of_its_corners():
    regions, _, normal = samples(L1)
    reach = regions.eps[:, None, None]
    corners = reach * torch.cat([torch.eye(3), -torch.eye(3)])
    least = (normal @ corners.mT).amin(2)
    for turn, dim in ((lambda each: each, -1), (lambda each: each.movedim(-1, 0), 0)):
        bound, step = L1.lowest(turn(normal), turn(-reach), turn(reach), regions.eps[:, None], dim)
        assert torch.equal(bound, least) and torch.equal((turn(normal) * step).sum(dim), least)
        assert (step.abs().sum(dim) <= regions.eps[:, None]).all()


@pytest.mark.parametrize("norm", NORMS)
def test_the_step_into_a_half_space_is_that_of_a_fine_grid(norm):
    regions, moves, normal = samples(norm)
    reached = (normal[:, :1] * moves).sum(2) >= 0.1
    shortest = regions.length(moves).where(reached, math.inf).amin(1)
    length = regions.step_into(normal[:, 0], torch.full((6,), 0.1).double())[1]
    assert shortest.isfinite().any()
    assert length.tolist() == pytest.approx(shortest.tolist(), abs=0.08)


def test_whole_features_end_on_whole_numbers():
    regions = Regions.around(torch.tensor([[3.0, 3.0]]), 1.7, LINF, most=4.5, whole=torch.tensor([True, False]))
    assert (regions.low.tolist(), regions.high.tolist()) == ([[-1, -1.7]], [[1, 1.5]])
    assert regions.within(regions.high / 4, regions.high / 2).empty.all()
    assert not regions.empty.any()


def test_a_plain_box_is_covered_whole():
    least = torch.tensor([[0.1, -1e-9, 5.0]], dtype=torch.float64)
    most = torch.tensor([[0.3, 7e5, 5.0]], dtype=torch.float64)
    box = Regions.boxes(least, most)
    assert ((box.x + box.low <= least) & (box.x + box.high >= most)).all()
    assert box.low[0, 2] == box.high[0, 2] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("size", "count"), [(1, 1), (16, 16), (64, 20), (784, 20)])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_greatest_entries_are_those_of_a_full_sort(dtype, size, count, dim):
    draws = torch.randn(size, 7, size, generator=torch.Generator().manual_seed(size), dtype=dtype)
    values = draws.mul(20).exp() * (draws > 0)
    values[0, 0, 0], values[-1, -1, -1] = -0.0, math.inf
    found, places = greatest(values, count, dim)
    assert torch.equal(found, values.sort(dim, descending=True).values.narrow(dim, 0, count))
    assert (places.sort(dim).values.diff(dim=dim) > 0).all()


def test_the_gradient_of_the_lowest_value_in_l1_is_the_step():
    normal, half = torch.tensor([[1.0, -2, 3]], requires_grad=True), torch.full((1, 3), 0.4)
    L1.lowest(normal, -half, half, 1.0)[0].sum().backward()
    assert normal.grad[0].tolist() == pytest.approx([-0.2, 0.4, -0.4])
