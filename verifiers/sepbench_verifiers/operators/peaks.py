"""The greatest value of ±f(z) − slope·z on a range, for any function of one variable.

It lies at an end of the range, at a bend, or inside a concave piece, where the derivative equals the slope. A table of
derivatives finds the two knots around that point, and the tangent at the first of them bounds the whole piece.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from sepbench_verifiers.operators.base import Range
from sepbench_verifiers.operators.functions import Function

BESIDE = 2.0**-48
"""How far from a bend the function is evaluated, for its limit on that side."""


@dataclass(frozen=True)
class Piece:
    """Ascending `knots` between two bends, and the function's `values` and `slopes` there.

    `curvature` is 1 if it is convex, −1 if it is concave, and 0 if it is straight.
    """

    knots: Tensor
    values: Tensor
    slopes: Tensor
    curvature: float


def tangents(function: Function, z: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the slopes at `z`, through which no gradient flows."""
    with torch.inference_mode(False), torch.enable_grad():
        values = function.formula(z := z.detach().clone().requires_grad_())
        return values.detach(), torch.autograd.grad(values.sum(), z)[0]


@cache
def pieces(function: Function, device: torch.device) -> tuple[Piece, ...]:
    """From −∞ to ∞, or over one period from the first bend."""
    bends, found = function.bends, []
    edges = (*bends, bends[0] + function.period) if function.period else (-math.inf, *bends, math.inf)
    near = torch.arange(4096, dtype=torch.float64, device=device) / 512
    steps = torch.cat([near, 8 * (near * 8.5).exp()])
    for start, end in pairwise(edges):
        centres = [each for each in (start, end) if math.isfinite(each)] or [0.0]
        knots = torch.cat([centre + side * steps for centre in centres for side in (-1, 1)])
        knots = knots.clamp(_beside(start, 1), _beside(end, -1)).unique()
        values, slopes = tangents(function, knots)
        knots, values, slopes = (each[values.isfinite() & slopes.isfinite()] for each in (knots, values, slopes))
        curvature = float((slopes[-1:] - slopes[:1]).sum().sign())
        # Far out, the slopes are monotone only up to rounding.
        slopes = curvature * (curvature * slopes).cummax(0).values if curvature else slopes
        found.append(Piece(knots, values, slopes, curvature))
    return tuple(found)


def peak(function: Function, sign: int, slope: Tensor, z: Range) -> Tensor:
    """At least the greatest `sign`·f − `slope`·z on each range, and barely more. Slopes and ranges broadcast."""
    best = torch.maximum(*(sign * function.formula(end) - slope * end for end in z))
    marks = [_beside(bend, side) for bend in function.bends for side in ((-1, 0, 1) if function.jumps else (0,))]
    spots = [(at, at, sign * function.formula(at) - slope * at) for at in slope.new_tensor(marks)]
    for piece in pieces(function, slope.device):
        if piece.curvature == -sign:
            after = torch.searchsorted(-sign * piece.slopes, -slope.detach().contiguous(), right=True)
            inside = (after > 0) & (after < len(piece.knots))
            after = after.clamp(1, len(piece.knots) - 1)
            first, last = piece.knots[after - 1], piece.knots[after]
            value = sign * (piece.values[after - 1] + piece.slopes[after - 1] * (last - first)) - slope * last
            spots.append((first, last, value.where(inside, -math.inf)))
    for first, last, value in spots:
        earliest, latest = _periods(function, first, last, z)
        if function.period:
            gain = sign * function.rise - slope * function.period
            value = value + gain * latest.where(gain > 0, earliest)
        best = best.where((earliest > latest) | (value <= best), value)
    if function.jumps:
        # The limits were taken `BESIDE` each jump, and both the function and the line move over that distance.
        own = max(float(piece.slopes.abs().max()) for piece in pieces(function, slope.device))
        best = best + 2 * BESIDE * (own + slope.detach().abs())
    return best


def curvatures(function: Function, z: Range) -> Tensor:
    """That of the piece in which each range lies. NaN where a range holds a bend."""
    bends, middle = z.low.new_tensor(function.bends), z.middle.detach()
    known = z.low.new_tensor([piece.curvature for piece in pieces(function, bends.device)])
    if function.period:
        middle, known = (middle - bends[0]) % function.period + bends[0], torch.cat([known[-1:], known])
    found = known[torch.bucketize(middle.contiguous(), bends)]
    for bend in bends:
        found = found.where(torch.gt(*_periods(function, bend, bend, z)), math.nan)
    return found


def _periods(function: Function, first: Tensor, last: Tensor, z: Range) -> tuple[Tensor, Tensor]:
    """The least and the greatest number of periods by which [`first`, `last`] can be moved to meet each range."""
    low, high = z.low.detach(), z.high.detach()
    if function.period:
        return ((low - last) / function.period).ceil(), ((high - first) / function.period).floor()
    return low > last, torch.where(high >= first, 0, -1)


def _beside(bend: float, side: int) -> float:
    return bend + side * BESIDE * max(1, abs(bend)) if math.isfinite(bend) else bend
