"""What an adversary's run hands back to the harness."""

from dataclasses import dataclass

from torch import Tensor

from sepbench.results.record import StepReport


@dataclass(frozen=True)
class Findings:
    arrays: dict[str, Tensor]
    steps: tuple[StepReport, ...]
    sample: int
    together: tuple[int, ...]
    implied: tuple[int, ...]
    alpha: float | None = None
    flags: frozenset[str] = frozenset()
