"""Finds every gradient that a target has, once, by trying each on a few inputs. Those looks are not counted."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

import sepbench
from sepbench import Differentiable, NotApplicable, Partitioned, Setting, Target
from sepbench_attacks.guides.backward import Softened
from sepbench_attacks.guides.guide import Guide, View, aimed, gradient
from sepbench_attacks.guides.readings import read, returned

Source: TypeAlias = Literal["auto", "defense", "base"]
Look: TypeAlias = Callable[[Tensor], View]
_TRIALS = 12
_CACHE = 2**18
"""Numbers in a batch of inputs. Larger batches are slower on a CPU."""


def guides(target: Target, setting: Setting, source: Source = "auto") -> list[Guide]:
    """The gradients from `source` that are not zero everywhere, each once, the defense's own first.

    Raises:
        NotApplicable: if there is none.
    """
    if guides not in target.notes:
        target.notes[guides] = _survey(target, setting)
    found: list[tuple[Guide, bool]] = target.notes[guides]
    usable = [guide for guide, repeats in found if source == guide.origin or (source == "auto" and not repeats)]
    if not usable:
        lacking = {"auto": "neither the defense nor the base model has a", "defense": "the defense has no"}
        raise NotApplicable(f"{lacking.get(source, 'the base model has no')} gradient; use a decision-based attack")
    if usable[0].origin == "defense":
        target.recovered = lambda x: usable[0].look(x).scores
    return [guide.aimed(setting.threat.rules.target) for guide in (usable[:1] if source == "base" else usable)]


def own_guide(target: Target, setting: Setting) -> Guide | None:
    """The best gradient of the defense itself."""
    try:
        return guides(target, setting, "defense")[0]
    except NotApplicable:
        return None


def scorer(target: Target, setting: Setting) -> tuple[sepbench.Logits, bool] | None:
    """The defense's own scores, `aimed` and without a gradient, and whether the highest is its answer."""
    if (guide := own_guide(target, setting)) is not None:
        return guide.scores, guide.exact
    if target.model is not None and (scores := target.model.scores) is not None:

        def metered(x: Tensor) -> Tensor:
            target.spend(len(x))
            return scores(x)

        return aimed(metered, setting.threat.rules.target), True
    if target.logits is not None:
        return aimed(torch.no_grad()(target.logits), setting.threat.rules.target), False
    return None


def batch(setting: Setting) -> int:
    """How many inputs to differentiate at once."""
    cached = max(64, _CACHE // setting.dimension) if setting.device.type == "cpu" else 4096
    return min(cached, setting.base.rows)


def _survey(target: Target, setting: Setting) -> list[tuple[Guide, bool]]:
    """Each living guide, and whether it repeats an earlier one."""
    x = _trials(target, setting)
    found: list[tuple[Guide, bool]] = []
    seen: list[tuple[Tensor, Tensor]] = []
    for guide in _offers(target, setting, x):
        with sepbench.global_seed(0), Softened(0) as kinks:
            first, slope = _margin_slope(guide.look, x)
        if slope.any():
            repeats = not guide.gated and any(first.equal(a) and slope.allclose(b, atol=1e-4) for a, b in seen)
            if not (repeats and guide.origin == "defense"):
                smooth = guide.smooth and _predicts(guide.look, x, setting)
                found.append((replace(guide, smooth=smooth, kinked=kinks.used), repeats))
            seen.append((first, slope))
    return found


def _offers(target: Target, setting: Setting, x: Tensor) -> Iterator[Guide]:
    classifier, model, rows = target.classifier, target.model, batch(setting)
    declared = classifier.logits if isinstance(classifier, Differentiable) else model.logits if model else None
    exact = model is not None and isinstance(model.source, nn.Module) and not target.random

    def views(logits: sepbench.Logits, origin: Literal["defense", "base"], exact: bool) -> Iterator[Guide]:
        traced = read(logits, setting.base, x, detector=False)
        if traced is not None and (traced.mended or traced.reading is not returned):
            yield Guide(target, traced, origin, rows, exact, smooth=exact and not traced.mended)
        yield Guide(target, Guide.plain(logits), origin, rows, exact, smooth=exact)

    # A partition asks the base model about other inputs than those it was given, and a vote has no gradient.
    voting = isinstance(classifier, Partitioned) or (target.sampled and declared is not None)
    called = None if voting or exact else read(classifier, setting.base, x, detector=target.rejection)
    inside = [Guide(target, called, "defense", rows, gated=bool(called.gates))] if called else []
    yield from (guide for guide in inside if guide.gated)
    if declared is not None:
        yield from (
            [Guide(target, Guide.plain(declared), "defense", rows)] if voting else views(declared, "defense", exact)
        )
    yield from (guide for guide in inside if not guide.gated)
    if setting.base.logits is not None:
        yield from views(setting.base.logits, "base", False)


def _trials(target: Target, setting: Setting) -> Tensor:
    """Some of the points; then, as far as one batch goes, the same with noise and mixed with one another."""
    x = target.points.x[:_TRIALS]
    noise = sepbench.sample_ball(len(x), x.shape[1], setting.threat.norm, sepbench.generator_for("trials")).to(x)
    unit = setting.moves(x).unit
    others = torch.cat(
        [x + setting.threat.reach * (noise if unit is None else noise * unit.float()), (x + x.roll(1, 0)) / 2]
    )
    others = others.clamp(*sepbench.limits(x.repeat(2, 1), setting.box))
    return torch.cat([x, others])[: max(2, batch(setting) // 2)]


def _margin_slope(look: Look, x: Tensor) -> tuple[Tensor, Tensor]:
    """(n,) the first class, and (n, d) unit vectors, or 0: the way in which the second gains on it."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        try:
            top = look(x).scores.float().topk(2)
            slope = gradient(top.values.diff(), x).double()
        except RuntimeError:  # A step that torch cannot differentiate.
            return x.new_zeros(len(x)), torch.zeros_like(x)
    return top.indices[:, 0], nn.functional.normalize(slope, dim=1, eps=1e-300)


def _predicts(look: Look, x: Tensor, setting: Setting) -> bool:
    """Whether a short step up the gradient gains at least a fifth of what it promises, at most of the inputs."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        top = look(x).scores.float().topk(2)
        slope = gradient(top.values.diff(), x)
    x = x.detach()
    step = setting.moves(x).steepest(slope, setting.threat.reach / 50)
    with torch.no_grad():
        after = look(x + step).scores.detach().float().gather(1, top.indices)
    share = (after.diff() - top.values.detach().diff())[:, 0] / (slope * step).sum(1)
    return bool(((share > 0.2) & (share < math.inf)).float().mean() > 0.6)
