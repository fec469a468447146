"""Branch and bound that cuts the range of any nonlinear node's input (Shi et al. 2025).

A narrower range gives a tighter relaxation. It is also a constraint, which enters the bound with a multiplier β:
above 0 for the low end, and below 0 for the high end (Wang et al. 2021).
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Part, units
from sepbench_verifiers.methods.general.ascent import Least, Relaxed, Schedule, Variable, ascend, pass_work
from sepbench_verifiers.methods.general.record import Record
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import TIE, first_least
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.pile import Pile
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.operators.base import Range
from sepbench_verifiers.operators.planes import Planes
from sepbench_verifiers.problems.conditions import Conditions

JOINT_GAP = 0.02
"""Stands for the gap of an operator that mixes its entries, as a share of an input's range."""
ONE_SIDED = 0.1
NARROWEST = 1e-6
"""A range is not cut once it is this share of the root's."""


@dataclass(frozen=True)
class Domains:
    """One in each row. Ranges and `beta` cover the nodes that are `read`, and `parameters` the nonlinear nodes."""

    goal: Tensor
    node: Tensor
    """In the record."""
    low: Tensor
    high: Tensor
    beta: Tensor
    rows: Tensor
    """The logarithms of the multipliers of the clause's rows, up to a constant."""
    parameters: Tensor

    def __len__(self) -> int:
        return len(self.goal)

    def __getitem__(self, chosen: Tensor) -> "Domains":
        return Domains(*(getattr(self, each.name)[chosen] for each in fields(self)))

    @classmethod
    def joined(cls, parts: list["Domains"]) -> "Domains":
        return cls(*(torch.cat([getattr(part, each.name) for part in parts]) for each in fields(cls)))


class Trees:
    """A tree for each of the `clauses`, which have those `numbers` within their problems."""

    def __init__(self, judge: Judge, bounds: Bounds, clauses: Conditions, numbers: Tensor, record: Record) -> None:
        self.judge, self.bounds, self.clauses, network = judge, bounds, clauses, bounds.network
        self.numbers, self.record = numbers, record
        self.pile: Pile[Domains] = Pile(judge, clauses.owner)
        self.sizes = [network.nodes[at].size for at in network.read]
        self.whole = Range(*(torch.cat([bounds.ranges[at][end] for at in network.read], 1) for end in (0, 1)))
        self.followers = _followers(network)
        record.kept &= not self.followers
        self.batch = max(4, min(512, 2 * block(clauses.owner.device) // sum(node.size for node in network.nodes)))

    def roots(self, goal: Tensor) -> Domains:
        low, high = (end[self.clauses.owner[goal]] for end in self.whole)
        rows, node = torch.zeros_like(self.clauses.limit[goal], dtype=torch.float32), self.record.numbers(goal)
        self.record.planted(self.clauses.owner[goal], self.numbers[goal], node)
        return Domains(goal, node, low, high, torch.zeros_like(low, dtype=torch.float32), rows, rows[:, :0])

    def by_node(self, values: Tensor) -> dict[int, Tensor]:
        return dict(zip(self.bounds.network.read, values.split(self.sizes, 1), strict=True))

    def expand(self, domains: Domains, schedule: Schedule) -> Steps[tuple[Tensor, Tensor]]:
        """Bound some domains, and pile up the halves of those that stay open. Returns the bounds and `_scores`."""
        network, clauses = self.bounds.network, self.clauses[domains.goal]
        relaxed = self._relaxed(clauses.owner, domains.low, domains.high)
        parameters, beta, rows = relaxed.start(1), domains.beta.T[..., None].clone(), domains.rows.T[..., None].clone()
        if domains.parameters.shape[1]:
            stored = domains.parameters.T[..., None].split([len(each) for each in parameters.values()])
            parameters = {at: each.contiguous() for at, each in zip(parameters, stored, strict=True)}
        whole = Range(*(end[clauses.owner] for end in self.whole))
        cut = ((domains.low > whole.low) | (domains.high < whole.high)).T[..., None]
        constrained = [at for at, each in self.by_node(cut[..., 0].T).items() if each.any()]
        ends = {
            dtype: [end.T[..., None].to(dtype) for end in (domains.low, domains.high)]
            for dtype in (torch.float32, torch.float64)
        }

        def least(relaxed: Relaxed, dtype: torch.dtype) -> Least:
            shares, price, (low, high) = rows[..., 0].T.to(dtype).softmax(1), beta.to(dtype), ends[dtype]
            weights = (clauses.weight.to(dtype) * shares[..., None]).flatten(1)[:, None]
            parts: dict[int, Part] = {
                network.last: units(clauses.index.flatten(1)[:, None], weights, network.graph.outputs)
            }
            constant = -(shares * clauses.limit.to(dtype)).sum(1)
            if constrained:
                prices = dict(zip(network.read, (-price).split(self.sizes), strict=True))
                parts |= {at: (prices[at], None) for at in constrained}
                # At β = 0 the gradient is that for the end which was cut.
                lower = (price > 0) | ((price == 0) & (domains.low > whole.low).T[..., None])
                constant = constant + (price * low.where(lower, high)).sum(0)[:, 0]
            found = relaxed.least(parts, parameters)
            return found._replace(bound=found.bound + constant[:, None])

        variables = [Variable(each) for each in parameters.values()]
        variables += [Variable(rows, 4.0, -math.inf, math.inf)] * (clauses.width > 1)
        work = pass_work(network, network.last, len(domains))
        if constrained:
            limits = [
                torch.where(side.T[..., None], end, 0.0)
                for side, end in ((domains.high < whole.high, -math.inf), (domains.low > whole.low, math.inf))
            ]
            variables.append(Variable(beta, self._sizes(least(relaxed, torch.float32).sizes, beta) * cut, *limits))
        yield from ascend(lambda: least(relaxed, torch.float32).bound, variables, schedule, work)

        with torch.enable_grad():
            low, high = (end.clone().requires_grad_() for end in (domains.low, domains.high))
            found = least(relaxed := self._relaxed(clauses.owner, low, high), torch.float64)
            slopes = torch.autograd.grad(found.bound.sum() + 0 * (low + high).sum(), (low, high))
        bound, step = found.bound.detach()[:, 0], found.step[..., 0].T
        point, scores = self._scores(domains, whole, relaxed, slopes, self._sizes(found.sizes, beta)[..., 0].T)
        if self.record.kept:
            nu = (torch.cat([found.passed[at] for at in network.read]) - beta)[..., 0].T
            named = (clauses.owner, self.numbers[domains.goal], domains.node, rows[..., 0].T.double().softmax(1), nu)
            ranges = (Range(*(end[bound > TIE] for end in each)) for each in ((domains.low, domains.high), whole))
            self.record.closed(*(each[bound > TIE] for each in named), *ranges)  # type: ignore[arg-type]
        yield 5 * work
        (still,) = (~(bound > TIE)).nonzero().T
        worst = still[first_least(bound[still], domains.goal[still], len(self.clauses))]
        yield from self.judge.probe(clauses.owner[worst], self.bounds.regions.x[clauses.owner[worst]] + step[worst])
        stored_now = torch.cat([beta[:0], *parameters.values()])[..., 0].T
        self._branch(
            replace(domains, beta=beta[..., 0].T, rows=rows[..., 0].T, parameters=stored_now)[still],
            point[still],
            scores[still],
        )
        return bound, scores

    def _relaxed(self, owner: Tensor, low: Tensor, high: Tensor) -> Relaxed:
        """A cut of a function's input also narrows its output, for a product that reads it."""
        network, lows, highs = self.bounds.network, self.by_node(low), self.by_node(high)
        ranges = {at: Range(lows[at], highs[at]) for at in lows}
        for at in self.followers:
            new = network.nodes[at].operator.interval(ranges[network.nodes[at].sources[0]])
            low, high = ranges.get(at, new)
            # On a tie the gradient goes to the input, so that it is the input that is cut.
            ranges[at] = Range(new.low.where(new.low >= low, low), new.high.where(new.high <= high, high))
        nodes = network.nonlinear.items()
        return Relaxed(self.bounds, owner, {at: n.operator.relax(*(ranges[i] for i in n.sources)) for at, n in nodes})

    def _sizes(self, coefficients: dict[int, Tensor], like: Tensor) -> Tensor:
        """The scale of each entry's coefficient, which is that of its β."""
        parts = [coefficients[at].abs() for at in self.bounds.network.read]
        return torch.cat([(each + each.mean(0)) / 2 for each in parts]).to(like.dtype)

    def _scores(
        self, domains: Domains, whole: Range, relaxed: Relaxed, slopes: tuple[Tensor, ...], sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Where to cut each range, and how much that promises. 0 if it cannot be cut.

        The `slopes` of the bound by the ranges' ends tell what each half gains, to first order. A cut is worth little
        unless both do. Where the slopes are 0, what decides is the gap between the planes, times its coefficient.
        """
        lows, highs = self.by_node(domains.low), self.by_node(domains.high)
        points = {at: torch.full_like(each, torch.nan) for at, each in lows.items()}
        gaps = {at: (highs[at] - each) * JOINT_GAP for at, each in lows.items()}
        for at, node in self.bounds.network.nonlinear.items():
            ranges = [Range(lows[source], highs[source]) for source in node.sources]
            for source, point in zip(node.sources, node.operator.split(*ranges), strict=True):
                points[source] = point.where(points[source].isnan(), points[source])
            if isinstance(planes := relaxed.relaxations[at], Planes):
                gaps |= dict.fromkeys(node.sources, planes.gap(*(each.middle for each in ranges)).detach())
        point, gap = (torch.cat([*each.values()], 1) for each in (points, gaps))
        left, right = point - domains.low, domains.high - point
        upper, lower = (each.nan_to_num(0, 0, 0).clamp(min=0) for each in (slopes[0] * left, -slopes[1] * right))
        scores = 2 * (upper * lower).sqrt() + ONE_SIDED * (upper + lower) + (0.3 * sizes * gap).nan_to_num(0, 0, 0)
        return point, (scores + 1e-300).where((left > 0) & (right > 0) & (left + right > NARROWEST * whole.width), 0)

    def _branch(self, domains: Domains, point: Tensor, scores: Tensor) -> None:
        score, entry = scores.max(1)
        self.pile.stuck[domains.goal[~(score > 0)]] = True
        (chosen,) = (score > 0).nonzero().T
        halves, rows, entry = (
            domains[chosen.repeat_interleave(2)],
            2 * torch.arange(len(chosen)).to(chosen),
            entry[chosen],
        )
        halves.high[rows, entry] = halves.low[rows + 1, entry] = point[chosen, entry]
        node = self.record.numbers(halves.node)
        self.record.split(domains.node[chosen], entry, point[chosen, entry], node[::2])
        self.pile.push(replace(halves, node=node))


def _followers(network: Network) -> list[int]:
    """The nodes between one that is read and the next, along which each entry depends on a single entry before it."""
    reached, needed = set(network.read), set(network.read)
    chained = []
    for at, node in enumerate(network.nodes):
        affine = node.operator.affine
        if len(node.sources) == 1 and node.sources[0] in reached:
            after_curve = node.sources[0] in chained
            if (after_curve and affine.maps[0].fan_in == 1) if affine else node.operator.entrywise:
                reached.add(at)
                chained.append(at)
    for at in reversed(chained):
        needed.update(network.nodes[at].sources if at in needed else ())
    return [at for at in chained if at in needed]
