"""Lets a defense return a module of scores, which is then attacked with its gradients and can be verified."""

from typing import Any

import torch
from torch import nn

from sepbench.adapters.callables import adapt_callable, fit
from sepbench.adapters.classes import as_names
from sepbench.adapters.modules import settled
from sepbench.adapters.probe import ROWS, Probe, sample
from sepbench.contracts.errors import InputError, PluginError
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split

_OFFERED = ("certify", "logits", "candidates", "resolve", "cells", "padding", "chosen", "statistics")
_OFFERED_CLASSIFIERS = ("stand_in", "redraw")


def adapt_defense(defense: Any, setting: Setting) -> Any:
    """A module that returns scores as a `Model`, with whatever protocols it has. Anything else is left as it is."""
    if not isinstance(defense, nn.Module):
        return defense
    rows = sample(setting.validation or setting.train, ROWS) or _blank(setting)
    probe = Probe("the defense", rows, setting.shape, tuple(as_names(range(setting.classes))))
    modes, evaluations = {part: part.training for part in defense.modules()}, setting.base.evaluations
    try:
        with torch.no_grad(), global_seed(0):
            if not fit(settled(defense, setting.device), probe, [], flat=True).outputs[0].width:
                for part, training in modes.items():
                    part.training = training
                return defense
            model = Model(adapt_callable(defense, probe, [], flat=True, numbered=True, classes=()), setting.classes)
            model.measure(rows.x)
    except InputError as error:
        raise PluginError(str(error)) from error
    finally:
        setting.base.evaluations = evaluations
    if model.classes != setting.classes:
        raise PluginError(f"the defense scores {model.classes} classes, and the task has {setting.classes}.")
    for name in (*_OFFERED, *_OFFERED_CLASSIFIERS):
        method = getattr(defense, name, None)
        if callable(method) and not isinstance(method, nn.Module):
            setattr(model, name, _adapting(method, setting) if name in _OFFERED_CLASSIFIERS else method)
    return model


def _adapting(method: Any, setting: Setting) -> Any:
    return lambda *arguments: adapt_defense(method(*arguments), setting)


def _blank(setting: Setting) -> Split:
    """A valid input, for a task that has test points only."""
    x = torch.full((1, setting.dimension), 0.5, device=setting.device)
    return Split(setting.box.clip(x) if setting.box else x, torch.zeros(1, dtype=torch.int64, device=x.device))
