"""Foolbox's attack classes, with the methods overridden that would weaken them or tie a point to its batch."""

import math
from typing import Any

import eagerpy as ep
import torch
from foolbox import attacks
from foolbox.attacks.fast_minimum_norm import project_onto_l1_ball
from foolbox.attacks.gradient_descent_base import BaseGradientDescent, Optimizer
from torch import Tensor

import sepbench
from sepbench_attacks.foolbox.adapter import Model


def _unblocked(gradients: Tensor, z: Tensor, upper: float) -> Tensor:
    """The gradient without the parts that push against a bound, scaled so that its largest entry is 1."""
    free = gradients.nan_to_num(0, 0, 0).masked_fill(torch.where(gradients > 0, z >= upper, z <= 0), 0)
    return free / free.abs().amax(-1, keepdim=True).clamp(min=1e-300)


class _Annealed(Optimizer):
    """Steps that fall from `first` to nothing along a cosine."""

    def __init__(self, first: float, steps: int) -> None:
        self._sizes = (first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps))

    def __call__(self, gradient: ep.Tensor) -> ep.Tensor:
        return gradient * next(self._sizes)


class _Descent(BaseGradientDescent):
    """PGD from given starts, on the lead itself: cross-entropy has no gradient left at a confident point."""

    def __init__(self, starts: Tensor, steps: int) -> None:
        BaseGradientDescent.__init__(self, rel_stepsize=1.0, steps=steps, random_start=True)
        self._starts = starts

    def get_random_start(self, x0: ep.Tensor, epsilon: float) -> ep.Tensor:
        return ep.astensor(self._starts)

    def get_loss_fn(self, model: Any, labels: ep.Tensor) -> Any:
        return lambda z: ep.astensor(model.lead(z.raw).sum())

    def get_optimizer(self, x: ep.Tensor, stepsize: float) -> Optimizer:
        return _Annealed(stepsize, self.steps)


class _L1Descent(_Descent):
    """Moves the features of the largest gradients, as Foolbox's `L1PGD` spreads ε over all and falls far short."""

    distance = attacks.L1PGD.distance

    def normalize(self, gradients: ep.Tensor, *, x: ep.Tensor, bounds: Any) -> ep.Tensor:
        step = _unblocked(gradients.raw, x.raw, bounds.upper) ** 9
        return ep.astensor(step / step.abs().sum(-1, keepdim=True).clamp(min=1))

    def project(self, x: ep.Tensor, x0: ep.Tensor, epsilon: float) -> ep.Tensor:
        return x0 + project_onto_l1_ball(x - x0, ep.full(x, len(x), epsilon))


class _L2Descent(_Descent, attacks.L2PGD):
    def normalize(self, gradients: ep.Tensor, *, x: ep.Tensor, bounds: Any) -> ep.Tensor:
        step = _unblocked(gradients.raw, x.raw, bounds.upper)
        return ep.astensor(step / step.norm(dim=-1, keepdim=True).clamp(min=1))


class _LinfDescent(_Descent, attacks.LinfPGD):
    pass


def pgd(norm: float, starts: Tensor, steps: int) -> BaseGradientDescent:
    return {1: _L1Descent, 2: _L2Descent, math.inf: _LinfDescent}[norm](starts, steps)
