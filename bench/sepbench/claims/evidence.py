"""Measurements with their sampling error, and the checks that compare them with theory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.999
"""Of each interval. A page makes over a hundred comparisons, so at 95% some would fail by chance alone."""
_TAIL = (1 - CONFIDENCE) / 2


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(hits: int, n: int) -> Estimate:
    """The rate of independent trials, with its Clopper–Pearson interval."""
    low = stats.beta.ppf(_TAIL, hits, n - hits + 1) if hits else 0.0
    high = stats.beta.isf(_TAIL, hits + 1, n - hits) if hits < n else 1.0
    return Estimate(hits / n, float(low), float(high))


def share_over_draws(outcomes: ArrayLike) -> Estimate:
    """The rate of (draws, points) outcomes, where the points of one draw share a partition and so are dependent.

    The interval is Student's over the draws, and never narrower than if all outcomes were independent.
    """
    table = np.asarray(outcomes, dtype=bool)
    pooled = share(int(table.sum()), table.size)
    error = float(stats.t.isf(_TAIL, len(table) - 1) * stats.sem(table.mean(1)))
    low, high = max(0.0, pooled.value - error), min(1.0, pooled.value + error)
    return Estimate(pooled.value, min(low, pooled.low), max(high, pooled.high))


def spread(repeats: Sequence[float]) -> Estimate:
    """The median and range of repeated timings or counts."""
    return Estimate(float(np.median(repeats)), min(repeats), max(repeats))


@dataclass(frozen=True)
class Measurement:
    """One point of a plot. `theory` is the value or the bound that it is held against, if there is one."""

    panel: str
    series: str
    x: float
    estimate: Estimate
    theory: float = math.nan


def pick(rows: Sequence[Measurement], panel: str = "", series: str = "") -> list[Measurement]:
    """The rows whose panel and series start with these words. There must be some: no check passes on nothing."""
    found = [row for row in rows if row.panel.startswith(panel) and row.series.startswith(series)]
    if not found:
        raise LookupError(f"no measurement of {series!r} in {panel!r}")
    return found


@dataclass(frozen=True)
class Check:
    """A statement and the figures that decide it. `holds` is None for an observation, where nothing is claimed."""

    statement: str
    holds: bool | None
    evidence: str


def at_most(statement: str, rows: Sequence[Measurement]) -> Check:
    """Fails if any interval lies wholly above theory."""
    return _compare(
        statement, rows, lambda row: row.estimate.low <= row.theory, lambda row: row.estimate.value - row.theory
    )


def at_least(statement: str, rows: Sequence[Measurement]) -> Check:
    """Fails if any interval lies wholly below theory."""
    return _compare(
        statement, rows, lambda row: row.estimate.high >= row.theory, lambda row: row.theory - row.estimate.value
    )


def equal(statement: str, rows: Sequence[Measurement]) -> Check:
    """Fails if any interval misses theory."""
    return _compare(
        statement,
        rows,
        lambda row: row.estimate.low <= row.theory <= row.estimate.high,
        lambda row: abs(row.estimate.value - row.theory),
    )


def rises(statement: str, first: Measurement, last: Measurement) -> Check:
    """Holds only if the intervals are apart."""
    return Check(statement, last.estimate.low > first.estimate.high, f"From {quote(first)} to {quote(last)}.")


def level(statement: str, rows: Sequence[Measurement]) -> Check:
    """Fails unless one value lies in every interval."""
    least, most = (choose(rows, key=lambda row: row.estimate.value) for choose in (min, max))
    holds = max(row.estimate.low for row in rows) <= min(row.estimate.high for row in rows)
    return Check(statement, holds, f"Between {quote(least)} and {quote(most)}.")


def quote(row: Measurement) -> str:
    return f"{row.estimate.value:.3g} ({row.estimate.low:.3g} to {row.estimate.high:.3g}) at x = {row.x:g}"


def _compare(
    statement: str,
    rows: Sequence[Measurement],
    agrees: Callable[[Measurement], bool],
    strain: Callable[[Measurement], float],
) -> Check:
    against = [row for row in rows if not agrees(row)]
    worst = max(against or rows, key=strain)
    return Check(
        statement,
        not against,
        f"{len(rows) - len(against)} of {len(rows)} agree. Least favourable: {worst.series} in “{worst.panel}”, "
        f"{quote(worst)}, against {worst.theory:.3g}.",
    )
