"""The dear proof for a ReLU network: optimised bounds, narrower ranges, then a complete search."""

import math
from collections.abc import Callable

import torch

import sepbench
from sepbench_defenses.verifiers.linear.margins import open_margins
from sepbench_defenses.verifiers.linear.network import Network
from sepbench_defenses.verifiers.linear.propagation import propagate
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.search.ascent import Schedule
from sepbench_defenses.verifiers.search.dual import Domains
from sepbench_defenses.verifiers.search.program import Goals, Program, TooLarge, reduce
from sepbench_defenses.verifiers.search.search import Search, Waiting

ROOT = Schedule(16, 0.35, 0.05)
SMALL = 256
"""Points share a program, and so every batch, where the network has at most this many ReLUs."""
GROUP = 256

Finish = Callable[[Search, Program, Goals, Waiting], None]
"""Decides the domains that optimised bounds leave open. A region that it does not prove must end up not alive."""


def give_up(search: Search, program: Program, goals: Goals, roots: Waiting) -> None:
    search.alive[goals.owner[roots.domains.goal]] = False


def search_network(
    network: Network, model: sepbench.Classifier, query: sepbench.Query, finish: Finish, most: float = math.inf
) -> sepbench.Evidence:
    """Take each point through its open radii, upward, until one is not proved or `query.budget` is spent.

    A point stops at once where more than `most` ReLUs may switch.
    """
    if not network.is_piecewise_linear:
        raise sepbench.NotApplicable("the network has a sigmoid or a tanh, and only ReLUs are branched on")
    network.check_size(query.budget / 4)
    radius, candidates = query.lower.clone(), torch.full_like(query.x, math.nan)
    left, going = torch.full_like(radius, query.budget), torch.ones_like(query.y, dtype=torch.bool)
    shared = network.neurons <= SMALL
    for eps in query.radii if network.activations else ():
        going &= (eps < query.upper) & (left > network.least_work)
        for rows in (going & (radius < eps)).nonzero()[:, 0].split(GROUP if shared else 1):
            if len(rows):
                regions = Regions.around(query.x[rows], query.y[rows], eps, query.norm, query.box)
                search = Search(model, regions, query.box, left[rows], shared)
                _decide(network, search, finish, most)
                radius[rows[search.alive]] = eps
                going[rows], left[rows], candidates[rows] = search.alive, search.left, search.candidates
    return sepbench.Evidence(radius, candidates=candidates)


def _decide(network: Network, search: Search, finish: Finish, most: float) -> None:
    bounds = propagate(network, search.regions, search.left / 3)
    margins = open_margins(bounds)
    unstable = sum(((bounds.low[at] < 0) & (bounds.high[at] > 0)).sum(0) for at in network.activations)
    hopeless = ~bounds.valid | (unstable > most) | (bounds.rough & (search.count(margins.owner) > 0))
    # Writing out the program costs about as much as the bounds did.
    search.left -= 2 * bounds.work
    search.alive &= ~hopeless
    owner, rival = margins.owner[search.alive[margins.owner]], margins.rival[search.alive[margins.owner]]
    if not len(owner):
        return
    try:
        program, goals = reduce(bounds, owner, rival)
    except TooLarge:
        search.alive[owner] = False
        return
    # Cuts need the corners of the box to be valid inputs.
    domains = Domains.whole(program, goals, cuts=search.regions.norm == math.inf)
    roots = search.narrow(program, goals, domains, ROOT)
    if len(roots.domains):
        finish(search, program, goals, roots)
