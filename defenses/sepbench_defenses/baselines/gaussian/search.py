"""A white-box search for errors of the smoothed classifier, with new noise at each step (after Salman et al. 2019).

An attack on a few frozen samples learns their quirks, and its candidates then fail under the judge's noise.
"""

import math

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian.noise import BATCH, Bank

PAIRS = (8,) * 8 + (16,) * 12
"""Opposite pairs of samples at each step."""
HOPELESS = -0.5
"""A rival whose log probability is this far below the right class's will not win at a smaller ε either."""


def ascend(bank: Bank, box: sepbench.Box | None, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
    """(k, n, d): a candidate at each positive ε of the threat, ascending."""
    grid = [eps for eps in threat.eps if eps]
    found = x.new_full((max(1, len(grid)), *x.shape), math.nan)
    for rows in torch.arange(len(x), device=x.device).split(max(1, BATCH // (max(PAIRS) * x.shape[1]))):
        for level, eps in reversed(list(enumerate(grid))):
            if len(rows):
                found[level, rows], lead = _ascend_at(bank, box, x[rows], y[rows], eps, threat.norm)
                rows = rows[lead > HOPELESS]
    return found


def _ascend_at(
    bank: Bank, box: sepbench.Box | None, x: Tensor, y: Tensor, eps: float, norm: float
) -> tuple[Tensor, Tensor]:
    """Dual averaging: each step goes as far as it can along the mean of all gradients so far, so noise averages out."""
    moved, direction, used, leads = x, torch.zeros_like(x), 0, []
    for step, pairs in enumerate(PAIRS, 1):
        half, used = torch.cat(list(bank.blocks(used, used + pairs))), used + pairs
        with torch.enable_grad():
            moved = moved.detach().requires_grad_()
            scores = bank.voter.mean_scores(moved, torch.cat([half, -half]))
            lead = scores.scatter(1, y[:, None], -math.inf).amax(1) - scores.gather(1, y[:, None])[:, 0]
            if not lead.requires_grad:
                return torch.full_like(x, math.nan), torch.full_like(lead, -math.inf)
            (gradient,) = torch.autograd.grad(lead.sum(), moved, materialize_grads=True)
        direction += step * torch.nn.functional.normalize(gradient.nan_to_num(), eps=1e-30)
        moved = x + sepbench.steepest(x, direction, eps, norm, box)
        leads.append(lead.detach())
    return sepbench.shrink(x, moved, eps, norm, box), torch.stack(leads[-4:]).mean(0)
