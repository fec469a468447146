"""Branch and bound for carved partitions in few dimensions, in any norm of the balls and of the threat.

The reach of a point is covered by boxes. A box is safe once it lies in a ball of the point's label, and every
earlier ball that touches it has that label too. Other boxes are probed for a witness and then halved.
"""

from dataclasses import dataclass

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, Mask, firsts, least_of_each, length
from sepbench_defenses.partition.cells import Carved, Nearby
from sepbench_defenses.partition.schemes import UNKNOWN, CellLabels
from sepbench_defenses.partition.search.inquiry import INSIDE, Inquiry, Reach

_FACETS = 96
_MAX_PAIRS = 2**19


@dataclass(frozen=True)
class _Boxes:
    """Boxes of changes of z, and the (box, ball) pairs that still matter, by box and then in carving order."""

    point: Ints
    middle: Floats
    half: Floats
    box: Ints
    ball: Ints

    def keep(self, boxes: Mask, pairs: Mask | bool = True) -> "_Boxes":
        kept, rows = np.flatnonzero(boxes[self.box] & pairs), np.flatnonzero(boxes)
        box = (np.cumsum(boxes) - 1)[self.box[kept]]
        return _Boxes(self.point[rows], self.middle.take(rows, 0), self.half.take(rows, 0), box, self.ball[kept])

    def halved(self) -> "_Boxes":
        count = len(self.point)
        cut = np.zeros_like(self.half)
        widest = np.arange(count), self.half.argmax(1)
        cut[widest] = self.half[widest] / 2
        return _Boxes(
            np.tile(self.point, 2),
            np.concatenate([self.middle - cut, self.middle + cut]),
            np.tile(self.half - cut, (2, 1)),
            np.concatenate([self.box, self.box + count]),
            np.tile(self.ball, 2),
        )

    def first(self, pairs: Mask) -> Ints:
        """For each box, the place of its first pair among `pairs`; past the end if it has none."""
        places = np.flatnonzero(pairs)
        places = places[firsts(self.box[places])]
        result = np.full(len(self.point), len(self.box))
        result[self.box[places]] = places
        return result


class _Outline:
    """Bounds the changes of z open to each point by a ball and, under a projection, by planes as well."""

    def __init__(self, reach: Reach) -> None:
        self._radius, self._size = reach.outline[0], reach.size
        self._tolerance = reach.tolerance * float(reach.weights.max(initial=1))
        self._normals: Floats | None = None
        self.exact = reach.frame.axes is None or reach.round
        if not self.exact:
            normals = np.random.default_rng(0).standard_normal((_FACETS, reach.frame.dimension))
            self._normals = normals / length(normals, 2)[:, None]
            self._offsets = reach.support(slice(None), self._normals)

    def meets(self, boxes: _Boxes) -> Mask:
        """False only for boxes that are out of reach."""
        near = (
            self._size(boxes.point, np.maximum(np.abs(boxes.middle) - boxes.half, 0)) <= self._radius + self._tolerance
        )
        if self._normals is not None:
            lowest = boxes.middle @ self._normals.T - boxes.half @ np.abs(self._normals).T
            near &= (lowest <= self._offsets[boxes.point] + self._tolerance).all(1)
        return near

    def spent(self, points: Ints, changes: Floats) -> Floats:
        """About what share of ε each change takes."""
        share = self._size(points, changes) / self._radius
        if self._normals is not None:
            share = np.maximum(share, (changes @ self._normals.T / (self._offsets[points] + 1e-300)).max(1))
        return share


def subdivide(inquiry: Inquiry, partition: Carved, near: Nearby, labels: CellLabels) -> None:
    """Decide the undecided points, but for those that pass the limit on boxes or lie within a hair of ε."""
    reach, dimension = inquiry.reach, inquiry.reach.dimension
    low, high = reach.extent
    start = _Boxes(np.arange(len(low)), (low + high) / 2, (high - low) / 2, near.point, near.ball)
    outline, known = _Outline(reach), labels.at_hand(near.keys)
    rounds, limit = 2 * dimension + 1, 2**9
    if inquiry.thorough:
        rounds, limit = 8 * dimension, 2**14 if dimension <= 3 and outline.exact else 2**11
    radius, p, tolerance = partition.radius, partition.p, reach.tolerance + 1e-11 * partition.radius

    outside_errs = not (inquiry.may_abstain and near.complete)

    def learn(balls: Ints) -> None:
        fresh = np.unique(balls[known[balls] == UNKNOWN])
        known[fresh] = labels(near.keys[fresh])

    def refine(boxes: _Boxes, depth: int) -> _Boxes:
        """The boxes that are neither out of reach nor safe, after a probe of each."""
        boxes = boxes.keep(outline.meets(boxes))
        centres = near.centres.take(boxes.ball, 0) - reach.z.take(boxes.point[boxes.box], 0)
        apart, half = np.abs(centres - boxes.middle.take(boxes.box, 0)), boxes.half.take(boxes.box, 0)
        cover = boxes.first(length(apart + half, p) < radius - tolerance)
        matters = length(np.maximum(apart - half, 0), p) <= radius + tolerance
        matters &= np.arange(len(matters)) <= cover[boxes.box]

        nearest = np.clip(0, boxes.middle - boxes.half, boxes.middle + boxes.half)
        probes = np.where((outline.spent(boxes.point, boxes.middle) < INSIDE)[:, None], boxes.middle, nearest)
        owner = boxes.first(length(centres - probes.take(boxes.box, 0), p) <= radius)
        held = owner < len(matters)
        # Most balls are wholly hidden by earlier ones, so at first only those that a probe lands in vote.
        fine = (length(boxes.half, p) < radius / 8) & (depth >= dimension)
        learn(np.concatenate([boxes.ball[owner[held]], boxes.ball[matters & fine[boxes.box]]]))
        differs = inquiry.wrong(known[boxes.ball], boxes.point[boxes.box])
        spent = outline.spent(boxes.point, probes)
        wrong = np.flatnonzero(np.append(differs, outside_errs)[owner] & (spent < INSIDE))
        wrong = wrong[least_of_each(boxes.point[wrong], spent[wrong])]
        if inquiry.thorough:
            inquiry.offer(boxes.point[wrong], reach.toward(boxes.point[wrong], probes[wrong]))
        else:
            failed[boxes.point[wrong]] = True
        doubtful = ((cover == len(matters)) & outside_errs) | (boxes.first(matters & differs) < len(matters))
        failed[np.bincount(boxes.point[doubtful], minlength=len(failed)) > limit] = True
        return boxes.keep(doubtful & ~(failed | inquiry.broken)[boxes.point], matters)

    tried = inquiry.undecided & ~near.crowded
    failed = ~tried
    stack = [(start.keep(tried), 0)]
    while stack:
        sepbench.checkpoint()
        boxes, depth = stack.pop()
        if len(boxes.box) > _MAX_PAIRS // 4 and np.ptp(boxes.point):
            lower = boxes.point <= (boxes.point.min() + boxes.point.max()) // 2
            stack += [(boxes.keep(lower), depth), (boxes.keep(~lower), depth)]
        elif depth > rounds or len(boxes.box) > _MAX_PAIRS:
            failed[boxes.point] = True
        elif len(boxes.point):
            stack.append((refine(boxes.halved().halved() if depth else boxes, depth), depth + 1))
    inquiry.safe |= ~(failed | inquiry.broken)
