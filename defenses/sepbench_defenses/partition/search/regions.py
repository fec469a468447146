"""The search for carved partitions in many dimensions, one region of error at a time.

A point's errors lie in some ball of another label and outside the earlier balls of its own label, or else
outside all the balls of its label. Closed forms rule out most of these regions and break most points that can
be broken. For ℓ2 balls, a cone program settles each region that is left.
"""

from dataclasses import dataclass

import numpy as np

from sepbench_defenses.partition.arrays import Floats, Ints, Mask, distances, length
from sepbench_defenses.partition.cells import Carved, Nearby
from sepbench_defenses.partition.schemes import UNKNOWN, CellLabels
from sepbench_defenses.partition.search.inquiry import Inquiry, Reach
from sepbench_defenses.partition.search.programs import enter_carved, programs_allowed

_MAX_SHIELDS = 48
_AIMED_AT = 3
_MAX_NEW_CELLS = 2048
"""The most cells that may vote by Scheme B for one batch of points at one ε."""
_OUTSIDE = -1


@dataclass(frozen=True)
class _Surroundings:
    """The balls that one point can touch, in carving order, as rows of a `pool` of centres that points share."""

    row: int
    origin: Floats
    pool: Floats
    balls: Ints
    own: Ints
    """The places in `balls` of those with the point's label, nearest first."""
    targets: Ints
    """The regions not ruled out, likeliest first: a ball of another label, or `_OUTSIDE`."""

    def centres(self, places: Ints | list[int]) -> Floats:
        """Relative to the point. Keeping them for every point of a batch would take gigabytes on images."""
        return self.pool[self.balls[places]] - self.origin

    def shields(self, target: int) -> Floats:
        """The centres of the nearest balls that hide part of the target. Leaving some out is sound."""
        return self.centres((self.own if target == _OUTSIDE else self.own[self.own < target])[:_MAX_SHIELDS])


def search_regions(inquiry: Inquiry, partition: Carved, near: Nearby, labels: CellLabels) -> list[_Surroundings]:
    """Decide what closed forms can, and return the surroundings of the points that are left."""
    reach = inquiry.reach
    rows = np.flatnonzero(inquiry.undecided & ~near.crowded)
    bounds = np.searchsorted(near.point, np.arange(len(inquiry.y) + 1))
    touched = []
    for row in rows.tolist():
        balls = near.ball[bounds[row] : bounds[row + 1]]
        kept, enclosed = _touched(reach, row, near.centres[balls] - reach.z[row], partition)
        touched.append((row, balls[kept], enclosed))
    known = labels.at_hand(near.keys)
    wanted, affordable = np.zeros(len(known), dtype=bool), []
    for each in sorted(touched, key=lambda each: len(each[1])):
        fresh = each[1][(known[each[1]] == UNKNOWN) & ~wanted[each[1]]]
        if wanted.sum() + len(fresh) <= (_MAX_NEW_CELLS if inquiry.thorough else _MAX_NEW_CELLS // 8):
            wanted[fresh] = True
            affordable.append(each)
    known[wanted] = labels(near.keys[wanted])

    left = []
    for row, balls, enclosed in affordable:
        own = ~inquiry.wrong(known[balls], row)
        centres = near.centres[balls] - reach.z[row]
        targets = _targets(reach, row, centres, own, partition)
        if not (enclosed or (inquiry.may_abstain and near.complete)):
            targets = np.append(targets, _OUTSIDE)
        inquiry.safe[row] = not len(targets)
        if len(targets) and inquiry.thorough:
            nearest = np.flatnonzero(own)[np.argsort(length(centres[own], 2), kind="stable")]
            left.append(_Surroundings(row, reach.z[row], near.centres, balls, nearest, targets))
    if left:
        aims = [_aims(each) for each in left]
        points = np.repeat([each.row for each in left], [len(aim) for aim in aims])
        inquiry.offer(points, reach.steepest(points, np.concatenate(aims)))
    return [each for each in left if not inquiry.broken[each.row]]


def solve_regions(inquiry: Inquiry, radius: float, around: _Surroundings) -> None:
    """Settle one point of a partition of ℓ2 balls by a cone program for each of its regions."""
    reach, row = inquiry.reach, around.row
    allowed = programs_allowed(reach)
    safe = len(around.targets) <= allowed
    for tried, target in enumerate(around.targets[:allowed]):
        if not safe and tried >= max(1, allowed // 8):
            break  # The proof is lost, and the likeliest regions gave no witness.
        inside, outside = around.centres([] if target == _OUTSIDE else [target]), around.shields(target)
        outcome = enter_carved(reach, row, inside, outside, radius)
        safe &= outcome.impossible
        if outcome.move is not None:
            moves = [
                outcome.move,
                *_sidesteps(reach, row, outcome.move, outcome.shortfall, np.vstack([inside, outside])),
            ]
            inquiry.offer(np.full(len(moves), row), np.array(moves))
            if inquiry.broken[row]:
                return
    inquiry.safe[row] = safe


def _touched(reach: Reach, row: int, centres: Floats, partition: Carved) -> tuple[Ints, bool]:
    """The balls that the point may touch, up to the first that it cannot leave, and whether there is one."""
    apart, step = length(centres, partition.p), reach.radius(partition.p)
    nearest, farthest = apart - step, apart + step
    if reach.frame.axes is None and reach.norm.is_box:
        low, high = (limit[row] for limit in reach.limits)
        nearest = length(centres - centres.clip(low, high), partition.p)
        farthest = length(np.maximum(centres - low, high - centres), partition.p)
    elif partition.p == 2 and not reach.round:
        nearest = np.maximum(nearest, apart - reach.support(row, centres) / np.maximum(apart, 1e-300))
        farthest = np.sqrt(apart**2 + 2 * reach.support(row, -centres) + step**2)
    tolerance = reach.tolerance + 1e-11 * partition.radius
    holding = np.flatnonzero(farthest < partition.radius - tolerance)
    stop = holding[0] + 1 if len(holding) else len(centres)
    return np.flatnonzero(nearest[:stop] <= partition.radius + tolerance), bool(len(holding))


def _targets(reach: Reach, row: int, centres: Floats, own: Mask, partition: Carved) -> Ints:
    """The balls of another label that no single earlier ball keeps out of reach, nearest first."""
    others = np.flatnonzero(~own)
    if not len(others):
        return others
    apart = length(centres, partition.p)
    shields = np.flatnonzero(own)
    shields = shields[np.argsort(apart[shields], kind="stable")[:_MAX_SHIELDS]]
    gaps = apart[others] - partition.radius
    if partition.p == 2 and len(shields):
        between = distances(centres[others], centres[shields], 2)
        lunes = lune_distance(apart[others, None], apart[shields], between, partition.radius)
        lunes = np.where(shields < others[:, None], lunes, 0)
        gaps = np.maximum(gaps, lunes.max(1))
        if not reach.round:
            # To be in one ball and out of an equal one, a point must be on its side of their bisector.
            best = shields[lunes.argmax(1)]
            short = (apart[others] ** 2 - apart[best] ** 2) / 2 - reach.support(row, centres[others] - centres[best])
            gaps[(best < others) & (short > 1e-9 * partition.radius**2 + 4 * partition.radius * reach.tolerance)] = (
                np.inf
            )
    order = np.argsort(gaps, kind="stable")
    targets: Ints = others[order[gaps[order] <= reach.radius(partition.p) + reach.tolerance + 1e-6 * partition.radius]]
    return targets


def lune_distance(to_in: Floats, to_out: Floats, between: Floats, radius: float) -> Floats:
    """The ℓ2 distance to what is in one ball and out of another, from those to their centres and `between` them.

    The nearest point is straight toward the first centre, straight away from the second, or on the rim where the
    spheres meet.
    """
    simple = np.maximum(np.maximum(to_in - radius, radius - to_out), 0)
    half = np.maximum(between, 1e-300) / 2
    axial = (to_in**2 - to_out**2) / (4 * half)
    straight_in = (to_in >= radius) & ((half + axial) * radius <= half * to_in)
    straight_out = (to_out <= radius) & ((half - axial) * radius >= half * to_out)
    # Rounding would swamp the formula for centres that nearly coincide.
    plain = straight_in | straight_out | (simple == 0) | (half >= radius) | (half < 1e-2 * radius)
    axial = np.where(plain, 0, axial)
    radial = np.sqrt(np.maximum(to_out**2 - (half - axial) ** 2, 0))
    to_rim: Floats = np.hypot(axial, radial - np.sqrt(np.maximum(radius**2 - half**2, 0)))
    return np.where(plain, simple, to_rim)


def _aims(around: _Surroundings) -> Floats:
    """Directions worth a full step: into a target, out of the nearest ball that hides it, and between the two."""
    aims = []
    for target in {*around.targets[:_AIMED_AT], around.targets[-1]}:
        away = -around.shields(target)[:3]
        if target == _OUTSIDE:
            aims += [away[:1], away.sum(0, keepdims=True)]
        else:
            into = around.centres([target])
            aims += [into, into + away[:1], into + 3 * away[:1], 3 * into + away[:1]]
    return np.concatenate(aims)


def _sidesteps(reach: Reach, row: int, move: Floats, shortfall: float, centres: Floats) -> list[Floats]:
    """Moves that make up a loose relaxation's `shortfall`, at right angles to the centres, as far as possible."""
    if shortfall <= 1e-6 * reach.radius(2) ** 2:
        return []
    spanned = np.vstack([centres, reach.frame.forward(move[None])])
    low, high = reach.limits
    free = low[row] < high[row]
    if reach.frame.axes is None and not free.all():
        aside = np.zeros_like(move)
        aside[free] = np.linalg.svd(spanned[:, free])[2][-1] if free.any() else 0
    else:
        aside = reach.frame.backward(np.linalg.svd(spanned)[2][-1:])[0]
    aside *= np.sqrt(shortfall)
    return [move + aside, move - aside]
