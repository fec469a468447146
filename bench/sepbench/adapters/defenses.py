"""Lets a defense return a module of scores, which is then attacked with its gradients and can be verified."""

from typing import Any

import torch
from torch import nn

from sepbench.adapters.borrowing import readied
from sepbench.adapters.calls import first_that_runs
from sepbench.adapters.columns import feeds
from sepbench.adapters.models import through
from sepbench.adapters.probe import Probe, sample
from sepbench.adapters.readers import of_module
from sepbench.adapters.readings import Reading, as_names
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
    rows = sample(setting.validation or setting.train, 64) or _blank(setting)
    probe = Probe("the defense", rows, setting.shape, as_names(range(setting.classes)), setting.box)
    modes, evaluations = {part: part.training for part in defense.modules()}, setting.base.evaluations
    try:
        with torch.no_grad(), global_seed(0):
            original = of_module(defense, readied(defense, setting.device, lent=False))
            call = first_that_runs(original.answer, feeds(original, probe, Reading(), flat=True), probe)
            if not any(output.width for output in call.outputs):
                for part, training in modes.items():
                    part.training = training
                return defense
            model = Model(through(original, probe, Reading(), rows, native=True), setting.classes)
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
