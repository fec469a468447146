"""A row's bracket as a function of ε."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sepbench.reports.standings.boards import Contest, Entry
from sepbench.reports.standings.series import Series, grouped

FEWEST_CURVES, MOST_CURVES = 4, 7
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
    dense = np.linspace(0, reach(by_eps), samples if is_whole(by_eps) else 0)
    if len(errors := _errors(by_eps)):  # One distant error must not leave the others between two samples.
        dense = np.union1d(dense, np.quantile(errors, np.linspace(0, 1, samples)))
    for eps, entry in by_eps.items():
        rows += _between(entry, dense[(previous < dense) & (dense < eps)])
        measured.append(len(rows))
        rows.append((eps, entry.attacked.mean, entry.bound.mean if entry.bound else math.nan))
        previous = eps
    rows += _between(by_eps[previous], dense[previous < dense])
    radii, attacked, proven = np.array(rows).T
    return Curve(radii.tolist(), attacked.tolist(), proven.tolist(), measured)


def reach(by_eps: Mapping[float, Entry]) -> float:
    """Where a curve ends: at its largest ε, or for a row that was run without any, at the farthest error found."""
    return float(_errors(by_eps).max(initial=max(by_eps)))


def _errors(by_eps: Mapping[float, Entry]) -> NDArray[np.float64]:
    """The distances of the errors found, for a row that was run without an ε."""
    last = by_eps[max(by_eps)]
    upper = np.ravel([seed.upper for seed in last.brackets if last.curve and is_whole(by_eps)])
    return np.extract(np.isfinite(upper), upper)


def _between(entry: Entry, radii: NDArray[np.float64]) -> Iterable[tuple[float, float, float]]:
    if not len(radii):
        return ()
    upper, lower, wrong = (np.concatenate([getattr(seed, name) for seed in entry.brackets]) for name in _ENDS)
    unproven = ((lower < radii[:, None]) | wrong).mean(1) if entry.bound else np.nan * radii
    return zip(radii, (upper <= radii[:, None]).mean(1), unproven, strict=True)


def is_whole(by_eps: Mapping[float, Entry]) -> bool:
    return all(entry.attacked.losses and (entry.bound is None or entry.bound.losses) for entry in by_eps.values())


def leaders(contest: Contest, newcomers: Collection[str] = ()) -> list[Series]:
    """Every row, if they are few. Otherwise those in `newcomers`, the winner at each ε, and the next defenses' best."""
    every = list(contest.series)
    if len(every) <= MOST_CURVES:
        return every
    new = [series for series in every if any(entry.record in newcomers for entry in contest.series[series].values())]
    new = new[: MOST_CURVES - 2] if len(new) < len(every) else new
    winners = [board.winners[0].series for board in (contest.headline, *contest.boards) if board.winners]
    needed = dict.fromkeys([*new, *winners])
    others = (series for series in every if series not in new and series.method not in {w.method for w in winners})
    best = [own[0] for own in grouped(others, lambda series: series.method).values()]
    count = min(max(FEWEST_CURVES, len(new) + 2, len(needed)), MOST_CURVES)
    return list(dict.fromkeys([*needed, *best, *every]))[:count]
