"""Checks that a network's proof closes every clause everywhere in its region.

A counterexample meets all rows of some clause: each row's *excess*, weights·y − limit, is at most 0. A clause is closed
on a set where the excesses, weighted by multipliers λ ≥ 0, sum to more than 0.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sepbench_checker.files import NotReplayable, Rejected, require
from sepbench_checker.leaves import Reduced
from sepbench_checker.program import Bounds, Layer, blocks, finite
from sepbench_checker.regions import Region
from sepbench_checker.rounding import MAX_TERMS, SLACK, Array, dot

BOXES = 256
"""Parts of the box that are bounded together."""


@dataclass(frozen=True)
class Problem:
    """No input of `region` meets any of the `clauses` (clauses, rows, outputs + 1), whose rows end in limits."""

    region: Region
    clauses: Array

    def combined(self, clause: Array, multipliers: Array, bounds: Bounds, owner: Array) -> tuple[Array, Array]:
        """The weights on the outputs, and the constant, of each sum of excesses. Clause −1 is none."""
        multipliers = multipliers.astype(float).clip(0) * (clause >= 0)[:, None]
        require(multipliers.shape[1] < MAX_TERMS, "a bound has too many multipliers")
        rows = self.clauses[clause][:, np.arange(multipliers.shape[1]).clip(max=self.clauses.shape[1] - 1)]
        total, size = np.einsum("kr,kro->ok", multipliers, rows), np.einsum("kr,kro->ok", multipliers, abs(rows))
        last = bounds.layers[-1].own
        outputs = np.maximum(abs(bounds.low[last]), abs(bounds.high[last]))[:, owner]
        return total[:-1], -total[-1] - SLACK * (dot(size[:-1], outputs) + size[-1])

    def closes(self, clause: Array, multipliers: Array, bounds: Bounds, owner: Array) -> None:
        for part in blocks(len(clause), len(bounds.low)):
            weights, constant = self.combined(clause[part], multipliers[part], bounds, owner[part])
            found = finite(bounds.least_output(weights, owner[part]) + constant)
            require((found > 0).all(), f"a bound that should be above 0 is {found.min():.3g}")


def check(layers: list[Layer], problem: Problem, proof: dict[str, Any]) -> None:
    if proof["splits"] not in ("inputs", "neurons"):
        raise NotReplayable(f"the proof rests on {proof['splits']}")
    (_split_inputs if proof["splits"] == "inputs" else _split_neurons)(layers, problem, proof)


def _tree(proof: dict[str, Any]) -> tuple[list[Array], Array]:
    """A node that is split has the children `child`, at or below its `point`, and `child` + 1, at or above it."""
    variable, child = np.stack([proof["variable"], proof["child"]]).astype(int)
    split = (variable >= 0).nonzero()[0]
    shared = np.diff(np.sort(child[split])) < 2
    require((child[split] > split).all() and not shared.any(), "its splits do not form a tree")
    return [variable, child], np.asarray(proof["point"], float).reshape(len(variable))


def _split_inputs(layers: list[Layer], problem: Problem, proof: dict[str, Any]) -> None:
    ((feature, child), point), region = _tree(proof), problem.region
    node, clause = np.stack([proof["node"], proof["clause"]]).astype(int)
    require((np.diff(node) >= 0).all() and (clause >= 0).all(), "its bounds are out of order")
    stack = [(np.zeros(1, int), region.least, region.most, np.ones((len(problem.clauses), 1), bool))]
    while stack:
        if len((top := stack.pop())[0]) > BOXES:
            stack.append(tuple(each[..., BOXES:] for each in top))  # type: ignore[arg-type]
        nodes, least, most, still = (each[..., :BOXES].copy() for each in top)
        still[:, region.empty(least, most)] = False
        first, last = np.searchsorted(node, nodes), np.searchsorted(node, nodes, "right")
        if len(here := ((first < last) & still.any(0)).nonzero()[0]):
            closings = np.concatenate([np.arange(first[each], last[each]) for each in here])
            owner, lines = np.repeat(np.arange(len(here)), (last - first)[here]), proof["lines"][first[here]]
            hints: dict[str, Array] = {
                name: proof[name][lines].T.astype(float) for name in ("below", "above") if name in proof
            }
            hints = hints or {"below": np.unpackbits(proof["alpha"][lines], 1).T}
            boxes, sums = (layers, region, least[:, here], most[:, here]), (clause[closings], proof["rows"][closings])
            try:
                problem.closes(*sums, Bounds.of(*boxes, hints), owner)
            except Rejected:
                # The prover's intervals are a little wider, so it may have narrowed a range that was stable here.
                every = np.full(hints["below"].shape, np.inf)
                problem.closes(*sums, Bounds.of(*boxes, hints | {"low": every, "high": -every}), owner)
            still[clause[closings], here[owner]] = False
        if len(split := np.flatnonzero(still.any(0))):
            require((feature[nodes[split]] >= 0).all(), "its leaves do not cover the input set")
            at, cut = (feature[nodes[split]], np.arange(len(split))), point[nodes[split]]
            above, below, whole = least[:, split], most[:, split], region.whole[at[0], 0]
            below[at] = np.minimum(below[at], np.where(whole, np.floor(cut), cut))
            above[at] = np.maximum(above[at], np.where(whole, np.ceil(cut), cut))
            lower = (child[nodes[split]], least[:, split], below, still[:, split])
            upper = (lower[0] + 1, above, most[:, split], still[:, split])
            stack.append(tuple(np.concatenate(both, -1) for both in zip(lower, upper, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Case:
    """Ranges that hold at every counterexample to `clause`, or everywhere if that is −1."""

    clause: int
    low: Array
    high: Array


@dataclass(frozen=True)
class Leaf:
    """Where its `splits` hold, at counterexamples to `clause`, `sign`·z[`goal`] ≥ `bound`. With a sign of 0, there are
    none if the bound is above 0."""

    clause: int
    goal: int
    sign: int
    bound: float
    splits: set[tuple[int, float, int]]


def _split_neurons(layers: list[Layer], problem: Problem, proof: dict[str, Any]) -> None:
    region, d = problem.region, len(problem.region.least)
    hints: dict[str, Array] = {
        name: proof[name].astype(float).reshape(-1, 1) for name in ("low", "high", "below", "above") if name in proof
    }
    root, plain = Bounds.of(layers, region, region.least, region.most, hints), proof["clause"].astype(int)
    problem.closes(plain, proof["rows"], root, 0 * plain)
    (variable, child), point = ([each.tolist() for each in _tree(proof)[0]], proof["point"].astype(float).tolist())
    ends, cases, leaves = proof["leaf"].tolist(), [Case(-1, root.low, root.high)], dict[int, Leaf]()

    def lowest(start: int, clause: int, goal: int, sign: int) -> float:
        """What the tree from node `start` proves of sign·z[goal]: infinity if `clause` has no counterexample."""
        least, path, stack = np.inf, list[Any](), [(start, 0, (-1, 0.0, 0))]
        while stack:
            node, depth, split = stack.pop()
            path[depth:] = [split]
            if variable[node] >= 0:
                stack += [
                    (child[node] + (side > 0), depth + 1, (variable[node], point[node], side)) for side in (-1, 1)
                ]
                continue
            require(leaf := leaves.get(ends[node]), "its leaves do not cover the input set")
            assert leaf
            require(leaf.clause in (-1, clause) and leaf.splits <= {*path}, "a leaf assumes more than its branch does")
            if leaf.sign:
                require((leaf.goal, leaf.sign) == (goal, sign), "a leaf bounds another neuron than its tree")
                least = min(least, leaf.bound)
            elif not leaf.bound > 0:
                require(sign, f"a bound that should be above 0 is {leaf.bound:.3g}")
                least = -np.inf
        return least

    @cache
    def reduced(number: int) -> tuple[Case, Reduced]:
        case = cases[proof["programs"][number]["case"]]
        return case, Reduced.of(root, case.low, case.high, proof["programs"][number]["roles"])

    for step in proof["steps"]:
        case = cases[step["case"]]
        if "root" in step:  # Narrower ranges.
            clause, narrow = int(step["clause"]), {1: case.low.copy(), -1: -case.high}
            require(case.clause in (-1, clause), "a range is used for another clause than its own")
            for start, goal, sign, claim in zip(
                *(step[name].tolist() for name in ("root", "goal", "sign", "bound")), strict=True
            ):
                require(goal >= 0 and np.isfinite(claim), "a claimed range is malformed")
                narrow[sign][d + goal] = max(narrow[sign][d + goal, 0], min(claim, lowest(start, clause, goal, sign)))
            cases.append(Case(clause, narrow[1], -narrow[-1]))
            continue
        origin, program = reduced(step["program"])
        clause, goal, sign = np.stack([step["clause"], step["goal"], np.sign(step["sign"])]).astype(int)
        require(
            all(each.clause in (-1, mine) for each in (case, origin) for mine in {*clause.tolist()}),
            "a range is used for another clause than its own",
        )
        weights, constant = problem.combined(clause, step["rows"], root, 0 * clause)
        bounds = finite(program.lowest(case.low, case.high, weights, step | {"goal": goal, "sign": sign}) + constant)
        claims = zip(clause.tolist(), goal.tolist(), sign.tolist(), bounds.tolist(), strict=True)
        found = [Leaf(*each, set()) for each in claims]
        for (owner, neuron, side), at in zip(step["assumed"].astype(int).tolist(), step["at"].tolist(), strict=True):
            if abs(side) == 1:
                found[owner].splits.add((neuron, at, side))
        leaves.update(enumerate(found, len(leaves)))

    roots = dict(zip(proof["closed"].tolist(), proof["root"].tolist(), strict=True))
    for clause in set(range(len(problem.clauses))) - {*plain.tolist()}:
        require(clause in roots, f"it leaves clause {clause} of the property open")
        require(lowest(roots[clause], clause, 0, 0) == np.inf, f"it leaves clause {clause} of the property open")
