"""Narrows the ranges that matter most, each end with parameters of its own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import blocks, units
from sepbench_verifiers.methods.general.ascent import Relaxed, Schedule, Variable, ascend, pass_work
from sepbench_verifiers.methods.propagation import Bounds, propagate, tighten
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.operators.base import Range

SCHEDULE = Schedule(6, 0.25, 0.08)


def full_work(bounds: Bounds, worth: Mapping[int, Tensor]) -> float:
    """For one region: what it takes to optimise every range that has some `worth`."""
    counts = {at: int((each > 0).sum(1).max()) for at, each in worth.items() if at > min(bounds.network.nonlinear)}
    return sum((SCHEDULE.steps + 1) * pass_work(bounds.network, at, 2 * count) for at, count in counts.items())


def tightened(old: Bounds, worth: Mapping[int, Tensor], share: float) -> Steps[Bounds]:
    """Propagate again. That `share` of each node's bent entries is optimised, those of the most `worth` (n, size)."""
    network = old.network

    def narrow(bounds: Bounds, at: int, bent: Tensor) -> Steps[None]:
        if at < min(network.nonlinear):
            return
        rank = worth[at].T.where(bent, -1).argsort(dim=0, descending=True, stable=True).argsort(0)
        chosen = bent & (rank < share * bent.sum(0))
        yield from tighten(bounds, at, bent & ~chosen)
        most = max(8, 2 * block(bent.device) // sum(node.size for node in network.nodes[: at + 1]))
        for entry, owner in blocks(chosen, 1, most):
            yield from _optimise(bounds, at, entry, owner)

    known = {at: old.ranges[at] for at in network.read}
    return (yield from propagate(network, old.regions, known=known, narrow=narrow))


def _optimise(bounds: Bounds, at: int, entry: Tensor, owner: Tensor) -> Steps[None]:
    network, (low, high) = bounds.network, bounds.ranges[at]
    ranges = {i: Range(*(end[owner] for end in bounds.ranges[i])) for i in network.read if i < at}
    relaxed, count = Relaxed(bounds, owner, ranges, at), entry.shape[1]
    signs = low.new_tensor([1, -1]).repeat_interleave(count)[None, :, None]
    columns, support = units(entry.repeat(1, 2)[..., None], signs, network.nodes[at].size)
    parameters, part, work = (
        relaxed.start(2 * count),
        (columns.float(), support),
        pass_work(network, at, 2 * entry.numel()),
    )
    variables = [Variable(each) for each in parameters.values()]
    yield from ascend(lambda: relaxed.least({at: part}, parameters)[0], variables, SCHEDULE, work)
    least, most = relaxed.least({at: (columns, support)}, parameters)[0].split(count, 1)
    place = (owner[:, None], entry)
    low[place], high[place] = torch.fmax(low[place], least), torch.fmin(high[place], -most)
    yield work
