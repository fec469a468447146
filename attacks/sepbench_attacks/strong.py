"""The strong adversary: every kind of attack, cheapest first."""

import sepbench
from sepbench import Cascade, Natural, Positive, Setting
from sepbench_attacks import line_search, midpoints, random_search
from sepbench_attacks.foolbox import gradient
from sepbench_attacks.white_box import white_box


@sepbench.attack("strong", standalone=True)
def strong(setting: Setting, *, effort: Positive = 1.0, audit: Natural = 32) -> Cascade:
    """White-box, gradient and decision-based attacks in turn, each on the points that are still undecided."""
    plans = [gradient.pgd_plan(setting), line_search.plan(setting), random_search.plan(setting)]
    steps = [plan.step(setting, effort=effort) for plan in plans]
    return Cascade((white_box(setting), midpoints.midpoints(setting), *steps), audit)
