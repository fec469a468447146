"""The partitions as geometry: diameters, cut and separation frequencies, nets and lookup."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist

import sepbench
from sepbench_defenses.partition.lattice import Lattices
from sepbench_defenses.partition.lazy import LazyBalls, _Events
from sepbench_defenses.partition.lookup import Indexer
from sepbench_defenses.partition.net import greedy_net, patience_for
from sepbench_defenses.partition.table import Table
from support.partitions import defend, uniform


def assert_frequency(hits, expected):
    assert abs(np.mean(hits) - expected) < 3.5 * math.sqrt(expected * (1 - expected) / len(hits))


@pytest.mark.parametrize(
    ("spec", "p"),
    [("ball-carving:", 2)]
    + [
        (f"{name}p={p},", p)
        for name in ("cube:", "lipschitz:", "lipschitz:spacing=2,", "lipschitz:construction=lazy,")
        for p in (1, 2, 3, math.inf)
    ],
)
def test_cells_are_at_most_a_diameter_across_and_need_no_votes(spec, p):
    x = uniform(1500, 3)
    g, setting = defend(f"{spec}diameter=0.6,scheme=B", x, oblivious="lazy" in spec)
    cells = g.cells(x)
    widest = max(
        torch.pdist(x[cells == cell].double(), p).max() for cell in cells.unique() if (cells == cell).sum() > 1
    )
    assert 0.3 < widest <= 0.6
    assert cells.min() >= 0
    assert setting.base.evaluations == 0


@pytest.mark.parametrize("norm", [1.0, 2.0, math.inf])
@pytest.mark.parametrize("spec", ["cube:", "cube:project=2,", "ball-carving:", "ball-carving:project=2,", "lipschitz:"])
def test_a_padded_ball_stays_in_its_cell(spec, norm):
    x = uniform(200, 3)
    g, _ = defend(f"{spec}diameter=0.8", x, norm=norm)
    padding = g.padding(x, norm)
    moves = sepbench.sample_ball(100 * 200, 3, norm, torch.Generator().manual_seed(0)).view(100, 200, 3)
    moved = x + 0.999 * padding[:, None] * moves / sepbench.length(moves, norm)[..., None]
    cells = g.cells(torch.cat([x[None].double(), moved]).flatten(0, 1)).view(101, 200)
    assert (cells == cells[0]).all()
    assert padding.median() > 0.005


def test_cube_cut_and_separation_frequencies():
    dimension, side, radius = 5, 1.0, 0.05
    g, _ = defend(f"cube:scheme=B,diameter={side * dimension**0.5}", uniform(9, dimension))
    delta = torch.tensor([0.1, -0.2, 0.05, 0.0, 0.3])
    pair = torch.stack([torch.zeros(dimension), delta])
    generator = torch.Generator().manual_seed(0)
    draws = [g.redraw(generator) for _ in range(2000)]
    assert_frequency([h.padding(pair[:1], 2).item() > radius for h in draws], (1 - 2 * radius / side) ** dimension)
    assert_frequency([len(h.cells(pair).unique()) == 1 for h in draws], (1 - delta.abs() / side).prod().item())


@pytest.mark.parametrize(
    ("dimension", "apart", "expected"), [(2, 0.3, 0.3197), (10, 0.2, 0.4062), (100, 0.05, 0.3304), (784, 0.02, 0.3615)]
)
def test_lazy_separation_frequency(dimension, apart, expected):
    rng = np.random.default_rng(dimension)
    pair = np.zeros((2, dimension))
    pair[1, 0] = apart
    separated = []
    for trial in range(1500):
        partition = LazyBalls(dimension, 2, 2, rng)
        # Half the trials ask one point at a time, which must not change the law.
        keys = partition.locate(pair) if trial % 2 else [partition.locate(pair[[i]]) for i in range(2)]
        separated.append((keys[0] != keys[1]).any())
    assert_frequency(separated, expected)


@pytest.mark.parametrize(
    ("p", "delta", "expected"), [(2, (0.3, 0), 0.3197), (math.inf, (0.3, 0.5), 1 - 0.6375 / (2 - 0.6375))]
)
@pytest.mark.parametrize("construction", ["lattice", "lazy"])
def test_both_constructions_separate_as_the_closed_form_says(construction, p, delta, expected):
    rng = np.random.default_rng(1)
    pair = np.array([(0, 0), delta])
    separated = []
    for _ in range(1500):
        partition = LazyBalls(2, 2, p, rng) if construction == "lazy" else Lattices.draw(2, 2, p, 4, "rejection", rng)
        keys = partition.locate(pair)
        separated.append((keys[0] != keys[1]).any())
    assert_frequency(separated, expected)


def test_the_lazy_partition_keeps_its_answers():
    z = np.random.default_rng(0).random((600, 3))
    partition = LazyBalls(3, 0.5, 2, np.random.default_rng(1))
    keys = np.concatenate([partition.locate(part) for part in np.array_split(z, 7)])
    assert (partition.locate(z[::-1])[::-1] == keys).all()


def plain_net(stream, spacing, patience):
    kept, idle = [stream[0]], 0
    for point in stream[1:]:
        covered = cdist([point], kept).min() <= spacing
        idle = idle + 1 if covered else 0
        if idle == patience:
            break
        if not covered:
            kept.append(point)
    return np.array(kept)


@pytest.mark.parametrize("lookup", ["scan", "tree"])
@pytest.mark.parametrize("patience", [math.inf, 1, 15, 200])
def test_the_net_is_that_of_the_plain_loop(lookup, patience):
    stream = np.random.default_rng(0).random((1500, 2))
    net = greedy_net(stream, 0.08, Indexer.suited_to(stream, 0.08, lookup), patience)
    assert np.array_equal(net.centres, plain_net(stream, 0.08, patience))
    assert pdist(net.centres).min() > 0.08 >= cdist(stream[: net.seen], net.centres).min(1).max()


def test_the_frozen_net_leaves_about_the_base_risk_uncovered():
    rng = np.random.default_rng(0)
    stream, fresh = rng.standard_normal((20_000, 2)), rng.standard_normal((4000, 2))
    net = greedy_net(stream, 0.3, Indexer(None), patience_for(0.02))
    assert net.seen < len(stream)
    assert (cdist(fresh, net.centres).min(1) > 0.3).mean() < 0.02


@pytest.mark.parametrize("lookup", ["scan", "tree", "auto"])
@pytest.mark.parametrize(("dimension", "offset"), [(2, 0), (12, 0), (3, 1000)])
def test_lookup_gives_the_first_ball_even_on_its_surface(lookup, dimension, offset):
    data = uniform(3000, dimension) + offset
    diameter = 0.1 if dimension == 2 else 0.25 * dimension
    partition = defend(f"ball-carving:diameter={diameter},lookup={lookup}", data)[0].partition
    centres = partition.net.centres[partition.order].astype(np.float64)
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((1000, dimension))
    directions *= (1 + rng.choice([-1e-9, 1e-9], (1000, 1))) / np.linalg.norm(directions, axis=1, keepdims=True)
    z = centres[rng.integers(len(centres), size=1000)] + partition.radius * directions
    inside = cdist(z, centres) <= partition.radius
    expected = np.where(inside.any(1), inside.argmax(1), -1)
    assert np.array_equal(partition.locate(z)[:, 0].clip(-1), expected)


def test_a_net_past_its_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr("sepbench_defenses.partition.net.MAX_NUMBERS", 2000)
    with pytest.raises(sepbench.NotApplicable, match="larger diameter"):
        defend("ball-carving:diameter=0.01", uniform(1000, 8))


@pytest.mark.parametrize("colliding", [False, True])
def test_the_table_agrees_with_a_dict(colliding, monkeypatch):
    if colliding:
        monkeypatch.setattr(Table, "_home", lambda self, keys: keys[:, 0] % 3)
    rng, table, seen = np.random.default_rng(0), Table(3), {}
    for size in (1, 5, 200, 0, 300):
        keys = rng.integers(-3, 4, (size, 3))
        for key, number in zip(map(tuple, keys), table.number(keys), strict=True):
            assert seen.setdefault(key, number) == number
    assert sorted(seen.values()) == list(range(len(table)))


def test_a_crowded_lazy_partition_still_separates_as_the_closed_form_says():
    """Pairs far enough apart to be independent, asked in many calls of one draw, in enough dimensions for products."""
    rng = np.random.default_rng(0)
    x = 0.45 * rng.standard_normal((1200, 100))
    partition = LazyBalls(100, 2, 2, rng)
    keys, moved = partition.locate(x), partition.locate(x + 0.05 * np.eye(100)[0])
    assert_frequency(keys != moved, 0.3304)
    assert (partition.locate(x) == keys).all()


def test_lazy_cells_keep_their_diameter_at_a_high_power():
    z = np.random.default_rng(0).random((200, 2))
    keys = LazyBalls(2, 0.02, 400, np.random.default_rng(1)).locate(z)
    assert cdist(z, z, "chebyshev")[keys == keys.T].max() <= 0.02


def test_the_lazy_partition_finds_near_pairs_far_from_the_origin():
    z = 1e7 + 0.3 * np.random.default_rng(0).random((400, 16))
    events = _Events(16, 2)
    events.add(z, np.ones(len(z)), z[:1], 2.0)
    assert np.array_equal(events.pairs(z[:8], np.arange(len(z)), 0.5), np.nonzero(cdist(z[:8], z) <= 0.5))


def test_the_lazy_partition_keeps_its_answers_beside_an_outlier():
    z = np.vstack([0.3 * np.random.default_rng(0).random((400, 16)), np.full(16, -1e9)])
    partition = LazyBalls(16, 1.0, 2, np.random.default_rng(1))
    keys = partition.locate(z)
    assert (np.concatenate([partition.locate(row[None]) for row in z]) == keys).all()
    assert max(np.linalg.norm(row - partition.enclosure(key)[0]) for row, key in zip(z, keys, strict=True)) <= 0.5


@pytest.mark.parametrize("name", ["cube", "lipschitz"])
def test_points_too_far_out_for_a_key_share_no_cell(name):
    g, _ = defend(f"{name}:scheme=B,diameter=0.5", uniform(50, 2))
    x = torch.tensor([[1e25, 0.5], [1e30, 0.5], [0.5, -1e30], [0.5, 0.5]])
    assert (g.cells(x) == -1).tolist() == (g(x) == sepbench.ABSTAIN).tolist() == [True, True, True, False]
