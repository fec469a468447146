"""The default verifier: every method that this package has, cheap ones first."""

from collections.abc import Sequence

import sepbench
from sepbench_defenses.verifiers import estimators, euclidean, trees
from sepbench_defenses.verifiers.linear.network import SECOND
from sepbench_defenses.verifiers.linear.proof import linear_bounds
from sepbench_defenses.verifiers.reading import network_of
from sepbench_defenses.verifiers.search.branching import branch_and_bound
from sepbench_defenses.verifiers.search.proof import search_network


def bounded(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    return linear_bounds(network_of(target, query), target, query)


def branched(target: sepbench.Target, query: sepbench.Query) -> sepbench.Evidence:
    network = network_of(target, query)
    return search_network(network, target, query, branch_and_bound)


@sepbench.verifier("auto")
def auto(setting: sepbench.Setting, *, effort: sepbench.Positive = 1.0) -> Sequence[sepbench.Method]:
    """Proves what it can about a network, trees or a linear model. `effort` scales the work for each point."""
    return [
        sepbench.Method("linear-bounds", bounded, "cheap proof", budget=effort * SECOND / 4),
        *estimators.methods(effort),
        *trees.methods(effort),
        *euclidean.methods(effort),
        sepbench.Method("branch-and-bound", branched, budget=effort * SECOND),
    ]
