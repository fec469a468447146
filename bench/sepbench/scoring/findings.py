"""What an adversary's run hands back to the harness."""

from dataclasses import dataclass

from torch import Tensor

from sepbench.results.archive import Arrays
from sepbench.results.header import StepReport


@dataclass(frozen=True)
class Findings:
    """The fields of `Score` that the stages decide, and the per-point arrays."""

    arrays: dict[str, Tensor]
    steps: tuple[StepReport, ...]
    sample: int
    together: tuple[int, ...]
    provers: tuple[StepReport, ...] = ()
    alpha: float | None = None
    claimed: bool = False
    draws: int = 0
    flags: frozenset[str] = frozenset()
    continued: bool = False

    def numpy(self) -> Arrays:
        return {name: tensor.cpu().numpy() for name, tensor in self.arrays.items()}
