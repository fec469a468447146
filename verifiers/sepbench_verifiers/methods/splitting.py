"""Branch and bound over the input: a region is safe when boxes that cover it are.

A bound that is loose on the whole region becomes tight on small boxes, so where few features move nearly every problem
ends up either proved or with a counterexample.
"""

from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.methods.backward import Part, pull, units
from sepbench_verifiers.methods.hinges.record import default_slopes
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins, first_least, margins
from sepbench_verifiers.methods.pile import STUCK, Pile
from sepbench_verifiers.methods.proofs import MAX_BYTES, Array, Boxes
from sepbench_verifiers.methods.propagation import Bounds, propagate
from sepbench_verifiers.methods.work import Steps, block
from sepbench_verifiers.operators.maps import Support, within
from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.problems.problems import Proved
from sepbench_verifiers.problems.regions import Regions

FINEST = 1e-9
"""A side is not cut once it is this share of the region's."""
SLACK = 1.0


@dataclass(frozen=True)
class Pieces:
    """Boxes of moves, `low` to `high` (k, d), in the regions `goal`. `clauses` (k, most) marks those still open."""

    goal: Tensor
    node: Tensor
    low: Tensor
    high: Tensor
    clauses: Tensor

    def __len__(self) -> int:
        return len(self.goal)

    def __getitem__(self, rows: Tensor | slice) -> "Pieces":
        return Pieces(*(getattr(self, each.name)[rows] for each in fields(self)))

    @classmethod
    def joined(cls, parts: list["Pieces"]) -> "Pieces":
        return cls(*(torch.cat([getattr(part, each.name) for part in parts]) for each in fields(cls)))


@dataclass(eq=False)
class _Record:
    """The cuts (owner, node, feature, point, child) and closings (owner, node, clause, rows, slopes) so far."""

    kept: bool
    nodes: int
    cuts: list[list[Array]] = field(default_factory=list)
    closings: list[list[Array]] = field(default_factory=list)
    size: int = 0

    def add(self, pile: list[list[Array]], *columns: Tensor | Array) -> None:
        pile.append([each.cpu().numpy() if isinstance(each, Tensor) else each for each in columns])
        self.size += sum(each.nbytes for each in pile[-1])
        self.kept &= self.size <= MAX_BYTES

    def proof(self, judge: Judge, problem: int) -> Boxes:
        (node, feature, point, child), (closed, *closings) = (
            [np.concatenate([part[at][part[0] == problem] for part in pile]) for at in range(1, 5)]
            for pile in (self.cuts, self.closings)
        )
        nodes = np.sort(np.concatenate([[problem], child, child + 1]))
        features, points, children = np.full(len(nodes), -1), np.zeros(len(nodes)), np.full(len(nodes), -1)
        at = np.searchsorted(nodes, node)
        features[at], points[at], children[at] = feature, point, np.searchsorted(nodes, child)
        return Boxes(judge.network.layers, features, points, children, np.searchsorted(nodes, closed), *closings)


def split_inputs(judge: Judge) -> Steps[str]:
    """Returns why it can go no further."""
    problems, network = judge.problems, judge.network
    owner, regions = torch.arange(len(problems), device=judge.place.device), problems.regions
    counts = problems.conditions.owner.bincount(minlength=len(problems))
    clauses, first = torch.arange(int(counts.max())).to(owner) < counts[:, None], counts.cumsum(0) - counts
    pile: Pile[Pieces] = Pile(judge, owner)
    pile.push(Pieces(owner, owner, regions.low, regions.high, clauses))
    record = _Record(judge.proofs and network.has_neurons, len(problems))
    size = max(8, min(1024, 4 * block(owner.device) // sum(node.size for node in network.nodes)))
    for pieces in pile.turns(size):
        boxes = replace(regions[pieces.goal], low=pieces.low, high=pieces.high)
        bounds = yield from propagate(network, boxes)
        place, local = pieces.clauses.nonzero().T
        conditions = replace(problems.conditions[first[pieces.goal[place]] + local], owner=place)
        found = yield from margins(bounds, conditions)
        pieces.clauses[place, local] = ~(closed := found.closed)
        if record.kept:
            at = place[closed]
            if network.is_piecewise_linear:
                low, high = (end[at] for end in bounds.neurons())
                slopes = np.packbits((high > -low).cpu().numpy(), 1)
            else:
                slopes = default_slopes(bounds[at])
            record.add(record.closings, pieces.goal[at], pieces.node[at], local[closed], found.rows[closed], slopes)
        worst = found[~closed]
        worst = worst[first_least(worst.least, worst.owner, len(pieces))]
        pieces, boxes = pieces[worst.owner], boxes[worst.owner]
        moves = torch.cat([worst.step, (boxes.low + boxes.high) / 2])
        yield from judge.probe(pieces.goal.repeat(2), boxes.x.repeat(2, 1) + moves)

        sides, entire = pieces.high - pieces.low, (regions.high - regions.low)[pieces.goal]
        scores = (yield from _scores(bounds, conditions, worst)).nan_to_num(0, 0)
        # A feature that is never chosen would keep the bounds from converging.
        shares = (sides / entire).nan_to_num()
        scores = scores / scores.amax(1, keepdim=True).clamp(min=1e-300) + 0.01 * shares / shares.amax(1, keepdim=True)
        score, feature = scores.where(shares > FINEST, -1).max(1)
        halves = _halves(pieces[score >= 0], boxes[score >= 0], feature[score >= 0], record)
        pile.push(halves)
        pile.stuck[pieces.goal[score < 0]] = True
        for problem in pile.finished():
            judge.decide(problem, Proved(record.proof(judge, problem) if record.kept else None))
    return STUCK


def halved(boxes: Regions, feature: Tensor) -> tuple[Regions, Tensor]:
    """The lower and the upper half of each box in turn, cut across its `feature`; and the moves at the cuts."""
    rows = torch.arange(len(boxes)).to(feature)
    point, halves = (boxes.low + boxes.high)[rows, feature] / 2, boxes[rows.repeat_interleave(2)]
    if boxes.whole is not None:
        centre = boxes.x[rows, feature]
        point = ((centre + point).floor() + 0.5 - centre).where(boxes.whole[feature], point)
    halves.high[2 * rows, feature] = halves.low[2 * rows + 1, feature] = point
    return halves.within(halves.low, halves.high), point


def _halves(pieces: Pieces, boxes: Regions, feature: Tensor, record: _Record) -> Pieces:
    """Those that are not empty."""
    halves, point = halved(boxes, feature)
    place = torch.arange(len(halves)).to(feature)
    node, record.nodes = record.nodes + place, record.nodes + len(halves)
    if record.kept:
        record.add(record.cuts, pieces.goal, pieces.node, feature, point, node[::2])
    return replace(pieces[place // 2], node=node, low=halves.low, high=halves.high)[~halves.empty]


def _scores(bounds: Bounds, conditions: Conditions, worst: Margins) -> Steps[Tensor]:
    """(k, d): how much of each bound's slack is owed to each feature.

    A node's relaxation costs its coefficients times its gaps. Each gap is shared out among the features, by how far
    each one moves the node's inputs when it crosses the box.
    """
    network, boxes = bounds.network, bounds.regions[worst.owner]
    if not len(worst):
        return boxes.low
    (moving,) = (boxes.high > boxes.low).any(0).nonzero().T
    half = (boxes.high - boxes.low) / 2
    moved = (boxes.x + boxes.low + half).repeat(len(moving) + 1, 1, 1)
    moved[torch.arange(len(moving)).to(moving), :, moving] += half[:, moving].T
    values, blame = network.graph.values(moved.flatten(0, 1)), torch.zeros_like(half[:, moving].T)

    def cross(at: int, columns: Tensor, support: Support) -> tuple[list[Part], Tensor]:
        node, ranges = network.nodes[at], bounds.inputs(at)
        parts, added = bounds.cross(at, columns, support, worst.owner)
        for source, (pulled, reached), ends, point in zip(
            node.sources, parts, ranges, node.operator.split(*ranges), strict=True
        ):
            # How far the split point is from the nearer end is a measure of the gap.
            gap = within((point - ends.low).minimum(ends.high - point).nan_to_num()[worst.owner].T, reached)
            price = (columns if node.operator.entrywise else pulled)[..., 0].abs() * gap
            seen = values[source].view(len(moving) + 1, len(worst), -1)
            change = (seen[:-1] - seen[-1]).abs_()
            change = change if reached is None else change[..., reached]
            blame.add_((change * (price.T / change.sum(0).clamp(min=1e-300))).sum(2))
        return parts, added

    clauses = conditions[worst.clause]
    weights = (clauses.weight * worst.rows[..., None]).flatten(1)[:, None]
    pull(
        network,
        {network.last: units(clauses.index.flatten(1)[:, None], weights, network.graph.outputs)},
        cross,
        {},
        None,
    )
    yield (len(moving) + 2) * len(worst) * network.row_work[network.last]
    return (worst.normal.abs() * half * SLACK).index_add_(1, moving, blame.T)
