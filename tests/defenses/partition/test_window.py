"""Learned cells that see each feature clamped to a window."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, minimize

import sepbench
from sepbench_checker.files import Rejected, document
from sepbench_checker.replay import Model
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import Window, best_moves
from sepbench_defenses.neighbours.windowed import Windowed
from sepbench_defenses.partition import prototypes
from sepbench_defenses.partition.proofs import windowed_proofs
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.proofs.files import packed, proof_file
from support.baselines import NORMS, nearest_errors
from support.partitions import defend, uniform

BOX, WINDOW = sepbench.Box(0, 1), Window(0.2, 0.7)
SPEC = "voronoi:margin=polyhedron,cells=12"


@pytest.fixture(autouse=True)
def brief_training(monkeypatch):
    monkeypatch.setattr(prototypes, "LEAST_STEPS", 20)


@pytest.fixture(scope="module")
def exact():
    """A rule, some points with their labels, and the distance to an error at each."""
    numbers = uniform(14, 5)
    rule = Windowed(Sites(numbers[:8].double(), torch.arange(8) % 2, 2.0), WINDOW)
    x = (numbers[8:] * 1.4 - 0.2).clamp(0, 1)
    y = rule.sites(WINDOW(x.double()))
    return rule, x, y, np.array([distance_by_scipy(rule.sites, *pair) for pair in zip(x.double(), y, strict=True)])


def distance_by_scipy(sites, x, label):
    """The least of one quadratic program for each rival, and each choice of the outside features that move."""
    x, best = x.numpy(), math.inf
    seen, own = x.clip(WINDOW.low, WINDOW.high), sites.x[sites.y == label].numpy()
    for rival in sites.x[sites.y != label].numpy():
        faces = LinearConstraint(rival - own, (rival @ rival - (own**2).sum(1)) / 2)
        for free in map(np.array, itertools.product(*({True, inside} for inside in (x == seen).tolist()))):
            origin = np.where(free, x, seen)
            ends = Bounds(np.where(free, WINDOW.low, seen), np.where(free, WINDOW.high, seen))
            found = minimize(
                lambda u, o: ((u - o) @ (u - o), 2 * (u - o)),
                seen,
                origin,
                "SLSQP",
                True,
                bounds=ends,
                constraints=faces,
            )
            best = min(best, math.sqrt(found.fun) if found.success else math.inf)
    return best


def test_the_best_move_of_each_feature_is_the_best_on_a_fine_grid():
    x, pull = uniform(400, 1).double().view(2, 200, 1)
    pull, grid = 2 * pull - 1, torch.linspace(0, 1, 2001, dtype=torch.float64)
    profits = (2 * pull * (WINDOW(grid) - WINDOW(x)) - (grid - x) ** 2).amax(1)
    seen, costs = best_moves(pull, x, WINDOW(x), *WINDOW(grid[[0, -1]]))
    assert 2 * (pull * seen)[:, 0] - costs == pytest.approx(profits, abs=1e-6)


def test_the_bracket_holds_the_exact_distance(exact):
    rule, x, y, truth = exact
    found = rule.search(sepbench.Moves(x, L2, BOX), y, sepbench.Threat(2, (2.0,)))
    assert (rule.sites(WINDOW(found.candidate.double())) != y).all()
    assert ((found.candidate >= 0) & (found.candidate <= 1)).all()
    below, above = found.radius.numpy() / truth, (found.candidate - x).norm(dim=1).numpy() / truth
    assert below.max() <= 1 + 1e-6 and above.min() >= 1 - 1e-3
    assert below.mean() > 0.9 and above.mean() < 1.1


def test_proofs_replay_and_none_passes_a_false_claim_or_another_window(exact):
    rule, x, y, truth = exact
    radius = rule.search(sepbench.Moves(x, L2, BOX), y, sepbench.Threat(2, (2.0,))).radius * 0.97
    query = sepbench.Query(x, y, 2, BOX, 0 * radius, radius + math.inf, (2.0,), 1, aims=radius)
    proofs = windowed_proofs(rule, query)
    model = Model("cells", proofs.model.data)
    opened = Model("cells", packed(document(proofs.model.data) | {"window": np.array([-9.0, 9.0])}))
    refused = 0
    for at, proof in enumerate(proofs.files):
        claim = {"x": x[at].numpy(), "label": int(y[at]), "norm": 2, "eps": float(radius[at]), "least": 0, "most": 1}
        model.replay(proof, claim)
        (part,) = document(proof)["parts"]
        for price in (0.0, 0.5, 1.0, 2.0):
            with pytest.raises(Rejected):
                changed = proof_file(model.digest, "", [part | {"ball": price * part["ball"]}])
                model.replay(changed, claim | {"eps": truth[at] * 1.002})
        try:
            opened.replay(proof_file(opened.digest, "", [part]), claim)
        except Rejected:
            refused += 1
    assert refused


@pytest.mark.parametrize("norm", NORMS)
def test_a_built_defense_is_sound_in_every_norm(norm):
    x = uniform(400, 2)
    g, _ = defend(f"{SPEC},low=0.2,high=0.7", x, eps=0.1, box=BOX)
    points = sepbench.Split(x[:40], g(x[:40]))
    truth, _ = nearest_errors(g, points, 0.2, norm, BOX, 41)
    radius = g.certify(points.x, points.y, sepbench.Threat(norm, (0.05, 0.2))).radius
    assert truth.isfinite().any() and (radius >= 0.05).any()
    assert (radius <= truth).all() and (g.padding(points.x, norm) <= truth).all()


def test_tolls_give_the_closed_form_radius_of_a_majority_of_pixels():
    """Of 100 black pixels, over half must cross the window's 0.25 to 0.35, at a price of 0.35² each."""
    rule = Windowed(
        Sites(torch.tensor([[0.25], [0.35]]).double().repeat(1, 100), torch.arange(2), 2.0), Window(0.25, 0.35)
    )
    moves = sepbench.Moves(torch.zeros(1, 100), L2, BOX)
    radius = rule.search(moves, torch.zeros(1).long(), sepbench.Threat(2, (5.0,))).radius
    assert 0.98 * 0.35 * 50**0.5 < float(radius) <= 0.35 * 50**0.5


@pytest.mark.parametrize("spec", ["voronoi:low=0.1", f"{SPEC},low=0.5,high=0.5"])
def test_a_window_that_cannot_be_learned_is_refused(spec):
    with pytest.raises(sepbench.InputError, match="Use "):
        defend(spec, uniform(20, 2), eps=0.1)
