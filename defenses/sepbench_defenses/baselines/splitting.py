"""Sharpens a defense's own bracket, in few dimensions, by the verifiers' branch and bound over the input."""

import math
from collections.abc import Callable

from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.verifiers.linear.regions import Regions
from sepbench_defenses.verifiers.linear.splitting import can_split, split_and_bound

MAX_BOXES = 400
"""For one point at one ε."""

Check = Callable[[Regions], Tensor]
"""Says which regions are proven safe, (n,)."""


def by_radius(radius: Callable[[Tensor, Tensor, float], Tensor], regions: Regions) -> Tensor:
    """The check given by a certificate for balls, `radius(x, y, norm)`: each box lies in a ball around its middle."""
    middle = (regions.low + regions.high) / 2
    return radius(regions.x + middle, regions.y, regions.norm) > sepbench.length(regions.high - middle, regions.norm)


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
    if not (threat.reach and can_split(x.shape[1], box)):
        return known

    def bound(regions: Regions) -> tuple[Tensor, Tensor]:
        radius = regions.x.new_zeros(len(regions)).masked_fill_(check(regions), math.inf)
        return radius, (regions.low + regions.high) / 2

    upper = sepbench.distance(x, known.candidate, threat.norm).nan_to_num(math.inf)
    query = sepbench.Query(x, y, threat.norm, box, known.radius, upper, tuple(filter(None, threat.eps)), MAX_BOXES)
    found = split_and_bound(bound, classifier, query, MAX_BOXES)
    assert found.radius is not None and found.candidates is not None
    return Bracket(found.radius, known.candidate.where(found.candidates.isnan(), found.candidates))
