"""A row's bracket as a function of ε."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from sepbench.reports.series import Series
from sepbench.reports.standings import Contest, Entry

LEADERS = 4
"""How many defenses a figure compares, unless they are chosen."""


@dataclass(frozen=True)
class Curve:
    """Risks as means over seeds. `proven` is NaN where no trusted certificate bounds the truth."""

    eps: list[float]
    attacked: list[float]
    proven: list[float]
    measured: list[int]
    """The places of the grid's ε."""


def curve(by_eps: Mapping[float, Entry], samples: int = 100) -> Curve:
    """From 0 on where the points' own brackets are known, and otherwise at the grid's ε alone."""
    rows, measured, previous = [], [], -1.0
    dense = np.linspace(0, max(by_eps), samples if is_whole(by_eps) else 0)
    for eps, entry in by_eps.items():
        for between in dense[(previous < dense) & (dense < eps)].tolist():
            broken = np.mean([(each.upper <= between).mean() for each in entry.brackets])
            unproven = np.mean([((each.lower < between) | (each.upper <= between)).mean() for each in entry.brackets])
            rows.append((between, float(broken), float(unproven) if entry.proven else math.nan))
        measured.append(len(rows))
        rows.append((eps, entry.attacked.mean, entry.proven.mean if entry.proven else math.nan))
        previous = eps
    return Curve([row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows], measured)


def is_whole(by_eps: Mapping[float, Entry]) -> bool:
    return all(entry.attacked.losses and (entry.proven is None or entry.proven.losses) for entry in by_eps.values())


def leaders(contest: Contest, newcomers: Collection[str] = ()) -> list[Series]:
    """The best row of each of the leading defenses, after those of the defenses with a record in `newcomers`."""
    new = [s for s, own in contest.series.items() if any(entry.record in newcomers for entry in own.values())]
    best: dict[str, Series] = {}
    for series in (*new, *contest.series):
        best.setdefault(series.label if series in new else series.defense, series)
    return list(dict.fromkeys(best.values()))[: max(LEADERS, min(len(new) + 2, 7))]
