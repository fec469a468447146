"""Narrows the ranges of neurons, which makes every later line and cut tighter.

Each end is a bound of its own, with optimised multipliers and, if there is work to spare, a small branch and bound.
The clause that is to be closed may serve as a constraint: a range need only hold at its counterexamples.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.ascent import (
    Schedule,
    Solved,
    ascend,
    batch_size,
    batches,
    domain_work,
    step_work,
)
from sepbench_verifiers.methods.hinges.dual import Domains, Dual, columns
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.hinges.record import Record
from sepbench_verifiers.methods.propagation import outward
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.operators.base import Range

ALONE = Schedule(6, 0.5, 0.12)
CONSTRAINED = Schedule(12, 0.25, 0.05, beta=2, share=4, aim=1, rows=3)
BRANCH = Schedule(5, 0.1, 0.03, beta=4, share=6, aim=2, rows=4)
HELD = 2**23
"""Variables in all the leaves of the trees that grow together."""
PRICE = 0.15
"""A constraint's first multiplier is this times the neuron's range, over the clause's shortfall."""


@dataclass(frozen=True)
class Constraints:
    """For each case in turn: the goal of its clause, good multipliers for that, and their bound."""

    goals: Goals
    domains: Domains
    bound: Tensor


def pass_work(program: Program, depth: int, used: Tensor, cuts: bool, constrained: bool) -> float:
    """What `tighten` takes for each leaf that it is allowed."""
    low, high = (end[program.layers[depth].neurons] for end in program.ends)
    part = program if constrained else program.before(depth)
    return 2 * int(((low < 0) & (high > 0) & used).sum()) * 2 * domain_work(part, cuts, BRANCH)


def tighten(
    program: Program,
    record: Record,
    depth: int,
    used: Tensor,
    cuts: bool,
    leaves: int,
    given: Constraints | None = None,
) -> Steps[Program]:
    """Narrow one layer in the cases that are `used`, by trees of about so many `leaves`."""
    layer, part = program.layers[depth], program if given else program.before(depth)
    low, high = (end.clone() for end in program.ends)
    most, claims = max(1, min(batch_size(part), HELD // leaves // (part.dimension + part.neurons))), []
    for turn, ends, other in ((-1, high, low), (1, low, high)):
        pairs = (used & (low[layer.neurons] < 0) & (high[layer.neurons] > 0)).nonzero()
        for row, case in (each.T for each in pairs.tensor_split(math.ceil(len(pairs) / most) or 1) if len(each)):
            neuron = row + layer.neurons.start
            weight, constant = turn * layer.weight.rows(row)[None], (turn * program.bias - program.error)[neuron].T
            sign, width = turn * (1 - 2 * program.flipped[neuron].long()), (high - low)[neuron, case]
            goals = Goals(weight.contiguous(), constant, case, case * 0 - 1, program.neuron[neuron], sign)
            goals, domains = _constrained(goals, given, width) if given else (goals, Domains.whole(part, goals, cuts))
            roots = replace(domains, node=record.roots(case))
            least = yield from _least(part, goals, roots, record, CONSTRAINED if given else ALONE, leaves)
            # A claim leaves room for a checker's own rounding, and never passes the other end.
            least = outward(Range(least - 1e-9 * width, least)).low.minimum(turn * other[neuron, case])
            better = least > turn * ends[neuron, case]
            ends[neuron[better], case[better]] = turn * least[better]
            claims.append([each[better] for each in (case, goals.neuron, sign, least, roots.node)])
    return _narrowed(program, record, *map(torch.cat, zip(*claims, strict=True))) if claims else program


def _constrained(goals: Goals, given: Constraints, width: Tensor) -> tuple[Goals, Domains]:
    """`goals` with their clauses' rows, and multipliers to start from."""
    own, start = given.goals[goals.case], given.domains[goals.case]
    weight = torch.nn.functional.pad(goals.weight, (0, 0, 0, own.weight.shape[1] - goals.weight.shape[1]))
    weight, constant = torch.cat([weight, own.weight]), torch.cat([goals.constant, own.constant])
    price = (PRICE * width / given.bound[goals.case].abs().clamp(min=1e-9)).float()
    return replace(goals, weight=weight, constant=constant, clause=own.clause), replace(
        start,
        goal=torch.arange(len(goals)).to(goals.case),
        rows=torch.cat([torch.ones_like(price)[None], start.rows * price]),
        multiplier=start.multiplier.clamp(min=0) + start.multiplier.clamp(max=0) * price,
    )


def _narrowed(program: Program, record: Record, case: Tensor, *claims: Tensor) -> Program:
    (neuron, sign, value, _), cases = claims, program.cases
    low, high, name = cases.low.clone(), cases.high.clone(), cases.name.clone()
    for end, side in ((low, 1), (high, -1)):
        end[neuron[sign == side], case[sign == side]] = side * value[sign == side]
    for at in case.unique().tolist() if record.kept else ():
        name[at] = record.case(int(name[at]), int(cases.clause[at]), *(each[case == at] for each in claims))
    return replace(program, cases=replace(cases, low=low, high=high, name=name))


@dataclass(frozen=True)
class _Leaves:
    """Domains, their bounds, the `neuron` at which to split each, and that neuron's `positive` coefficient."""

    domains: Domains
    bound: Tensor
    neuron: Tensor
    positive: Tensor

    @classmethod
    def of(cls, solved: Solved) -> "_Leaves":
        neuron = solved.best(torch.arange(len(solved.bound)).to(solved.domains.goal))
        positive = columns(torch.nn.functional.pad(solved.positive, (0, 0, 1, 0)).T, neuron[:, None] + 1)[:, 0]
        return cls(solved.domains, solved.bound, neuron, positive)

    @classmethod
    def joined(cls, parts: list["_Leaves"]) -> "_Leaves":
        facts = (torch.cat([getattr(part, each.name) for part in parts]) for each in fields(cls)[1:])
        return cls(Domains.joined([part.domains for part in parts]), *facts)

    def __getitem__(self, chosen: Tensor) -> "_Leaves":
        return _Leaves(*(getattr(self, each.name)[chosen] for each in fields(self)))


def _least(
    program: Program, goals: Goals, roots: Domains, record: Record, schedule: Schedule, leaves: int
) -> Steps[Tensor]:
    """A lower bound on each goal. In each round, the lowest of a goal's leaves are split, until all are above 0."""
    first = pool = _Leaves.of((yield from ascend(program, goals, roots, schedule)))
    count = 1
    while count < leaves:
        more, goal, order = min(leaves - count, max(1, count // 2)), pool.domains.goal, pool.bound.argsort()
        order, counts = order[goal[order].argsort(stable=True)], goal.bincount(minlength=len(goals))
        rank = torch.arange(len(order)).to(order) - (counts.cumsum(0) - counts)[goal[order]]
        taken = (rank < more) & (pool.bound[order] < 0) & (pool.neuron[order] >= 0)
        chosen, parts, count = order[taken], [pool[order[~taken]]], count + more
        halves = pool.domains.halves(chosen, pool.neuron[chosen], pool.positive[chosen])
        halves = replace(halves, node=record.split(program, pool.domains.node[chosen], pool.neuron[chosen]))
        for rows in batches(program, len(halves)):
            parts.append(_Leaves.of((yield from ascend(program, goals, halves[rows], BRANCH))))
        pool = _Leaves.joined(parts)
    if count > 1:
        # Noise can leave a tree below its own root, which then stands alone.
        goal = pool.domains.goal
        alone = first.bound >= torch.full_like(first.bound, math.inf).scatter_reduce(0, goal, pool.bound, "amin")
        pool = _Leaves.joined([pool[(~alone[goal]).nonzero()[:, 0]], first[alone.nonzero()[:, 0]]])
    least = torch.full_like(goals.constant[0], math.inf)
    for rows in batches(program, len(pool.domains)):
        domains = record.rounded(pool.domains[rows])
        dual = Dual(program, goals, domains, torch.float64)
        dual.backward()
        least.scatter_reduce_(0, domains.goal, dual.bound().nan_to_num(-math.inf, -math.inf), "amin")
        record.close(domains.node, record.leaves_of(program, goals, domains, domains.side))
        yield 2 * step_work(program, domains.has_cuts, len(rows))
    return least
