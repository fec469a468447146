"""The data that a model is tried on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench.contracts.box import Box, limits
from sepbench.contracts.errors import InputError
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.schema import Schema
from sepbench.contracts.task import Split, Task

ROWS = 1024
WORK = 2**38
"""Operations that one pass over the rows may take: 32 images through ResNet-50."""


@dataclass(frozen=True)
class Probe:
    """Clean points, and what their task says of them. `who` names the model in messages."""

    who: str
    rows: Split
    shape: tuple[int, ...]
    class_names: tuple[str, ...]
    box: Box | None = None
    schema: Schema = field(default_factory=Schema)
    own: OwnRows | None = None
    class_orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    framing: str = "own"

    @classmethod
    def of(cls, task: Task, who: str) -> "Probe":
        shape = task.shape or (task.dimension,)
        rows = sample(task.test, ROWS)
        return cls(who, rows, shape, task.class_names, task.box, task.schema, task.own, task.class_orders, task.framing)

    def batch(self, size: int) -> Tensor:
        """A copy of `size` inputs from all over the rows, which repeat if there are too few."""
        return self.rows.x[torch.arange(size) * len(self.rows) // size]

    def between(self, x: Tensor, other: Tensor) -> Tensor:
        """Halfway from `x` to `other`, in the features that an attack may move."""
        return ((x + other) / 2).clamp(*limits(x, self.box))

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.who} {reason}")


def sample(rows: Split, most: int, cost: float = 1.0) -> Split:
    """Rows from all over `rows`, which may be sorted by class: fewer than `most` if each costs much."""
    size = min(len(rows), most, max(16, int(WORK / cost)))
    if size == len(rows):
        return rows
    # At even steps, labels that repeat in a cycle could all be of one class.
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:size].sort().values]


def summary(error: BaseException) -> str:
    """An exception as one short line. TorchScript puts the cause last, after its own traceback."""
    text = str(error).strip()
    text = text.splitlines()[-1] if "Traceback of TorchScript" in text else text
    return f"{type(error).__name__}: {' '.join(text.split())[:200]}"


@contextmanager
def refusing(complaint: str) -> Iterator[None]:
    """Turn whatever someone's code or file raises into an `InputError` that starts with `complaint`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{complaint} {summary(error)}") from error
