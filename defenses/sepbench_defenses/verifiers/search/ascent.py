"""Improves the multipliers of a batch of domains, with Adam."""

from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.search.dual import Domains, Dual, columns
from sepbench_defenses.verifiers.search.program import Goals, Program

DEEPEST = 64
CHORD = 0.1
"""The weight in a score of the widest gap that a neuron could have."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    first: float
    last: float
    aim: float = 2.0
    beta: float = 1.0
    momentum: float = 0.7
    every: int = 2


@dataclass(frozen=True)
class Solved:
    """A batch of `domains` with their new multipliers. A mean over the steps approaches the relaxed solution."""

    domains: Domains
    bound: Tensor
    """(k,) in float32, so no proof."""
    inputs: Tensor
    """(d, k): the mean minimiser."""
    positive: Tensor
    """(neurons, k): the coefficient of each h, where it is positive."""
    scores: Tensor
    """(neurons, k): what splitting each neuron should add to the bound. Only those that are free score above 0."""
    shortfall: Tensor
    """(k,): how far the relaxation's least value seems to be below 0."""

    def leaves(self, chosen: Tensor) -> Tensor:
        """A guess at how many domains the proof of each `chosen` one will take.

        The deepest branch splits until the scores add up to the shortfall. About every other split doubles the tree.
        """
        gains = columns(self.scores, chosen).topk(min(DEEPEST, len(self.scores)), 0).values.cumsum(0)
        return 2 ** ((gains < self.shortfall[chosen]).sum(0) / 2)


def ascend(program: Program, goals: Goals, domains: Domains, schedule: Schedule) -> Solved:
    dual = Dual(program, goals, domains, torch.float32)
    dual.backward()
    # β is in the units of its neuron's coefficient.
    size = dual.positive - dual.negative
    for layer in program.layers:
        size[layer.neurons] += size[layer.neurons].mean(0)
    unit = torch.lerp(size * (schedule.beta / 2), dual.free, dual.free)
    moments = [(torch.zeros_like(each), torch.full_like(each, 1e-30)) for each in (dual.multiplier, dual.share)]
    scale = 1 / (dual.half + 1e-20)
    for step in range(schedule.steps):
        sepbench.checkpoint()
        rate = schedule.first * (schedule.last / schedule.first) ** (step / max(1, schedule.steps - 1))
        changes = []
        for gradient, (mean, square) in zip(dual.forward(), moments, strict=True):
            mean.lerp_(gradient, (1 - schedule.momentum) / (1 - schedule.momentum ** (step + 1)))
            square.lerp_(gradient.mul_(gradient).add_(1e-30), 1 / (step + 1))
            changes.append(torch.rsqrt(square, out=gradient).mul_(mean))
        dual.multiplier.addcmul_(changes[0], unit, value=rate).clamp_(min=0).clamp_(max=dual.ceiling)
        if step == 0:
            values, z, negative = dual.values, dual.z, dual.negative
        else:
            values.lerp_(dual.values, 2 / (step + 2))
            negative.lerp_(dual.negative, 2 / (step + 2))
            z.lerp_(dual.z, 2 / (step + 2))
        if dual.cuts:
            dual.share.add_(changes[1], alpha=rate).clamp_(min=0).clamp_(max=dual.free)
            if step % schedule.every == 0:
                dual.aim.addcmul_(dual.moved, scale, value=rate * schedule.aim * schedule.every)
                dual.take_aim()
        dual.backward()
    bound = dual.bound()
    shortfall = -bound.maximum((dual.weight * values).sum(0) + dual.constant)
    # A split removes the gap between a neuron's mean output and its ReLU, at the price that the bound puts on it.
    gap = values[program.dimension :].sub_(z.relu_()).clamp_(min=0).add_(dual.lift, alpha=CHORD)
    scores = gap.mul_(negative).neg_().add_(dual.lift, alpha=1e-9).add_(1e-30).mul_(dual.free)
    return Solved(dual.kept(domains), bound, values[: program.dimension], dual.positive, scores, shortfall)


def proved(program: Program, goals: Goals, domains: Domains) -> Tensor:
    """(k,) float64: the lower bounds that the multipliers of `domains` prove."""
    dual = Dual(program, goals, domains, torch.float64)
    dual.backward()
    return dual.bound()
