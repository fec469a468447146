"""A row's bracket as a function of ε."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from sepbench.reports.series import Series, grouped
from sepbench.reports.standings import Contest, Entry

_FEWEST_CURVES, _MOST_CURVES = 4, 7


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
            unproven = np.mean([((each.lower < between) | each.wrong).mean() for each in entry.brackets])
            rows.append((between, float(broken), float(unproven) if entry.proven else math.nan))
        measured.append(len(rows))
        rows.append((eps, entry.attacked.mean, entry.proven.mean if entry.proven else math.nan))
        previous = eps
    return Curve([row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows], measured)


def is_whole(by_eps: Mapping[float, Entry]) -> bool:
    return all(entry.attacked.losses and (entry.proven is None or entry.proven.losses) for entry in by_eps.values())


def leaders(contest: Contest, newcomers: Collection[str] = ()) -> list[Series]:
    """Every row, if they are few. Otherwise those with a record in `newcomers`, and each leading defense's best."""
    every = list(contest.series)
    if len(every) <= _MOST_CURVES:
        return every
    new = [series for series in every if any(entry.record in newcomers for entry in contest.series[series].values())]
    best = [own[0] for own in grouped((series for series in every if series not in new), lambda s: s.defense).values()]
    new = new[: _MOST_CURVES - 2] if best else new
    return list(dict.fromkeys([*new, *best, *every]))[: min(max(_FEWEST_CURVES, len(new) + 2), _MOST_CURVES)]
