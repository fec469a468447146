"""How a model is to be read, and when the clean points speak against a reading."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from sepbench.contracts.errors import InputError, suggest

LAYOUTS = ("channels-first", "channels-last")
SIGNIFICANT = 3
"""Standard errors of a sign test."""
FEWEST = 5
"""Errors that can refute a reading: a rival that is no better mends that many, and has none, once in 32 times."""
LISTED = 24
"""The most names that a message spells out."""


@dataclass(frozen=True)
class Reading:
    """The arguments that say how a model meets the data. None leaves one to the manual's plain reading."""

    classes: tuple[str, ...] | None = None
    """The labels that its classes stand for, in its own order."""
    output: str | None = None
    """Which of several outputs decides: a key, an attribute or a place."""
    threshold: float | None = None
    """Its one score means the second class above this."""
    scaled: bool | None = None
    """Whether it takes the scaled features, and not the values that the user gave."""
    pixels: float | None = None
    """It takes pixels from 0 to this, which is 1 or 255."""
    layout: str | None = None
    """Where it takes an image's channels, be the image flattened or not."""
    columns: tuple[str, ...] | None = None
    """The table's columns that it takes, in its own order."""

    @classmethod
    def of(cls, **declared: Any) -> "Reading":
        """From the arguments of a call or a spec. Names may be joined by +, as in a spec."""
        known = [each.name for each in fields(cls)]
        if unknown := sorted(declared.keys() - set(known)):
            raise InputError(f"unknown argument {unknown[0]!r}. {suggest(unknown[0], known)}")
        given = {name: value for name, value in declared.items() if value is not None}
        for name in given.keys() & {"classes", "columns"}:
            given[name] = as_names(given[name].split("+") if isinstance(given[name], str) else given[name]) or None
        if "output" in given:
            given["output"] = str(given["output"])
        if "threshold" in given:
            try:
                given["threshold"] = float(given["threshold"])
            except (TypeError, ValueError):
                given["threshold"] = math.nan
            if not math.isfinite(given["threshold"]):
                raise InputError(f"threshold: expected a finite number, got {declared['threshold']!r}.")
        for name, choices in (("scaled", (True, False)), ("pixels", (1, 255)), ("layout", LAYOUTS)):
            if given.get(name, choices[0]) not in choices:
                raise InputError(f"{name}: expected {choices[0]} or {choices[1]}, got {given[name]!r}.")
        return cls(**given)

    def over(self, other: "Reading") -> "Reading":
        """This reading, and `other` where it is silent."""
        return replace(other, **{name: value for name, value in vars(self).items() if value is not None})

    def apart_from(self, other: "Reading") -> "Reading":
        """What it says that `other` does not."""
        return Reading(**{name: value for name, value in vars(self).items() if value != getattr(other, name)})

    def __str__(self) -> str:
        """As in a spec."""
        return ",".join(f"{name}={_spelt(value)}" for name, value in vars(self).items() if value is not None)

    @property
    def meaning(self) -> str:
        """A clause about the model."""
        clauses = {
            "classes": "its classes are in that order",
            "output": "that output decides",
            "threshold": "it answers with the second class above that score",
            "scaled": "it was fitted on the " + ("scaled values" if self.scaled else "values as they are given"),
            "pixels": f"it takes pixels from 0 to {self.pixels or 1:g}",
            "layout": f"it takes an image's channels {(self.layout or '').removeprefix('channels-')}",
            "columns": "it takes those columns in that order",
        }
        return " and ".join(clauses[name] for name, value in vars(self).items() if value is not None)


def as_names(values: Iterable[object]) -> tuple[str, ...]:
    """Labels as the data names its classes: 1.0 is "1"."""
    plain = (value.item() if hasattr(value, "item") else value for value in values)
    return tuple(str(int(value) if isinstance(value, float) and value.is_integer() else value) for value in plain)


def lead(right: Tensor, other: Tensor, fitted: int = 0) -> float:
    """By how many standard errors the points that are `right` (n,) outnumber those that the `other` reading gets.

    Each of the `fitted` choices that were made to suit the points could win one of them by itself.
    """
    wins, losses = int((right & ~other).sum()), int((other & ~right).sum())
    return (wins - losses - fitted) / math.sqrt(max(1, wins + losses))


def is_competent(right: Tensor, y: Tensor) -> bool:
    """Whether it is a third of the way from chance to perfect. A model that is merely bad is so under no reading."""
    chance = 1 / max(2, len(y.unique()))
    return _balanced(right, y) >= chance + (1 - chance) / 3


def is_clearly_better(right: Tensor, plain: Tensor, y: Tensor, fitted: int = 0) -> bool:
    """Whether a rival that gets the points `right` refutes the reading that gets `plain`.

    Trading a rare class for a common one, as any higher threshold does, is no evidence unless it halves the errors.
    """
    gain, errors = float(right.double().mean() - plain.double().mean()), float((~plain).double().mean())
    broad = _balanced(right, y) - _balanced(plain, y) > gain / 2 or gain > errors / 2
    return (
        (lead(right, plain, fitted) > SIGNIFICANT or _sweeps(right, plain, fitted)) and is_competent(right, y) and broad
    )


def _sweeps(right: Tensor, plain: Tensor, fitted: int) -> bool:
    """Whether the rival mends nearly every error, which shows on fewer points than a mere lead does.

    This is Wald's likelihood ratio, over the points that either reading gets wrong, between a rival that is right at
    nine in ten of them and one that is right at half. A point won multiplies it by 1.8 and any other by 0.2, so one
    error costs three wins. Of the `fitted` classes, all but the last could win a point by its placing alone.
    """
    return int((right & ~plain).sum()) - max(0, fitted - 1) >= FEWEST + 3 * int((~right).sum())


def _balanced(right: Tensor, y: Tensor) -> float:
    """The mean accuracy of the classes that occur."""
    y = y.cpu()
    return float((torch.bincount(y, right.cpu().double()) / torch.bincount(y)).nanmean())


def _spelt(value: object) -> str:
    if isinstance(value, tuple):
        return "+".join([*value[:LISTED], *["…"] * (len(value) > LISTED)])
    return str(value).lower() if isinstance(value, bool) else f"{value:g}" if isinstance(value, float) else str(value)
