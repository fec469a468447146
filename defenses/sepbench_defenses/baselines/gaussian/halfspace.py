"""The smoothed classifier of an affine base model with two classes, without samples.

The margin at x + z is the margin at x plus a symmetric variable, so smoothing changes no answer and no radius.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.baselines.gaussian.noise import TAILS, Voter

ROUNDING = 1e-6
"""More than the share of its scores that a vote loses to float32."""


@dataclass(frozen=True)
class HalfSpace:
    """The scores are `weight` (2, d) · x + `bias`, in float64."""

    weight: Tensor
    bias: Tensor
    sigma: float
    box: sepbench.Box | None

    @classmethod
    def of(cls, voter: Voter, sigma: float, box: sepbench.Box | None) -> "HalfSpace | None":
        """None unless the head is the whole model."""
        if not isinstance(voter.tail, nn.Sequential) or len(voter.tail) or voter.base.classes != 2:
            return None
        with torch.enable_grad():
            zero = voter.zero.double().repeat(2, 1).requires_grad_()
            scores = voter.head(zero)
            (weight,) = torch.autograd.grad(scores.trace(), zero)
        return cls(weight, scores[0].detach(), sigma, box)

    def __call__(self, x: Tensor) -> Tensor:
        """The ideal classifier's labels, or `ABSTAIN` where rounding might decide."""
        scores = self._scores(x)
        return scores.argmax(1).where(scores.diff()[:, 0].abs() > self._rounding(scores, 0.0), sepbench.ABSTAIN)

    def radius(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        """The distance to the boundary within the box, up to the threat's reach or the distance without the box."""
        scores, sign = self._scores(x), 2 * y - 1
        margin, normal = sign * scores.diff()[:, 0], -sign[:, None] * self.weight.diff(dim=0)
        reach = (margin / threat.norm.dual.length(normal)).nan_to_num(0, 0, 0).clamp(min=threat.reach)
        regions = sepbench.Moves(x, threat.norm, self.box).regions(reach)
        gap = margin - self._rounding(scores, reach)
        return regions.step_into(normal, gap)[1].minimum(reach).where(gap > 0, 0.0)

    def _scores(self, x: Tensor) -> Tensor:
        return x.double() @ self.weight.T + self.bias

    def _rounding(self, scores: Tensor, reach: float | Tensor) -> Tensor:
        """Scores that underflow or overflow in float32 tie."""
        size = scores.abs().sum(1) + (reach + TAILS * self.sigma) * self.weight.abs().sum()
        single = torch.finfo(torch.float32)
        return (ROUNDING * size + single.tiny).where(size < single.max, torch.inf)
