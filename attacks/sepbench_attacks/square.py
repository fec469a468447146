"""The Square attack (Andriushchenko et al. 2020; in ℓ1, Croce and Hein 2021): random search that needs only scores.

An image's windows are squares. Any other input is a row of features, whose windows are runs of neighbours.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench import NotApplicable, Setting, Step
from sepbench_attacks.apgd.ascent import ASK_EVERY
from sepbench_attacks.apgd.losses import leads_of
from sepbench_attacks.guides.choice import own_guide
from sepbench_attacks.plan import Budget, Plan, by_dimension, only_if_steady
from sepbench_attacks.probe import Probe, found

_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
"""The shares of the budget after which a window's area halves."""
_FIRST_AREA = 0.8


@sepbench.attack("square")
def square(setting: Setting, *, budget: Budget = "auto") -> Step:
    """Random search on the scores, with no gradient, in ℓ1, ℓ2 or ℓ∞ (Andriushchenko et al. 2020)."""
    return Plan("square", _search, 5000, 100, width=8).step(setting, budget)


def plan(setting: Setting) -> Plan:
    """The run that is part of `strong`."""
    return Plan("square", _search, by_dimension(setting, 100, 600, 2000), 0, width=8)


def _scorer(probe: Probe) -> tuple[Callable[[Tensor], Tensor], bool]:
    """The defense's own scores, and whether the highest is its answer."""
    target = probe.target
    if (guide := own_guide(target, probe.setting)) is not None:
        return guide.scores, guide.exact
    if target.model is not None and (scores := target.model.scores) is not None:
        return partial(_metered, target, scores), True
    if target.logits is not None:
        return torch.no_grad()(target.logits), False
    raise NotApplicable("the defense gives no scores; use a decision-based attack")


def _metered(target: sepbench.Target, scores: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    target.spend(len(x))
    return scores(x)


def _search(probe: Probe, eps: float) -> Tensor:
    only_if_steady(probe)
    scores, exact = _scorer(probe)
    shape = probe.setting.shape
    shape = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 1 else (1, 1, shape[0])
    generator, best = probe.generator(repr(eps)), probe.nothing()
    rows = torch.arange(len(probe), device=probe.x.device)
    below, above = (end - probe.x for end in sepbench.limits(probe.x, probe.setting.box))
    move, height = _first(shape, probe.norm, generator).to(probe.x).expand_as(probe.x) * eps, None
    # Every step may end with a question about the label, and a detector may reject again and again.
    steps = probe.budget - 1 if exact and not probe.target.rejection else probe.budget * ASK_EVERY // (ASK_EVERY + 1)
    for step in range(steps):
        trial = move
        if step:
            area = _FIRST_AREA / 2 ** sum(step > share * steps for share in _HALVINGS)
            trial = _changed(move.view(-1, *shape), area, eps, probe.norm, generator).flatten(1)
        trial = _fitted(trial, below, above, eps, probe.norm)
        lead = leads_of(scores(probe.x[rows] + trial).float(), probe.y[rows]).amax(1)
        height = lead if height is None else height
        move, height = trial.where((lead >= height)[:, None], move), height.maximum(lead)
        if (step % ASK_EVERY == ASK_EVERY - 1 or exact) and (hopeful := height > 0).any():
            z = probe[rows[hopeful]].within(probe.x[rows[hopeful]] + move[hopeful], eps)
            sure = exact and not probe.target.rejection
            best[rows[hopeful]] = z if sure else probe[rows[hopeful]].first(z[None])
            going = ~found(best[rows])
            rows, move, height, below, above = (each[going] for each in (rows, move, height, below, above))
            if not len(rows):
                break
    return best


def _fitted(move: Tensor, below: Tensor, above: Tensor, eps: float, norm: float) -> Tensor:
    """`move` inside the box and the ball. In ℓ1, too long a move gives up its smallest changes, and so stays sparse."""
    if norm == 1:
        return sepbench.project(move, below, above, eps, norm)
    move = move.clamp(below, above)
    return move if norm == math.inf else move * (eps / sepbench.length(move, 2)[:, None].clamp(min=eps))


def _first(shape: tuple[int, ...], norm: float, generator: torch.Generator) -> Tensor:
    """(d,) of length 1: vertical stripes in ℓ∞, and otherwise a grid of bumps."""
    channels, height, width = shape
    if norm == math.inf:
        return _signs((channels, 1, width), generator).expand(shape).flatten()
    tall, wide = max(1, height // 5), max(1, width // 5)
    signs = _signs((channels, math.ceil(height / tall), math.ceil(width / wide)), generator)
    tiles = torch.kron(signs, _bump(tall, wide, generator)[None].contiguous())[:, :height, :width].flatten()
    return tiles / sepbench.length(tiles, norm)


def _changed(move: Tensor, area: float, eps: float, norm: float, generator: torch.Generator) -> Tensor:
    """Moves (n, c, h, w) with one window drawn anew. In ℓ1 and ℓ2 it takes over the mass of a second window."""
    _, channels, height, width = move.shape
    tall = max(1, min(height, round(math.sqrt(area * height * width))))
    wide = max(1, min(width, round(area * height * width / tall)))
    draws = torch.rand(2, 2, generator=generator) * torch.tensor([height - tall + 1, width - wide + 1])
    one, two = ((..., slice(top, top + tall), slice(left, left + wide)) for top, left in draws.long().tolist())
    signs, move = _signs((channels, 1, 1), generator).to(move), move.clone()
    if norm == math.inf:
        same = (move[one] * signs >= 0).flatten(1).all(1)
        move[one] = eps * signs * (1 - 2 * same)[:, None, None, None]
        return move

    def normalised(window: Tensor) -> Tensor:
        return window / sepbench.length(window.flatten(-3), norm).clamp(min=1e-30)[..., None, None, None]

    pattern = normalised(normalised(signs * _bump(tall, wide, generator).to(move)) + 0.9 * normalised(move[one]))
    move[one] = move[two] = 0
    free = (eps**norm - sepbench.length(move.flatten(1), norm) ** norm).clamp(min=0) ** (1 / norm)
    # In ℓ1 an overshoot makes the projection drop the small changes elsewhere.
    move[one] = pattern * (free * (3 if norm == 1 else 1))[:, None, None, None]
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
