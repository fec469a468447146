"""Trains a plugin's modules once, and loads their weights ever after."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor, nn

from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Fit
from sepbench.host.arithmetic import with_cudnn

Weights = dict[str, Tensor]
"""The tensors of every module fitted for a defense, or for a model and those it wraps."""


def fitter(stored: Weights, seed: int, device: torch.device) -> Fit:
    """A `fit` that loads the modules found in `stored`, and trains the others and adds them to it."""
    calls = count()

    def fit(module: nn.Module, train: Callable[[torch.Generator], object]) -> None:
        prefix = f"{seed:x}.{next(calls)}/"
        state = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
        module.to(device)
        if state:
            module.load_state_dict(state)
        else:
            with global_seed(seed_of(prefix)), with_cudnn():
                train(generator_for(prefix))
            for name, value in module.state_dict().items():
                stored[prefix + name] = value.detach().cpu().contiguous().clone()

    return fit
