"""Interval bounds as a training loss (Gowal et al. 2018). They certify nothing: the verifiers do that."""

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.models.layers import Centre, Standardise, Steps
from sepbench_verifiers.problems.norms import L1, L2, LINF, Norm


def start_narrow(network: nn.Sequential, generator: torch.Generator) -> None:
    """Give each hidden unit a single input, so that intervals grow no faster than the signal. This project's own.

    From dense random weights they grow by the root of the fan-in at each layer, and training answers by
    switching the units off for good.
    """
    *hidden, last = (layer for layer in network if isinstance(layer, nn.Linear | nn.Conv2d))
    for layer in hidden:
        units, inputs = len(layer.weight), layer.weight[0].numel()
        chosen = torch.randperm(max(units, inputs), generator=generator)[:units] % inputs
        # Only the first layer sees negative values.
        signs = (-1.0 if layer is hidden[0] else 1.0) ** torch.arange(units)
        layer.weight.data.copy_((nn.functional.one_hot(chosen, inputs) * signs[:, None]).view(layer.weight.shape))
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    nn.init.zeros_(last.weight)


def worst_logits(
    network: nn.Sequential, x: Tensor, y: Tensor, eps: float, norm: float, box: sepbench.Box | None
) -> Tensor:
    """(n, classes): how far each score can exceed that of `y` within `eps` of `x`, at most.

    The first affine layer sees the ℓp ball itself, and the last is merged with the differences of scores.
    """
    low, high = sepbench.limits(x, box)
    if Norm(norm).is_box:
        low, high = low.maximum(x - eps), high.minimum(x + eps)
        centre, radius = (high + low) / 2, (high - low) / 2
    else:
        centre, radius = x, eps * (low < high)
    dual = Norm(norm).dual
    *hidden, last = network
    for layer in hidden:
        if isinstance(layer, nn.ReLU | Steps):
            rising = layer if isinstance(layer, Steps) else Tensor.relu_
            low, high = rising(centre - radius), rising(centre + radius)
            centre = low.lerp(high, 0.5)
            radius = high - centre
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            centre, radius, dual = layer(centre), _spread(layer, radius, dual), L1
        elif isinstance(layer, Centre):
            centre = layer(centre)
        else:
            centre, radius = layer(centre), radius / layer.scale if isinstance(layer, Standardise) else layer(radius)
    assert isinstance(last, nn.Linear)
    scores: Tensor = last(centre)
    slopes = (last.weight - last.weight[y, None]) * radius[:, None]
    return scores - scores.gather(1, y[:, None]) + torch.linalg.vector_norm(slopes, dual, 2)  # type: ignore[no-any-return]


def _spread(layer: nn.Linear | nn.Conv2d, radius: Tensor, dual: Norm) -> Tensor:
    """For each output, a bound on the `dual` norm of its weights times `radius`."""

    def applied(inputs: Tensor, weight: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            return nn.functional.linear(inputs, weight)
        return nn.functional.conv2d(inputs, weight, None, layer.stride, layer.padding)

    if dual == L1:
        return applied(radius, layer.weight.abs())
    if dual == L2:
        return (applied(radius.square(), layer.weight.square()) + 1e-12).sqrt()
    if dual != LINF:
        raise ValueError(f"Interval bounds have no rule for {dual.dual.symbol}.")
    if isinstance(layer, nn.Linear):
        return (layer.weight.abs() * radius.amax(0)).amax(1).expand(len(radius), -1)
    return (layer.weight.abs().amax((1, 2, 3)) * radius.max()).view(1, -1, 1, 1)
