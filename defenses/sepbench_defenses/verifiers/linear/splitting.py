"""Branch and bound over the input: a ball is safe when boxes that cover it are.

A bound that is loose on the whole ball becomes tight on small boxes, so in a few dimensions nearly every point
ends up either proved or with a witness.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.linear.margins import first_least
from sepbench_defenses.verifiers.linear.regions import Regions

MAX_DIMENSION = 6
"""Beyond this many features that can move, halving each side once already takes too many boxes."""
MAX_ENTRIES = 2**23
"""In all the boxes of the points that are searched together."""

Bound = Callable[[Regions], tuple[Tensor, Tensor]]
"""The radius (n,) within which each region holds no error, and the step δ (n, d) at which one is likeliest."""


def can_split(dimension: int, box: sepbench.Box | None) -> bool:
    return dimension - (0 if box is None else len(box.fixed)) <= MAX_DIMENSION


def split_and_bound(bound: Bound, model: sepbench.Classifier, query: sepbench.Query, boxes: int) -> sepbench.Evidence:
    """Go from each radius to the next, until a witness is found or a point has used its `boxes` at one radius."""
    radius, candidates = query.lower.clone(), torch.full_like(query.x, math.nan)
    together = max(1, MAX_ENTRIES // (boxes * query.x.shape[1]))
    for start in range(0, len(query), together):
        rows = slice(start, start + together)
        _search(bound, model, query[rows], boxes, radius[rows], candidates[rows])
    return sepbench.Evidence(radius, candidates=candidates)


def _search(
    bound: Bound, model: sepbench.Classifier, query: sepbench.Query, boxes: int, radius: Tensor, candidates: Tensor
) -> None:
    x, y, failed = query.x, query.y, torch.zeros_like(query.y, dtype=torch.bool)
    for eps in query.radii:
        failed |= query.upper <= eps
        owner = (~failed & (radius < eps)).nonzero()[:, 0]
        regions, spent = Regions.around(x[owner], y[owner], eps, query.norm, query.box), torch.zeros_like(y)
        # The boxes of a point always cover its ball, so the least of their radii is proved.
        proved = torch.full_like(radius, eps).where(~failed, 0)
        while len(owner):
            spent += owner.bincount(minlength=len(y))
            reached, step = bound(regions)
            unsafe = reached <= eps
            regions, owner, reached = regions[unsafe], owner[unsafe], reached[unsafe]
            probes = sepbench.shrink(x[owner], regions.x + step[unsafe], eps, query.norm, query.box)
            wrong = (model(probes) != regions.y).nonzero()[:, 0]
            nearest = wrong[
                first_least(sepbench.distance(probes[wrong], regions.x[wrong], query.norm), owner[wrong], len(y))
            ]
            candidates[owner[nearest]], failed[owner[nearest]] = probes[nearest], True
            pending = owner.bincount(minlength=len(y))
            failed |= (pending > 0) & (spent + 2 * pending > boxes)
            stopped = failed[owner]
            proved.scatter_reduce_(0, owner[stopped], reached[stopped] * (1 - 1e-12), "amin")
            regions, parent = _halves(regions[~stopped])
            owner = owner[~stopped][parent]
        torch.maximum(radius, proved, out=radius)


def _halves(regions: Regions) -> tuple[Regions, Tensor]:
    """Each box cut across its longest side, less the halves outside the ball; and each half's parent."""
    sides = regions.high - regions.low
    cut = torch.zeros_like(sides).scatter_(1, sides.argmax(1, keepdim=True), 0.5).bool()
    middle = (regions.low + regions.high) / 2
    low = torch.cat([regions.low, middle.where(cut, regions.low)])
    high = torch.cat([middle.where(cut, regions.high), regions.high])
    parent = torch.arange(len(regions), device=low.device).repeat(2)
    inside = sepbench.length(torch.zeros_like(low).clamp(low, high), regions.norm) <= regions.eps
    return replace(regions[parent], low=low, high=high)[inside], parent[inside]
