"""Who may be compared with whom, and who is ahead. `docs/leaderboard.md` states these rules for readers.

The true adversarial risk of a row lies between what attacks found and what its certificate allows. Rows are
ranked by the upper end, which no weakness of an attack can improve. A second rank orders the lower ends.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev
from typing import Any, TypeAlias, TypeVar

import pandas as pd

Row: TypeAlias = dict[Any, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

STATUSES = ("exact", "bracketed", "attack only")
NORMS = ("2", "inf", "1")
HEADLINE_FLOOR = 0.1
HARMLESS_FLAGS = frozenset({"timing-contended"})
FLAGS_AGAINST_PROOF = frozenset({"undeclared-randomness", "batch-dependent", "certificate-broken"})


@dataclass(frozen=True)
class Rate:
    """A share of points over seeds: mean, interval, and standard deviation (NaN for one seed).

    Seeds share their test points, so they add no sample size: the interval is the mean of their 95%
    intervals, widened where needed to hold every seed's value.
    """

    mean: float
    low: float
    high: float
    spread: float

    @classmethod
    def of(cls, rows: Sequence[Row], column: str) -> "Rate":
        values = [row[column] for row in rows]
        low, high = (fmean(row[f"{column}_{end}"] for row in rows) for end in ("low", "high"))
        return cls(fmean(values), min(low, *values), max(high, *values), stdev(values) if rows[1:] else math.nan)


@dataclass(frozen=True)
class Rank:
    """One more than the number of rows whose interval lies wholly below this row's."""

    place: int
    tied: bool

    def __str__(self) -> str:
        return f"{self.place}=" if self.tied else str(self.place)


@dataclass(frozen=True)
class Entry:
    """One defense on one base model at one ε, over its seeds. Status and flags are those of the worst seed."""

    label: str
    defense: str
    params: str
    model: str
    chosen: tuple[str, ...]
    records: tuple[str, ...]
    adv_risk_by_seed: dict[int, float]
    risk: Rate
    attacked: Rate
    certified: Rate | None
    ratio: float
    query_us: float
    status: str
    flags: tuple[str, ...]
    rank: Rank | None = None
    attack_rank: Rank | None = None

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.defense, self.params, self.model

    @property
    def flagged(self) -> bool:
        return not HARMLESS_FLAGS.issuperset(self.flags)

    @property
    def proven(self) -> Rate | None:
        """The certified bound, unless a flag casts doubt on it."""
        return None if FLAGS_AGAINST_PROOF.intersection(self.flags) else self.certified

    @property
    def credible(self) -> Rate | None:
        """What attacks found, unless a flag casts doubt on it and no proof has closed the bracket."""
        settled = self.status == "exact" and self.proven is not None
        return self.attacked if settled or not self.flagged else None


@dataclass(frozen=True)
class Board:
    """The rows of one contest at one ε, best first. Nothing is ranked across boards."""

    eps: float
    floor: float
    closed_form: float
    chance: float
    """The adversarial risk, at any ε, of always answering the commonest class of the test points."""
    entries: tuple[Entry, ...]

    @property
    def trivial(self) -> bool:
        """Whether attacks left no row better than a constant answer, so that there is nothing to rank."""
        return all(entry.attacked.mean >= self.chance for entry in self.entries)

    @property
    def first(self) -> list[Entry]:
        """The rows whose certified bound no other row is clearly below."""
        return [entry for entry in self.entries if entry.rank and entry.rank.place == 1]

    @property
    def winners(self) -> list[Entry]:
        """The rows in first place that are proven to do clearly better than a constant answer."""
        return [entry for entry in self.first if entry.certified and entry.certified.high < self.chance]

    @property
    def least_broken(self) -> Entry | None:
        """The row that attacks did least against, if it is credible and does better than a constant answer."""
        rows = [entry for entry in self.entries if entry.credible and entry.attacked.high < self.chance]
        return min(rows, key=lambda entry: entry.attacked.mean, default=None)


@dataclass(frozen=True)
class Contest:
    """One set of test points under one norm and adversary, with a board for each ε in ascending order."""

    dataset: str
    points_digest: str
    n: int
    norm: str
    adversary: str
    oblivious: bool
    units: str
    boards: tuple[Board, ...]

    @property
    def ground(self) -> tuple[str, str, str]:
        """Contests that share this differ in their adversary alone."""
        return self.dataset, self.points_digest, self.norm

    @property
    def headline(self) -> Board:
        """Among boards where some row beats a constant answer: the positive floor nearest 10%, else the last."""
        telling = [board for board in self.boards if board.winners]
        telling = telling or [board for board in self.boards if board.least_broken] or [self.boards[0]]
        return min(telling, key=lambda board: (board.floor == 0, abs(board.floor - HEADLINE_FLOOR), -board.eps))


def contests(results: pd.DataFrame) -> list[Contest]:
    """`results` grouped and ranked. The order does not depend on the order of its rows."""
    rows = results.to_dict("records")
    groups = grouped(rows, lambda row: (row["dataset"], row["points_digest"], row["norm"], adversary_of(row)))
    found = []
    for (dataset, digest, norm, adversary), group in groups.items():
        boards = tuple(_board(part) for _, part in sorted(grouped(group, lambda row: row["eps"]).items()))
        first = group[0]
        found.append(Contest(dataset, digest, first["n"], norm, adversary, first["oblivious"], first["units"], boards))
    return sorted(found, key=_contest_order)


def main_contests(every: Sequence[Contest]) -> list[Contest]:
    """Those against a fixed defense, without the rows of named attacks where the strong adversary ran too."""
    strong = {contest.ground for contest in every if is_strong(contest.adversary)}
    return [c for c in every if not c.oblivious and (is_strong(c.adversary) or c.ground not in strong)]


def is_strong(adversary: str) -> bool:
    return adversary.partition(":")[0] == "strong"


def adversary_of(row: Row) -> str:
    """The adversary with its parameters, as in `oblivious:k=8`."""
    return f"{row['adversary']}:{row['adversary_params']}" if row["adversary_params"] else str(row["adversary"])


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _contest_order(contest: Contest) -> tuple[object, ...]:
    return (
        contest.dataset,
        contest.oblivious,
        not is_strong(contest.adversary),
        -contest.n,
        contest.points_digest,
        NORMS.index(contest.norm),
        contest.adversary,
    )


def _board(rows: list[Row]) -> Board:
    entries = [_entry(part) for part in grouped(rows, lambda r: (r["defense"], r["params"], r["model"])).values()]
    # Of equal rows the one on the plainest model leads, since some defenses never ask the model.
    entries.sort(key=lambda e: (len(e.model), e.identity))
    entries.sort(key=lambda e: (e.proven.mean if e.proven else 2, not e.credible, e.attacked.mean))
    floor, chance = max(row["separation"] for row in rows), rows[0]["constant_risk"]
    board = Board(rows[0]["eps"], floor, rows[0]["separation_closed_form"], chance, tuple(entries))
    if board.trivial:
        return board
    ranks = zip(entries, _ranks([e.proven for e in entries]), _ranks([e.credible for e in entries]), strict=True)
    return replace(board, entries=tuple(replace(e, rank=rank, attack_rank=other) for e, rank, other in ranks))


def _entry(rows: list[Row]) -> Entry:
    # Merged runs may hold one seed twice. Its worse result counts, so that repeating a run cannot help.
    by_seed = {row["seed"]: row for row in sorted(rows, key=lambda r: (r["seed"], r["adv_risk"], r["record"]))}
    rows = list(by_seed.values())
    certified = not any(math.isnan(row["adv_risk_certified"]) for row in rows)
    times = [row["query_us"] for row in rows if not math.isnan(row["query_us"])]
    return Entry(
        label=rows[0]["label"],
        defense=rows[0]["defense"],
        params=rows[0]["params"],
        model=rows[0]["model"],
        chosen=tuple(dict.fromkeys(row["chosen"] for row in rows if row["chosen"])),
        records=tuple(row["record"] for row in rows),
        adv_risk_by_seed={row["seed"]: row["adv_risk"] for row in rows},
        risk=Rate.of(rows, "risk"),
        attacked=Rate.of(rows, "adv_risk"),
        certified=Rate.of(rows, "adv_risk_certified") if certified else None,
        ratio=fmean(row["ratio"] for row in rows),
        query_us=median(times) if times else math.nan,
        status=max((row["status"] for row in rows), key=STATUSES.index),
        flags=tuple(sorted({flag for row in rows for flag in row["flags"].split(";") if flag})),
    )


def _ranks(rates: Sequence[Rate | None]) -> list[Rank | None]:
    places = [rate and 1 + sum(other.high < rate.low for other in rates if other) for rate in rates]
    return [Rank(place, places.count(place) > 1) if place else None for place in places]
