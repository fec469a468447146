"""The ways in which a request or a job can end without a result."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from sepbench.host.errors import InputError as InputError


class NotApplicable(Exception):
    """This combination cannot work. The message says why, and what to use instead."""


class PluginError(Exception):
    """A plugin broke its contract, for instance by answering with the wrong shape."""


class FalseCertificate(PluginError):
    """A witness lies inside a ball that a deterministic certificate declared safe.

    Raised by `benchmark` or `evaluate`, it holds the rows that the attacks alone give, as `results`.
    """

    def __init__(self, message: str = "", results: Any = None) -> None:
        super().__init__(message)
        self.results = results


class Unfaithful(Exception):
    """The network that verifiers read differs from the user's own model. `flag` says how."""

    def __init__(self, flag: str) -> None:
        super().__init__(flag)
        self.flag = flag


class BudgetExceeded(Exception):
    """An attack asked for more queries than its budget allows."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown name": the nearest valid name, or else all of them."""
    names = sorted(known)
    by_lower = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


class Ambiguous(InputError):
    """Each of `arguments`, such as "label=y", would pick a reading."""

    arguments: tuple[str, ...] = ()


def ambiguous(doubt: str, readings: Mapping[str, str]) -> InputError:
    """The refusal of an input that can be read in several ways. `readings` maps an argument to what it would mean."""
    choices = "; or ".join(f"{argument} if {meaning}" for argument, meaning in readings.items())
    error = Ambiguous(f"{doubt} Say {choices}.")
    error.arguments = tuple(readings)
    return error
