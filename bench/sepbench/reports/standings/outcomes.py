"""What became of each test point at any ε, from the brackets in `points.csv`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench.reports.standings.series import Row

Measure = Literal["risk", "adv_risk", "adv_risk_certified"]

SLACK = 1e-4
"""How far, relative to ε, rounding may put a distance on the wrong side of it."""


@dataclass(frozen=True, eq=False)
class Brackets:
    """One job's test points (n,). The nearest error is at a distance from `lower` to `upper`."""

    y: NDArray[np.int64]
    wrong: NDArray[np.bool_]
    """Whether the clean point is misclassified or rejected."""
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]

    def lost(self, row: Row, measure: Measure) -> NDArray[np.bool_] | None:
        """The points that `row[measure]` counts, or None if the brackets do not say which they are.

        They do not for a mean error, for the oblivious adversary, or for points known broken from conflicts alone.
        """
        count = row[measure] * row["n"]
        if row.get("draws") or math.isnan(count) or abs(count - round(count)) > 1e-6 or len(self.y) != row["n"]:
            return None
        if measure == "risk":
            return self.wrong if self.wrong.sum() == round(count) else None
        distance = self.upper if measure == "adv_risk" else self.lower
        # The count says on which side of ε the distances within rounding of it fall.
        lost = np.zeros(len(distance), dtype=bool)
        lost[np.lexsort((self.upper, ~self.wrong, distance))[: round(count)]] = True
        inside, outside = distance[lost].max(initial=0), distance[~lost].min(initial=math.inf)
        fits = inside <= row["eps"] * (1 + SLACK) and outside >= row["eps"] * (1 - SLACK)
        return lost if fits and not row["oblivious"] else None


@dataclass(frozen=True, eq=False)
class Losses:
    """For each test point (n,), in how many of the `seeds` it was lost."""

    counts: NDArray[np.int64]
    seeds: int


def brackets_of(points: pd.DataFrame) -> dict[str, Brackets]:
    """By record."""
    found = {}
    y, clean, point, lower, upper = (points[name].to_numpy() for name in ("y", "clean", "point", "lower", "upper"))
    for record, places in points.groupby("record").indices.items():
        own = np.asarray(places)[np.argsort(point[places])]
        wrong = clean[own] != y[own]
        # A refuted certificate ends at the error that refutes it.
        proved = np.where(wrong, 0.0, np.fmin(np.nan_to_num(lower[own], posinf=math.inf), upper[own]))
        found[str(record)] = Brackets(y[own], wrong, proved, upper[own])
    return found


def losses(rows: Sequence[Row], measure: Measure, brackets: Mapping[str, Brackets]) -> Losses | None:
    """Over `rows`, one for each seed. None unless every seed's points are known."""
    each = [brackets[row["record"]].lost(row, measure) if row["record"] in brackets else None for row in rows]
    known = [lost for lost in each if lost is not None]
    return Losses(np.sum(known, axis=0, dtype=np.int64), len(rows)) if len(known) == len(rows) else None
