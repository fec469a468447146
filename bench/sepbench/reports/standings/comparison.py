"""Two rows side by side on the test points that they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sepbench.contracts.errors import InputError
from sepbench.reports.standings import paired, ranks
from sepbench.reports.standings.boards import Board, Contest, Entry
from sepbench.reports.standings.ranks import Rate
from sepbench.reports.standings.selecting import choices, matching
from sepbench.reports.standings.series import Series

MEASURES = ("clean", "attacked", "certified")


@dataclass(frozen=True)
class Difference:
    """Of one measure. The first four fields after the rates are None without per-point results."""

    a: Rate
    b: Rate
    only_a: float | None
    """The points that `a` lost and `b` did not, as a mean over seeds."""
    only_b: float | None
    p: float | None
    corrected: float | None
    """`p` corrected for the other rows of the board, as its ranks use it."""
    verdict: str


def pairs(a: str, b: str, contest: Contest) -> list[tuple[Series, Series]]:
    """The rows that the names stand for. Where they stand for several, those that differ in one respect only."""
    first, second = matching(a, contest), matching(b, contest)
    every = [(x, y) for x in first for y in second if x != y]
    for alike in (
        lambda x, y: len(every) == 1,
        lambda x, y: x.identity[:3] == y.identity[:3],
        lambda x, y: x.model == y.model,
        lambda x, y: x.identity[:2] == y.identity[:2],
    ):
        if found := [(x, y) for x, y in every if alike(x, y)]:
            return found
    if every:
        name, rows = (a, first) if first[1:] else (b, second)
        raise InputError(f"{name!r} stands for several rows of {contest.dataset}. Choose from: {choices(rows)}.")
    return []


def differences(a: Entry, b: Entry, board: Board) -> Iterator[tuple[str, Difference]]:
    """For each measure that both have."""
    for measure in MEASURES:
        x, y = rate_of(a, measure), rate_of(b, measure)
        if x is None or y is None:
            continue
        field = [rate for entry in board.entries if (rate := _ranked(entry, measure, a.series.version))]
        fair = x in field and y in field
        better, worse = sorted((x, y), key=lambda rate: rate.mean)
        only_a = only_b = p = corrected = None
        if x.losses and y.losses:
            gaps = x.losses.counts / x.losses.seeds - y.losses.counts / y.losses.seeds
            only_a, only_b, p = (
                float(gaps.clip(0).sum()),
                float((-gaps).clip(0).sum()),
                paired.p_value(x.losses, y.losses),
            )
            corrected = ranks.corrected(field)[field.index(worse)][field.index(better)] if fair else None
        if not fair:
            verdict = f"none: {_why_no_verdict(a, b, measure)}"
        elif ranks.beats(better, worse, 1 if p is None else p):
            verdict = f"{'A' if better is x else 'B'} is better"
            verdict += ", but tied among all rows" if corrected and corrected > paired.LEVEL else ""
        else:
            verdict = "tied"
        yield measure, Difference(x, y, only_a, only_b, p, corrected, verdict)


def _why_no_verdict(a: Entry, b: Entry, measure: str) -> str:
    if measure == "attacked" and a.series.version != b.series.version:
        return "the adversaries differ"
    return (
        "a certificate is only claimed" if measure == "certified" and (a.claimed or b.claimed) else "a row is flagged"
    )


def rate_of(entry: Entry, measure: str) -> Rate | None:
    return {"clean": entry.risk, "attacked": entry.attacked, "certified": entry.certified}[measure]


def _ranked(entry: Entry, measure: str, version: str) -> Rate | None:
    if measure == "attacked":
        return entry.credible if entry.series.version == version else None
    return entry.proven if measure == "certified" else None if entry.disqualified else entry.risk


def by_class(entries: Sequence[Entry]) -> dict[int, tuple[int, dict[str, list[float]]]]:
    """For each class: its number of points, and each measure's risk for each entry, NaN where unknown."""
    y = next((entry.brackets[0].y for entry in entries if entry.brackets), np.zeros(0, dtype=np.int64))

    def risk(rate: Rate | None, label: int) -> float:
        return float(rate.losses.counts[y == label].mean() / rate.losses.seeds) if rate and rate.losses else np.nan

    return {
        label: (int((y == label).sum()), {m: [risk(rate_of(entry, m), label) for entry in entries] for m in MEASURES})
        for label in np.unique(y).tolist()
    }
