"""Who may be compared with whom, and who is ahead. `docs/leaderboard.md` states these rules for readers.

The true adversarial risk of a row lies between what attacks found and what its certificate allows. Rows are
ranked by the upper end, which no weakness of an attack can improve. A second rank orders the lower ends.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median

import pandas as pd

from sepbench.reports.outcomes import Brackets, brackets_of
from sepbench.reports.ranks import Rank, Rate, ranks
from sepbench.reports.series import Row, Series, grouped, split, with_grids
from sepbench.results import flags as flagging

STATUSES = ("exact", "bracketed", "attack only")
NORMS = ("2", "inf", "1")
HEADLINE_FLOOR = 0.1


@dataclass(frozen=True, eq=False)
class Entry:
    """One series at one ε, over its seeds. Status and flags are those of the worst seed."""

    series: Series
    rows: tuple[Row, ...] = field(repr=False)
    """Of `results.csv`, one for each seed, in order."""
    brackets: tuple[Brackets, ...] = field(repr=False)
    """Of the seeds whose points are known."""
    risk: Rate
    attacked: Rate
    certified: Rate | None
    query_us: float
    status: str
    flags: tuple[str, ...]
    rank: Rank | None = None
    attack_rank: Rank | None = None
    under_strong: float = math.nan
    """For a row of named attacks: its adversarial risk under the strong adversary, on the same seeds."""

    @property
    def label(self) -> str:
        return self.series.label

    @property
    def record(self) -> str:
        """The first seed's."""
        return str(self.rows[0]["record"])

    @property
    def claimed(self) -> bool:
        """Whether the certificate of any seed comes from code that is not sepbench's."""
        return self.certified is not None and any(row["claimed"] for row in self.rows)

    @property
    def draws(self) -> int:
        """For a random defense, how many answers are behind each point's mean error."""
        return max(int(row.get("draws", 0)) for row in self.rows)

    @property
    def doubts(self) -> tuple[str, ...]:
        """The flags that bear on its rates."""
        return tuple(flag for flag in self.flags if kind_of(flag) not in flagging.HARMLESS)

    @property
    def disqualified(self) -> bool:
        return any(kind_of(flag) in flagging.AGAINST_PROOF for flag in self.flags)

    @property
    def proven(self) -> Rate | None:
        """The certified risk, unless a flag casts doubt on it."""
        return None if self.disqualified else self.certified

    @property
    def credible(self) -> Rate | None:
        """What attacks found, unless a flag casts doubt on it and no proof of sepbench's has closed the bracket."""
        settled = self.status == "exact" and self.proven is not None and not self.claimed
        return self.attacked if settled or not self.doubts else None

    def each(self, column: str) -> list[str]:
        """The different texts that its seeds have in `column`."""
        return [text for text in dict.fromkeys(row[column] for row in self.rows) if text]


@dataclass(frozen=True, eq=False)
class Board:
    """The rows of one contest at one ε, best first. Nothing is ranked across boards."""

    eps: float
    floor: float
    floor_all: float
    """The floor of all `n_all` labelled points, or NaN. It bounds no row, since rows have only the test points."""
    n_all: int
    closed_form: float
    chance: float
    """The adversarial risk, at any ε, of always answering the commonest class of the test points."""
    entries: tuple[Entry, ...]
    aside: bool = False
    """Whether this is a study of named attacks beside the strong adversary's board, and so has no winner."""

    @property
    def trivial(self) -> bool:
        """Whether attacks left no row better than a constant answer, so that there is nothing to rank."""
        return all(entry.attacked.mean >= self.chance for entry in self.entries)

    @property
    def first(self) -> list[Entry]:
        """The rows whose certified risk no other row is clearly below."""
        return [entry for entry in self.entries if entry.rank and entry.rank.place == 1]

    @cached_property
    def winners(self) -> list[Entry]:
        """The rows in first place that are proven to do clearly better than a constant answer."""
        return [] if self.aside else [e for e in self.first if e.certified and e.certified.high < self.chance]

    @cached_property
    def versions(self) -> list[str]:
        """Of the adversary, newest last."""
        return sorted({entry.series.version for entry in self.entries}, key=lambda version: (len(version), version))

    @property
    def least_broken(self) -> Entry | None:
        """Of the credible rows that beat a constant answer, the one that the newest adversary did least against."""
        rows = [entry for entry in self.entries if entry.credible and entry.attacked.high < self.chance]
        return min(rows, key=lambda e: (-self.versions.index(e.series.version), e.attacked.mean), default=None)


@dataclass(frozen=True, eq=False)
class Contest:
    """One set of test points under one threat model and adversary, with a board for each ε in ascending order."""

    dataset: str
    points_digest: str
    n: int
    norm: str
    adversary: str
    oblivious: bool
    rejection: bool
    """Whether a defense may reject a changed input."""
    units: str
    boards: tuple[Board, ...]

    @property
    def ground(self) -> tuple[str, str, str, bool]:
        """Contests that share this differ in their adversary alone."""
        return self.dataset, self.points_digest, self.norm, self.rejection

    @property
    def attended(self) -> list[Board]:
        """The boards with over half the rows of the fullest. A row must not win by running at an ε of its own."""
        most = max(len(board.entries) for board in self.boards)
        return [board for board in self.boards if 2 * len(board.entries) > most]

    @cached_property
    def headline(self) -> Board:
        """Among those where some row beats a constant answer: the positive floor nearest 10%, else the last."""
        boards = self.attended
        telling = [board for board in boards if board.winners]
        telling = telling or [board for board in boards if board.least_broken] or boards[:1]
        return min(telling, key=lambda board: (board.floor == 0, abs(board.floor - HEADLINE_FLOOR), -board.eps))

    @cached_property
    def series(self) -> dict[Series, dict[float, Entry]]:
        """Each one's entries by ε, in the order of the headline's board."""
        found: dict[Series, dict[float, Entry]] = {entry.series: {} for entry in self.headline.entries}
        for board in self.boards:
            for entry in board.entries:
                found.setdefault(entry.series, {})[board.eps] = entry
        return found

    @property
    def entries(self) -> list[Entry]:
        return [entry for board in self.boards for entry in board.entries]


def contests(results: pd.DataFrame, points: pd.DataFrame | None = None) -> list[Contest]:
    """`results` grouped and ranked, with paired tests where `points` allow. The order of rows does not matter."""
    brackets = {} if points is None else brackets_of(points)
    groups = grouped(
        with_grids(results.to_dict("records")),
        lambda row: (row["dataset"], row["points_digest"], row["norm"], adversary_of(row), row["rejection"]),
    )
    found = []
    for (dataset, digest, norm, adversary, rejection), group in groups.items():
        entries = [
            _entry(series, part, brackets)
            for series, own in split(group).items()
            for part in grouped(own, lambda row: row["eps"]).values()
        ]
        boards = tuple(_board(part) for _, part in sorted(grouped(entries, lambda e: e.rows[0]["eps"]).items()))
        n, oblivious, units = (group[0][name] for name in ("n", "oblivious", "units"))
        found.append(Contest(dataset, digest, n, norm, adversary, oblivious, rejection == "allowed", units, boards))
    found.sort(key=_contest_order)
    main = main_contests(found)
    return [c if c.oblivious or c in main else _set_aside(c, main) for c in found]


def main_contests(every: Sequence[Contest]) -> list[Contest]:
    """Those against a fixed defense, without the rows of named attacks where the strong adversary ran too."""
    strong = {contest.ground for contest in every if is_strong(contest.adversary)}
    return [c for c in every if not c.oblivious and (is_strong(c.adversary) or c.ground not in strong)]


def is_strong(adversary: str) -> bool:
    return adversary.partition(":")[0] == "strong"


def adversary_of(row: Row) -> str:
    """The adversary with its parameters, as in `oblivious:k=8`."""
    return f"{row['adversary']}:{row['adversary_params']}" if row["adversary_params"] else str(row["adversary"])


def kind_of(flag: str) -> str:
    return flag.partition(":")[0]


def _contest_order(contest: Contest) -> tuple[object, ...]:
    return (
        contest.dataset,
        contest.oblivious,
        not is_strong(contest.adversary),
        contest.rejection,
        -contest.n,
        contest.points_digest,
        NORMS.index(contest.norm),
        contest.adversary,
    )


def _entry(series: Series, rows: list[Row], brackets: Mapping[str, Brackets]) -> Entry:
    # Merged runs may hold one seed twice. Its worse result counts, so that repeating a run cannot help.
    by_seed = {row["seed"]: row for row in sorted(rows, key=lambda r: (r["seed"], r["adv_risk"], r["record"]))}
    rows = list(by_seed.values())
    certified = not any(math.isnan(row["adv_risk_certified"]) for row in rows)
    times = [row["query_us"] for row in rows if not math.isnan(row["query_us"])]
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
        query_us=median(times) if times else math.nan,
        status=max((row["status"] for row in rows), key=STATUSES.index),
        flags=tuple(sorted(flags)),
    )


def _board(entries: list[Entry]) -> Board:
    # Of equal rows the one on the plainest model leads, since some defenses never ask the model.
    entries.sort(key=lambda e: (e.claimed, len(e.series.model), e.series))
    entries.sort(key=lambda e: (e.proven.mean if e.proven else 2, not e.credible, e.attacked.mean))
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
    strong = {
        (entry.series.identity, row["chosen"], row["eps"], row["seed"]): row["adv_risk"]
        for other in main
        if other.ground == contest.ground
        for entry in other.entries
        for row in entry.rows
    }

    def beside(entry: Entry) -> Entry:
        keys = [(entry.series.identity, row["chosen"], row["eps"], row["seed"]) for row in entry.rows]
        return replace(entry, under_strong=fmean(strong.get(key, math.nan) for key in keys))

    boards = (replace(board, entries=tuple(map(beside, board.entries)), aside=True) for board in contest.boards)
    return replace(contest, boards=tuple(boards))
