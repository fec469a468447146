"""The strong adversary: every kind of attack, cheapest first."""

from contextlib import suppress

import sepbench
from sepbench import Cascade, Natural, NotApplicable, Positive, Setting
from sepbench_attacks import hyperplane, known_errors, line_search, midpoints, random_search
from sepbench_attacks.extraction import attack as extraction
from sepbench_attacks.foolbox import decision, gradient
from sepbench_attacks.white_box import white_box

THOROUGH = 4.0
"""From this effort on, the slower Foolbox attacks join in."""


@sepbench.attack("strong", standalone=True)
def strong(setting: Setting, *, effort: Positive = 1.0, audit: Natural = 32) -> Cascade:
    """White-box, gradient and decision-based attacks in turn, each on the points that are still undecided.

    `effort` multiplies the budgets. Every step also attacks the first `audit` correctly classified points.
    """
    plans = [
        gradient.pgd_plan(setting),
        gradient.fmn_plan(setting),
        known_errors.plan(),
        line_search.plan(setting),
        random_search.plan(setting),
        extraction.plan(setting),
        hyperplane.plan(setting),
    ]
    if setting.threat.norm != 1:
        plans.append(decision.hop_skip_jump_plan(setting))
    steps = [white_box(setting), midpoints.midpoints(setting), *(plan.step(setting, effort=effort) for plan in plans)]
    if effort >= THOROUGH:
        for attack in (gradient.deepfool, gradient.ddn, gradient.carlini_wagner, gradient.ead, decision.boundary):
            with suppress(NotApplicable):
                steps.append(attack(setting))
    return Cascade(tuple(steps), audit)
