"""Interval bounds as a training loss (Gowal et al. 2018). They certify nothing: the verifiers do that."""

import math

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.models.layers import Standardise


def worst_logits(
    network: nn.Sequential, x: Tensor, y: Tensor, eps: float, norm: float, box: sepbench.Box | None
) -> Tensor:
    """(n, classes): how far each score can exceed that of `y` within `eps` of `x`, at most.

    The first affine layer sees the ℓp ball itself, and the last is merged with the differences of scores.
    """
    low, high = sepbench.limits(x, box)
    if norm == math.inf:
        low, high = low.maximum(x - eps), high.minimum(x + eps)
        centre, radius = (high + low) / 2, (high - low) / 2
    else:
        centre, radius = x, eps * (low < high)
    dual = sepbench.dual_norm(norm)
    *hidden, last = network
    for layer in hidden:
        if isinstance(layer, nn.ReLU):
            low, high = (centre - radius).relu(), (centre + radius).relu()
            centre, radius = (high + low) / 2, (high - low) / 2
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            centre, radius, dual = layer(centre), _spread(layer, radius, dual), 1.0
        else:
            centre, radius = layer(centre), radius / layer.scale if isinstance(layer, Standardise) else layer(radius)
    assert isinstance(last, nn.Linear)
    scores: Tensor = last(centre)
    slopes = (last.weight - last.weight[y, None]) * radius[:, None]
    return scores - scores.gather(1, y[:, None]) + torch.linalg.vector_norm(slopes, dual, 2)  # type: ignore[no-any-return]


def _spread(layer: nn.Linear | nn.Conv2d, radius: Tensor, dual: float) -> Tensor:
    """For each output, a bound on the `dual` norm of its weights times `radius`."""

    def applied(inputs: Tensor, weight: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            return nn.functional.linear(inputs, weight)
        return nn.functional.conv2d(inputs, weight, None, layer.stride, layer.padding)

    if dual == 1:
        return applied(radius, layer.weight.abs())
    if dual == 2:
        return (applied(radius.square(), layer.weight.square()) + 1e-12).sqrt()
    if isinstance(layer, nn.Linear):
        return (layer.weight.abs() * radius.amax(0)).amax(1).expand(len(radius), -1)
    return (layer.weight.abs().amax((1, 2, 3)) * radius.max()).view(1, -1, 1, 1)
