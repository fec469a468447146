"""Proofs and attacks for more cubes than can be listed, against a list of them all."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import sepbench
from sepbench_datasets.hard import OwnModel
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.search import majority
from sepbench_defenses.partition.search.inquiry import Reach
from sepbench_defenses.partition.search.strides import Strides
from sepbench_defenses.partition.votes import Ballot
from support.partitions import defend, uniform

NORMS = [1.0, 2.0, math.inf]
SEARCH = "sepbench_defenses.partition.search.cubes"


def cubes_in_reach(cubes, moves, eps, row):
    """The keys of the cubes whose nearest input is allowed, out of a block around the point."""
    x, (low, high) = moves.x[row].double(), (end[row].double() for end in moves.limits)
    around = torch.arange(-math.ceil(eps / cubes.side), math.ceil(eps / cubes.side) + 1)
    keys = torch.cartesian_prod(*[around] * len(x)).numpy() + cubes.locate(x[None].numpy())
    corners = torch.from_numpy(cubes.corner(keys))
    nearest = x.clamp(corners, corners + cubes.side)
    close = moves[row : row + 1].distance(nearest[:, None])[:, 0] <= eps
    return keys[(close & ((low <= nearest) & (nearest <= high)).all(1)).numpy()]


@pytest.mark.parametrize("unit", [(), (1.0, 0.3, 0.0, 0.7)])
@pytest.mark.parametrize("eps", [0.08, 0.4])
@pytest.mark.parametrize("norm", NORMS)
def test_the_knapsack_brackets_the_best_cube(norm, eps, unit):
    threat, rng = sepbench.Threat(norm, (eps,)), np.random.default_rng(0)
    moves = sepbench.Moves(uniform(8, 4), threat.norm, sepbench.Box(0, 1), replace(threat.rules, unit=unit))
    cubes = Cubes(0.15, rng.random(4))
    strides = Strides.of(Reach(moves, eps, Frame(4)), np.arange(8), cubes, 1e-12)
    gains, down, up = torch.from_numpy(rng.standard_normal((3, 8, 5, 4)))
    upper, found, by_one = strides.highest(gains), strides.best(gains), strides.highest_by_one(down, up)
    true = torch.zeros_like(upper)
    for row in range(8):
        steps = (torch.from_numpy(cubes_in_reach(cubes, moves, eps, row)) - strides.keys[row]).double()
        true[row] = (gains[row] @ steps.T).amax(1)
        assert (found[row, :, None] == steps).all(2).any(1).all()
        assert (
            (down[row] @ (steps < 0).double().T + up[row] @ (steps > 0).double().T).amax(1) <= by_one[row] + 1e-12
        ).all()
    assert (true <= upper).all()
    assert upper.sum() < 1.6 * true.sum()
    assert (found * gains).sum() > 0.9 * true.sum()


def network(curved):
    with sepbench.global_seed(0):
        bend = torch.nn.Tanh if curved else torch.nn.ReLU
        module = torch.nn.Sequential(
            torch.nn.Linear(4, 8), bend(), torch.nn.Linear(8, 8), bend(), torch.nn.Linear(8, 3)
        )
    module.requires_grad_(False)[0].weight *= 4
    module[4].bias -= module(uniform(200, 4)).mean(0)
    return module


def contest(kind, norm, eps, votes):
    """A classifier, its setting, and points all over its classes."""
    if kind in ("relu", "tanh"):
        base, x, box, side = (
            network(kind == "tanh"),
            uniform(24, 4),
            sepbench.Box(0, 1),
            0.12 if kind == "relu" else 0.05,
        )
    else:
        base, box, side = OwnModel(2, kind), None, 0.25 if kind == "nearest" else 0.004
        x = uniform(24, 4) * torch.tensor([2.0, 2, 2, 2]) + torch.tensor([1.7, -1, -1, -1])
        x = (
            x
            if kind == "nearest"
            else torch.nn.functional.normalize(uniform(24, 4) - 0.5) * (0.98 + 0.04 * uniform(24, 1))
        )
    spec, classes = f"cube:scheme=B,diameter={side},p=inf,votes={votes}", 3 if box else 2
    g, setting = defend(
        spec, x, base, eps=eps * side, norm=norm, box=box, classes=classes, truth=sepbench.Model(base, classes)
    )
    return g, setting, x


@pytest.fixture
def unlisted(monkeypatch):
    monkeypatch.setattr(f"{SEARCH}.cell_limit", lambda *_, **__: 0)
    monkeypatch.setattr(f"{SEARCH}._MOST_CELLS", 0)
    monkeypatch.setattr(f"{SEARCH}._cross_nearest_faces", lambda *_: None)


def labels_in_reach(g, setting, x):
    """For each point, the labels of its cubes."""
    cubes, moves, (eps,) = g.partition, setting.moves(x), setting.threat.eps
    return [g.predict(cubes.corner(cubes_in_reach(cubes, moves, eps, row)) + cubes.side / 2) for row in range(len(x))]


@pytest.mark.usefixtures("unlisted")
@pytest.mark.parametrize("eps", [0.4, 1.3])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["relu", "tanh", "nearest", "negative"])
def test_a_proven_voter_gives_the_label_in_every_cube(kind, norm, eps, monkeypatch):
    g, setting, x = contest(kind, norm, eps, 9)
    cubes, y, seen = g.partition, g(x), []
    name = "_by_bounds" if setting.box else "_by_symmetry"
    prove = getattr(majority, name)
    monkeypatch.setattr(majority, name, lambda *given: seen.append((given[-2], prove(*given))) or seen[-1][1])
    monkeypatch.setattr(f"{SEARCH}.climb", lambda *_: None)
    monkeypatch.setattr(f"{SEARCH}._inherit", lambda *_: None)
    certified = g.certify(x, y, setting.threat).radius > 0
    ((seats, proven),) = seen
    loyal = torch.zeros_like(proven)
    for row in range(len(x)):
        keys = torch.from_numpy(cubes_in_reach(cubes, setting.moves(x), setting.threat.eps[0], row))
        answers = setting.base((seats.voters + cubes.side * keys[:, None].double()).flatten(0, 1))
        loyal[row] = (answers.view(len(keys), -1) == y[row]).all(0)
    assert not (proven & ~loyal).any()
    assert loyal.sum() / 8 < proven.sum() < loyal.numel()
    safe = torch.tensor(
        [(labels == int(own)).all() for labels, own in zip(labels_in_reach(g, setting, x), y, strict=True)]
    )
    assert certified.any()
    assert not (certified & ~safe).any()


@pytest.mark.parametrize("width", [3, 4])
def test_a_voter_is_proven_through_a_convolution_as_through_its_matrix(width):
    """A patch of 3×3 has as many entries as the smaller image, but in other places."""
    d, nn, x = width**2, torch.nn, uniform(40, width**2)
    with sepbench.global_seed(0):
        image = nn.Sequential(nn.Unflatten(1, (1, width, width)), nn.Conv2d(1, 2, 3, padding=1), nn.Flatten())
        matrix, last = nn.Linear(d, 2 * d).requires_grad_(False), nn.Linear(2 * d, 2).requires_grad_(False)
    matrix.bias.copy_(image.requires_grad_(False)(torch.zeros(1, d))[0])
    matrix.weight.copy_((image(torch.eye(d)) - matrix.bias).T)
    last.bias -= last(image(x).relu()).mean(0)
    proven = []
    for first in (image, matrix):
        spec, module = "cube:scheme=B,diameter=0.1,p=inf,votes=30", nn.Sequential(first, nn.ReLU(), last)
        g, setting = defend(spec, x, module, eps=0.05, classes=2, truth=sepbench.Model(module, 2))
        strides = Strides.of(Reach(setting.moves(x), 0.05, Frame(d)), np.arange(len(x)), g.partition, 0.0)
        seats = majority._Seats(strides, torch.from_numpy(g._labels.b.voters), g.partition.side, 0.0)
        proven.append(majority._by_bounds(g._constancy.blurred(0.0), seats, g(x)))
    assert 0.1 < proven[1].double().mean() < 0.9
    assert torch.equal(*proven)


def test_loyal_voters_carry_a_cell_however_the_others_vote():
    ballot = Ballot(6, 2, 2)
    for loyal in itertools.product([False, True], repeat=6):
        ballots = [votes for votes in itertools.product([0, 1], repeat=6) if all(itertools.compress(votes, loyal))]
        wins = all(votes[0] if votes[0] == votes[1] else sum(votes) > 3 for votes in ballots)
        assert ballot.carried(np.array([loyal]))[0] == wins


@pytest.mark.usefixtures("unlisted")
@pytest.mark.parametrize("norm", NORMS)
def test_the_gradient_leads_to_a_wrong_cube(norm):
    g, setting, x = contest("relu", norm, 1.3, "auto")
    y = g(x)
    breakable = torch.tensor(
        [(labels != int(own)).any() for labels, own in zip(labels_in_reach(g, setting, x), y, strict=True)]
    )
    witness = g.candidates(x, y, setting.threat)
    found = sepbench.distance(witness, x, norm) <= setting.threat.eps[0]
    assert (g(witness[found]) != y[found]).all()
    assert found.sum() >= 0.85 * breakable.sum() > 0


@pytest.mark.usefixtures("unlisted")
def test_a_module_without_a_gradient_is_still_searched():
    class Foreign(torch.nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.numpy()[:, :2])

    x = uniform(10, 4)
    g, setting = defend(
        "cube:scheme=B,diameter=0.1", x, Foreign(), eps=0.1, classes=2, truth=lambda x: x[:, :2].argmax(1)
    )
    assert g.candidates(x, g(x), setting.threat).isnan().all()


def test_no_voter_of_the_papers_cubes_falls_into_the_ball_at_the_origin():
    """Class +1 can be moved onto the base model's errors, and countless cubes meet them."""
    built = sepbench.build("hard:n=20,train=50,unlabeled=100", "cube:scheme=B,diameter=0.5", eps=(1.0, 2.1))
    points = built.task.test
    radius = built.classifier.certify(points.x, points.y, built.setting.threat).radius
    assert radius.tolist() == [2.1 if label else 1.0 for label in points.y]
