"""Narrows the ranges that matter most, each end with parameters of its own."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import units
from sepbench_verifiers.methods.general.ascent import Relaxed, Schedule, Variable, ascend, pass_work
from sepbench_verifiers.methods.general.record import Record
from sepbench_verifiers.methods.propagation import Bounds, propagate, tighten
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.operators.base import Range, Relaxation

SCHEDULE = Schedule(6, 0.25, 0.08)


def full_work(bounds: Bounds, worth: Mapping[int, Tensor]) -> float:
    """For one region: what it takes to optimise every range that has some `worth`."""
    counts = {at: int((each > 0).sum(1).max()) for at, each in worth.items() if at > min(bounds.network.nonlinear)}
    return sum((SCHEDULE.steps + 1) * pass_work(bounds.network, at, 2 * count) for at, count in counts.items())


def tightened(old: Bounds, worth: Mapping[int, Tensor], share: float, record: Record) -> Steps[Bounds]:
    """Propagate again. That `share` of each node's bent entries is optimised, those of the most `worth` (n, size)."""
    network, relaxations = old.network, dict[int, Relaxation]()
    owner = torch.arange(len(old.regions), device=old.regions.x.device)

    def narrow(bounds: Bounds, at: int, bent: Tensor) -> Steps[None]:
        if at < min(network.nonlinear):
            return
        if record.kept:
            # A proof holds only the ranges that it has a bound for, so what intervals gained is given up.
            bounds.ranges[at] = Range(*(end.clone() for end in old.ranges[at]))
            bent = ~network.nodes[len(bounds.ranges)].operator.split(old.ranges[at])[0].isnan().T
        order = worth[at].where(bent.T, -1).argsort(dim=1, descending=True, stable=True)[:, : int(bent.sum(0).max())]
        chosen, others = order.tensor_split([math.ceil(share * order.shape[1])], 1)
        if not record.kept:
            yield from tighten(bounds, at, bent.scatter(0, chosen.T, False))
        for before, node in network.nonlinear.items():
            if before <= at and before not in relaxations:
                relaxations[before] = node.operator.relax(*bounds.inputs(before))
        relaxed = Relaxed(bounds, owner, {before: each for before, each in relaxations.items() if before <= at})
        most = 2 * block(bent.device) // sum(node.size for node in network.nodes[: at + 1]) // len(owner)
        for entries, schedule in [(chosen, SCHEDULE), (others, replace(SCHEDULE, steps=0))][: 1 + record.kept]:
            for entry in entries.tensor_split(math.ceil(entries.shape[1] / max(4, most)), 1) if entries.numel() else ():
                yield from _optimise(relaxed, at, entry, schedule, record)

    known = {at: old.ranges[at] for at in network.read}
    return (yield from propagate(network, old.regions, known=known, narrow=narrow))


def _optimise(relaxed: Relaxed, at: int, entry: Tensor, schedule: Schedule, record: Record) -> Steps[None]:
    """Narrow both ends of each region's `entry` (n, k) of a node, in place."""
    network, (low, high), count = relaxed.bounds.network, relaxed.bounds.ranges[at], entry.shape[1]
    signs = low.new_tensor([1, -1]).repeat_interleave(count)[None, :, None]
    columns, support = units(entry.repeat(1, 2)[..., None], signs, network.nodes[at].size)
    parameters, part = relaxed.start(2 * count) if schedule.steps else {}, (columns.float(), support)
    variables, work = [Variable(each) for each in parameters.values()], pass_work(network, at, 2 * entry.numel())
    yield from ascend(lambda: relaxed.least({at: part}, parameters).bound, variables, schedule, work)
    found = relaxed.least({at: (columns, support)}, parameters)
    (least, most), place = found.bound.split(count, 1), (relaxed.owner[:, None], entry)
    low[place], high[place] = torch.fmax(low[place], least), torch.fmin(high[place], -most)
    if record.kept:
        record.narrowed(at, entry, found.bound, found.passed)
    yield work
