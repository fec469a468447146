"""Reads a torch module as affine maps and ReLUs. Layers are known by their exact types; nothing is guessed."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from sepbench_defenses.models.layers import SingleLogit, Standardise

RESHAPING = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout)
AFFINE = (nn.Linear, nn.Conv2d, SingleLogit)
MAX_ENTRIES = 2**25
"""In all the layers, written out as dense matrices."""
UNIT = 2.0**-24


def leaves(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that `module` applies in turn: itself, unless it is a plain `nn.Sequential`."""
    if is_plain(module, (nn.Sequential,)):
        assert isinstance(module, nn.Sequential)
        for child in module:
            yield from leaves(child)
    else:
        yield module


def is_plain(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether `module` does what one of `types` does in evaluation mode: no subclass, hook or patch."""
    altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in types and not altered and not (module.training and type(module) is nn.Dropout)


@dataclass(frozen=True)
class Layer:
    """z = `weight`·h + `bias`, in float64, then a ReLU if `relu`. Each z sums at most `terms` products."""

    weight: Tensor
    bias: Tensor
    terms: int
    relu: bool = False

    @cached_property
    def magnitude(self) -> Tensor:
        return self.weight.abs()

    def rounding(self, size: Tensor) -> Tensor:
        """How far float32 may put z from its exact value where |h| ≤ `size`, whatever the order of the sum.

        This is Higham's γ, with four more roundings for the bias and for standardising, and a floor for underflow.
        """
        steps = (self.terms + 4) * UNIT
        return steps / (1 - steps) * (size @ self.magnitude.T + self.bias.abs()) + 1e-30


@dataclass(frozen=True)
class Network:
    """The scores of x are `layers` applied to x − `origin`."""

    origin: Tensor
    layers: tuple[Layer, ...]

    @property
    def is_linear(self) -> bool:
        return not any(layer.relu for layer in self.layers)


def read_network(module: nn.Module, example: Tensor) -> Network | None:
    """`module` on inputs like `example` (1, d), or None if it has an unknown layer or is too large."""
    parts = list(leaves(module))
    origin, scale = torch.zeros_like(example[0]).double(), torch.ones_like(example[0]).double()
    if parts and isinstance(first := parts[0], Standardise) and is_plain(first, (Standardise,)):
        origin, scale, parts = first.mean.double(), first.scale.double(), parts[1:]
    if any(weight.dtype != torch.float32 for weight in module.parameters()):
        return None
    layers: list[Layer] = []
    h, entries = torch.zeros_like(example).double(), 0
    for part in parts:
        if is_plain(part, RESHAPING):
            h = part(h)
        elif is_plain(part, (nn.ReLU,)) and layers:
            layers[-1] = replace(layers[-1], relu=True)
        elif is_plain(part, AFFINE) and getattr(part, "padding_mode", "zeros") == "zeros":
            exact = copy.deepcopy(part).double().requires_grad_(False)
            bias = exact(h)
            entries += h.numel() * bias.numel()
            if entries > MAX_ENTRIES:
                return None
            weight = _matrix(exact, h, bias.numel())
            layers.append(Layer(weight, bias.flatten(), int(weight.count_nonzero(1).max())))
            h = torch.zeros_like(bias)
        else:
            return None
    if not layers or layers[-1].relu:
        return None
    layers[0] = replace(layers[0], weight=layers[0].weight / scale)
    return Network(origin, tuple(layers))


def _matrix(layer: nn.Module, zero: Tensor, outputs: int) -> Tensor:
    """The Jacobian (outputs, inputs) of an affine layer whose input is shaped like `zero`, (1, ...)."""
    blocks = []
    for rows in torch.arange(outputs, device=zero.device).split(256):
        with torch.enable_grad():
            copies = zero.new_zeros(len(rows), *zero.shape[1:]).requires_grad_()
            blocks += torch.autograd.grad(layer(copies).flatten(1).gather(1, rows[:, None]).sum(), copies)
    return torch.cat(blocks).flatten(1)
