"""A network whose hidden layers stretch no ℓ2 distance, so that a margin between its scores is a radius.

It brings no certificate. The verifiers find the norms of its weights themselves, as for any other network.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

import sepbench
from sepbench import Auto, Count, Positive
from sepbench_defenses.models.layers import Standardise
from sepbench_defenses.models.training import WARM_UP, batches, forgiving_loss, needs_training_data

BATCH = 256
USUAL_EPOCHS, MIN_STEPS = 20, 500
RATE = 0.2
"""Adam's peak rate, in units of a typical entry of each matrix."""
BIAS_RATE = 0.05
TEMPERATURE = 0.4
"""The width of the loss's step from certified to not, in units of the radius."""
_TITLE = ("Lipschitz network", "The base model alone, whose layers bound its Lipschitz constant.")


class Fold(nn.Module):
    """The absolute value of every second feature. Up to a rotation that is MaxMin (Anil et al. 2019), and faster."""

    slopes: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("slopes", (-1.0) ** torch.arange(width))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.prelu(x, self.slopes)


@sepbench.model("lipnet", check=needs_training_data, robust=lambda **_: _TITLE)
def lipnet(
    training: sepbench.Training,
    *,
    radius: Positive | Auto = "auto",
    width: Count | Auto = "auto",
    depth: Count = 4,
    epochs: Count | Auto = "auto",
) -> nn.Module:
    """A Lipschitz network of orthogonal layers, trained for margins of `radius` in ℓ2."""
    data, dimension = training.train, training.dimension
    size = min(max(2 * dimension, 32), 256) if width == "auto" else width
    network = nn.Sequential(standardise := Standardise(dimension))
    for inputs, outputs in pairwise([dimension] + [size] * depth):
        network.extend([nn.Linear(inputs, outputs), Fold(outputs)])
    network.append(nn.Linear(size, training.classes))
    each = math.ceil(len(data) / BATCH)
    steps = max(MIN_STEPS, USUAL_EPOCHS * each) if epochs == "auto" else epochs * each

    def fit(generator: torch.Generator) -> None:
        standardise.measure(data.x, noise=0, shared=True)
        # Orthogonal layers keep lengths, so this gives the hidden features a spread of about 1.
        standardise.scale.mul_(math.sqrt(dimension / size))
        goal = usual_radius(data) if radius == "auto" else radius
        _train(network, data, goal / float(standardise.scale[0]), steps, generator)

    training.fit(network, fit)
    return network


def usual_radius(data: sepbench.Split) -> float:
    """A fifth of the median distance from a point to the nearest of another class, in a sample."""
    sample = data[:: math.ceil(len(data) / 2048)]
    centred = sample.x.double() - sample.x.mean(0)
    apart = torch.cdist(centred, centred)
    nearest = apart.where((sample.y != sample.y[:, None]) & (apart > 1e-6 * apart.max()), math.inf).amin(1)
    return float(nearest.median().nan_to_num(posinf=1.0)) / 5


def _train(network: nn.Sequential, data: sepbench.Split, radius: float, steps: int, generator: torch.Generator) -> None:
    """Adam on the manifold of orthogonal matrices: each gradient is made tangent to it, and each step led back."""
    *hidden, last = layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    for layer in hidden[1:]:
        nn.init.eye_(layer.weight)
    groups = [{"params": [layer.weight], "peak": RATE / math.sqrt(max(layer.weight.shape))} for layer in layers]
    groups.append({"params": [layer.bias for layer in layers], "peak": BIAS_RATE})
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    for step, batch in zip(range(steps), batches(data, BATCH, generator), strict=False):
        sepbench.checkpoint()
        progress = (step + 0.5) / steps
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(20 * progress, 1 - progress)
        with torch.enable_grad():
            optimiser.zero_grad()
            shortfalls = _shortfalls(network(batch.x), batch.y, last.weight, radius)
            forgiving_loss(shortfalls, batch.y, min(1.0, progress / WARM_UP)).backward()
        with torch.no_grad():
            for layer in hidden:
                assert layer.weight.grad is not None
                weight, gradient = _wide(layer.weight), _wide(layer.weight.grad)
                overlap = gradient @ weight.T
                gradient.addmm_(overlap + overlap.T, weight, alpha=-0.5)
            optimiser.step()
            for layer in hidden:
                _orthogonalise(_wide(layer.weight))


def _shortfalls(scores: Tensor, y: Tensor, last: Tensor, radius: float) -> Tensor:
    """(n, classes): how far each margin falls short of `radius`, in units of the temperature; 0 for `y`.

    Each margin is over the distance between the two classes' rows of the `last` layer, as in the certificate.
    """
    apart = ((last[y, None] - last).square().sum(2) + 1e-8).sqrt()
    margins = (scores.gather(1, y[:, None]) - scores) / apart
    return ((1 - margins / radius) / TEMPERATURE).scatter(1, y[:, None], 0)


def _wide(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _orthogonalise(matrix: Tensor) -> None:
    """One step of Björck's iteration, in place. It takes each singular value s to (3s − s³)/2, which is at most 1."""
    matrix.copy_(torch.addmm(matrix, matrix @ matrix.T, matrix, beta=1.5, alpha=-0.5))
