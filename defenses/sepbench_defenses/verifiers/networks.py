"""The stages that prove networks, by the library's methods."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.reading import check_size, in_proportion, network_of, oracle_of, problems_of
from sepbench_verifiers.methods.hinges.integer import solve_integer
from sepbench_verifiers.methods.margins import Margins, first_least, margins, regions_at_once, safe_radii
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.proofs import Proof
from sepbench_verifiers.methods.propagation import propagate
from sepbench_verifiers.methods.verifier import SMALL, Searcher, Verifier
from sepbench_verifiers.methods.work import finish
from sepbench_verifiers.operators.base import UNIT
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.problems.problems import Outcome, Problems, Proved, Refuted

Attempt = Callable[[sepbench.Query, Tensor], tuple[Tensor, Tensor]]
"""For some points and a radius (n,) for each: the radius that is proved, and a likely error or a row of NaN."""


def intervals(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """A few forward passes at each radius, which suffice for a network that was trained with intervals."""
    network = network_of(target, query)
    check_size(network, query.budget)

    def attempt(part: sepbench.Query, eps: Tensor) -> tuple[Tensor, Tensor]:
        found = _bounded(network, problems_of(network, part, eps), query.budget, deep=False)
        return eps.index_fill(0, found.owner[~found.closed], 0), part.x * math.nan

    return _upward(query, attempt, regions_at_once(network)) if network.neurons else sepbench.Evidence(query.lower)


def linear_bounds(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    """Exact for a linear model. `query.budget` is for one bound; without enough, some layers have only intervals."""
    network = network_of(target, query)
    check_size(network, query.budget)

    def attempt(part: sepbench.Query, eps: Tensor) -> tuple[Tensor, Tensor]:
        problems = problems_of(network, part, eps)
        found = _bounded(network, problems, query.budget, deep=True)
        found, candidates = found[~found.closed], torch.full_like(problems.regions.x, math.nan)
        radius, distance = safe_radii(problems.regions, found)
        if len(worst := found[first_least(distance, found.owner, len(part))]):
            x, rows = problems.regions.x[worst.owner], worst.owner
            if network.neurons:
                candidates[rows] = oracle_of(target, part, eps)(rows, x + worst.step)
            else:
                # The candidate lies as far beyond the exact boundary as the certificate stops short of it.
                wider = part[rows].regions(2 * eps[rows])
                stored = 2 * UNIT * (worst.normal.abs() * (x.abs() + wider.high - wider.low)).sum(1)
                candidates[rows] = x + wider.step_into(-worst.normal, worst.constant + worst.rounding + stored)[0]
        return radius.minimum(eps), candidates

    return _upward(query, attempt, regions_at_once(network), None if network.neurons else query.goals[-1:])


def branch_and_bound(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    # In ℓ2 an easy point costs a tenth of a semidefinite program here, and a hard one more than one.
    share = 1 / 5 if query.norm == L2 and network.neurons <= SMALL and network.is_piecewise_linear else 1
    return _searched(target, query, share * in_proportion(network, query).budget)


def mixed_integer(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if query.norm == L2:
        raise sepbench.NotApplicable("an ℓ2 ball is not a linear constraint")
    if not network.is_piecewise_linear:
        raise sepbench.NotApplicable("the network is not piecewise linear")
    budget = in_proportion(network, query).budget
    return _searched(target, query, budget, partial(solve_integer, budget))


def _bounded(network: Network, problems: Problems, budget: float, *, deep: bool) -> Margins:
    bounds = finish(propagate(network, problems.regions, budget, deep=deep), sepbench.checkpoint)
    return finish(margins(bounds, problems.conditions, flat=not deep), sepbench.checkpoint)


def _searched(
    target: sepbench.Target, query: sepbench.Query, budget: float, searcher: Searcher | None = None
) -> sepbench.Evidence:
    network = network_of(target, query)
    check_size(network, budget / 4)

    def attempt(part: sepbench.Query, eps: Tensor) -> tuple[Tensor, Tensor]:
        radius, candidates = torch.zeros_like(eps), torch.full_like(part.x, math.nan)
        waiting = set(range(len(part)))

        def progress(outcomes: Sequence[Outcome[Proof]]) -> None:
            sepbench.checkpoint()
            if rows := sorted(row for row in waiting if isinstance(outcomes[row], Proved | Refuted)):
                waiting.difference_update(rows)
                for row in rows:
                    if isinstance(outcome := outcomes[row], Refuted):
                        candidates[row] = outcome.counterexample
                    else:
                        radius[row] = eps[row]
                known = part.y.new_tensor(rows)
                last = ~part[known].open(part.goals[:, known].where(part.goals[:, known] > eps[known], 0)).any(0)
                for chosen, finished in ((known[last], True), (known[~last], False)):
                    if len(chosen):
                        evidence = sepbench.Evidence(radius[chosen], candidates=candidates[chosen])
                        part[chosen].report(evidence, finished=finished)

        verifier = Verifier(network, problems_of(network, part, eps), oracle_of(target, part, eps), searcher=searcher)
        verifier.run(budget, progress=progress)
        return radius, candidates

    return _upward(query, attempt, len(query))


def _upward(query: sepbench.Query, attempt: Attempt, size: int, goals: Tensor | None = None) -> sepbench.Evidence:
    """Take each point through its open radii, `size` points at a time, until one is not proved."""
    radius, candidates = query.lower.clone(), torch.full_like(query.x, math.nan)
    going = torch.ones_like(query.y, dtype=torch.bool)
    for eps in query.goals if goals is None else goals:
        going &= (eps < query.upper) | (goals is not None)
        for rows in filter(len, (going & (radius < eps)).nonzero()[:, 0].split(max(1, size))):
            proved, found = attempt(query[rows], eps[rows])
            radius[rows], going[rows] = radius[rows].maximum(proved), proved >= eps[rows]
            candidates[rows] = found.to(candidates)
    return sepbench.Evidence(radius, candidates=candidates)
