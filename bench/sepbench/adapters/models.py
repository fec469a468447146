"""The one way in for someone's model, whether it comes from a file, a plugin, `evaluate` or `benchmark`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sepbench.adapters.answering import Answering
from sepbench.adapters.checks import check_answers, check_translations, poor_accuracy
from sepbench.adapters.declaring import declare
from sepbench.adapters.fitting import fitted, is_unfitted
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe
from sepbench.adapters.readers import opened, read
from sepbench.adapters.readings import Reading
from sepbench.adapters.wrapping import Source, has_protocols, wrap
from sepbench.contracts.errors import InputError
from sepbench.contracts.model import Adapted
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.task import Split, Task


def adapt(
    task: Task,
    model: Any,
    *,
    who: str = "the model",
    weights: Path | None = None,
    native: bool = False,
    lent: bool = False,
    keep_numbers: bool = False,
    trained_on: str | None = None,
    **declared: Any,
) -> Source:
    """`model` on the task's flat features and numbered classes; or an `InputError`.

    Args:
        model: a module, an estimator, a function, the `Path` of a saved model, or the name of one on Hugging Face's
            hub. An estimator that is not fitted is fitted on the training split.
        who: what messages call it.
        weights: a checkpoint to load into a module.
        native: whether a plugin made it from the training split, for flat features and numbered classes.
        lent: whether it is a caller's own object. Otherwise a module is put into evaluation mode in place.
        keep_numbers: whether classes that are called 0, 1, 2… keep those numbers, though the data lacks some.
        trained_on: "train" declares that it learnt from the task's training split, and so from no test point.
        declared: the fields of a `Reading`.
    """
    if trained_on not in (None, "train"):
        raise InputError(f"trained_on: expected train, got {trained_on!r}.")
    probe, reading = Probe.of(task, who), Reading.of(**declared)
    with torch.no_grad(), global_seed(0):
        model = opened(model, probe, weights)
    as_given = has_protocols(model) and not isinstance(model, nn.Module)
    unfitted = not as_given and is_unfitted(model, probe)
    native = native or unfitted
    if not (native or trained_on):
        task.require_own_test(who)
    if as_given:
        return model  # type: ignore[no-any-return]
    if native:  # It knows the features, and not the user's own values or layout.
        probe = replace(probe, own=None, schema=replace(probe.schema, channels_last=False))
    if unfitted:
        original = fitted(model, task, probe)
    else:
        with torch.no_grad(), global_seed(0):
            original = read(model, probe, reading, lent=lent)
        reading = reading.over(Reading(scaled=True)) if native else reading
    return through(original, probe, reading, task.test, native=native or has_protocols(model), numbers=keep_numbers)


def through(
    model: Original, probe: Probe, declared: Reading, test: Split, *, native: bool, numbers: bool = False
) -> Source:
    """Declare, check and wrap a model that has been read."""
    with torch.no_grad(), global_seed(0):
        chosen = declare(model, probe, declared, native=native)
        verdict, probe = chosen.verdict, chosen.trial.probe
        original = Answering(
            chosen.trial.call, replace(verdict, classes=verdict.classes.numbered()) if numbers else verdict
        )
        check_answers(chosen, original, test)
        checked = check_translations(model, original, probe)
        told = ("", ()) if native else (str(chosen.reading), poor_accuracy(chosen))
        adapted = Adapted(original.verdict.names, reading=told[0], warnings=told[1])
        return wrap(model, original, checked, adapted, probe, chosen.trial.cost)
