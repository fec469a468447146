"""Readies a torch module to be scored."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor, nn


def copied(module: Any) -> Any:
    """A copy, so that the caller's module keeps its mode, device and gradients; or itself if it cannot be copied."""
    if not isinstance(module, nn.Module):
        return module
    # `weight_norm` and its kin keep a computed weight, which torch refuses to copy.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        with torch.no_grad():
            return copy.deepcopy(module, computed)
    except Exception:
        return module


def settled(module: nn.Module, device: torch.device) -> nn.Module:
    """`module` itself, on `device`, in evaluation mode, and with no gradients for its weights."""
    with contextlib.suppress(NotImplementedError):  # An exported program's mode was fixed on export.
        module.eval()
    for weight in module.parameters():
        weight.requires_grad = False
    return module.to(device)
