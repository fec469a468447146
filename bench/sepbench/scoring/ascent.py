"""Climbs a model's loss within ε, for the inputs that are worst without being errors."""

import math

import torch
from torch import Tensor

from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import Logits


def highest_loss(
    scores: Logits, moves: Moves, y: Tensor, start: Tensor, eps: float | Tensor, steps: int, target: int | None = None
) -> Tensor:
    """(n, d): of `start` and the inputs met in so many Frank–Wolfe `steps`, those of highest cross-entropy.

    With a `target`, they are those at which it is likeliest. Where `scores` give no gradient, directions are random,
    drawn from torch's global generator.
    """
    aim, way = (y, 1) if target is None else (torch.full_like(y, target), -1)

    def climb(z: Tensor) -> tuple[Tensor, Tensor]:
        """The log odds against `aim`, which rise with the loss and never saturate, and their gradient or 0."""
        with torch.enable_grad():
            z = z.detach().clone().requires_grad_()
            all_ = scores(z.clone()).float()
            odds = way * (all_.scatter(1, aim[:, None], -math.inf).logsumexp(1) - all_.gather(1, aim[:, None])[:, 0])
            slope = torch.autograd.grad(odds.sum(), z, materialize_grads=True)[0] if odds.requires_grad else 0 * z
        return odds.detach().nan_to_num(-math.inf), slope.detach().nan_to_num()

    best = here = start
    most, slope = climb(start)
    for step in range(steps):
        flat = (slope == 0).all(1, keepdim=True)
        noise = torch.randn(start.shape).to(start)
        corner = moves.x + moves.steepest(noise.where(flat, slope), eps)
        # Without a gradient, ever fewer features of the best input are drawn anew.
        redrawn = corner.where(torch.rand(start.shape).to(start) < 0.5 ** (4 * step / steps), best)
        here = moves.shrink(redrawn.where(flat, here.lerp(corner, 2 / (step + 2))), eps)
        loss, slope = climb(here)
        best, most = here.where((loss > most)[:, None], best), loss.maximum(most)
    return best
