"""The cheap proof for a network."""

from functools import partial

import sepbench
from sepbench_defenses.verifiers.linear.margins import bound_regions, solve_linear
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.splitting import can_split, split_and_bound


def linear_bounds(
    network: Network, model: sepbench.Classifier, query: sepbench.Query, boxes: float = 400
) -> sepbench.Evidence:
    """Exact for a linear model. Otherwise one bound at each radius, or in few dimensions one for each of `boxes`.

    `query.budget` is the work for one bound. Without enough of it, some layers have only intervals.
    """
    network.check_size(query.budget)
    if network.graph.is_linear:
        return solve_linear(network, query)
    most = min(boxes, query.budget / network.least_work) if can_split(network.graph.dimension, query.box) else 1
    return split_and_bound(partial(bound_regions, network, query.budget), model, query, max(1, int(most)))
