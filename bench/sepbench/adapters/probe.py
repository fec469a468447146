"""The data that a model is being fitted to, with a few labelled rows to try it on."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from sepbench.contracts.errors import InputError
from sepbench.contracts.schema import Schema
from sepbench.contracts.task import Split

ROWS = 256
WORK = 2**36
"""Operations that one pass over the rows may take: eight images through ResNet-50."""
T = TypeVar("T")


@dataclass(frozen=True)
class Probe:
    """`who` names the model in messages. `warnings` and `flags` collect what its user and its rows are told."""

    who: str
    rows: Split
    shape: tuple[int, ...]
    class_names: tuple[str, ...]
    schema: Schema = field(default_factory=Schema)
    warnings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)

    def batch(self, size: int) -> Tensor:
        """A copy of `size` inputs."""
        return self.rows.x[torch.arange(size) % len(self.rows)]

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.who} {reason}")

    def preferred(self, options: Sequence[T], answers: Callable[[T, Tensor], Tensor], cost: float = 1.0) -> T:
        """The first option, unless another is right more often by three standard errors of a sign test."""
        if len(options) == 1:
            return options[0]
        rows = sample(self.rows, ROWS, cost)
        right = [answers(option, rows.x.clone()) == rows.y for option in options]
        best = max(range(len(options)), key=lambda place: int(right[place].sum()))
        wins, losses = int((right[best] & ~right[0]).sum()), int((right[0] & ~right[best]).sum())
        return options[best if wins - losses > 3 * math.sqrt(wins + losses) else 0]


def sample(rows: Split, most: int, cost: float = 1.0) -> Split:
    """Rows from all over `rows`, which may be sorted by class: fewer than `most` if each costs much."""
    size = min(len(rows), most, max(8, int(WORK / cost)))
    return rows if size == len(rows) else rows[torch.arange(size) * len(rows) // size]


def summary(error: BaseException) -> str:
    """An exception as one short line. TorchScript puts the cause last, after its own traceback."""
    text = str(error).strip()
    text = text.splitlines()[-1] if "Traceback of TorchScript" in text else text
    return f"{type(error).__name__}: {' '.join(text.split())[:300]}"


@contextmanager
def refusing(complaint: str) -> Iterator[None]:
    """Turn whatever someone's code or file raises into an `InputError` that starts with `complaint`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{complaint} {summary(error)}") from error
