"""The two schemes: who votes in a cell, and that its label depends on nothing else."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import sepbench
from sepbench_defenses.partition.arrays import uniform_in_ball
from sepbench_defenses.partition.sampling import CarvedCell
from sepbench_defenses.partition.votes import FAILURE, LEAD, Ballot
from support.partitions import SIX, defend, uniform, wavy


def speckled(x):
    """Close votes in every cell, so that any change of voters shows."""
    return (x.square().sum(1) * 997).floor().long() % 3


@pytest.mark.parametrize("extra", ["", ",project=2"])
@pytest.mark.parametrize(
    "spec", [*SIX, "cube:scheme=B,seats=own", "cube:fallback=true", "ball-carving:scheme=B,sampler=hit-and-run,votes=5"]
)
def test_one_label_per_cell_whatever_the_batch_or_order(spec, extra):
    data, x = uniform(3000, 3), uniform(150, 3, seed=1) * 1.2
    first, second = (defend(f"{spec},diameter=0.9{extra}", data, speckled)[0] for _ in range(2))
    labels = first(x)
    assert torch.equal(torch.cat([second(row[None]) for row in x.flip(0)]).flip(0), labels)
    cells = first.cells(x)
    assert len(torch.stack([cells, labels]).unique(dim=1).T) == len(cells.unique())
    assert len(labels.unique()) > 1


def test_a_vote_that_depends_on_the_batch_does_not_turn_a_cell():
    def fickle(x):
        labels = (x.sum(1) * 997).floor().long() % 2
        if len(x) > 9:
            labels[::9] = 1 - labels[::9]
        return labels

    x = uniform(200, 2)
    together, alone = (defend("cube:scheme=B,diameter=0.1,votes=9", x, fickle)[0] for _ in range(2))
    assert torch.equal(together(x), torch.cat([alone(row[None]) for row in x]))


@pytest.mark.parametrize("name", ["cube:", "ball-carving:", "lipschitz:", "lipschitz:construction=lazy,"])
def test_scheme_a_is_the_plurality_of_the_data_in_the_cell(name):
    data, x = uniform(400, 2), uniform(100, 2, seed=1) * 1.4
    g, _ = defend(f"{name}diameter=0.3,votes=400", data, speckled, oblivious="lazy" in name)
    labels = g(x)
    of_data, of_x = g.cells(torch.cat([data, x])).split([400, 100])
    votes = [speckled(data)[of_data == cell] for cell in of_x]
    assert labels.tolist() == [int(each.bincount().argmax()) if len(each) else sepbench.ABSTAIN for each in votes]
    figures = g.statistics(x)
    assert figures["empty"] + figures["outside"] == pytest.approx((labels == sepbench.ABSTAIN).double().mean().item())
    assert (labels == sepbench.ABSTAIN).any()


def test_fallback_fills_only_the_empty_cells():
    data, x = uniform(40, 2), uniform(300, 2, seed=1)
    a, b, both = (defend(f"cube:diameter=0.2,{s}", data)[0](x) for s in ("scheme=A", "scheme=B", "fallback=true"))
    assert (a == sepbench.ABSTAIN).any()
    assert torch.equal(both, torch.where(a == sepbench.ABSTAIN, b, a))


@pytest.mark.parametrize("spec", SIX)
def test_a_warm_query_asks_the_base_model_nothing(spec):
    x = uniform(300, 2)
    g, setting = defend(f"{spec},diameter=0.4", x)
    cold, spent = g(x), setting.base.evaluations
    assert torch.equal(g(x), cold)
    assert setting.base.evaluations == spent > 0


def test_a_full_cache_starts_again_with_the_same_labels(monkeypatch):
    x = uniform(200, 2)
    expected = defend("cube:scheme=B,diameter=0.1", x, speckled)[0](x)
    monkeypatch.setattr("sepbench_defenses.partition.schemes.MAX_CACHED_NUMBERS", 100)
    g, _ = defend("cube:scheme=B,diameter=0.1", x, speckled)
    assert torch.equal(torch.cat([g(part) for part in x.split(20)]), expected)
    assert torch.equal(g(x), expected)


@pytest.mark.parametrize(
    "spec",
    ["cube:", "lipschitz:construction=lazy,", "lipschitz:spacing=2,", "lipschitz:p=inf,", "lipschitz:p=3,"]
    + [f"{name}sampler={s}," for name in ("ball-carving:", "lipschitz:p=1,") for s in ("rejection", "hit-and-run")],
)
def test_scheme_b_samples_lie_in_the_cell_and_are_uniform(spec):
    partition = defend(f"{spec}scheme=B,diameter=0.8", uniform(500, 2), oblivious="lazy" in spec)[0].partition
    rng = np.random.default_rng(0)
    for key in partition.locate(rng.random((3, 2))):
        samples = np.concatenate([partition.sample(key, 25, rng) for _ in range(6)])
        assert (partition.locate(samples) == key).all()
        centre, radius, _ = partition.enclosure(key)
        square = centre + radius * rng.uniform(-1, 1, (1200 if partition.stateful else 8000, 2))
        reference = square[(partition.locate(square) == key).all(1)]
        for view in (lambda z: z[:, 0], lambda z: z[:, 1], lambda z, c=centre: np.linalg.norm(z - c, axis=1)):
            assert stats.ks_2samp(view(samples), view(reference)).pvalue > 1e-4


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_hit_and_run_mixes_between_the_parts_of_a_cell_in_pieces(p):
    cell, rng = CarvedCell(np.array([[0.1, 0.98], [0.1, -0.98], [1.95, 0]]), p), np.random.default_rng(0)
    pool = uniform_in_ball(20_000, 2, p, rng)
    reference = pool[cell.clearance(pool) > 0]
    points = np.tile(reference[0], (600, 1))
    for _ in range(150 if p < math.inf else 1):
        points = cell.hit_and_run(points, rng)
        assert (cell.clearance(points) > 0).all()
    if p < math.inf:
        assert stats.ks_2samp(points[:, 0], reference[:, 0]).pvalue > 1e-3


def test_a_sliver_is_found_without_a_query():
    cell = CarvedCell(np.array([[2e-4, 0.0]]), 2)
    assert (cell.clearance(cell.sample(20, "rejection", np.random.default_rng(0))) > 0).all()


@pytest.mark.parametrize("cells", [1, 1000, 10**6])
def test_the_number_of_votes_keeps_its_promise(cells):
    ballot, minority = Ballot.hoeffding(cells, 2), (1 - LEAD) / 2
    lost = stats.binom.sf(math.ceil(ballot.votes / 2) - 1, ballot.votes, minority) + minority**ballot.first
    assert cells * lost <= FAILURE
    assert ballot.votes < 50 + 8 * math.log(cells)


@pytest.mark.parametrize("spec", SIX)
def test_a_redraw_depends_on_its_generator_alone(spec):
    x = uniform(300, 2)
    g, setting = defend(f"{spec},diameter=0.5", x)
    spent = setting.base.evaluations
    one, same, other = (g.redraw(torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    assert setting.base.evaluations == spent
    assert torch.equal(one(x), same(x))
    assert not torch.equal(one.cells(x), other.cells(x))
    assert (other(x) == wavy(x)).float().mean() > 0.6


def test_scheme_b_samples_lie_in_the_cell_among_many_lattices():
    partition = defend("lipschitz:scheme=B,diameter=1", uniform(50, 6))[0].partition
    rng = np.random.default_rng(0)
    for key in partition.locate(rng.random((20, 6))):
        assert (partition.locate(partition.sample(key, 12, rng)) == key).all()


@pytest.mark.parametrize(
    ("spec", "scale"),
    [
        ("lipschitz:p=400,diameter=30", (100, 100)),
        ("cube:diameter=0.003", (1, 1e12)),
        ("lipschitz:diameter=0.003", (1, 1e12)),
        ("cube:diameter=1e-20", (1, 1)),
    ],
)
def test_the_first_cells_asked_for_vote_like_the_rest_at_extreme_scales(spec, scale):
    def base(x):
        return (x[:, 0] > scale[0] / 2).long()

    x = uniform(400, 2) * torch.tensor(scale)
    together = defend(spec, x, base)[0](x)
    assert torch.equal(torch.cat([defend(spec, x, base)[0](part) for part in x.split(10)]), together)
