"""A row's bracket as a function of ε."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from sepbench.reports.standings.boards import Contest, Entry
from sepbench.reports.standings.series import Series, grouped

_FEWEST_CURVES, _MOST_CURVES = 4, 7
_ENDS = ("upper", "lower", "wrong")


@dataclass(frozen=True)
class Curve:
    """Risks as means over seeds. `proven` is NaN where the row has no `bound`."""

    eps: list[float]
    attacked: list[float]
    proven: list[float]
    measured: list[int]
    """The places of the grid's ε."""


def curve(by_eps: Mapping[float, Entry], samples: int = 100) -> Curve:
    """From 0 on where the points' own brackets are known, and otherwise at the grid's ε alone.

    Every value is a bound. A proof that was sought at the grid alone says little in between, so its end has steps.
    """
    rows: list[tuple[float, float, float]] = []
    measured, previous = [], -1.0
    dense = np.linspace(0, max(by_eps), samples if is_whole(by_eps) else 0)
    for eps, entry in by_eps.items():
        between = dense[(previous < dense) & (dense < eps)]
        if len(between):
            upper, lower, wrong = (np.concatenate([getattr(b, name) for b in entry.brackets]) for name in _ENDS)
            broken = (upper <= between[:, None]).mean(1)
            unproven = ((lower < between[:, None]) | wrong).mean(1) if entry.bound else np.nan * between
            rows += zip(between, broken, unproven, strict=True)
        measured.append(len(rows))
        rows.append((eps, entry.attacked.mean, entry.bound.mean if entry.bound else math.nan))
        previous = eps
    radii, attacked, proven = np.array(rows).T
    return Curve(radii.tolist(), attacked.tolist(), proven.tolist(), measured)


def is_whole(by_eps: Mapping[float, Entry]) -> bool:
    return all(entry.attacked.losses and (entry.bound is None or entry.bound.losses) for entry in by_eps.values())


def leaders(contest: Contest, newcomers: Collection[str] = ()) -> list[Series]:
    """Every row, if they are few. Otherwise those with a record in `newcomers`, and each leading defense's best."""
    every = list(contest.series)
    if len(every) <= _MOST_CURVES:
        return every
    new = [series for series in every if any(entry.record in newcomers for entry in contest.series[series].values())]
    best = [own[0] for own in grouped((series for series in every if series not in new), lambda s: s.method).values()]
    new = new[: _MOST_CURVES - 2] if best else new
    return list(dict.fromkeys([*new, *best, *every]))[: min(max(_FEWEST_CURVES, len(new) + 2), _MOST_CURVES)]
