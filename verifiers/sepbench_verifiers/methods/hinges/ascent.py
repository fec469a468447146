"""Improves the multipliers of a batch of domains, with Adam."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.dual import Domains, Dual, columns, dot
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.work import Steps, block

LAYER_WORK = 7e4
"""What one step costs for each layer, however few its domains."""


MOMENTUM = 0.5
PACE = 30
"""Steps have their usual length where the chords cost this many times a bound's distance from 0."""
CHORD = 0.5
"""The weight in a score of the widest gap that a neuron could have."""


@dataclass(frozen=True)
class Schedule:
    """The rate of the slopes goes from `first` to `last`. Each other kind of multiplier has a multiple of it."""

    steps: int
    first: float
    last: float
    beta: float = 1.0
    share: float = 2.0
    aim: float = 1.5
    rows: float = 2.0
    paced: bool = False
    """Whether a domain whose bound is near 0 takes shorter steps."""


@dataclass(frozen=True)
class Solved:
    """A batch of `domains` with their new multipliers. A mean over the steps approaches the relaxed solution."""

    domains: Domains
    bound: Tensor
    """(k,) in float32, so no proof."""
    inputs: Tensor
    """(moving, k): the mean minimiser."""
    positive: Tensor
    """(neurons, k): the coefficient of each h, where it is positive."""
    scores: Tensor
    """(neurons, k): what splitting each neuron should add to the bound. Only those that are free score above 0."""

    def best(self, chosen: Tensor) -> Tensor:
        """The neuron at which to split each `chosen` domain, or −1 if it has none left."""
        score, neuron = torch.nn.functional.pad(columns(self.scores, chosen), (0, 0, 1, 0)).max(0)
        return (neuron - 1).where(score > 0, -1)


def batch_size(program: Program) -> int:
    return max(32, min(1024, block(program.bias.device) // (program.dimension + program.neurons)))


def batches(program: Program, count: int) -> tuple[Tensor, ...]:
    places = torch.arange(count, device=program.bias.device)
    return places.tensor_split(math.ceil(count / batch_size(program))) if count else ()


def step_work(program: Program, cuts: bool, count: float) -> float:
    inputs = program.dimension * (1 if program.bounds.regions.norm.is_box else 5)
    each = 0.05 * program.entries + 5 * program.neurons + inputs
    return (count * each + LAYER_WORK * (len(program.layers) + 2)) * (3.6 if cuts else 1.2)


def domain_work(program: Program, cuts: bool, schedule: Schedule) -> float:
    """For one domain of a full batch: the steps, and as much as three more to set it up and to check it."""
    return step_work(program, cuts, batch_size(program)) / batch_size(program) * (schedule.steps + 3)


def ascend(program: Program, goals: Goals, domains: Domains, schedule: Schedule) -> Steps[Solved]:
    dual, work = Dual(program, goals, domains, torch.float32), step_work(program, domains.has_cuts, len(domains))
    dual.backward()
    # β is in the units of its neuron's coefficient.
    size = dual.positive - dual.negative
    for layer in program.layers:
        size[layer.neurons] += size[layer.neurons].mean(0)
    unit = torch.lerp(size * (schedule.beta / 2), dual.free, dual.free)
    pace = torch.ones_like(dual.rows[0])
    if schedule.paced:
        pace = (PACE * dual.bound() / dot(dual.negative, dual.lift)).abs().nan_to_num(1).sqrt().clamp(0.15, 2)
        unit *= pace
    tuned = (dual.multiplier, dual.share, dual.rows)
    moments = [(torch.zeros_like(each), torch.full_like(each, 1e-30)) for each in tuned]
    for step in range(schedule.steps):
        rate = schedule.first * (schedule.last / schedule.first) ** (step / max(1, schedule.steps - 1))
        gradients, changes = [*dual.forward()], []
        if len(dual.rows) > 1:
            excess = dual.excesses(dual.values)
            gradients.append(excess if goals.anchored else excess - (excess * dual.rows).sum(0))
        for gradient, (mean, square) in zip(gradients, moments, strict=False):
            mean.lerp_(gradient, (1 - MOMENTUM) / (1 - MOMENTUM ** (step + 1)))
            square.lerp_(gradient.mul_(gradient).add_(1e-30), 1 / (step + 1))
            changes.append(torch.rsqrt(square, out=gradient).mul_(mean))
        dual.multiplier.addcmul_(changes[0], unit, value=rate).clamp_(min=0).clamp_(max=dual.ceiling)
        if len(dual.rows) > 1:
            dual.rows[goals.anchored :] *= (changes[2][goals.anchored :] * (rate * schedule.rows)).exp()
            dual.rows /= 1 if goals.anchored else dual.rows.clamp_(min=1e-3).sum(0)
        if dual.cuts:
            dual.aim.addcmul_(dual.aim_gradient(), pace, value=rate * schedule.aim)
        if step == 0:
            values, z, negative = dual.values, dual.z, dual.negative
        else:
            values.lerp_(dual.values, 2 / (step + 2))
            negative.lerp_(dual.negative, 2 / (step + 2))
            z.lerp_(dual.z, 2 / (step + 2))
        if dual.cuts:
            dual.share.add_(changes[1], alpha=rate * schedule.share).clamp_(min=0).clamp_(max=dual.free)
            dual.take_aim()
        dual.backward()
        yield work
    # A split removes the gap between a neuron's mean output and its ReLU, at the price that the bound puts on it.
    gap = values[program.dimension :].sub_(z.relu_()).clamp_(min=0).add_(dual.lift, alpha=CHORD)
    scores = gap.mul_(negative).neg_().add_(dual.lift, alpha=1e-9).add_(1e-30).mul_(dual.free)
    yield work
    return Solved(dual.kept(domains), dual.bound(), values[: program.dimension], dual.positive, scores)
