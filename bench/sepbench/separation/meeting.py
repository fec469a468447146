"""Where two points' sets of allowed inputs meet, under units, whole numbers, one-way features and their own boxes."""

from dataclasses import replace

import torch
from torch import Tensor

from sepbench.contracts.moves import Moves

_HALVINGS = 36
_SHARPEST = 1e-3
"""ℓ1 is treated as ℓp with p this far above 1, which shares out the features on which both sides pay alike."""


def meeting(a: Moves, b: Moves, eps: float) -> tuple[Tensor, Tensor]:
    """For each pair of rows: an input (m, d) between the two points, and whether both may become it within `eps`.

    The input balances λ·‖z − a‖^p + (1 − λ)·‖z − b‖^p, one feature at a time, and bisection finds λ. That misses no
    pair in ℓ∞, or over the reals. With whole numbers in ℓ1 or ℓ2 it may miss some, which only lowers the floor.
    """
    reach = eps + a.slack(eps), eps + b.slack(eps)
    if a.norm.is_box:
        one, two = (
            replace(side, rules=side.rules.for_witnesses).regions(radius)
            for side, radius in zip((a, b), reach, strict=True)
        )
        low, high = (one.x + one.low).maximum(two.x + two.low), (one.x + one.high).minimum(two.x + two.high)
        z = _allowed(a, b, low / 2 + high / 2)
        return z, _within(a, b, z, *reach)
    z, met, close = _balanced(a, b, reach)
    whole = a.rules.mask("whole", z)
    for tipped in close if a.rules.whole else ():
        # A whole feature tips all at once, so the real ones try to make up for it on either side.
        rows = (~met & tipped[:, 0].isfinite() & ((a.x != b.x) & ~whole).any(1)).nonzero()[:, 0]
        z[rows], met[rows], _ = _balanced(a[rows], b[rows], (reach[0][rows], reach[1][rows]), tipped[rows])
    return z, met


def _balanced(
    a: Moves, b: Moves, reach: tuple[Tensor, Tensor], settled: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `meeting`, with the whole features of `settled`; and (2, m, d) the last inputs too far from a, or from b."""
    z = a.x.double().clone()
    met, close = torch.zeros_like(reach[0], dtype=torch.bool), torch.full_like(z, torch.nan).repeat(2, 1, 1)
    rows, tilt, step = torch.arange(len(z), device=z.device), torch.zeros_like(reach[0]), 32.0
    for _ in range(_HALVINGS):
        if not len(rows):
            break
        one, two, far = a[rows], b[rows], (reach[0][rows], reach[1][rows])
        tried = _between(one, two, tilt)
        tried = _allowed(one, two, tried if settled is None else settled[rows].where(a.rules.mask("whole", z), tried))
        z[rows], met[rows] = tried, _within(one, two, tried, *far)
        spent = one.distance(tried) / far[0], two.distance(tried) / far[1]
        # No input has a lower balance than this one, so if that is beyond ε, none is within ε of both.
        hopeless = torch.lerp(spent[0] ** a.norm.power, spent[1] ** a.norm.power, tilt.sigmoid()) > 1 + 4 * _SHARPEST
        over, step = (spent[0] > 1, spent[1] > 1), step / 2
        going = (over[0] != over[1]) & ~hopeless
        close[over[1][going].long(), rows[going]], close[:, rows[hopeless]] = tried[going], torch.nan
        rows, tilt = rows[going], (tilt + step * (over[1].double() - over[0].double()))[going]
    return z, met, close


def _between(a: Moves, b: Moves, tilt: Tensor) -> Tensor:
    """The best input for the odds exp(`tilt`) of b against a. Whole features tip over one at a time."""
    power, x = a.norm.power, a.x.double()
    odds = tilt[:, None] if a.unit is None or b.unit is None else tilt[:, None] + power * (a.unit / b.unit).log()
    stagger = torch.linspace(-1e-5, 1e-5, x.shape[1]).to(x) * a.rules.mask("whole", x)
    return x.lerp(b.x.double(), ((odds + stagger) / max(power - 1, _SHARPEST)).sigmoid().expand_as(x))


def _allowed(a: Moves, b: Moves, z: Tensor) -> Tensor:
    """`z` in float64, within both sides' limits if they overlap, and whole where it must be."""
    z = z.clamp(*b.limits).clamp(*a.limits)
    return a.valid(b.valid(z)).double().where(a.rules.mask("whole", z), z)


def _within(a: Moves, b: Moves, z: Tensor, near_a: Tensor, near_b: Tensor) -> Tensor:
    inside = ((z >= b.limits[0]) & (z <= b.limits[1])).all(1)
    return inside & (a.distance(z) <= near_a) & (b.distance(z) <= near_b)
