"""The default verifier: every method that this package has, cheap ones first."""

from collections.abc import Sequence
from dataclasses import replace

import sepbench
from sepbench_defenses.verifiers import estimators, euclidean, trees
from sepbench_defenses.verifiers.linear.network import SECOND
from sepbench_defenses.verifiers.linear.proof import interval_bounds, linear_bounds
from sepbench_defenses.verifiers.linear.splitting import MAX_DIMENSION, can_split
from sepbench_defenses.verifiers.reading import network_of
from sepbench_defenses.verifiers.search.branching import branch_and_bound
from sepbench_defenses.verifiers.search.integer import FEW, solve_integer
from sepbench_defenses.verifiers.search.proof import SMALL, search_network


def intervals(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    return interval_bounds(network_of(target, query), query)


def bounded(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    return linear_bounds(network_of(target, query), target, query)


def branched(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if query.norm == 2 and network.neurons <= SMALL:
        # An easy point costs a tenth of a semidefinite program here, and a hard one more than one.
        query = replace(query, budget=query.budget / 5)
    return search_network(network, target, network.in_proportion(query), branch_and_bound)


def solved(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if query.norm == 2:
        raise sepbench.NotApplicable("an ℓ2 ball is not a linear constraint")
    return search_network(network, target, network.in_proportion(query), solve_integer, FEW)


def split(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if not can_split(network.graph.dimension, query.box):
        raise sepbench.NotApplicable(f"more than {MAX_DIMENSION} features can move")
    query = network.in_proportion(query)
    return linear_bounds(network, target, query, query.budget / network.least_work)


@sepbench.verifier("auto", default=True)
def auto(setting: sepbench.Setting, *, effort: sepbench.Positive = 1.0) -> Sequence[sepbench.Method]:
    """Proves what it can about a network, trees or a linear model. `effort` scales the work for each point."""
    lipschitz, balls, semidefinite = euclidean.methods(effort)
    return [
        lipschitz,
        sepbench.Method("intervals", intervals, "cheap proof", budget=effort * SECOND / 4),
        sepbench.Method("linear-bounds", bounded, "cheap proof", budget=effort * SECOND / 4),
        *estimators.methods(effort),
        *trees.methods(effort),
        balls,
        sepbench.Method("branch-and-bound", branched, budget=effort * SECOND),
        semidefinite,
        sepbench.Method("mixed-integer", solved, budget=effort * SECOND),
        sepbench.Method("input-splitting", split, budget=effort * SECOND),
    ]
