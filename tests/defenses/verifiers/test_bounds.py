"""Every method is held against a mixed-integer program, or in ℓ2 against a search for errors."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import sepbench
from sepbench_defenses.verifiers.graph.capture import capture
from sepbench_defenses.verifiers.linear.lines import tanh_lines
from sepbench_defenses.verifiers.linear.margins import open_margins
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.proof import linear_bounds
from sepbench_defenses.verifiers.linear.propagation import propagate
from sepbench_defenses.verifiers.linear.regions import Regions, lowest
from sepbench_defenses.verifiers.search import proof
from sepbench_defenses.verifiers.search.ascent import Schedule, ascend, proved
from sepbench_defenses.verifiers.search.branching import branch_and_bound
from sepbench_defenses.verifiers.search.dual import Domains
from sepbench_defenses.verifiers.search.integer import solve_integer
from sepbench_defenses.verifiers.search.program import reduce
from support.networks import NETWORKS, PIECEWISE_LINEAR, inputs, network
from support.oracle import least_margin

UNIT_BOX = sepbench.Box(0, 1)
UNEVEN_BOX = sepbench.Box([0] * 15 + [-math.inf], [1] * 8 + [math.inf] * 8, fixed=[3])
LARGEST = {1: 4.0, 2: 1.5, math.inf: 0.6}


@cache
def read(name):
    module = network(name)
    graph = capture(module, inputs(2))
    return lambda x: module(x).argmax(1), graph, Network.of(graph, torch.device("cpu"))


def question(model, x, norm, box, steps=7):
    radii, zero = tuple(LARGEST[norm] * 1.6**-step for step in reversed(range(steps))), torch.zeros(len(x)).double()
    return sepbench.Query(x, model(x), norm, box, zero, zero + math.inf, radii, 1e9)


@pytest.mark.parametrize("norm", [1, math.inf])
@pytest.mark.parametrize("name", PIECEWISE_LINEAR)
def test_searches_prove_just_the_radii_that_the_oracle_does(name, norm, monkeypatch):
    index = list(PIECEWISE_LINEAR).index(name)
    model, graph, net = read(name)
    monkeypatch.setattr(proof, "SMALL", 256 * (index % 3 > 0))
    query = question(model, inputs(2, seed=index), norm, UNEVEN_BOX if index % 2 else UNIT_BOX)
    query = replace(query, lower=linear_bounds(net, model, query).radius)
    branched, solved = (proof.search_network(net, model, query, finish) for finish in (branch_and_bound, solve_integer))
    assert torch.equal(branched.radius, solved.radius)
    for x, y, radius, error in zip(query.x, query.y, solved.radius.tolist(), solved.candidates, strict=True):
        assert least_margin(graph, x, int(y), radius, norm, *sepbench.limits(x.double(), query.box)) > -1e-6
        if radius < query.reach:
            assert model(error[None]) != y
            assert sepbench.distance(x, error, norm) <= min(eps for eps in query.radii if eps > radius)


def margins_met(graph, regions, steps=25):
    """The least margin that Frank–Wolfe meets in each region, from several starts."""
    x, y = regions.x.repeat(8, 1), regions.y.repeat(8)
    slope, least = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).double(), []
    moved = x + sepbench.steepest(x, slope, regions.eps, regions.norm, UNIT_BOX)
    for step in range(steps):
        scores = graph(moved.requires_grad_())
        least.append(scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -math.inf).amax(1))
        (slope,) = torch.autograd.grad(least[-1].sum(), moved)
        moved = moved.detach().lerp(
            x + sepbench.steepest(x, -slope, regions.eps, regions.norm, UNIT_BOX), 2 / (step + 2)
        )
    return torch.stack(least).detach().view(-1, len(regions)).amin(0)


@pytest.mark.parametrize("name", NETWORKS)
def test_no_error_is_found_inside_a_radius_proved_in_l2(name):
    model, graph, net = read(name)
    query = question(model, inputs(6, seed=7), 2, UNIT_BOX, steps=5)
    radius = linear_bounds(net, model, query).radius
    if net.is_piecewise_linear:
        radius = proof.search_network(net, model, replace(query, lower=radius, budget=3e7), branch_and_bound).radius
    assert radius.max() > 0
    assert (margins_met(graph, replace(Regions.around(query.x, query.y, 0, 2, None), eps=radius.repeat(8))) > 0).all()


@pytest.mark.parametrize("norm", LARGEST)
@pytest.mark.parametrize("name", NETWORKS)
def test_every_neuron_stays_inside_its_range(name, norm):
    model, _, net = read(name)
    x, eps = inputs(3), LARGEST[norm] / 3
    bounds = propagate(net, Regions.around(x, model(x), eps, norm, UNIT_BOX), 1e9)
    slope = torch.randn(300, *x.shape, generator=torch.Generator().manual_seed(0)).double()
    values = net.graph.values((x + sepbench.steepest(x.double(), slope, eps, norm, UNIT_BOX)).flatten(0, 1))
    for at, node in net.activations.items():
        z = values[node.source].view(300, len(x), -1)
        assert (z + 1e-12 >= bounds.low[at].T).all() and (z <= bounds.high[at].T + 1e-12).all()


@pytest.mark.parametrize("name", ["mlp", "conv", "max-pool", "max-min"])
def test_any_multipliers_and_any_splits_give_a_valid_bound(name):
    """Each sampled input lies in the domain of its own signs, whose bound must then be below its margin."""
    model, _, net = read(name)
    x, generator = inputs(1), torch.Generator().manual_seed(0)
    bounds = propagate(net, Regions.around(x, model(x), 0.5, math.inf, UNIT_BOX), 1e9)
    margins = open_margins(bounds)
    program, goals = reduce(bounds, margins.owner[:1], margins.rival[:1])
    corners = (x + 2 * torch.randn(400, 16, generator=generator)).clamp(x - 0.5, x + 0.5).clamp(0, 1).double()
    values, signs = (corners - program.origin).T, []
    for layer in program.layers:
        z = layer.weight @ values + program.bias[layer.neurons]
        values, signs = torch.cat([values, z.relu()]), [*signs, z.sign()]
    scores = net.graph(corners)
    margin = scores[:, model(x)[0]] - scores[:, margins.rival[0]]
    assert torch.allclose(goals.weight[:, 0] @ values + goals.constant, margin, atol=1e-4)

    whole = Domains.whole(program, goals, cuts=True)[torch.zeros(400, dtype=torch.int64)]
    noise = [torch.randn(each.shape, generator=generator) for each in (whole.side, whole.share, whole.share, whole.aim)]
    split = (noise[0] < torch.linspace(-3, 3, 400)) * torch.cat(signs)
    domains = Domains(whole.goal, split.to(torch.int8), *noise[1:])
    improved = ascend(program, goals, domains, Schedule(40, 0.4, 0.02)).domains
    assert (proved(program, goals, domains) <= margin).all() and (proved(program, goals, improved) <= margin).all()
    assert proved(program, goals, improved).max() > margins.least[0]


def test_cuts_prove_what_no_choice_of_slopes_can():
    """Σ|aᵢ − bᵢ| is 0 at the corner that the linear part favours, where the chords have it at its largest."""
    first, last = torch.nn.Linear(2, 4, bias=False), torch.nn.Linear(4, 2)
    first.weight.data = torch.tensor([[1.0, -1], [-1, 1], [1, 0], [0, 1]])
    last.weight.data, last.bias.data = torch.tensor([[-1.0, -1, 2, 2], [0, 0, 0, 0]]), torch.tensor([0.1, 0])
    x = torch.full((1, 2), 0.5)
    net = Network.of(capture(torch.nn.Sequential(first, torch.nn.ReLU(), last), x), x.device)
    bounds = propagate(net, Regions.around(x, torch.tensor([0]), 0.5, math.inf, None), 1e9)
    program, goals = reduce(bounds, torch.tensor([0]), torch.tensor([1]))
    for cuts, exact in ((False, -0.9), (True, 0.1)):
        solved = ascend(program, goals, Domains.whole(program, goals, cuts), Schedule(20, 0.4, 0.1))
        assert proved(program, goals, solved.domains).item() == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("norm", [1, 2])
def test_a_linear_function_is_minimised_over_the_ball_and_the_box_together(norm):
    random = np.random.default_rng(0)
    for _ in range(10):
        normal, low, high = random.normal(size=8), -random.random(8) * (random.random(8) < 0.7), random.random(8)
        # The step is the difference of two parts that are not negative, which makes the ℓ1 norm smooth.
        found = minimize(
            lambda parts, normal=normal: normal @ (parts[:8] - parts[8:]),
            np.zeros(16),
            bounds=[(0, room) for room in (*high, *-low)],
            constraints={"type": "ineq", "fun": lambda parts: 0.9**norm - (parts**norm).sum()},
        )
        bound, step = lowest(*(torch.from_numpy(each)[:, None] for each in (normal, low, high)), 0.9, norm)
        assert found.fun - 5e-3 < bound < found.fun + 1e-5
        assert normal @ step.numpy() == pytest.approx(found.fun, abs=2e-2)


def test_tanh_lies_between_its_lines_and_touches_them():
    ends = torch.tensor([-40, -6, -1, -0.3, -1e-9, 0, 0.2, 2, 2, 500]).double()
    low, high = torch.combinations(ends).T
    lines, z = tanh_lines(low, high), torch.lerp(low, high, torch.linspace(0, 1, 20001).double()[:, None])
    for gap in (lines.above * z + lines.lift - z.tanh(), z.tanh() - lines.below * z - lines.drop):
        assert ((gap.amin(0) >= 0) & (gap.amin(0) < 1e-3)).all()
