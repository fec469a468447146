"""The Square attack (Andriushchenko et al. 2020; in ℓ1, Croce and Hein 2021): random search that needs only scores.

An image's windows are squares. Any other input is a row of features, whose windows are runs of neighbours.
"""

import math
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import torch
from torch import Tensor

import sepbench
from sepbench import Method, NotApplicable, Setting
from sepbench_attacks.apgd.ascent import ASK_EVERY
from sepbench_attacks.guides.choice import scorer
from sepbench_attacks.losses import leads_of
from sepbench_attacks.plan import Budget, Plan, by_dimension, only_if_steady
from sepbench_attacks.probe import Probe, found
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm

_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""The shares of the budget after which a window's area halves."""
_FIRST_AREA = 0.8
Windows: TypeAlias = list[tuple[EllipsisType, slice, slice]]


@sepbench.attack("square")
def square(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Random search on the scores, with no gradient, in ℓ1, ℓ2 or ℓ∞ (Andriushchenko et al. 2020)."""
    return Plan("square", _search, 5000, 100, width=8).step(setting, budget)


def plan(setting: Setting) -> Plan:
    """The run that is part of `strong`."""
    return Plan("square", _search, by_dimension(setting, 100, 600, 2000), 0, width=8)


def _search(probe: Probe, eps: float) -> Tensor:
    only_if_steady(probe)
    if (scored := scorer(probe.target, probe.setting)) is None:
        raise NotApplicable("the defense gives no scores; use a decision-based attack")
    (scores, exact), style = scored, _STYLES[probe.norm]
    shape = probe.setting.shape
    shape = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 1 else (1, 1, shape[0])
    generator, best = probe.generator(repr(eps)), probe.nothing()
    rows = torch.arange(len(probe), device=probe.x.device)
    (below, above), unit = probe.room(), probe.unit
    move, height = style.first(shape, generator).to(probe.x).expand_as(probe.x) * eps, None
    # Every step may end with a question about the label, and a detector may reject again and again.
    steps = probe.budget - 1 if exact and not probe.target.rejection else probe.budget * ASK_EVERY // (ASK_EVERY + 1)
    for step in range(steps):
        trial = move
        if step:
            area = _FIRST_AREA / 2 ** sum(step > share * steps for share in _HALVINGS)
            trial = _changed(move.view(-1, *shape), area, eps, style, generator).flatten(1)
        trial = style.fitted(trial, below, above, eps)
        z = torch.addcmul(probe.x[rows], unit, trial)
        z = probe[rows].within(z, eps) if probe.moves.rules.whole else z
        lead = leads_of(scores(z).float(), probe.own[rows]).amax(1)
        height = lead if height is None else height
        move, height = trial.where((lead >= height)[:, None], move), height.maximum(lead)
        if (step % ASK_EVERY == ASK_EVERY - 1 or exact) and (hopeful := height > 0).any():
            z = probe[rows[hopeful]].within(probe.x[rows[hopeful]] + (unit * move)[hopeful], eps)
            sure = exact and not probe.target.rejection
            best[rows[hopeful]] = z if sure else probe[rows[hopeful]].first(z[None])
            going = ~found(best[rows])
            rows, move, height = rows[going], move[going], height[going]
            below, above, unit = below[going], above[going], unit[going]
            if not len(rows):
                break
    return best


class _Stripes:
    """In ℓ∞, every feature is at ±ε, and a window flips."""

    def fitted(self, move: Tensor, below: Tensor, above: Tensor, eps: float) -> Tensor:
        return move.clamp(below, above)

    def first(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """(d,) of length 1."""
        return _signs((shape[0], 1, shape[2]), generator).expand(shape).flatten()

    def redraw(self, move: Tensor, windows: Windows, signs: Tensor, eps: float, generator: torch.Generator) -> None:
        same = (move[windows[0]] * signs >= 0).flatten(1).all(1)
        move[windows[0]] = eps * signs * (1 - 2 * same)[:, None, None, None]


@dataclass(frozen=True)
class _Bumps:
    """In ℓ2, a window gets a bump, with the mass of a second window and what is unspent, times `overshoot`."""

    norm: Norm
    overshoot: float = 1

    def fitted(self, move: Tensor, below: Tensor, above: Tensor, eps: float) -> Tensor:
        move = move.clamp(below, above)
        return move * (eps / self.norm.length(move)[:, None].clamp(min=eps))

    def first(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        channels, height, width = shape
        tall, wide = max(1, height // 5), max(1, width // 5)
        signs = _signs((channels, math.ceil(height / tall), math.ceil(width / wide)), generator)
        tiles = torch.kron(signs, _bump(tall, wide, generator)[None].contiguous())[:, :height, :width].flatten()
        return tiles / self.norm.length(tiles)

    def redraw(self, move: Tensor, windows: Windows, signs: Tensor, eps: float, generator: torch.Generator) -> None:
        def normalised(window: Tensor) -> Tensor:
            return window / self.norm.length(window.flatten(-3)).clamp(min=1e-30)[..., None, None, None]

        one, two = windows
        bump = _bump(move[one].shape[-2], move[one].shape[-1], generator).to(move)
        pattern = normalised(normalised(signs * bump) + 0.9 * normalised(move[one]))
        move[one] = move[two] = 0
        free = (eps**self.norm - self.norm.length(move.flatten(1)) ** self.norm).clamp(min=0) ** (1 / self.norm)
        move[one] = pattern * (free * self.overshoot)[:, None, None, None]


class _SparseBumps(_Bumps):
    """In ℓ1, too long a move gives up its smallest changes, and so stays sparse."""

    def fitted(self, move: Tensor, below: Tensor, above: Tensor, eps: float) -> Tensor:
        return self.norm.project(move, below, above, eps)


_STYLES: dict[Norm, _Stripes | _Bumps] = {L1: _SparseBumps(L1, overshoot=3), L2: _Bumps(L2), LINF: _Stripes()}


def _changed(move: Tensor, area: float, eps: float, style: _Stripes | _Bumps, generator: torch.Generator) -> Tensor:
    """Moves (n, c, h, w) with one window drawn anew."""
    _, channels, height, width = move.shape
    tall = max(1, min(height, round(math.sqrt(area * height * width))))
    wide = max(1, min(width, round(area * height * width / tall)))
    draws = torch.rand(2, 2, generator=generator) * torch.tensor([height - tall + 1, width - wide + 1])
    windows = [(..., slice(top, top + tall), slice(left, left + wide)) for top, left in draws.long().tolist()]
    signs, move = _signs((channels, 1, 1), generator).to(move), move.clone()
    style.redraw(move, windows, signs, eps, generator)
    return move


def _bump(height: int, width: int, generator: torch.Generator) -> Tensor:
    """(height, width): two peaks of opposite sign side by side, or one where there is no room for two."""
    if height > 1 and (width == 1 or torch.rand((), generator=generator) < 0.5):
        return torch.cat([_peak(height // 2, width), -_peak(height - height // 2, width)])
    return torch.cat([_peak(height, width - width // 2), -_peak(height, width // 2)], 1)


def _peak(height: int, width: int) -> Tensor:
    rings = torch.maximum((torch.arange(height) - height // 2).abs()[:, None], (torch.arange(width) - width // 2).abs())
    return 1 / (1 + rings) ** 2


def _signs(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randint(2, shape, generator=generator) * 2.0 - 1
