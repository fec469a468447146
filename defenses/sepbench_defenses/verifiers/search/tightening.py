"""Narrows the range of each neuron with optimised bounds, which makes every later line and cut tighter."""

from dataclasses import replace

import torch

from sepbench_defenses.verifiers.search.ascent import Schedule, proved
from sepbench_defenses.verifiers.search.dual import Domains
from sepbench_defenses.verifiers.search.program import Goals, Program
from sepbench_defenses.verifiers.search.search import BATCH, Search, domain_work

SCHEDULE = Schedule(8, 0.4, 0.1)
SHARE = 0.3
"""Of a region's work, the most that one layer may take."""


def tightened(search: Search, program: Program, cuts: bool) -> Program:
    """`program` with narrower ranges, in the layers and for the live regions that can afford it."""
    for depth in range(1, len(program.layers)):
        program = _layer(search, program, depth, cuts)
    return program


def _layer(search: Search, program: Program, depth: int, cuts: bool) -> Program:
    layer, before = program.layers[depth], program.before(depth)
    low, high = program.low.clone(), program.high.clone()
    unstable = (low[layer.neurons] < 0) & (high[layer.neurons] > 0) & search.alive
    unstable &= 2 * unstable.sum(0) * domain_work(before, cuts, SCHEDULE) <= SHARE * search.left
    for pairs in unstable.nonzero().split(max(16, BATCH // layer.inputs.stop // 2)):
        if not len(pairs):
            break
        (rows, place), owner = pairs[:, 0].unique(return_inverse=True), pairs[:, 1]
        weight, neuron = layer.weight.rows(rows)[:, place], pairs[:, 0] + layer.neurons.start
        bias, error = program.bias[neuron, 0], program.error[neuron, 0]
        goals = Goals(torch.cat([weight, -weight], 1), torch.cat([bias - error, -bias - error]), owner.repeat(2))
        batches = search.solve(before, goals, Domains.whole(before, goals, cuts), SCHEDULE)
        least, most = torch.cat([proved(before, goals, solved.domains) for solved in batches]).chunk(2)
        low[neuron, owner], high[neuron, owner] = low[neuron, owner].fmax(least), high[neuron, owner].fmin(-most)
    return replace(program, low=low, high=high)
