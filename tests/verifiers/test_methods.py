"""Every method is held against a mixed-integer program, against samples, or in ℓ2 against a search for errors."""

import math
import time
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.methods import verifier
from sepbench_verifiers.methods.euclidean.semidefinite import semidefinite_bounds
from sepbench_verifiers.methods.euclidean.stretch import Stretch
from sepbench_verifiers.methods.hinges.ascent import Schedule, ascend
from sepbench_verifiers.methods.hinges.dual import Domains, Dual
from sepbench_verifiers.methods.hinges.integer import solve_integer
from sepbench_verifiers.methods.hinges.learning import needed
from sepbench_verifiers.methods.hinges.program import Cases, reduce
from sepbench_verifiers.methods.margins import margins
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import propagate
from sepbench_verifiers.methods.verifier import Verifier
from sepbench_verifiers.methods.work import SECOND, finish
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.problems import Problems, Proved, Refuted, Unknown
from sepbench_verifiers.problems.regions import Regions
from support.networks import NETWORKS, PIECEWISE_LINEAR, inputs, network
from support.oracle import least_margin

LARGEST = {1: 4.0, 2: 1.5, math.inf: 0.6}


@cache
def read(name):
    graph = capture(network(name), inputs(2))
    return graph, Network.of(graph)


def robustness(graph, regions):
    return Problems.robustness(regions, graph(regions.x).argmax(1), graph.outputs)


def verifier_of(graph, problems, **options):
    def oracle(problem, x):
        return x.where(problems.conditions.met(graph(x), problem)[:, None], math.nan)

    return Verifier(graph, problems, oracle, **options)


def ladder(x, norm, steps, least=0.0, most=1.0):
    """One point, at growing radii."""
    radii = torch.tensor([LARGEST[norm] * 1.6**-step for step in reversed(range(steps))])
    return Regions.around(x.expand(steps, -1), radii, norm, least, most)


@pytest.mark.parametrize("norm", [1, math.inf])
@pytest.mark.parametrize("name", PIECEWISE_LINEAR)
def test_searches_prove_just_the_radii_that_the_oracle_does(name, norm, monkeypatch):
    index, (graph, _) = list(PIECEWISE_LINEAR).index(name), read(name)
    monkeypatch.setattr(verifier, "SMALL", 256 * (index % 3 > 0))
    monkeypatch.setattr(verifier, "SEVERAL", 0)
    x, least, most = inputs(1, seed=index).double(), torch.zeros(16).double(), torch.ones(16).double()
    if index % 2:
        least[15], most[8:], least[3], most[3] = -math.inf, math.inf, x[0, 3], x[0, 3]
    problems = robustness(graph, regions := ladder(x, norm, 7, least, most))
    branched = verifier_of(graph, problems, proofs=index % 2 > 0).run(SECOND)
    solved = verifier_of(graph, problems, searcher=partial(solve_integer, SECOND)).run(SECOND)
    assert not any(isinstance(each, Unknown) for each in branched)
    assert all(type(a) is type(b) for a, b in zip(branched, solved, strict=True) if not isinstance(b, Unknown))
    count, label = sum(isinstance(each, Proved) for each in branched), int(graph(x).argmax())
    if count:
        assert least_margin(graph, x[0], label, float(regions.eps[count - 1]), norm, least, most) > 0
    for at, outcome in enumerate(branched[count:], count):
        move = outcome.counterexample - x
        assert graph(x + move).argmax() != label and regions[[at]].length(move) <= regions.eps[at] * (1 + 1e-9)


def margins_met(problems, graph, steps=25):
    """The least margin that Frank–Wolfe meets in each region, from several starts."""
    problem = torch.arange(len(problems)).repeat(8)
    regions, least = problems.regions[problem], []

    def corner(slope):
        room = torch.where(slope > 0, regions.high, -regions.low)
        return regions.x + regions.norm.steepest(slope, room, regions.eps)

    moved = corner(torch.randn(regions.x.shape, generator=torch.Generator().manual_seed(0)).double())
    for step in range(steps):
        least.append(problems.conditions.margin(graph(moved.requires_grad_()), problem))
        moved = moved.detach().lerp(corner(-torch.autograd.grad(least[-1].sum(), moved)[0]), 2 / (step + 2))
    return torch.stack(least).detach().view(-1, len(problems)).amin(0)


@pytest.mark.parametrize("name", NETWORKS)
def test_no_error_is_found_inside_a_radius_proved_in_l2(name):
    graph, _ = read(name)
    x = inputs(4, seed=7).repeat(4, 1)
    problems = robustness(graph, Regions.around(x, LARGEST[2] * 2.0 ** -(torch.arange(16) // 4), 2, 0, 1))
    proved = torch.tensor([isinstance(each, Proved) for each in verifier_of(graph, problems).run(1e7)])
    assert proved.any() and (margins_met(problems, graph)[proved] > 0).all()


@pytest.mark.parametrize("norm", LARGEST)
@pytest.mark.parametrize("name", NETWORKS)
def test_every_node_stays_inside_its_range(name, norm):
    _, net = read(name)
    regions = Regions.around(inputs(3), LARGEST[norm] / 3, norm, 0, 1, 0.5 + inputs(3, seed=1))
    bounds = finish(propagate(net, regions))
    step = regions.lowest(torch.randn(3, 200, 16, generator=torch.Generator().manual_seed(0)).double())[1]
    step = step * (regions.eps[:, None] / regions.length(step)).clamp(max=1)[..., None]
    for value, (low, high) in zip(
        net.graph.values((regions.x[:, None] + step).flatten(0, 1)), bounds.ranges, strict=True
    ):
        value = value.view(3, 200, -1)
        assert (value + 1e-12 >= low[:, None]).all() and (value <= high[:, None] + 1e-12).all()


def program_of(net, problems):
    """For the first clause that linear bounds leave open."""
    bounds, zero = finish(propagate(net, problems.regions)), torch.zeros(1, dtype=torch.int64)
    found = finish(margins(bounds, problems.conditions))
    cases, found = Cases(zero, zero - 1, zero, *(end.T for end in bounds.neurons())), found[~found.closed]
    return *finish(reduce(bounds, cases, problems.conditions, found.clause[:1], zero)), found


def exactly(program, goals, domains):
    dual = Dual(program, goals, domains, torch.float64)
    dual.backward()
    return dual


@pytest.mark.parametrize("name", ["mlp", "conv", "max-pool", "max-min"])
def test_any_multipliers_and_any_splits_give_a_valid_bound_and_a_valid_cut(name):
    """Each sampled input lies in the domain of its own signs, whose bound must then be below its margin."""
    (graph, net), x, generator = read(name), inputs(1), torch.Generator().manual_seed(0)
    problems = robustness(graph, Regions.around(x, 0.5, math.inf, 0, 1))
    program, goals, found = program_of(net, problems)
    corners = (x + 2 * torch.randn(400, 16, generator=generator)).clamp(x - 0.5, x + 0.5).clamp(0, 1).double()
    values, signs = (corners - program.origin).T, []
    for layer in program.layers:
        z = layer.weight @ values + program.bias[layer.neurons]
        values, signs = torch.cat([values, z.relu()]), [*signs, z.sign()]
    margin = problems.conditions[goals.clause.repeat(400)].excess(graph(corners))[:, 0]
    assert torch.allclose(goals.weight[0, :, 0] @ values + goals.constant[0], margin, atol=1e-4)

    whole, signs = Domains.whole(program, goals, cuts=True)[torch.zeros(400, dtype=torch.int64)], torch.cat(signs)
    noise = [torch.randn(each.shape, generator=generator) for each in (whole.side, whole.share, whole.share, whole.aim)]
    side = ((noise[0] < torch.linspace(-3, 3, 400)) * signs).to(torch.int8)
    domains = replace(whole, side=side, multiplier=noise[1], share=noise[2], aim=noise[3])
    improved = exactly(program, goals, finish(ascend(program, goals, domains, Schedule(40, 0.4, 0.02))).domains)
    assert (exactly(program, goals, domains).bound() <= margin).all() and (improved.bound() <= margin).all()
    assert improved.bound().max() > found.least[0]

    # With some of its splits dropped, a bound that is lower by the slack holds for all inputs that have the others.
    slack = torch.full_like(margin, float(margin.std()) / 4)
    kept = needed(improved, side, slack).double()
    inside = kept.T @ signs == kept.abs().sum(0)[:, None]
    assert kept.abs().sum() < side.abs().sum() and ((improved.bound() - slack)[:, None] <= margin)[inside].all()


def test_cuts_prove_what_no_choice_of_slopes_can():
    """Σ|aᵢ − bᵢ| is 0 at the corner that the linear part favours, where the chords have it at its largest."""
    first, last = torch.nn.Linear(2, 4, bias=False), torch.nn.Linear(4, 2)
    first.weight.data = torch.tensor([[1.0, -1], [-1, 1], [1, 0], [0, 1]])
    last.weight.data, last.bias.data = torch.tensor([[-1.0, -1, 2, 2], [0, 0, 0, 0]]), torch.tensor([0.1, 0])
    x = torch.full((1, 2), 0.5)
    graph = capture(torch.nn.Sequential(first, torch.nn.ReLU(), last), x)
    program, goals, _ = program_of(Network.of(graph), robustness(graph, Regions.around(x, 0.5, math.inf)))
    for cuts, exact in ((False, -0.9), (True, 0.1)):
        solved = finish(ascend(program, goals, Domains.whole(program, goals, cuts), Schedule(20, 0.4, 0.1)))
        assert exactly(program, goals, solved.domains).bound().item() == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("way", ["inputs", "hinges"])
def test_a_clause_is_closed_by_its_rows_together(way, monkeypatch):
    """In the plane, the least max(y₀, y₁) is found on a grid. Neither output alone stays above it."""
    monkeypatch.setattr(verifier, "SEVERAL", 24 * (way == "inputs"))
    with torch.random.fork_rng():
        torch.manual_seed(3)
        layers = (
            torch.nn.Linear(2, 12),
            torch.nn.ReLU(),
            torch.nn.Linear(12, 12),
            torch.nn.ReLU(),
            torch.nn.Linear(12, 2),
        )
    graph = capture(torch.nn.Sequential(*layers), torch.zeros(2, 2), scores=False)
    y = graph(torch.cartesian_prod(*[torch.linspace(-2, 2, 201)] * 2))
    rows = [{0: 1.0, 1: 1.0}, {0: -1.0, 1: 0.5}]
    both = y @ y.new_tensor([[1, -1], [1, 0.5]])
    centre, gap = both.mean(0), float(both.std()) / 20
    least = float((both - centre).amax(1).min())
    assert ((both - centre).amin(0) < least - 2 * gap).all()
    clauses = [
        [[Inequality(row, float(at) + least + shift) for row, at in zip(rows, centre, strict=True)]]
        for shift in (-gap, gap)
    ]
    problems = Problems(Regions.boxes(torch.full((2, 2), -2), torch.full((2, 2), 2)), Conditions.of(clauses))
    outcomes = verifier_of(graph, problems).run(SECOND)
    assert isinstance(outcomes[0], Proved) and not isinstance(outcomes[1], Proved)
    assert way != "inputs" or isinstance(outcomes[1], Refuted)


def test_a_search_that_is_continued_ends_as_one_that_was_not_stopped():
    graph, _ = read("conv")
    problems = robustness(graph, ladder(inputs(1, seed=3), math.inf, 7))
    paused, whole = verifier_of(graph, problems), verifier_of(graph, problems).run(SECOND)
    assert paused.run(deadline=time.monotonic()) == [Unknown()] * 7
    assert Unknown() in paused.run(1e4)
    assert [type(each) for each in paused.run(SECOND)] == [type(each) for each in whole]
    assert {type(each) for each in whole} == {Proved, Refuted}


def test_nothing_is_proved_where_the_network_may_overflow():
    layer = torch.nn.Linear(16, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[1e20], [0]]).expand(2, 16), torch.tensor([1.0, 0])
    graph = capture(layer, inputs(2))
    problems = robustness(graph, Regions.around(inputs(2), torch.tensor([0.5, 1e20]), math.inf, 0))
    safe, huge = verifier_of(
        graph, replace(problems, regions=problems.regions.within(problems.regions.low * 0, problems.regions.high))
    ).run(1e7)
    assert isinstance(safe, Proved) and isinstance(huge, Unknown)


def test_an_overflow_is_not_hidden_by_a_later_step_that_scales_it_down():
    def module(x):
        return x * 1e35 * 1e-35

    x = torch.tensor([[2e4, 1e4]])
    graph = capture(module, x / 1e4)
    assert module(x).isinf().all()
    assert isinstance(verifier_of(graph, robustness(graph, Regions.around(x, 1, math.inf))).run(1e7)[0], Unknown)


def unrefuted(module, regions, limit):
    """What the mixed-integer program says of "the output is at most `limit`", with an oracle that confirms nothing."""
    problems = Problems(regions, Conditions.of([[[Inequality({0: 1.0}, limit)]]]))
    graph, searcher = capture(module, regions.x, scores=False), partial(solve_integer, 10 * SECOND)
    return Verifier(graph, problems, lambda _, x: x * math.nan, searcher=searcher).run(10 * SECOND)[0]


@pytest.mark.parametrize("steps", [100, 1e6])
def test_the_mixed_integer_program_counts_weights_that_are_too_small_for_its_solver(steps):
    """Together, 400 whole features with weights of 9e-10 can lower the output by 3.6e-7 a step."""
    weight, most = torch.full((401, 1), 9e-10).double(), torch.full((401,), steps).double()
    weight[0], most[0] = 1, 0
    x = torch.zeros(1, 401).double()
    regions = Regions.around(x, steps, math.inf, -most, most + 1, whole=torch.ones(401, dtype=torch.bool))
    assert isinstance(unrefuted(lambda x: x @ weight, regions, -3.5e-7 * steps), Unknown)


def test_the_mixed_integer_program_does_not_take_an_l2_ball_for_an_l1_ball():
    regions = Regions.around(torch.zeros(1, 4).double(), 1, 2)
    assert isinstance(unrefuted(lambda x: x.sum(1, keepdim=True), regions, -1.5), Unknown)


def test_the_semidefinite_program_does_not_take_a_box_for_an_l2_ball():
    regions = Regions.around(torch.zeros(1, 4), 1, math.inf)
    net = Network.of(capture(lambda x: -x.relu().sum(1, keepdim=True), regions.x, scores=False))
    problems, left = Problems(regions, Conditions.of([[[Inequality({0: 1.0}, -3.5)]]])), regions.eps * SECOND
    steps = semidefinite_bounds(Stretch(net.graph, regions.norm), net, problems, lambda _, x: x * math.nan, left)
    assert finish(steps) == [Unknown()]
