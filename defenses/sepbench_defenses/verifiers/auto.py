"""The default verifier: every method that this package has, cheap ones first."""

from collections.abc import Sequence
from dataclasses import replace

import sepbench
from sepbench_defenses.verifiers import estimators, euclidean, trees
from sepbench_defenses.verifiers.linear.network import SECOND, Network
from sepbench_defenses.verifiers.linear.proof import linear_bounds
from sepbench_defenses.verifiers.linear.splitting import MAX_DIMENSION, can_split
from sepbench_defenses.verifiers.reading import network_of
from sepbench_defenses.verifiers.search.branching import branch_and_bound
from sepbench_defenses.verifiers.search.integer import FEW, solve_integer
from sepbench_defenses.verifiers.search.proof import search_network

FULL_SIZE = 4e5
"""The `least_work` of a network of about 150,000 weights."""
LEAST_SHARE = 0.1


def bounded(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    return linear_bounds(network_of(target, query), target, query)


def branched(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    return search_network(network, target, _in_proportion(network, query), branch_and_bound)


def solved(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if query.norm == 2:
        raise sepbench.NotApplicable("an ℓ2 ball is not a linear constraint")
    return search_network(network, target, _in_proportion(network, query), solve_integer, FEW)


def split(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    if not can_split(network.graph.dimension, query.box):
        raise sepbench.NotApplicable(f"more than {MAX_DIMENSION} features can move")
    query = _in_proportion(network, query)
    return linear_bounds(network, target, query, query.budget / network.least_work)


def _in_proportion(network: Network, query: sepbench.Query) -> sepbench.Query:
    """A small network gets less work: its whole evaluation takes seconds, and a search gains little by going on."""
    return replace(query, budget=query.budget * min(1.0, max(LEAST_SHARE, network.least_work / FULL_SIZE)))


@sepbench.verifier("auto")
def auto(setting: sepbench.Setting, *, effort: sepbench.Positive = 1.0) -> Sequence[sepbench.Method]:
    """Proves what it can about a network, trees or a linear model. `effort` scales the work for each point."""
    return [
        sepbench.Method("linear-bounds", bounded, "cheap proof", budget=effort * SECOND / 4),
        *estimators.methods(effort),
        *trees.methods(effort),
        *euclidean.methods(effort),
        sepbench.Method("branch-and-bound", branched, budget=effort * SECOND),
        sepbench.Method("mixed-integer", solved, budget=effort * SECOND),
        sepbench.Method("input-splitting", split, budget=effort * SECOND),
    ]
