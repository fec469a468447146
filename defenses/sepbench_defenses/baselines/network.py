"""Reads a torch module as affine maps and ReLUs. Layers are known by their exact types; nothing is guessed."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from sepbench_defenses.models.layers import SingleLogit, Standardise

RESHAPING = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout)
AFFINE = (nn.Linear, nn.Conv2d, SingleLogit)
MAX_ENTRIES = 2**25
"""In all the layers, written out as dense matrices."""
UNIT = 2.0**-24
CONE = 32


def leaves(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that `module` applies in turn: itself, unless it is a plain `nn.Sequential`."""
    if is_plain(module, (nn.Sequential,)):
        assert isinstance(module, nn.Sequential)
        for child in module:
            yield from leaves(child)
    else:
        yield module


def is_plain(module: nn.Module, types: tuple[type, ...]) -> bool:
    """Whether `module` acts as one of `types` in evaluation mode: no subclass, hook, patch or quantised weight."""
    altered = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    ordinary = all(type(weight) is nn.Parameter for weight in module.parameters(recurse=False))
    return type(module) in types and ordinary and not altered and not (module.training and type(module) is nn.Dropout)


@dataclass(frozen=True)
class Layer:
    """z = `weight`·h + `bias`, in float64, then a ReLU if `relu`. Each z sums at most `terms` products."""

    weight: Tensor
    bias: Tensor
    terms: int
    relu: bool = False
    transpose: Callable[[Tensor], Tensor] | None = None
    """Multiplies (k, outputs) by `weight` faster than the dense matrix can."""

    def pull_back(self, rows: Tensor) -> Tensor:
        """`rows` (n, k, outputs) times `weight`."""
        if self.transpose is None:
            return rows @ self.weight
        return self.transpose(rows.flatten(0, 1)).view(*rows.shape[:2], -1)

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

    @cached_property
    def cones(self) -> list[list["Cone"]]:
        """For each layer, its neurons in groups. A group of a convolution depends on a small part of the image."""
        return [list(self._cones(depth)) for depth in range(len(self.layers))]

    def _cones(self, depth: int) -> Iterator["Cone"]:
        weight = self.layers[depth].weight
        if self.layers[depth].transpose is None:
            whole = Network(self.origin, self.layers[: depth + 1])
            yield Cone(whole, (slice(None),) * (depth + 1), torch.arange(len(weight), device=weight.device))
            return
        for neurons in (weight != 0).byte().argmax(1).argsort(stable=True).split(CONE):
            kept, layers = [neurons], []
            for layer in reversed(self.layers[: depth + 1]):
                rows = layer.weight[kept[0]]
                columns = rows.any(0).nonzero()[:, 0]
                layers.append(replace(layer, weight=rows[:, columns], bias=layer.bias[kept[0]], transpose=None))
                kept.insert(0, columns)
            yield Cone(Network(self.origin[kept[0]], tuple(reversed(layers))), tuple(kept[:-1]), neurons)


@dataclass(frozen=True)
class Cone:
    """The part of a network that some `neurons` of one layer depend on. Its layer i keeps the inputs `kept[i]`."""

    network: Network
    kept: tuple[Tensor | slice, ...]
    neurons: Tensor


def read_network(module: nn.Module, example: Tensor) -> Network | None:
    """`module` on inputs like `example` (1, d), or None if it is too large, or a layer is unknown or not finite."""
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
            divisor = scale if not layers else scale.new_ones(())
            weight = _matrix(exact, h, bias.numel()) / divisor
            layers.append(Layer(weight, bias.flatten(), int(weight.count_nonzero(1).max())))
            if isinstance(exact, nn.Conv2d) and h.ndim == 4 and not isinstance(exact.padding, str):
                layers[-1] = replace(layers[-1], transpose=partial(_deconvolve, exact, h.shape, bias.shape, divisor))
            h = torch.zeros_like(bias)
        else:
            return None
    numbers = (origin, *(tensor for layer in layers for tensor in (layer.weight, layer.bias)))
    if not layers or layers[-1].relu or not all(tensor.isfinite().all() for tensor in numbers):
        return None
    return Network(origin, tuple(layers))


def _deconvolve(conv: nn.Conv2d, inputs: torch.Size, outputs: torch.Size, divisor: Tensor, rows: Tensor) -> Tensor:
    options = (conv.stride, conv.padding, conv.dilation, conv.groups)
    pulled: Tensor = conv2d_input((len(rows), *inputs[1:]), conv.weight, rows.view(-1, *outputs[1:]), *options)
    return pulled.flatten(1) / divisor


def _matrix(layer: nn.Module, zero: Tensor, outputs: int) -> Tensor:
    """The Jacobian (outputs, inputs) of an affine layer whose input is shaped like `zero`, (1, ...)."""
    blocks: list[Tensor] = []
    for rows in torch.arange(outputs, device=zero.device).split(256):
        with torch.enable_grad():
            copies = zero.new_zeros(len(rows), *zero.shape[1:]).requires_grad_()
            blocks += torch.autograd.grad(layer(copies).flatten(1).gather(1, rows[:, None]).sum(), copies)
    return torch.cat(blocks).flatten(1)
