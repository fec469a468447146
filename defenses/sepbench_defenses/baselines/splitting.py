"""Sharpens a defense's own bracket, in few dimensions: a ball is safe when boxes that cover it are."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_verifiers.methods.margins import first_least
from sepbench_verifiers.methods.splitting import halved
from sepbench_verifiers.problems.regions import Regions

MAX_BOXES = 400
"""For one point at one ε."""
MAX_DIMENSION = 6
"""Beyond this many features that can move, halving each side once already takes too many boxes."""
MAX_ENTRIES = 2**23
"""In all the boxes of the points that are searched together."""

Check = Callable[[Regions, Tensor], Tensor]
"""Says which regions are proven to have their labels, (n,)."""


def by_radius(radius: Callable[[Tensor, Tensor, float], Tensor], regions: Regions, y: Tensor) -> Tensor:
    """The check given by a certificate for balls, `radius(x, y, norm)`: each box lies in a ball around its middle."""
    middle = (regions.low + regions.high) / 2
    return radius(regions.x + middle, y, regions.norm) > regions.length(regions.high - middle)


def sharpen(
    known: Bracket,
    check: Check,
    classifier: sepbench.Classifier,
    x: Tensor,
    y: Tensor,
    threat: sepbench.Threat,
    box: sepbench.Box | None,
) -> Bracket:
    """Extend `known` from each ε of the threat to the next, until an error is found or the boxes run out."""
    if not threat.reach or x.shape[1] - (0 if box is None else len(box.fixed)) > MAX_DIMENSION:
        return known
    radius, candidate = known.radius.clone(), known.candidate.clone()
    upper, failed = sepbench.distance(x, candidate, threat.norm), torch.zeros_like(y, dtype=torch.bool)
    for eps in filter(None, threat.eps):
        failed |= upper <= eps
        for rows in (~failed & (radius < eps)).nonzero()[:, 0].split(max(1, MAX_ENTRIES // MAX_BOXES // x.shape[1])):
            safe, found = _cover(check, classifier, sepbench.Moves(x[rows], threat.norm, box), y[rows], eps)
            radius[rows[safe]], failed[rows] = eps, ~safe
            candidate[rows] = candidate[rows].where(found.isnan(), found)
    return Bracket(radius, candidate)


def _cover(
    check: Check, classifier: sepbench.Classifier, moves: sepbench.Moves, y: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Which balls are safe, and an error in each, or a row of NaN."""
    regions, owner, spent = moves.regions(eps), torch.arange(len(y), device=y.device), torch.zeros_like(y)
    failed, found = torch.zeros_like(y, dtype=torch.bool), torch.full_like(moves.x, math.nan)
    while len(owner):
        spent += owner.bincount(minlength=len(y))
        unsafe = ~check(regions, y[owner])
        regions, owner = regions[unsafe], owner[unsafe]
        probes = moves[owner].shrink(regions.x + (regions.low + regions.high) / 2, eps)
        answers = classifier(probes)
        (wrong,) = ((answers != y[owner]) & (answers != sepbench.ABSTAIN)).nonzero().T
        nearest = wrong[first_least(moves[owner[wrong]].distance(probes[wrong]), owner[wrong], len(y))]
        found[owner[nearest]], failed[owner[nearest]] = probes[nearest], True
        pending = owner.bincount(minlength=len(y))
        failed |= (pending > 0) & (spent + 2 * pending > MAX_BOXES)
        regions, owner = regions[~failed[owner]], owner[~failed[owner]]
        halves = halved(regions, (regions.high - regions.low).argmax(1))[0]
        regions, owner = halves[~halves.empty], owner.repeat_interleave(2)[~halves.empty]
    return ~failed, found
