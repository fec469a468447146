"""A local search among whole numbers, where rounding the best real move would waste ε or overspend it.

Each round tries neighbours of the best input so far: roundings of a step along the gradient, and changes of one or two
whole features. The real features then get what is left of ε. Without scores, the neighbours are drawn afresh.
"""

import math

import torch
from torch import Tensor

import sepbench
from sepbench import Method, NotApplicable, Setting
from sepbench_attacks.gradients import first_steps, linearise
from sepbench_attacks.guides.choice import own_guide, scorer
from sepbench_attacks.losses import leads_of
from sepbench_attacks.plan import Budget, Plan, only_if_steady
from sepbench_attacks.probe import Probe, found, pick

_WIDTH, _RIVALS = 48, 4


@sepbench.attack("whole-numbers")
def whole_numbers(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Searches among whole numbers, for threat models in which some features must stay whole."""
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    return Plan(
        "whole-numbers", _search, 2400, 200, "gradient" if setting.base.logits else "black-box", width=8 * _WIDTH
    )


def _search(probe: Probe, eps: float) -> Tensor:
    if not probe.moves.rules.whole:
        raise NotApplicable("no feature must stay whole")
    only_if_steady(probe)
    guide, scores = own_guide(probe.target, probe.setting), scorer(probe.target, probe.setting)
    best, here, height = probe.nothing(), probe.x.clone(), torch.full_like(probe.x[:, 0], -math.inf)
    width = max(1, min(_WIDTH, probe.budget // 4))
    for turn in range(probe.budget // (width + 2)):
        if not len(rows := (~found(best)).nonzero()[:, 0]):
            break
        part, generator = probe[rows], probe.generator(repr(eps), turn)
        noise = torch.randn(width, 1, probe.dimension, generator=generator).to(probe.x)
        if guide is None:
            goals = part.steepest((noise / part.unit).expand(-1, len(part), -1), eps)
        elif turn == 0:
            goals = first_steps(part, guide, eps, _RIVALS)[1][torch.arange(width) % _RIVALS] - part.x
        else:
            slope = linearise(guide.logits, here[rows], part.own, most=1).slope.float()
            goals = part.steepest(slope * (0.3 * noise).exp().index_fill(0, rows.new_tensor([0]), 1), eps)
        fresh = turn == 0 or scores is None
        z = _neighbours(part, here[rows] - part.x, goals, eps, generator, fresh=fresh)
        if scores is None:
            best[rows] = part.first(z)
            continue
        leads = leads_of(scores[0](z.flatten(0, 1)).float(), part.own.repeat(width)).amax(1)
        lead, index = leads.view(width, -1).max(0)
        z, rose = pick(z, index), lead >= height[rows]
        here[rows[rose]], height[rows[rose]] = z[rose], lead[rose]
        best[rows] = part.first(z[None])
    return best


def _neighbours(
    probe: Probe, move: Tensor, goals: Tensor, eps: float, generator: torch.Generator, *, fresh: bool
) -> Tensor:
    """(k, n, d) allowed inputs, from the present `move` (n, d) and moves `goals` (k, n, d) of length ε."""
    k, d, rules = len(goals), probe.dimension, probe.moves.rules
    whole, step = rules.mask("whole", move), 1 / rules.values("spread", move).float()
    draws = torch.rand(k, 1, 3 * d + 2, generator=generator).to(move)
    dither, first, second, blend, scale = draws.split([d, d, d, 1, 1], -1)
    nudged = (torch.arange(k, device=move.device) % 2 == 1)[:, None, None] & (not fresh)
    blend = torch.ones_like(blend) if fresh else blend.masked_fill(nudged & (scale < 0.5), 0)
    blend[0] = 1
    mixed = move.lerp(goals, blend)
    one = (first * whole == (first * whole).amax(-1, keepdim=True)) * (dither - 0.5).sign()
    moved = second * (whole & (move != 0))
    back = ((moved == moved.amax(-1, keepdim=True)) & (scale < 0.7)) * move.sign()
    steps = torch.where(nudged, move + step * (one - back), mixed * (0.7 + 0.8 * scale) + step * (dither - 0.5))
    steps[0] = mixed[0]
    z = probe.within(probe.x + steps * whole, eps)
    reals = mixed * ~whole
    if not probe.norm.is_box:
        left = (eps**probe.norm - probe.distance(z) ** probe.norm).clamp(min=0).float() ** (1 / probe.norm)
        # Where a goal spends nothing on the real features, they follow the dither.
        reals = reals + 1e-3 * eps * probe.unit * (dither - 0.5) * ~whole * (probe.length(reals) == 0)[..., None]
        reals = reals * (left * (1 - 1e-6) / probe.length(reals).clamp(min=1e-30))[..., None]
    return probe.within(z + reals, eps)
