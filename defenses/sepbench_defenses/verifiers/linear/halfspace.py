"""The shortest step into a half-space, in ℓ1, ℓ2 or ℓ∞, without leaving a box."""

import math

import torch
from torch import Tensor

import sepbench


def step_into(normal: Tensor, gap: Tensor, low: Tensor, high: Tensor, norm: float) -> tuple[Tensor, Tensor]:
    """The δ of least ℓp length with `normal`·δ ≥ `gap` and `low` ≤ δ ≤ `high`, and that length.

    `gap` is (n,) and the others are (n, d), all float64. The box is finite and need not hold 0. Where no δ
    exists the length is infinite, and the step is the one that comes closest.
    """
    start = torch.zeros_like(normal).clamp(low, high)
    slope = normal.abs()
    room = torch.where(normal > 0, high - start, start - low) * (slope > 0)
    needed = (gap - (normal * start).sum(1)).clamp(min=0)[:, None]
    if norm == 1:
        moved = _steepest_first(slope, room, needed)
    else:
        speed = torch.where(slope > 0, slope, 1.0) if norm == 2 else torch.ones_like(slope)
        moved = _all_at_once(slope, room, needed, speed, start.abs() / speed)
    # An infinite length is a proof, which a NaN must never give.
    possible = ~((slope * room).sum(1) < needed[:, 0])
    step = start + normal.sign() * torch.where(possible[:, None], moved, room)
    return step, torch.where(possible, sepbench.length(step, norm), math.inf)


def _steepest_first(slope: Tensor, room: Tensor, needed: Tensor) -> Tensor:
    """In ℓ1, each coordinate is used up before a flatter one moves."""
    steep, order = slope.sort(descending=True, stable=True)
    room = room.gather(1, order)
    gain = steep * room
    moved = ((needed - (gain.cumsum(1) - gain)).clamp(min=0) / steep).nan_to_num().minimum(room)
    return torch.empty_like(moved).scatter_(1, order, moved)


def _all_at_once(slope: Tensor, room: Tensor, needed: Tensor, speed: Tensor, delay: Tensor) -> Tensor:
    """Each coordinate moves at its `speed` from time `delay` until its `room` is gone.

    The gain is piecewise linear in time, so the moment when it is enough lies between two sorted events.
    """
    rate = slope * speed * (room > 0)
    times, order = torch.cat([delay * (room > 0), (delay + room / speed) * (room > 0)], 1).sort()
    # Summed from the end, so that a steep coordinate which has stopped cannot swallow the rate of a flat one.
    later = torch.cat([-rate, rate], 1).gather(1, order).flip(1).cumsum(1).flip(1)
    rates = torch.nn.functional.pad(later[:, 1:], (0, 1)).clamp(min=0)
    gains = torch.nn.functional.pad((rates[:, :-1] * times.diff()).cumsum(1), (1, 0))
    last = (torch.searchsorted(gains, needed.contiguous()) - 1).clamp(min=0)
    time = times.gather(1, last) + ((needed - gains.gather(1, last)) / rates.gather(1, last)).nan_to_num()
    return ((time - delay) * speed).clamp(min=0).minimum(room)
