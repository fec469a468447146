"""The exact search for the cube partition: look at the label of every cell within reach."""

from collections.abc import Callable

import numpy as np
import torch

import sepbench
from sepbench_defenses.constancy import Constancy
from sepbench_defenses.partition.arrays import (
    FARTHEST,
    Floats,
    Ints,
    Mask,
    blocks,
    firsts,
    least_of_each,
    length,
    ranks_within,
)
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.grid import integer_points
from sepbench_defenses.partition.schemes import CellLabels, CubeSchemeB
from sepbench_defenses.partition.search.climbing import climb
from sepbench_defenses.partition.search.inquiry import Inquiry
from sepbench_defenses.partition.search.majority import prove_majorities
from sepbench_defenses.partition.search.programs import enter_cube, programs_allowed

_FACES = 4
_MOST_CELLS, _MOST_NUMBERS = 2**12, 2**18
"""Of a point with more cells than `cell_limit`, and in all their keys."""
_FIRST_ROUND = 4


def cell_limit(dimension: int, *, thorough: bool) -> int:
    """The most cells looked at for one point. In few dimensions, points share their cells, so it is higher."""
    limit = 16384 if dimension <= 3 else 1024 if dimension <= 8 else 128 if dimension <= 128 else 32
    return limit if thorough else limit // 16


def search_cubes(
    inquiry: Inquiry,
    cubes: Cubes,
    labels: CellLabels,
    constancy: Callable[[], Constancy | None],
    logits: sepbench.Logits | None,
) -> None:
    """Decide every point that has no more cells within reach than the limit; if thorough, some of the others too."""
    reach = inquiry.reach
    if inquiry.thorough and cubes.width > 3:
        _cross_nearest_faces(inquiry, cubes)
    limit = cell_limit(reach.dimension, thorough=inquiry.thorough)
    crowded = _list_cells(inquiry, cubes, labels, np.flatnonzero(inquiry.undecided), limit)
    if not inquiry.thorough or not len(crowded) or reach.frame.axes is not None:
        return
    near = crowded[length(reach.x[crowded], np.inf) + reach.eps < FARTHEST / 2 * cubes.side]
    if isinstance(labels.b, CubeSchemeB) and logits is not None:
        climb(inquiry, labels.b, near, logits, _hair(inquiry, cubes))
    if proof := constancy():
        _inherit(inquiry, cubes, near[inquiry.undecided[near]], proof)
        if isinstance(labels.b, CubeSchemeB) and labels.a is None:
            near = near[inquiry.undecided[near]]
            inquiry.safe[near] = prove_majorities(inquiry, labels.b, near, proof)
    if limit < (most := min(_MOST_CELLS, _MOST_NUMBERS // cubes.width)):
        crowded = crowded[inquiry.undecided[crowded]]
        for part in blocks(len(crowded), most * cubes.width // 4):
            _list_cells(inquiry, cubes, labels, crowded[part], most, lazily=True)


def _list_cells(
    inquiry: Inquiry, cubes: Cubes, labels: CellLabels, rows: Ints, limit: int, *, lazily: bool = False
) -> Ints:
    """Decide those of the `rows` that have at most `limit` cells within reach, and return the others."""
    reach = inquiry.reach
    # Cell v is the unit cube about v in these units.
    at, slack = cubes.position(reach.z[rows]) - 0.5, 0.5 + reach.tolerance / cubes.side + 1e-12
    (radius, p), (low, high) = reach.outline, reach.extent
    found, keys, crowded = integer_points(
        at,
        at + low[rows] / cubes.side - slack,
        at + high[rows] / cubes.side + slack,
        radius=radius / cubes.side,
        p=p,
        slack=slack,
        groups=np.arange(len(rows)),
        limit=limit,
    )
    points = rows[found]
    if reach.frame.axes is None and reach.regions.unit is not None:
        corners = cubes.corner(keys) - reach.z[points]
        gaps = np.maximum(np.abs(np.clip(0, corners, corners + cubes.side)) - reach.tolerance - 1e-12 * cubes.side, 0)
        possible = reach.size(points, gaps) <= radius
        points, keys = points[possible], keys[possible]
    wrong = _first_wrong(inquiry, cubes, labels, points, keys) if lazily else inquiry.wrong(labels(keys), points)
    points = points[wrong]
    corners = cubes.corner(keys[wrong]) - reach.z[points]
    if reach.frame.axes is not None:
        kept = _possible(inquiry, points, corners, cubes.side)
        points, corners = points[kept], corners[kept]
    inquiry.safe[np.setdiff1d(rows[~crowded], points)] = True
    if inquiry.thorough:
        _enter(inquiry, cubes, points, corners)
    return rows[crowded]


def _first_wrong(inquiry: Inquiry, cubes: Cubes, labels: CellLabels, points: Ints, keys: Ints) -> Mask:
    """Marks some wrong cells of each point that has any. A vote costs far more than listing a cell does.

    So cells vote in growing rounds, and first those whose middle the base model gets wrong.
    """
    suspect = np.zeros(len(keys), dtype=bool)
    if labels.b is not None:
        suspect = inquiry.wrong(labels.b.ask(cubes.corner(keys) + cubes.side / 2), points)
    # Neighbours in the list are neighbours in space, so a shuffle spreads each round over all the reach.
    order = np.lexsort((np.random.default_rng(0).random(len(keys)), ~suspect, points))
    turns, wrong, start = ranks_within(np.bincount(points)), np.zeros(len(keys), dtype=bool), 0
    while start <= turns.max(initial=-1):
        stop = max(_FIRST_ROUND, 2 * start)
        due = order[(start <= turns) & (turns < stop) & ~np.isin(points, points[wrong])]
        wrong[due], start = inquiry.wrong(labels(keys[due]), points[due]), stop
    return wrong


def _enter(inquiry: Inquiry, cubes: Cubes, points: Ints, corners: Floats) -> None:
    """Offer a move into the nearest of each point's wrong cells."""
    reach = inquiry.reach
    hair = _hair(inquiry, cubes)[points, None]
    changes = np.clip(0, corners + hair, corners + cubes.side - hair)
    gaps = reach.size(points, changes)
    nearest = least_of_each(points, gaps)
    inquiry.offer(points[nearest], reach.toward(points[nearest], changes[nearest]))
    if reach.frame.axes is not None:
        for row in np.intersect1d(points, np.flatnonzero(inquiry.undecided)):
            own = np.flatnonzero(points == row)
            _solve(inquiry, row, corners[own[np.argsort(gaps[own])]], cubes.side)


def _inherit(inquiry: Inquiry, cubes: Cubes, rows: Ints, proof: Constancy) -> None:
    """Prove all of a point's cells at once, where they vote on the base model's answers inside them.

    A voter shares its cube with an input within reach, so it is less than a side away from that in each feature. If
    the base model has one answer at all such places, then every vote is unanimous.
    """
    reach = inquiry.reach
    regions, y = reach.regions[torch.from_numpy(rows)], torch.from_numpy(inquiry.y[rows])
    inquiry.safe[rows] = proof.blurred(cubes.side + reach.tolerance).holds(regions, y).numpy()


def _hair(inquiry: Inquiry, cubes: Cubes) -> Floats:
    """How far into a cell each point must step, to be there still after rounding to float32."""
    reach = inquiry.reach
    size = length(np.abs(reach.x) + reach.eps, np.inf if reach.frame.axes is None else 2)
    return (2.0**-22 * size).clip(max=cubes.side / 4)


def _cross_nearest_faces(inquiry: Inquiry, cubes: Cubes) -> None:
    """Try the cells across the nearest few faces. It finds witnesses where there are too many cells to list."""
    reach = inquiry.reach
    inside, hair = cubes.position(reach.z) % 1 * cubes.side, _hair(inquiry, cubes)[:, None]
    changes = np.hstack([-inside - hair, cubes.side - inside + hair])
    gaps = np.where(np.abs(changes) <= np.abs(np.hstack(reach.extent)), np.abs(changes), np.inf)
    for face in np.argsort(gaps, axis=1)[:, :_FACES].T:
        rows = np.flatnonzero(inquiry.undecided & np.isfinite(gaps[np.arange(len(face)), face]))
        change = np.zeros((len(rows), cubes.width))
        change[np.arange(len(rows)), face[rows] % cubes.width] = changes[rows, face[rows]]
        inquiry.offer(rows, reach.toward(rows, change))


def _possible(inquiry: Inquiry, points: Ints, corners: Floats, side: float) -> Ints:
    """The cells not ruled out by the plane through their nearest point."""
    reach = inquiry.reach
    nearest = np.clip(0, corners, corners + side)
    gaps = length(nearest, 2)
    directions = nearest / np.maximum(gaps, 1e-300)[:, None]
    starts = firsts(points)
    bounds = [reach.support(points[i], part) for i, part in zip(starts, np.split(directions, starts)[1:], strict=True)]
    return np.flatnonzero(np.concatenate([np.empty(0), *bounds]) >= gaps - reach.tolerance)


def _solve(inquiry: Inquiry, row: int, corners: Floats, side: float) -> None:
    """Settle one point under a projection, by a convex program for each cell of another label."""
    allowed = programs_allowed(inquiry.reach)
    safe = len(corners) <= allowed
    for corner in corners[:allowed]:
        outcome = enter_cube(inquiry.reach, row, corner, corner + side)
        safe &= outcome.impossible
        if outcome.move is not None:
            inquiry.offer(np.array([row]), outcome.move[None])
            if inquiry.broken[row]:
                return
    inquiry.safe[row] = safe
