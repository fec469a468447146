"""The strong adversary: every kind of attack, cheapest first, and the costly ones only where they can add something."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import sepbench
from sepbench import Cascade, Natural, NotApplicable, Partitioned, Positive, Searchable, Setting
from sepbench_attacks import (
    hyperplane,
    known_errors,
    line_search,
    midpoints,
    min_norm,
    random_search,
    square,
    surrogate,
    whole_numbers,
)
from sepbench_attacks.apgd import attack as apgd
from sepbench_attacks.extraction import attack as extraction
from sepbench_attacks.foolbox import decision, gradient
from sepbench_attacks.guides.choice import own_guide
from sepbench_attacks.plan import only_if_steady
from sepbench_attacks.probe import Probe
from sepbench_attacks.white_box import white_box

THOROUGH = 4.0
"""From this effort on, every step runs whatever the gradients show, and Foolbox's gradient attacks join in."""
_FEW_FEATURES = 16
"""Up to here, attacks on labels need no surrogate."""


@sepbench.attack("strong", standalone=True, version="3", default=True)
def strong(setting: Setting, *, effort: Positive = 1.0, audit: Natural = 32) -> Cascade:
    """White-box, gradient, score and decision-based attacks in turn, each on the points that are still undecided.

    `effort` multiplies the budgets. Every step also attacks the first `audit` correctly classified points.
    """
    thorough = effort >= THOROUGH
    cheap = [known_errors.plan(), line_search.plan(setting), random_search.plan(setting)]
    costly = [square.plan(setting), extraction.plan(setting), hyperplane.plan(setting)]
    if setting.threat.norm in decision.HOP_SKIP_JUMP:
        costly.append(decision.hop_skip_jump_plan(setting))
    costly = [replace(plan, needed=only_if_steady if thorough else _if_gradients_are_in_doubt) for plan in costly]
    if not thorough:
        costly[0] = replace(costly[0], needed=_unless_scores_were_climbed)
    plans = [
        min_norm.plan(setting),
        apgd.plan(setting) if thorough else replace(apgd.plan(setting), needed=_unless_settled_from_the_inside),
        *([whole_numbers.plan(setting)] if setting.threat.rules.whole else []),
        *(replace(plan, needed=_unless_gradients_beat_luck) for plan in cheap),
        *costly[:2],
        replace(surrogate.plan(setting), needed=partial(_if_there_are_only_labels, thorough)),
        *costly[2:],
    ]
    steps = [white_box(setting), midpoints.midpoints(setting), *(plan.step(setting, effort=effort) for plan in plans)]
    others = (gradient.pgd, gradient.fmn, gradient.deepfool, gradient.ddn, gradient.carlini_wagner, gradient.ead)
    for attack in (*others, decision.boundary) if thorough else ():
        with suppress(NotApplicable):
            steps.append(attack(setting))
    return Cascade(tuple(steps), audit)


def _unless_settled(probe: Probe) -> None:
    if probe.target.settled:
        raise NotApplicable(f"every point was already decided, so it runs only from effort={THOROUGH:g}")


def _unless_settled_from_the_inside(probe: Probe) -> None:
    if isinstance(probe.target.classifier, Searchable):
        _unless_settled(probe)


def _if_gradients_are_in_doubt(probe: Probe) -> None:
    only_if_steady(probe)
    _unless_settled(probe)
    guide = own_guide(probe.target, probe.setting)
    if guide is not None and guide.smooth and min_norm.MISLED not in probe.target.notes:
        raise NotApplicable(f"the model's gradients proved sound, so it runs only from effort={THOROUGH:g}")


def _unless_scores_were_climbed(probe: Probe) -> None:
    """Square searches at random on the very scores that the gradient attacks have followed."""
    _if_gradients_are_in_doubt(probe)
    target = probe.target
    followed = own_guide(target, probe.setting) is not None and min_norm.MISLED not in target.notes
    if followed and isinstance(target.classifier, Searchable):
        raise NotApplicable(f"the defense has its own search and gradient, so it runs only from effort={THOROUGH:g}")


def _unless_gradients_beat_luck(probe: Probe) -> None:
    if own_guide(probe.target, probe.setting) is not None:
        only_if_steady(probe)


def _if_there_are_only_labels(thorough: bool, probe: Probe) -> None:
    if not thorough:
        _unless_settled(probe)
    target, guide = probe.target, own_guide(probe.target, probe.setting)
    if guide is not None and (guide.gated or not target.rejection):
        raise NotApplicable("the defense has a gradient of its own")
    if isinstance(target.classifier, Partitioned | Searchable):
        raise NotApplicable("the defense is searched from the inside")
    if extraction.has_faithful_copy(target):
        raise NotApplicable("extraction found the defense to be linear")
    if probe.dimension <= _FEW_FEATURES and not (target.random or target.rejection):
        raise NotApplicable("with so few features, attacks on labels need no surrogate")
