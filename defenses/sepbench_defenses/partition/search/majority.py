"""Proves the votes of all the cubes within reach at once, one voter at a time.

A voter has the same place in every cube. If the base model gives a point's label to enough voters wherever the
`Strides` take them, then every cube within reach has that label, however the others vote.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.constancy import Bounded, Certified, Constancy
from sepbench_defenses.partition.arrays import Ints, Mask, blocks
from sepbench_defenses.partition.schemes import CubeSchemeB
from sepbench_defenses.partition.search.inquiry import Inquiry
from sepbench_defenses.partition.search.strides import Strides
from sepbench_verifiers.methods.backward import Moves, filled
from sepbench_verifiers.methods.margins import TIE, margins, regions_at_once
from sepbench_verifiers.methods.propagation import Bounds, propagate, tighten
from sepbench_verifiers.methods.work import Steps, finish
from sepbench_verifiers.operators.base import UNIT
from sepbench_verifiers.operators.maps import Support
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.problems.problems import Problems
from sepbench_verifiers.problems.regions import Regions

_COEFFICIENTS = 2**16
"""The most neurons × features of a network. Each neuron's range is a knapsack problem over all the features."""
_BOXES = 2**15
"""For one point's voters together."""


@dataclass(frozen=True)
class _Seats:
    """For point i, voter j sits within `blur` of `voters[j]` + `side`·(own key + steps in `strides[i]`)."""

    strides: Strides
    voters: Tensor
    side: float
    blur: float


def prove_majorities(inquiry: Inquiry, scheme: CubeSchemeB, rows: Ints, proof: Constancy) -> Mask:
    """Which of the `rows` have their label in every cube within reach."""
    reach, cubes, ballot = inquiry.reach, scheme.partition, scheme.ballot
    safe = torch.zeros(len(rows), dtype=torch.bool)
    blur = reach.tolerance + 1e-11 * cubes.side
    loyal: Callable[[_Seats, Tensor], Tensor]
    if isinstance(proof, Bounded) and proof.network.neurons * cubes.width <= _COEFFICIENTS:
        loyal = partial(_by_bounds, proof.blurred(blur))
    elif isinstance(proof, Certified) and proof.axes is not None:
        loyal = partial(_by_symmetry, proof, reach.radius(2))
    else:
        return safe.numpy()
    strides, y = Strides.of(reach, rows, cubes, blur), torch.from_numpy(inquiry.y[rows])
    # The first few voters settle a cube if they agree, and are cheaper to prove.
    for count in sorted({ballot.first, ballot.votes}):
        todo, voters = (~safe).nonzero()[:, 0], torch.from_numpy(scheme.voters[:count])
        for part in blocks(len(todo), voters.numel()):
            proven = loyal(_Seats(strides[todo[part]], voters, cubes.side, blur), y[todo[part]])
            safe[todo[part]] = torch.from_numpy(ballot.carried(proven.numpy()))
    return safe.numpy()


@dataclass(frozen=True, eq=False, kw_only=True)
class _Hull(Moves):
    """The moves from the middle of each point's own cube to any seat of any voter."""

    seats: _Seats
    offsets: Tensor
    """(voters, d), from the middle of a cube."""

    def each(self, normal: Tensor, owner: Tensor) -> Tensor:
        """(g, k, voters) lower bounds on `normal`·move, for `normal` (g, k, d) at the points `owner` (g,)."""
        return normal @ self.offsets.T - self.seats.strides[owner].highest(-self.seats.side * normal)[..., None]

    def lowest(self, normal: Tensor, support: Support = None, owner: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert owner is not None
        rows = filled(normal, support, self.offsets.shape[1]).permute(1, 2, 0).contiguous()
        return self.each(rows, owner).amin(2), torch.zeros_like(normal)


def _by_bounds(proof: Bounded, seats: _Seats, y: Tensor) -> Tensor:
    """(n, voters): who is proven to answer `y`. One linear bound holds for all seats, and each voter has its value."""
    network, strides, side = proof.network, seats.strides, seats.side
    if len(y) > (most := regions_at_once(network)):
        parts = (slice(start, start + most) for start in range(0, len(y), most))
        return torch.cat([_by_bounds(proof, _Seats(strides[p], seats.voters, side, seats.blur), y[p]) for p in parts])
    middle = (seats.voters.amin(0) + seats.voters.amax(0)) / 2
    offsets = seats.voters - middle
    low, high = offsets.amin(0) - side * strides.down.most, offsets.amax(0) + side * strides.up.most
    # This ball holds all the box, and only tells the propagation that intervals are not exact.
    regions = Regions(middle + side * strides.keys.double(), low, high, L2.length(high - low), L2)
    hull = _Hull(regions, seats=seats, offsets=offsets)

    def narrow(bounds: Bounds, at: int, bent: Tensor) -> Steps[None]:
        bounds.moves = hull
        return tighten(bounds, at, bent)

    bounds = finish(propagate(network, regions, narrow=narrow), sepbench.checkpoint)
    found = finish(margins(bounds, Problems.robustness(regions, y, network.graph.outputs).conditions))
    least = hull.each(found.normal[:, None], found.owner)[:, 0] + (found.constant - found.rounding)[:, None]
    doubts = torch.zeros(len(y), len(offsets)).index_add_(0, found.owner, (~(least > TIE)).float())
    return (doubts == 0) & bounds.valid[:, None]


def _by_symmetry(proof: Certified, farthest: float, seats: _Seats, y: Tensor) -> Tensor:
    """The same for a model that sees all but its first few features by their length. Moves are at most `farthest`."""
    strides, side, axes = seats.strides, seats.side, proof.axes
    own = seats.voters + side * strides.keys[:, None].double()
    least, most = own - side * strides.down.most[:, None], own + side * strides.up.most[:, None]
    rest = torch.arange(own.shape[2]) >= (axes or 0)
    # Along each axis by itself, a voter's seats are a side apart.
    nearest = L2.length((own - side * (own / side).round()).clamp(least, most)[..., axes:])
    remotest = L2.length(most.maximum(-least)[..., axes:])
    # A step out of the own cube changes the squared length by a known amount, and those after it are part of the move.
    down, up = (side * (side + sign * 2 * own) * rest for sign in (-1, 1))
    later = L2.length(side * (strides.down.most.maximum(strides.up.most) - 1).clamp(min=0))
    later = later.clamp(max=farthest + seats.blur * own.shape[2])[:, None]
    square, slack = L2.length(own[..., axes:]).square(), 1e-9 * remotest.square()
    nearest = nearest.maximum((square - strides.highest_by_one(-down, -up) - slack).clamp(min=0).sqrt() - later)
    remotest = remotest.minimum((square + strides.highest_by_one(down, up) + slack).sqrt() + later)
    low, high = (
        torch.cat([least[..., :axes], nearest[..., None]], 2),
        torch.cat([most[..., :axes], remotest[..., None]], 2),
    )
    # The model is asked in float32.
    rounding = 2 * UNIT * L2.length(high.maximum(-low))[..., None] + seats.blur * own.shape[2]
    low, high, labels = (
        (low - rounding).flatten(0, 1),
        (high + rounding).flatten(0, 1),
        y.repeat_interleave(own.shape[1]),
    )
    return proof.holds_folded(low, high, labels, max(1, _BOXES // own.shape[1])).view(own.shape[:2])
