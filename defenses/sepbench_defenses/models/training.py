"""Training by cross-entropy: plain, under Gaussian noise (Cohen et al. 2019), or against PGD (Madry et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import sepbench

BATCH = 128
PGD_STEPS = 5
WARM_UP = 0.3
"""The share of training over which the learning rate and PGD's ε rise from zero."""


@dataclass(frozen=True)
class Recipe:
    """`steps` batches of AdamW, at a learning rate that peaks at `rate`. Noise and `pgd` are in input units."""

    steps: int
    rate: float
    noise: float = 0.0
    pgd: float = 0.0
    norm: float = 2.0


def needs_training_data(task: sepbench.Task, **_: object) -> None:
    """The check of a model that sepbench trains."""
    if task.test_only:
        raise sepbench.InputError(
            "there is no training data. Name a trained model with --model, or hold out a share with DATASET:test=0.3."
        )


def train(module: nn.Module, training: sepbench.Training, recipe: Recipe, generator: torch.Generator) -> None:
    """Fit `module` to the training split, in place."""
    optimiser = torch.optim.AdamW(module.parameters(), weight_decay=0.01, fused=True)
    batches = _batches(training.train, generator)
    module.train()
    for step in range(recipe.steps):
        progress = (step + 0.5) / recipe.steps
        rise = min(1.0, progress / WARM_UP)
        optimiser.param_groups[0]["lr"] = recipe.rate * min(rise, (1 - progress) / (1 - WARM_UP))
        batch = next(batches)
        x = batch.x
        if recipe.noise:
            x = x + recipe.noise * torch.randn(x.shape, generator=generator).to(x.device)
        with torch.enable_grad():
            if recipe.pgd:
                # Noise leaves the box anyway, and clipping it would train for another distribution.
                box = None if recipe.noise else training.box
                x = _pgd(module, x, batch.y, recipe.pgd * rise, recipe.norm, box)
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(x), batch.y).backward()
        optimiser.step()
    module.eval()


def _batches(data: sepbench.Split, generator: torch.Generator) -> Iterator[sepbench.Split]:
    while True:
        order = torch.randperm(len(data), generator=generator).to(data.x.device)
        for rows in order.tensor_split(math.ceil(len(data) / BATCH)):
            yield data[rows]


def _pgd(module: nn.Module, x: Tensor, y: Tensor, eps: float, norm: float, box: sepbench.Box | None) -> Tensor:
    """Inputs within `eps` of `x` with a high loss."""
    moved, (low, high) = x, sepbench.limits(x, box)
    for _ in range(PGD_STEPS):
        moved = moved.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(module(moved), y, reduction="sum"), moved)
        moved = moved.detach()
        gradient = gradient.masked_fill(torch.where(gradient > 0, moved >= high, moved <= low), 0)
        delta = moved - x + 2 * eps / PGD_STEPS * _ascent(gradient, norm)
        moved = (x + _project(delta, eps, norm)).clamp(low, high)
    return moved


def _ascent(gradient: Tensor, norm: float) -> Tensor:
    """A steep direction of unit ℓp length. In ℓ1 it moves the steepest 2% of the features."""
    if norm == math.inf:
        return gradient.sign()
    if norm == 1:
        least = gradient.abs().topk(math.ceil(gradient.shape[1] / 50)).values[:, -1:]
        gradient = gradient * (gradient.abs() >= least)
    return nn.functional.normalize(gradient, p=norm, eps=1e-30)


def _project(delta: Tensor, eps: float, norm: float) -> Tensor:
    """The nearest point of the ℓp ball."""
    if norm == math.inf:
        return delta.clamp(-eps, eps)
    if norm == 2:
        return delta.renorm(2, 0, eps)
    ranks = torch.arange(1, delta.shape[1] + 1, device=delta.device)
    excess = (delta.abs().sort(descending=True).values.cumsum(1) - eps) / ranks
    return delta.sign() * (delta.abs() - excess.amax(1, keepdim=True).clamp(min=0)).clamp(min=0)
