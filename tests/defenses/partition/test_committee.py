"""Several learned partitions that answer by their sum of squared distances."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, minimize

import sepbench
from sepbench_defenses.neighbours import contest
from sepbench_defenses.neighbours.committee import Committee
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import OPEN, Window
from sepbench_defenses.partition import prototypes
from sepbench_verifiers.problems.norms import L2
from support.baselines import NORMS, nearest_errors
from support.partitions import defend, uniform

BOX, WINDOW = sepbench.Box(0, 1), Window(0.2, 0.7)
SPEC = "voronoi:margin=polyhedron,cells=12,members=3"


@pytest.fixture(autouse=True)
def brief_training(monkeypatch):
    monkeypatch.setattr(prototypes, "LEAST_STEPS", 20)


def members_of(sizes, dimension, labels):
    return [Sites(uniform(size, dimension, size).double(), torch.arange(size) % labels, 2.0) for size in sizes]


def search(rule, x, y, eps):
    return rule.search(sepbench.Moves(x, L2, BOX), y, sepbench.Threat(2, eps))


def distance_by_scipy(members, x, label):
    """Every team is a site of one large diagram. The least of one quadratic program for each of the rival's."""

    def teams(chosen):
        every = np.array(list(itertools.product(*(each.x[each.y == chosen].numpy() for each in members))))
        return every.sum(1), (every**2).sum((1, 2)) / 2

    (own, own_halves), x = teams(label), x.double().numpy()
    best = math.inf
    for rival, half in zip(*teams(1 - label), strict=True):
        faces = LinearConstraint(rival - own, half - own_halves)
        found = minimize(
            lambda u: ((u - x) @ (u - x), 2 * (u - x)),
            x,
            method="SLSQP",
            jac=True,
            bounds=Bounds(0, 1),
            constraints=faces,
        )
        best = min(best, math.sqrt(found.fun) if found.success else math.inf)
    return best


@pytest.fixture(scope="module")
def exact():
    """A rule whose members differ in size, some points with their labels, and the distance to an error at each."""
    members, x = members_of([5, 6, 7], 6, 2), uniform(10, 6)
    rule = Committee.of(members, OPEN)
    y = rule(x)
    return rule, x, y, [distance_by_scipy(members, row, int(label)) for row, label in zip(x, y, strict=True)]


def test_the_answer_is_the_label_with_the_least_sum_of_squared_distances():
    members, x = members_of([7, 9, 14], 4, 3), uniform(300, 4)
    squares = [torch.cdist(WINDOW(x.double()), each.x).square() for each in members]
    sums = [
        sum(own[:, each.y == label].amin(1) for own, each in zip(squares, members, strict=True)) for label in range(3)
    ]
    assert torch.equal(Committee.of(members, WINDOW)(x), torch.stack(sums).argmin(0))


def test_a_label_that_one_member_lacks_can_still_win():
    members = [*members_of([9], 2, 3), *members_of([8], 2, 2)]
    assert Committee.of(members, OPEN)(uniform(300, 2)).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("eps", [1.001, 1e30, 1e154, 1e308])
def test_no_radius_beyond_the_true_one_is_proved_by_overflow(eps):
    member = Sites(torch.tensor([[0.0], [1.0]]).double().repeat(1, 4), torch.arange(2), 2.0)
    moves, threat = sepbench.Moves(torch.zeros(1, 4), L2, None), sepbench.Threat(2, (0.999, eps))
    assert Committee.of([member] * 3, OPEN).search(moves, torch.zeros(1).long(), threat).radius == 0.999


def test_the_bracket_is_tight_around_the_exact_distance(exact):
    rule, x, y, truth = exact
    for row, label, distance in zip(x.split(1), y.split(1), truth, strict=True):
        found = search(rule, row, label, (0.95 * distance, 1.0001 * distance, 1.1 * distance))
        assert found.radius == 0.95 * distance
        assert rule(found.candidate) != label and (found.candidate - row).norm() <= 1.1001 * distance


def test_too_many_teams_prove_nothing_false(exact, monkeypatch):
    """Without the first dive, the search itself must keep the winning team or give up."""
    monkeypatch.setattr(contest, "TEAMS", 1)
    monkeypatch.setattr(contest, "_DIVES", 0)
    rule, x, y, truth = exact
    for row, label, distance in zip(x.split(1), y.split(1), truth, strict=True):
        assert search(rule, row, label, (1.0001 * distance,)).radius == 0


def test_tolls_give_the_closed_form_radius_of_a_majority_of_pixels():
    """Of 100 black pixels, over half must cross the window's 0.25 to 0.35, at a price of 0.35² each."""
    member = Sites(torch.tensor([[0.25], [0.35]]).double().repeat(1, 100), torch.arange(2), 2.0)
    rule, least = Committee.of([member] * 2, Window(0.25, 0.35)), 0.35 * 50**0.5
    assert search(rule, torch.zeros(1, 100), torch.zeros(1).long(), (0.9 * least, 1.001 * least)).radius == 0.9 * least


@pytest.mark.parametrize("window", ["", ",low=0.2,high=0.7"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_built_defense_is_sound_in_every_norm(norm, window):
    x = uniform(400, 2)
    g, _ = defend(SPEC + window, x, eps=0.1, box=BOX)
    points = sepbench.Split(x[:30], g(x[:30]))
    truth, _ = nearest_errors(g, points, 0.2, norm, BOX, 41)
    radius = g.certify(points.x, points.y, sepbench.Threat(norm, (0.02, 0.05, 0.1, 0.2))).radius
    assert truth.isfinite().any() and (radius >= 0.05).any()
    assert (radius <= truth).all()


def test_members_are_learned_apart_and_a_blank_gets_no_answer():
    g, _ = defend(f"{SPEC},low=0,high=1", uniform(400, 2), eps=0.1, box=BOX)
    first, second, _ = g.committee.sites.unbind(1)
    assert not torch.equal(first, second)
    x = torch.tensor([[math.nan, 0.5], [-math.inf, 0.5], [0.1, 0.5]])
    assert g(x).tolist() == [sepbench.ABSTAIN, sepbench.ABSTAIN, 0]
    assert g.certify(x, torch.zeros(3).long(), sepbench.Threat(2, (0.01,))).radius.tolist() == [0, 0, 0.01]


def test_members_need_the_euclidean_trainer():
    with pytest.raises(sepbench.InputError, match="Use margin=polyhedron"):
        defend("voronoi:members=2", uniform(20, 2), eps=0.1)
