"""Training by cross-entropy: plain, under Gaussian noise, against an attack, or against interval bounds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import sepbench
from sepbench_defenses.models.intervals import start_narrow, worst_logits
from sepbench_verifiers.problems.norms import L1, L2, LINF

BATCH = 128
PGD_STEPS = 5
WARM_UP = 0.3
"""The share of training over which the learning rate and ε rise from zero."""
INTERVAL_RATE = 0.02
FAN_IN = 64
"""Adam keeps each weight astir, and an interval adds all of that up. Units with more inputs than this learn slower."""
ENTROPY = 0.5
"""The weight of the entropy term of consistency training, as its authors fix it."""


@dataclass(frozen=True)
class Recipe:
    """`steps` batches of AdamW, at a learning rate that peaks at `rate`. Noise and radii are in input units.

    Attributes:
        noise: the standard deviation of Gaussian noise on the inputs (Cohen et al. 2019).
        consistency: the weight that pulls together the answers to two noisy copies (Jeong and Shin 2020).
        pgd: the radius of an attack whose inputs replace the clean ones (Madry et al. 2018).
        trades: the radius within which answers are pulled together, with weight `beta` (Zhang et al. 2019).
        ibp: the radius of interval bounds. Their loss has the share `alpha`, and that of a one-step attack the rest
            (MTL-IBP, De Palma et al. 2024).
    """

    steps: int
    rate: float
    noise: float = 0.0
    pgd: float = 0.0
    norm: float = 2.0
    trades: float = 0.0
    beta: float = 6.0
    ibp: float = 0.0
    alpha: float = 1.0
    consistency: float = 0.0


def needs_training_data(task: sepbench.Task, **_: object) -> None:
    """The check of a model that sepbench trains."""
    if task.test_only:
        raise sepbench.InputError(
            "there is no training data. Name a trained model with --model, or hold out a share with DATASET:test=0.3."
        )


def train(network: nn.Sequential, training: sepbench.Training, recipe: Recipe, generator: torch.Generator) -> None:
    """Fit `network` to the training split, in place."""
    optimiser = _optimiser(network, recipe)
    if recipe.ibp:
        start_narrow(network, generator)
    stream = batches(training.train, BATCH, generator)
    # Noise leaves the box anyway, and clipping it would train for another distribution.
    box = None if recipe.noise else training.box
    network.train()
    for step in range(recipe.steps):
        sepbench.checkpoint()
        progress = (step + 0.5) / recipe.steps
        rise = min(1.0, progress / WARM_UP)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(rise, (1 - progress) / (1 - WARM_UP))
        batch = next(stream)
        x, y = (batch.x.repeat(2, 1), batch.y.repeat(2)) if recipe.consistency else (batch.x, batch.y)
        if recipe.noise:
            x = x + recipe.noise * torch.randn(x.shape, generator=generator).to(x.device)
        with torch.enable_grad():
            optimiser.zero_grad()
            _loss(network, x, y, recipe, rise, box, generator).backward()
        optimiser.step()
    network.eval()


def _optimiser(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Each of its groups holds its `peak` rate."""
    if recipe.ibp:
        return interval_optimiser(network)
    return torch.optim.AdamW([{"params": network.parameters(), "peak": recipe.rate}], weight_decay=0.01, fused=True)


def interval_optimiser(network: nn.Module) -> torch.optim.Optimizer:
    """For a loss on interval bounds. Each of its groups holds its `peak` rate."""
    groups = [
        {"params": [each], "peak": INTERVAL_RATE * min(1, FAN_IN / each[0].numel())} for each in network.parameters()
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.01, fused=True)


def forgiving_loss(scores: Tensor, y: Tensor, rise: float) -> Tensor:
    """The mean of (1 − p^q)/q, for the softmax p of `y` and q = `rise`/2 (Zhang and Sabuncu 2018).

    It starts as the cross-entropy, so that no class is given up early, and ends by spending less than that on
    points that cannot be certified.
    """
    return -(-rise / 2 * cross_entropy(scores, y, reduction="none")).expm1().mean() * 2 / rise


def _loss(
    network: nn.Sequential,
    x: Tensor,
    y: Tensor,
    recipe: Recipe,
    rise: float,
    box: sepbench.Box | None,
    generator: torch.Generator,
) -> Tensor:
    def errors(moved: Tensor) -> Tensor:
        return cross_entropy(network(moved), y, reduction="sum")

    if recipe.ibp:
        eps = recipe.ibp * rise
        bounded = forgiving_loss(worst_logits(network, x, y, eps, recipe.norm, box), y, rise)
        if recipe.alpha == 1:
            return bounded
        attacked = forgiving_loss(network(ascend(errors, x, eps, recipe.norm, box, steps=1)), y, rise)
        return torch.lerp(attacked, bounded, recipe.alpha)
    if recipe.trades:
        eps, clean = recipe.trades * rise, torch.log_softmax(network(x), 1)

        def divergence(moved: Tensor) -> Tensor:
            return (clean.exp() * (clean - torch.log_softmax(network(moved), 1))).sum()

        # At x itself the divergence is least, and has no gradient to follow.
        start = x + 0.01 * eps * _ASCENTS[recipe.norm](torch.randn(x.shape, generator=generator).to(x.device))
        moved = ascend(divergence, x, eps, recipe.norm, box, start=start)
        return nn.functional.nll_loss(clean, y) + recipe.beta * divergence(moved) / len(x)
    scores = network(ascend(errors, x, recipe.pgd * rise, recipe.norm, box) if recipe.pgd else x)
    if recipe.consistency:
        return cross_entropy(scores, y) + inconsistency(scores.unflatten(0, (2, -1)), recipe.consistency * rise)
    return cross_entropy(scores, y)


def inconsistency(scores: Tensor, weight: float) -> Tensor:
    """For `scores` (copies, n, classes): `weight`·KL(mean answer ‖ a copy's answer) + the mean's entropy / 2."""
    each = scores.log_softmax(2)
    mean = each.logsumexp(0) - math.log(len(scores))
    return (mean.exp() * (weight * (mean - each.mean(0)) - ENTROPY * mean)).sum(1).mean()


def batches(data: sepbench.Split, size: int, generator: torch.Generator) -> Iterator[sepbench.Split]:
    """Endless shuffled passes over `data`, in nearly equal parts of at most `size` rows."""
    while True:
        order = torch.randperm(len(data), generator=generator).to(data.x.device)
        for rows in order.tensor_split(math.ceil(len(data) / size)):
            yield data[rows]


def ascend(
    loss: Callable[[Tensor], Tensor],
    x: Tensor,
    eps: float,
    norm: float,
    box: sepbench.Box | None,
    *,
    steps: int = PGD_STEPS,
    start: Tensor | None = None,
) -> Tensor:
    """Valid inputs within `eps` of `x` with a high `loss`, by projected gradient ascent."""
    moved, (low, high) = x if start is None else start, sepbench.limits(x, box)
    for _ in range(steps):
        moved = moved.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(moved), moved)
        moved = moved.detach()
        gradient = gradient.masked_fill(torch.where(gradient > 0, moved >= high, moved <= low), 0)
        delta = moved - x + 2 * eps / steps * _ASCENTS[norm](gradient)
        moved = (x + _PROJECTIONS[norm](delta, eps)).clamp(low, high)
    return moved


def _sparse_ascent(gradient: Tensor) -> Tensor:
    """The steepest 2% of the features."""
    least = gradient.abs().topk(math.ceil(gradient.shape[1] / 50)).values[:, -1:]
    return nn.functional.normalize(gradient * (gradient.abs() >= least), p=1, eps=1e-30)


def _onto_l1_ball(delta: Tensor, eps: float) -> Tensor:
    ranks = torch.arange(1, delta.shape[1] + 1, device=delta.device)
    excess = (delta.abs().sort(descending=True).values.cumsum(1) - eps) / ranks
    return delta.sign() * (delta.abs() - excess.amax(1, keepdim=True).clamp(min=0)).clamp(min=0)


_ASCENTS: dict[float, Callable[[Tensor], Tensor]] = {
    L1: _sparse_ascent,
    L2: lambda gradient: nn.functional.normalize(gradient, eps=1e-30),
    LINF: torch.sign,
}
"""A steep direction of unit length."""
_PROJECTIONS: dict[float, Callable[[Tensor, float], Tensor]] = {
    L1: _onto_l1_ball,
    L2: lambda delta, eps: delta.renorm(2, 0, eps),
    LINF: lambda delta, eps: delta.clamp(-eps, eps),
}
"""Onto the ball. `Norm.project` rounds otherwise, and a model's weights must stay those of its published rows."""
