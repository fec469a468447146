"""Groups results into contests, and ranks their rows.

The true adversarial risk of a row lies between what attacks found and what its certificate allows. Rows are
ranked by the upper end, which no weakness of an attack can improve. A second rank orders the lower ends.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

import pandas as pd

from sepbench.plugins.registry import default_name
from sepbench.reports.standings.boards import STATUSES, Board, Contest, Entry
from sepbench.reports.standings.outcomes import Brackets, brackets_of
from sepbench.reports.standings.ranks import Rank, Rate, ranks
from sepbench.reports.standings.series import Row, Series, grouped, split, with_grids
from sepbench.results import flags as flagging

NORMS = ("2", "inf", "1")


def contests(results: pd.DataFrame, points: pd.DataFrame | None = None) -> list[Contest]:
    """`results` grouped and ranked, with paired tests where `points` allow. The order of rows does not matter."""
    brackets = {} if points is None else brackets_of(points)
    groups = grouped(
        with_grids(results.to_dict("records")),
        lambda row: (
            *(row[name] for name in ("dataset", "points_digest", "norm", "rejection", "threat")),
            adversary_of(row),
        ),
    )
    found = []
    for (dataset, digest, norm, rejection, declared, adversary), group in groups.items():
        entries = [
            _entry(series, part, brackets)
            for series, own in split(group).items()
            for part in grouped(own, lambda row: row["eps"]).values()
        ]
        boards = tuple(_board(part) for _, part in sorted(grouped(entries, lambda e: e.rows[0]["eps"]).items()))
        n, oblivious, units = (group[0][name] for name in ("n", "oblivious", "units"))
        found.append(
            Contest(dataset, digest, n, norm, adversary, oblivious, rejection == "allowed", units, declared, boards)
        )
    found.sort(key=_contest_order)
    main = main_contests(found)
    return [c if c.oblivious or c in main else _set_aside(c, main) for c in found]


def main_contests(every: Sequence[Contest]) -> list[Contest]:
    """Those against a fixed defense, without the rows of named attacks where the strong adversary ran too."""
    strong = {contest.ground for contest in every if is_strong(contest.adversary)}
    return [c for c in every if not c.oblivious and (is_strong(c.adversary) or c.ground not in strong)]


def is_strong(adversary: str) -> bool:
    return adversary.partition(":")[0] == default_name("attack")


def adversary_of(row: Row) -> str:
    """The adversary with its parameters, as in `oblivious:k=8`."""
    return f"{row['adversary']}:{row['adversary_params']}" if row["adversary_params"] else str(row["adversary"])


def _contest_order(contest: Contest) -> tuple[object, ...]:
    return (
        contest.dataset,
        contest.oblivious,
        not is_strong(contest.adversary),
        contest.rejection,
        -contest.n,
        contest.points_digest,
        contest.declared,
        NORMS.index(contest.norm),
        contest.adversary,
    )


def _entry(series: Series, rows: list[Row], brackets: Mapping[str, Brackets]) -> Entry:
    # Merged runs may hold one seed twice. Its worse result counts, so that repeating a run cannot help.
    by_seed = {row["seed"]: row for row in sorted(rows, key=lambda r: (r["seed"], r["adv_risk"], r["record"]))}
    rows = list(by_seed.values())
    certified = not any(math.isnan(row["adv_risk_certified"]) for row in rows)
    flags = {flag for row in rows for flag in row["flags"].split(";") if flag}
    # The tables of 0.1.0 give α without this flag.
    flags |= {"weak-certificate" for row in rows if row["alpha"] > flagging.MOST_ALPHA}
    return Entry(
        series=series,
        rows=tuple(rows),
        brackets=tuple(brackets[row["record"]] for row in rows if row["record"] in brackets),
        risk=Rate.of(rows, "risk", brackets),
        attacked=Rate.of(rows, "adv_risk", brackets),
        certified=Rate.of(rows, "adv_risk_certified", brackets) if certified else None,
        query_us=_median(rows, "query_us"),
        single_us=_median(rows, "query_single_us"),
        status=max((row["status"] for row in rows), key=STATUSES.index),
        flags=tuple(sorted(flags)),
    )


def _median(rows: list[Row], column: str) -> float:
    return float(median([row[column] for row in rows if not math.isnan(row[column])] or [math.nan]))


def _board(entries: list[Entry]) -> Board:
    # Of equal rows the one on the plainest model leads, since some defenses never ask the model.
    entries.sort(key=lambda e: (len(e.series.model), e.series))
    entries.sort(key=lambda e: (not e.proven, e.bound.mean if e.bound else 2, not e.credible, e.attacked.mean))
    rows = [row for entry in entries for row in entry.rows]
    widest = max(rows, key=lambda row: (row["n_all"], row["separation_all"]))
    board = Board(
        eps=rows[0]["eps"],
        floor=max(row["separation"] for row in rows),
        floor_all=widest["separation_all"],
        n_all=widest["n_all"],
        closed_form=rows[0]["separation_closed_form"],
        chance=rows[0]["constant_risk"],
        entries=tuple(entries),
    )
    if board.trivial:
        return board
    by_proof = _ranked((entry, entry.proven) for entry in entries)
    by_attack: dict[Entry, Rank] = {}
    for peers in grouped(entries, lambda entry: entry.series.version).values():
        by_attack |= _ranked((entry, entry.credible) for entry in peers)
    return replace(
        board, entries=tuple(replace(e, rank=by_proof.get(e), attack_rank=by_attack.get(e)) for e in entries)
    )


def _ranked(scores: Iterable[tuple[Entry, Rate | None]]) -> dict[Entry, Rank]:
    rates = {entry: rate for entry, rate in scores if rate}
    return dict(zip(rates, ranks(list(rates.values())), strict=True))


def _set_aside(contest: Contest, main: Sequence[Contest]) -> Contest:
    rows = [(e, row) for other in main if other.ground == contest.ground for e in other.entries for row in e.rows]
    # Of several versions of the strong adversary, the one that did most counts.
    strong = {
        (entry.series.identity, row["chosen"], row["eps"], row["seed"]): row["adv_risk"]
        for entry, row in sorted(rows, key=lambda pair: pair[1]["adv_risk"])
    }

    def beside(entry: Entry) -> Entry:
        keys = [(entry.series.identity, row["chosen"], row["eps"], row["seed"]) for row in entry.rows]
        return replace(entry, under_strong=fmean(strong.get(key, math.nan) for key in keys))

    boards = (replace(board, entries=tuple(map(beside, board.entries)), aside=True) for board in contest.boards)
    return replace(contest, boards=tuple(boards))
