"""What an experiment consists of. Measuring, judging and drawing are kept apart, so that each can be tested."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sepbench.claims.evidence import Check, Measurement


@dataclass(frozen=True)
class Panel:
    """One plot, of the measurements with this `title`. `theory` names their solid lines."""

    title: str
    x: str
    y: str
    theory: str = ""
    log_x: bool = True
    log_y: bool = False


@dataclass(frozen=True)
class Experiment:
    """`claim` and `method` are Markdown. `measure` takes the share of the full sample sizes to use."""

    name: str
    title: str
    claim: str
    method: str
    panels: tuple[Panel, ...]
    measure: Callable[[float], list[Measurement]]
    judge: Callable[[Sequence[Measurement]], list[Check]]


@dataclass(frozen=True)
class Finding:
    experiment: Experiment
    measurements: Sequence[Measurement]
    checks: Sequence[Check]

    @property
    def title(self) -> str:
        return self.experiment.title

    @property
    def holds(self) -> bool:
        return all(check.holds for check in self.checks if check.holds is not None)


def sized(full: int, effort: float) -> int:
    """A sample size, never too small to have a spread."""
    return max(3, round(full * effort))
