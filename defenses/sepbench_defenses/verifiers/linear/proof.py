"""The cheap proofs for a network."""

from functools import partial

import torch

import sepbench
from sepbench_defenses.verifiers.linear.margins import bound_regions, open_margins, regions_at_once, solve_linear
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.propagation import propagate
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.linear.splitting import can_split, split_and_bound


def interval_bounds(network: Network, query: sepbench.Query) -> sepbench.Evidence:
    """A few forward passes at each radius, which suffice for a network that was trained with intervals."""
    network.check_size(query.budget)
    radius, going = query.lower.clone(), torch.ones_like(query.y, dtype=torch.bool)
    for eps in query.radii if network.activations else ():
        chosen = (going & query.open(eps)).nonzero()[:, 0]
        for rows in chosen.split(regions_at_once(network)) if len(chosen) else ():
            regions = Regions.around(query.x[rows], query.y[rows], eps, query.norm, query.box)
            bounds = propagate(network, regions, query.budget, deep=False)
            going[rows[open_margins(bounds, flat=True).owner]] = False
            radius[rows[going[rows]]] = eps
    return sepbench.Evidence(radius)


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
