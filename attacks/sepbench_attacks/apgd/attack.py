"""The `apgd` plugin."""

from functools import partial
from typing import Literal, TypeAlias

from torch import Tensor

import sepbench
from sepbench import Method, Searchable, Setting
from sepbench_attacks.apgd.campaign import Campaign
from sepbench_attacks.gradients import first_steps
from sepbench_attacks.guides.choice import Source, guides
from sepbench_attacks.guides.guide import Guide
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import Probe, found

LossName: TypeAlias = Literal["auto", "ce", "dlr", "targeted"]
_FEWEST = 60
"""With fewer queries there is room for one run only, which begins with the best single step."""
_SHORT = 200
"""The queries that are kept back for each guide after the first."""


@sepbench.attack("apgd")
def apgd(setting: Setting, *, budget: Budget = "auto", gradients: Source = "auto", loss: LossName = "auto") -> Method:
    """Auto-PGD in ℓ1, ℓ2 or ℓ∞ (Croce and Hein 2020, 2021), with more targets and restarts where they may pay.

    With a `loss` it is the published attack, in runs of 100 steps on the exact gradient.
    """
    return plan(setting, gradients, loss).step(setting, budget)


def plan(setting: Setting, source: Source = "auto", loss: LossName = "auto") -> Plan:
    """It is never cut short on a costly model: it ends by itself where the points break, or show that they will not."""
    usual = {"auto": by_dimension(setting, 1000, 3000, 4000), "targeted": 1801}.get(loss, 201)
    return Plan("apgd", partial(_search, source, loss), usual, 14, "gradient", width=32, shrinks=False)


def _search(source: Source, loss: LossName, probe: Probe, eps: float) -> Tensor:
    return follow(guides(probe.target, probe.setting, source), probe, eps, loss)


def follow(usable: list[Guide], probe: Probe, eps: float, loss: LossName = "auto") -> Tensor:
    """Candidates within `eps`: each guide in turn, on the points that those before it left."""
    best, left = probe.nothing(), probe.budget
    if left < 2:
        return probe.within(first_steps(probe, usable[0], eps, 1)[1], eps)
    if probe.target.sampled or probe.target.random or left < _FEWEST:
        return probe.within(Campaign(probe, usable[0], eps, left).deepest(), eps)
    for number, guide in enumerate(usable):
        rows = (~found(best)).nonzero()[:, 0]
        kept = min(left // 4, _SHORT * (len(usable) - 1 - number))
        if not len(rows) or left - kept < 3:
            break
        campaign = Campaign(probe[rows], guide, eps, left - kept)
        if loss != "auto":
            campaign.published("targeted-dlr" if loss == "targeted" else loss)
        elif probe.target.rejection:
            campaign.past_detector()
        elif guide.origin == "base" and isinstance(probe.target.classifier, Searchable):
            campaign.scout(thorough=False)  # Borrowed gradients add little to a search from the inside.
        else:
            campaign.adaptive(thorough=not number and guide.origin != "base")
        best[rows], left = campaign.ascent.best, kept + campaign.left
    return best
