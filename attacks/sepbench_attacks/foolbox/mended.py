"""Foolbox's attack classes, with the methods overridden that would weaken them or tie a point to its batch."""

import math
from typing import Any

import torch
from eagerpy.astensor import astensor
from eagerpy.tensor.tensor import Tensor as Eager
from foolbox.attacks.fast_minimum_norm import FMNAttackLp, L1FMNAttack, L2FMNAttack, LInfFMNAttack
from foolbox.attacks.gradient_descent_base import (
    BaseGradientDescent,
    L1BaseGradientDescent,
    L2BaseGradientDescent,
    LinfBaseGradientDescent,
    Optimizer,
)
from foolbox.attacks.hop_skip_jump import HopSkipJumpAttack
from torch import Tensor

from sepbench_attacks.foolbox.adapter import Labels, Scores
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm


def _unblocked(gradients: Tensor, z: Tensor, model: Scores) -> Tensor:
    """The gradient without the parts that push against a bound, scaled so that its largest entry is 1."""
    free = gradients.nan_to_num(0, 0, 0).masked_fill(torch.where(gradients > 0, z >= model.high, z <= model.low), 0)
    return free / free.abs().amax(-1, keepdim=True).clamp(min=1e-300)


def _unit(v: Tensor) -> Tensor:
    return torch.nn.functional.normalize(v, dim=-1, eps=1e-300)


def _projected(model: Scores, z: Eager, origin: Eager, radius: Tensor | float) -> Eager:
    """The nearest point in both the ball and the box. Foolbox projects and then clips, which wastes some of ε."""
    x = origin.raw
    result: Eager = astensor(x + model.probe.norm.project(z.raw - x, model.low - x, model.high - x, radius))
    return result


class _Annealed(Optimizer):
    """Steps that fall from `first` to nothing along a cosine."""

    def __init__(self, first: float, steps: int) -> None:
        self._sizes = (first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps))

    def __call__(self, gradient: Eager) -> Eager:
        return gradient * next(self._sizes)


class _Descent(BaseGradientDescent):
    """PGD from given starts, on the lead itself: cross-entropy has no gradient left at a confident point."""

    def __init__(self, model: Scores, starts: Tensor) -> None:
        super().__init__(rel_stepsize=1.0, steps=model.probe.budget, random_start=True)
        self._model, self._starts = model, model.frame.inward(starts)

    def get_random_start(self, x0: Eager, epsilon: float) -> Eager:
        return astensor(self._starts)

    def get_loss_fn(self, model: Any, labels: Eager) -> Any:
        return lambda z: astensor(model.lead(z.raw).sum())

    def get_optimizer(self, x: Eager, stepsize: float) -> Optimizer:
        return _Annealed(stepsize, self.steps)

    def project(self, x: Eager, x0: Eager, epsilon: float) -> Eager:
        return _projected(self._model, x, x0, epsilon)


class _L1Descent(_Descent, L1BaseGradientDescent):
    """Moves the features of the largest gradients, as Foolbox's `L1PGD` spreads ε over all and falls far short."""

    def normalize(self, gradients: Eager, *, x: Eager, bounds: Any) -> Eager:
        step = _unblocked(gradients.raw, x.raw, self._model) ** 9
        return astensor(step / step.abs().sum(-1, keepdim=True).clamp(min=1))


class _L2Descent(_Descent, L2BaseGradientDescent):
    def normalize(self, gradients: Eager, *, x: Eager, bounds: Any) -> Eager:
        return astensor(_unit(_unblocked(gradients.raw, x.raw, self._model)))


class _LinfDescent(_Descent, LinfBaseGradientDescent):
    pass


def pgd(model: Scores, starts: Tensor) -> BaseGradientDescent:
    kinds: dict[Norm, Any] = {L1: _L1Descent, L2: _L2Descent, LINF: _LinfDescent}
    attack: BaseGradientDescent = kinds[model.probe.norm](model, starts)
    return attack


class _MinimumNorm(FMNAttackLp):
    """FMN that does not spend its steps on features held by the box."""

    def __init__(self, model: Scores, stepsize: float) -> None:
        super().__init__(steps=model.probe.budget, max_stepsize=stepsize, gamma=0.1)
        self._model = model

    def normalize(self, gradients: Eager) -> Eager:
        return astensor(_unit(_unblocked(gradients.raw, self._model.latest, self._model)))

    def project(self, x: Eager, x0: Eager, epsilon: Eager) -> Eager:
        """Foolbox's own, in ℓ2, divides a norm by itself and so never projects."""
        return _projected(self._model, x, x0, epsilon.raw)


class _L1MinimumNorm(_MinimumNorm, L1FMNAttack):
    def normalize(self, gradients: Eager) -> Eager:
        """Features held by the box keep their push, or the projection would draw them back."""
        return astensor(_unit(gradients.raw.nan_to_num(0, 0, 0)))


class _L2MinimumNorm(_MinimumNorm, L2FMNAttack):
    pass


class _LinfMinimumNorm(_MinimumNorm, LInfFMNAttack):
    pass


def fmn(model: Scores) -> FMNAttackLp:
    """Step sizes are ℓ2 lengths in units of ε, long enough to reach the extreme points of the norm's ball."""
    kinds: dict[Norm, tuple[type[_MinimumNorm], float]] = {
        L1: (_L1MinimumNorm, 8.0),
        L2: (_L2MinimumNorm, 2.0),
        LINF: (_LinfMinimumNorm, 4 * math.sqrt(model.probe.dimension)),
    }
    kind, stepsize = kinds[model.probe.norm]
    return kind(model, stepsize)


class HopSkipJump(HopSkipJumpAttack):
    """One call of the model per gradient, and nothing shared between points but the random directions."""

    def __init__(self, model: Labels, constraint: Any, samples: int, bisections: int) -> None:
        super().__init__(
            steps=model.probe.budget,
            initial_gradient_eval_steps=samples,
            max_gradient_eval_steps=2 * samples,
            constraint=constraint,
        )
        self._model, self._bisections, self._round = model, bisections, 0

    def select_delta(self, originals: Eager, distances: Eager, step: int) -> Eager:
        """An ℓ2 radius for the samples that is well above what bisection leaves, in any dimension."""
        width = 1 if self.constraint == "l2" else math.sqrt(originals.shape[1])
        return distances * (width * min(0.5, 8 * math.sqrt(originals.shape[1]) / 2**self._bisections))

    def approximate_gradients(self, is_adversarial: Any, x_advs: Eager, steps: int, delta: Eager) -> Eager:
        self._round += 1
        directions = _unit(self._model.probe.normal(steps, self._round).double())
        z = (x_advs.raw + delta.raw[:, None] * directions[:, None]).clamp_(0, 1)
        votes = self._model.sample(z).double() * 2 - 1
        mean = votes.mean(0)
        return astensor(_unit((votes - mean * (mean.abs() < 1)).T @ directions))

    def _binary_search(self, is_adversarial: Any, originals: Eager, perturbed: Eager) -> Eager:
        """A fixed number of halvings, where Foolbox goes on until the slowest point of the batch is done."""
        origin, best = originals.raw, perturbed.raw
        delta = best - origin
        size = delta.abs().amax(1, keepdim=True)
        low = torch.zeros_like(size)
        for step in range(1, self._bisections + 1):
            share = low + 0.5**step
            z = origin + (delta * share if self.constraint == "l2" else delta.clamp(-size * share, size * share))
            wrong = self._model.wrong(z)[:, None]
            low, best = low.where(wrong, share), z.where(wrong, best)
        result: Eager = astensor(best)
        return result
