"""Narrows the ranges of neurons, which makes every later line and cut tighter.

Each end is a bound of its own: with optimised multipliers, with the case's clause as a constraint if it has one, and by
a small branch and bound if that is asked for.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.ascent import Schedule, Solved, ascend, batch_size, batches, step_work
from sepbench_verifiers.methods.hinges.dual import Domains, Dual
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.hinges.record import Record
from sepbench_verifiers.methods.propagation import outward
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.operators.base import Range

ALONE = Schedule(8, 0.4, 0.1)
CONSTRAINED = Schedule(14, 0.25, 0.05, rows=3.0)
BRANCH = Schedule(8, 0.2, 0.05)
HELD = 2**24
PRICE = 0.2
"""Coefficients in the leaves of the trees that grow together."""


def tighten(
    program: Program,
    record: Record,
    depth: int,
    chosen: Tensor,
    cuts: bool,
    leaves: int = 1,
    given: tuple[Goals, Domains, Tensor] | None = None,
) -> Steps[Program]:
    """Narrow the `chosen` (size, cases) neurons of one layer, by trees of about so many `leaves`.

    `given` holds, for each case in turn, the goal of its clause, good multipliers for that, and their bound.
    """
    layer, part = program.layers[depth], program if given else program.before(depth)
    low, high = (end.clone() for end in program.ends)
    most = max(1, min(batch_size(part), HELD // leaves // (part.dimension + part.neurons)))
    claims = []
    for turn in (-1, 1):
        ends = high if turn < 0 else low
        todo = chosen & (low[layer.neurons] < 0) & (high[layer.neurons] > 0)
        for pairs in todo.nonzero().tensor_split(math.ceil(int(todo.sum()) / most)) if todo.any() else ():
            row, case = pairs.T
            neuron = row + layer.neurons.start
            weight, constant = turn * layer.weight.rows(row)[None], (turn * program.bias - program.error)[neuron].T
            sign = turn * (1 - 2 * program.flipped[neuron].long())
            goals = Goals(weight.contiguous(), constant, case, case * 0 - 1, program.neuron[neuron], sign)
            if given:
                own, start = given[0][case], given[1][case]
                weight = torch.nn.functional.pad(weight, (0, 0, 0, own.weight.shape[1] - weight.shape[1]))
                goals = replace(
                    goals,
                    weight=torch.cat([weight, own.weight]),
                    constant=torch.cat([constant, own.constant]),
                    clause=own.clause,
                )
                price = (PRICE * (high - low)[neuron, case] / given[2][case].abs().clamp(min=1e-9)).float()
                domains = replace(
                    start,
                    goal=torch.arange(len(case)).to(case),
                    rows=torch.cat([torch.ones_like(price)[None], start.rows * price]),
                    multiplier=start.multiplier.clamp(min=0) + start.multiplier.clamp(max=0) * price,
                )
            else:
                domains = Domains.whole(part, goals, cuts)
            domains = replace(domains, node=record.roots(case))
            least = yield from _least(part, goals, domains, record, CONSTRAINED if given else ALONE, leaves)
            # A claim leaves room for the checker's own rounding, and never passes the other end.
            least = outward(Range(least - 1e-9 * (high - low)[neuron, case], least)).low
            least = least.minimum(turn * (low if turn < 0 else high)[neuron, case])
            better = least > turn * ends[neuron, case]
            ends[neuron[better], case[better]] = turn * least[better]
            claims.append([each[better] for each in (case, goals.neuron, sign, least, domains.node)])
    return _narrowed(program, record, *map(torch.cat, zip(*claims, strict=True))) if claims else program


def _narrowed(program: Program, record: Record, case: Tensor, *claims: Tensor) -> Program:
    (neuron, sign, value, _), cases = claims, program.cases
    low, high, name = cases.low.clone(), cases.high.clone(), cases.name.clone()
    for end, side in ((low, 1), (high, -1)):
        end[neuron[sign == side], case[sign == side]] = side * value[sign == side]
    for at in case.unique().tolist() if record.kept else ():
        name[at] = record.case(int(name[at]), int(cases.clause[at]), *(each[case == at] for each in claims))
    return replace(program, cases=replace(cases, low=low, high=high, name=name))


def _least(
    program: Program, goals: Goals, roots: Domains, record: Record, schedule: Schedule, leaves: int
) -> Steps[Tensor]:
    """A lower bound on each goal. In each round, the lowest of a goal's leaves are split, until one reaches 0."""
    solved = yield from ascend(program, goals, roots, schedule)
    pool, bound, neuron, positive = _leaves([solved], None)
    first, count = (pool, bound), 1
    while count < leaves and program.neurons:
        more = min(leaves - count, max(1, count // 2))
        order = bound.argsort()
        order = order[pool.goal[order].argsort(stable=True)]
        counts = pool.goal.bincount(minlength=len(goals))
        rank = torch.arange(len(order)).to(order) - (counts.cumsum(0) - counts)[pool.goal[order]]
        taken = (rank < more) & (bound[order] < 0) & (neuron[order] >= 0)
        chosen, rest, count = order[taken], order[~taken], count + more
        if not len(chosen):
            break
        halves = pool.halves(chosen, neuron[chosen], positive[chosen])
        halves = replace(halves, node=record.split(program, pool.node[chosen], neuron[chosen]))
        parts = []
        for rows in batches(program, len(halves)):
            parts.append((yield from ascend(program, goals, halves[rows], BRANCH)))
        new, *facts = _leaves(parts, None)
        pool = Domains.joined([pool[rest], new])
        bound, neuron, positive = (
            torch.cat([old[rest], each]) for old, each in zip((bound, neuron, positive), facts, strict=True)
        )
    if count > 1:
        # Noise can leave a tree below its own root, which then stands alone.
        alone = first[1] >= torch.full_like(first[1], math.inf).scatter_reduce(0, pool.goal, bound, "amin")
        pool = Domains.joined([pool[(~alone[pool.goal]).nonzero()[:, 0]], first[0][alone.nonzero()[:, 0]]])
    least = torch.full_like(goals.constant[0], math.inf)
    for rows in batches(program, len(pool)):
        domains = record.rounded(pool[rows])
        dual = Dual(program, goals, domains, torch.float64)
        dual.backward()
        least.scatter_reduce_(0, domains.goal, dual.bound().nan_to_num(-math.inf, -math.inf), "amin")
        record.close(domains.node, record.leaves_of(program, goals, domains, domains.side))
        yield 3 * step_work(program, domains.has_cuts, len(rows))
    return least


def _leaves(parts: list[Solved], _) -> tuple[Domains, Tensor, Tensor, Tensor]:
    """The domains, their bounds, the neuron at which to split each, and that neuron's positive coefficient."""
    facts = []
    for each in parts:
        neuron = each.best(torch.arange(len(each.bound)).to(each.domains.goal))
        facts.append(
            (each.bound, neuron, torch.nn.functional.pad(each.positive, (0, 0, 1, 0)).gather(0, neuron[None] + 1)[0])
        )
    bound, neuron, positive = map(torch.cat, zip(*facts, strict=True))
    return Domains.joined([each.domains for each in parts]), bound, neuron, positive
