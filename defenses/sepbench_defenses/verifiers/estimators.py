"""The stage for linear estimators, and the graph of a perceptron."""

import math
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.own_units import CLOSE, OwnUnits
from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.estimators.halfspaces import Halfspaces
from sepbench_verifiers.estimators.linear import LinearModel, is_linear
from sepbench_verifiers.estimators.perceptron import extended, is_perceptron
from sepbench_verifiers.estimators.pipeline import Fitted, refuse, taken
from sepbench_verifiers.graph.graph import Graph, Input, Node
from sepbench_verifiers.methods.work import SECOND, Steps, finish, limited
from sepbench_verifiers.operators.affine import Affine, moved
from sepbench_verifiers.operators.base import FINE_UNIT, UNIT, Range
from sepbench_verifiers.operators.maps import Gather
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.problems import Problems, Proved, Refuted

BLOCK = 2**20
SEARCHED = 64
"""Points between two reports of progress, where each may need a search."""


def methods(effort: float) -> list[sepbench.Method]:
    """The answer has a closed form, but among whole numbers and for a target. Only then does `effort` count."""
    return [
        sepbench.Method(
            "linear-estimator", nearest_boundary, "cheap proof", budget=effort * SECOND, pointwise=True, aware=True
        )
    ]


def nearest_boundary(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Each point's distance to the nearest error, up to the largest radius, and that error."""
    own = OwnUnits.of(target, query, is_linear, "a linear estimator")
    model = own.copy(LinearModel)
    radius, candidates = torch.zeros_like(query.lower), torch.full_like(query.x, math.nan)
    _check(own, model, *own.samples())
    at_once = max(1, BLOCK // model.weight.size)
    at_once = min(at_once, SEARCHED) if query.rules.integers or query.target is not None else at_once
    for start in range(0, len(query), at_once):
        part = slice(start, start + at_once)
        radius[part], candidates[part] = _solve(own, model, part)
        query[part].report(sepbench.Evidence(radius[part], candidates=candidates[part]))
    return sepbench.Evidence(radius, candidates=candidates)


def _solve(own: OwnUnits, model: LinearModel, part: slice) -> tuple[Tensor, Tensor]:
    query, points = own.query[part], np.arange(len(own.query))[part]
    goals = (query.goals + own.blur[part]).cpu()
    regions = own.regions(2 * goals[-1], part)
    problems = Problems(regions, _lost_duels(own, part) if model.duels else own.conditions(part))
    if not len(problems.conditions):
        return own.radii(regions.eps, part), torch.full_like(query.x, math.nan)
    outputs, error = model.outputs(taken(own.rows, points), regions.high.maximum(-regions.low).numpy())
    halfspaces = Halfspaces.of(problems, model.weight, outputs, error)
    radius, short, past = halfspaces.nearest(regions)
    found, errors = radius <= goals[-1], (regions.x + past).numpy()
    if regions.whole is not None or problems.conditions.width > 1:
        for row in found.nonzero()[:, 0].tolist():
            lower, upper = max(float(radius[row]), float(query.lower[row])), float(query.upper[row])
            radii = [goal for goal in goals[:, row].tolist() if lower < goal < upper]
            steps = _search(own, halfspaces[halfspaces.owner == row], points[row], radii, radius[row], errors[row])
            finish(limited(steps, query.budget), sepbench.checkpoint)
    candidates = own.features(errors, points)
    _check(
        own,
        model,
        torch.cat([candidates, own.features((regions.x + 0.999 * short).numpy(), points)]),
        np.tile(points, 2),
    )
    return own.radii(radius, part), candidates.where(found.to(candidates.device)[:, None], math.nan)


def _search(
    own: OwnUnits, halfspaces: Halfspaces, point: int, radii: list[float], lower: Tensor, error: Floats
) -> Steps[None]:
    """Decide one point's `radii` from the least, and write down the `lower` that is proved and the nearest `error`."""
    for radius in radii:
        outcome = yield from halfspaces.decide(region := own.regions(lower.new_tensor(radius), slice(point, point + 1)))
        if isinstance(outcome, Proved):
            lower.fill_(radius)
            continue
        if isinstance(outcome, Refuted):
            error[:] = outcome.counterexample.numpy()
            if region.length(outcome.counterexample - region.x) > radius * (1 - CLOSE) > lower:
                nearer = yield from halfspaces.decide(own.regions(region.eps * (1 - CLOSE), slice(point, point + 1)))
                error[:] = nearer.counterexample.numpy() if isinstance(nearer, Refuted) else error
        return


def _lost_duels(own: OwnUnits, part: slice) -> Conditions:
    """A class that wins all its duels is the answer."""
    labels = list(own.source.labels)
    duels = list(enumerate(combinations(labels, 2)))
    return Conditions.of(
        [
            [[Inequality({at: 1.0 if y == pair[0] else -1.0})] for at, pair in duels if y in pair]
            for y in own.query.y[part].tolist()
        ]
    )


def _check(own: OwnUnits, model: LinearModel, x: Tensor, points: Ints) -> None:
    """Hold the formula around the `points` against the estimator's scores and the original's answers at `x`."""
    rows = own.rows_at(x)
    moves = own.fitted.values(rows) - own.values[points]
    ours, error = model.outputs(taken(own.rows, points), np.abs(moves))
    ours += moves @ model.weight.T
    if model.duels:
        # As scores: each class's lead in its worst duel, which is positive for one class at most.
        first, second = np.array(list(combinations(range(classes := len(own.source.labels)), 2))).T
        leads = np.full((len(x), classes, classes), math.inf)
        leads[:, first, second], leads[:, second, first] = ours - error, -ours - error
        differs = own.differs(x, leads.min(2) > 0, 0)
    else:
        theirs = np.reshape(own.fitted.final.decision_function(own.fitted.prepared(rows)), (len(x), -1))
        last = slice(-theirs.shape[1], None)
        differs = own.differs(x, ours, error) or not (np.abs(ours[:, last] - theirs) <= error[:, last]).all()
    if differs:
        raise own.refused("the estimator's answers are not those of its coefficients")


def perceptron_graph(target: sepbench.Target, query: sepbench.Query) -> Graph:
    """The graph of the target's `MLPClassifier`, from features to scores. Raises `NotApplicable` if it has none."""
    x, model = query.x, target.model
    own = OwnUnits.of(
        target,
        sepbench.Query(x, query.y, query.norm, None, query.lower, query.upper, query.radii, 0),
        is_perceptron,
        "a network",
    )
    if (own.feature < 0).any() or (query.box and query.box.missing):
        raise sepbench.NotApplicable("the perceptron reads categories or missing values")
    assert model is not None

    def picked(index: Ints, weight: Floats, size: int) -> Gather:
        return Gather(query.lower.new_tensor(weight)[:, None], query.y.new_tensor(index)[:, None], size)

    def graph_of(fitted: Fitted) -> Graph:
        # A cell that has not moved has the user's own value, which its feature rounds.
        shift, rounding = query.lower.new_tensor(own.shift), 2 * UNIT + FINE_UNIT
        given = Affine(
            (picked(own.feature, own.spread, x.shape[1]),), shift, rounding, 2 * fitted.unit * shift.abs() + 1e-30
        )
        nodes = extended([Node(Input(x.shape[1], x.device)), Node(given, (0,))], fitted, x.device)
        # A class that the estimator lacks scores 1 less than its first.
        present = np.arange(model.classes)[:, None] == own.source.labels
        each, lacking = picked(present.argmax(1), np.ones(len(present)), nodes[-1].size), present.any(1) - 1.0
        return Graph((*nodes, Node(moved(each, bias=query.lower.new_tensor(lacking)), (len(nodes) - 1,))))

    return own.copy(graph_of)


def check_perceptron(graph: Graph, target: sepbench.Target, x: Tensor) -> None:
    """Raises `Unsupported` unless the original's answers at `x` are ones that the graph allows."""
    assert target.model is not None
    low, high = graph.intervals(Range(x.double(), x.double()))[-1]
    possible = high.gather(1, target.model(x)[:, None])[:, 0] >= low.amax(1)
    refuse(not possible.all(), "the estimator's answers are not those of its weights")
