"""The stage for trees, forests and boosted trees."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.own_units import CLOSE, OwnUnits
from sepbench_defenses.verifiers.tree_proofs import StoredTrees
from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.problems.problems import Problems, Unknown
from sepbench_verifiers.trees.ensemble import NONE, Cuts, Ensemble
from sepbench_verifiers.trees.readers import reader_of
from sepbench_verifiers.trees.search import TreeSearch

WORK = 1e8
"""For each point at `effort=1`: three seconds at most. Few points need a tenth of it."""
REPORT = 3e7
"""The work between two reports of progress."""
PROBED = 512
"""The most splits at which the trees are checked against the estimator."""


def methods(effort: float) -> list[sepbench.Method]:
    """The search runs before the attacks, since it finds errors faster than they can without gradients."""
    options = {"budget": WORK * effort, "pointwise": True, "aware": True, "proofs": tree_proofs}
    return [sepbench.Method("tree-search", tree_search, "cheap proof", **options)]  # type: ignore[arg-type]


def tree_search(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """A proof or an error for each point and radius, unless the point's budget runs out first."""
    own, cuts = _read(target, query)
    radius, candidates, errors = torch.zeros_like(query.lower), torch.full_like(query.x, math.nan), own.values.copy()
    start, work = 0, 0.0
    for point, (search, _) in enumerate(_searches(own, cuts)):
        radius[point], errors[point], work = search.lower, search.error, work + search.work
        if work > REPORT or point == len(query) - 1:
            done = slice(start, point + 1)
            if len(broken := start + (errors[done] != own.values[done]).any(1).nonzero()[0]):
                candidates[broken] = own.features(errors[broken], broken)
                _check(own, cuts.ensemble, candidates[broken], broken)
            radius[done] = own.radii(radius[done], done)
            query[done].report(sepbench.Evidence(radius[done], candidates=candidates[done]))
            start, work = point + 1, 0.0
    return sepbench.Evidence(radius, candidates=candidates)


def tree_proofs(target: sepbench.Target, query: sepbench.Query) -> sepbench.Proofs:
    """The same search, written down."""
    if query.rules.spread:
        # The checker knows whole numbers only among features that were not scaled.
        query = replace(query, rules=replace(query.rules, integers=()))
    own, cuts = _read(target, query)
    if (key := (StoredTrees, cuts.ensemble)) not in target.notes:
        target.notes[key] = StoredTrees.of(own, cuts.ensemble)
    stored, aims = target.notes[key], (query.goals[-1] + own.blur).tolist()
    files = [
        stored.proof(own, point, cuts.ensemble.splits.right(row), search.proof if search.lower >= aims[point] else None)
        for point, (search, row) in enumerate(_searches(own, cuts, proofs=True))
    ]
    return sepbench.Proofs(sepbench.StoredModel("trees", stored.file), files)


def _read(target: sepbench.Target, query: sepbench.Query) -> tuple[OwnUnits, Cuts]:
    own = OwnUnits.of(target, query, reader_of, "an ensemble of trees")
    ensemble = own.copy(Ensemble)
    if (key := (ensemble, own.whole.tobytes())) not in target.notes:
        target.notes[key] = Cuts.of(ensemble, own.whole)
        _check(own, ensemble, *_probes(own, target.notes[key]))
    _check(own, ensemble, *own.samples())
    return own, target.notes[key]


def _searches(own: OwnUnits, cuts: Cuts, *, proofs: bool = False) -> Iterator[tuple[TreeSearch, Floats]]:
    """For each point, a search that has done what it can, and the numbers that the trees compare there."""
    query, ensemble = own.query, cuts.ensemble
    goals, rows = query.goals + own.blur, ensemble.compared(own.fitted.prepared(own.rows))
    # Where each point has a radius of its own, the region is twice as wide, so that a cheap bound may prove more.
    regions = own.regions((goals[-1] * (1 if query.aims is None or proofs else 2)).minimum(query.upper + own.blur))
    problems = Problems(regions, own.conditions(first_wins=ensemble.exact))
    for point, row in enumerate(rows):
        judge = partial(_judge, own, ensemble, row, point)
        search = TreeSearch(cuts, problems[torch.tensor([point])], row, judge, proofs=proofs)
        _settle(search, goals[:, point].tolist(), query[point : point + 1])
        yield search, row


def _settle(search: TreeSearch, goals: list[float], query: sepbench.Query) -> None:
    """Decide the goals of one point, from the least."""
    for goal in goals:
        while True:
            lower, upper = max(search.lower, float(query.lower)), min(search.upper, float(query.upper))
            radius = upper * (1 - 1e-9) if goal * (1 - CLOSE) < upper <= goal else goal
            if not lower < radius < upper:
                break
            if isinstance(search.run(query.budget, radius, sepbench.checkpoint), Unknown):
                return


def _judge(own: OwnUnits, ensemble: Ensemble, row: Floats, point: int, values: Floats) -> bool:
    """Whether an input that nearly ties is an error. It is taken for one if no float32 input reaches its leaves."""
    x = own.features(values[None], np.array([point]))
    asked, given = (
        ensemble.sides(row, each, own.free[point]) for each in (values, own.fitted.values(own.rows_at(x))[0])
    )
    answer, goal = own.answers(x)[0], own.query.target
    wrong = answer != int(own.query.y[point]) if goal is None else answer == goal
    return bool(wrong or (ensemble.leaves(asked) != ensemble.leaves(given)).any())


def _check(own: OwnUnits, ensemble: Ensemble, x: Tensor, points: Ints) -> None:
    """Hold the trees, with their cuts, against the estimator's scores and the original's answers at `x`."""
    for start in range(0, len(x), 1024):
        part, free = x[start : start + 1024], own.free[points[start : start + 1024]]
        rows = own.rows_at(part)
        prepared = own.fitted.prepared(rows)
        sides = map(ensemble.sides, ensemble.compared(prepared), own.fitted.values(rows), free)
        ours = np.stack([ensemble.scores(each) for each in sides])
        close = np.abs(ours - ensemble.reading.scores(prepared)).max() <= ensemble.rounding
        if not close or own.differs(part, ours, ensemble.rounding / 2):
            raise own.refused("the estimator's answers are not those of its trees")


def _probes(own: OwnUnits, cuts: Cuts) -> tuple[Tensor, Ints]:
    """Pairs of inputs that reach a split and lie just on either side of it, and the points that they come from."""
    inner = (cuts.cut != NONE).nonzero()[0]
    splits = inner[np.linspace(0, len(inner) - 1, min(PROBED, len(inner))).astype(np.int64)]
    points, nodes = np.arange(len(splits)).repeat(2) % len(own.query), cuts.ensemble.children[splits].flatten()
    if not len(nodes):
        return own.query.x[:0], points
    # Each starts where its sibling lies, and so stops at the very cut.
    siblings = cuts.toward(nodes.reshape(-1, 2)[:, ::-1].flatten(), own.values[points], own.free[points])
    return own.features(cuts.toward(nodes, siblings, own.free[points]), points), points
