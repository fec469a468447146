"""Rates over seeds, and the places that they earn."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from sepbench.reports.standings import paired
from sepbench.reports.standings.outcomes import Brackets, Losses, Measure, losses
from sepbench.reports.standings.series import Row


@dataclass(frozen=True, eq=False)
class Rate:
    """A share of points over seeds: mean, interval, and standard deviation (NaN for one seed).

    Seeds share their test points, so they add no sample size: the interval is the mean of their 95%
    intervals, widened where needed to hold every seed's value.
    """

    mean: float
    low: float
    high: float
    spread: float
    losses: Losses | None = field(default=None, repr=False)

    @classmethod
    def of(cls, rows: Sequence[Row], measure: Measure, brackets: Mapping[str, Brackets]) -> "Rate":
        values = [row[measure] for row in rows]
        low, high = (fmean(row[f"{measure}_{end}"] for row in rows) for end in ("low", "high"))
        spread = stdev(values) if rows[1:] else math.nan
        return cls(fmean(values), min(low, *values), max(high, *values), spread, losses(rows, measure, brackets))


@dataclass(frozen=True)
class Rank:
    """One more than the number of rows that are clearly better."""

    place: int
    tied: bool

    def __str__(self) -> str:
        return f"{self.place}=" if self.tied else str(self.place)


def corrected(rates: Sequence[Rate]) -> list[list[float]]:
    """[i][j] is the p-value of i against j, corrected for all the rows that i is set against.

    It is 1 where either's points are unknown.
    """
    p = [[1.0] * len(rates) for _ in rates]
    for (i, a), (j, b) in itertools.combinations(enumerate(rates), 2):
        if a.losses and b.losses:
            p[i][j] = p[j][i] = paired.p_value(a.losses, b.losses)
    for i, own in enumerate(p):
        others = paired.holm(own[:i] + own[i + 1 :])
        p[i] = [*others[:i], 1.0, *others[i:]]
    return p


def beats(a: Rate, b: Rate, p: float) -> bool:
    """Whether `a` is clearly lower: by the paired test's `p`, or without per-point results, by their intervals."""
    return a.mean < b.mean and p <= paired.LEVEL if a.losses and b.losses else a.high < b.low


def ranks(rates: Sequence[Rate]) -> list[Rank]:
    places = [
        1 + sum(beats(other, rate, p) for other, p in zip(rates, own, strict=True))
        for rate, own in zip(rates, corrected(rates), strict=True)
    ]
    return [Rank(place, places.count(place) > 1) for place in places]
