"""A ranked row, its table and its contest, and who wins there. `docs/leaderboard.md` states the rules for readers."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from sepbench.reports.standings.outcomes import Brackets
from sepbench.reports.standings.ranks import Rank, Rate
from sepbench.reports.standings.series import Row, Series
from sepbench.reports.standings.training import training_of
from sepbench.results import flags as flagging

STATUSES = ("exact", "bracketed", "attack only")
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
    single_us: float
    """The time of a query asked by itself, where `query_us` is that of one in a batch."""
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
    def description(self) -> str:
        training = training_of(self.series.defense, self.series.model)
        return training[1] if training else str(self.rows[0]["description"])

    @property
    def record(self) -> str:
        """The first seed's."""
        return str(self.rows[0]["record"])

    @property
    def claimed(self) -> bool:
        """Whether the certificate of any seed comes from code that is not sepbench's."""
        return self.certified is not None and any(row["claimed"] for row in self.rows)

    @property
    def replayed(self) -> float:
        """The share of its certified points, over all seeds, whose proof replayed. NaN if no seed kept proofs."""
        kept = [row for row in self.rows if not math.isnan(row["replayed"])]
        if not kept or self.certified is None:
            return math.nan
        certified = sum(1 - row["adv_risk_certified"] for row in self.rows)
        return float(sum(row["replayed"] * (1 - row["adv_risk_certified"]) for row in kept) / certified)

    @property
    def curve(self) -> bool:
        """Whether it was run without an ε, to narrow each point's own bracket."""
        return all(row["curve"] for row in self.rows)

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
    def bound(self) -> Rate | None:
        """The certified risk, proved or claimed, unless a flag casts doubt on it. Figures draw it."""
        return None if self.disqualified else self.certified

    @property
    def proven(self) -> Rate | None:
        """The `bound`, unless it is only claimed. Nothing else ranks: attacks can miss what makes a claim false."""
        return None if self.claimed else self.bound

    @property
    def credible(self) -> Rate | None:
        """What attacks found, unless a flag casts doubt on it and no proof has closed the bracket."""
        settled = self.status == "exact" and self.proven is not None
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
        return [] if self.aside else [e for e in self.first if e.proven and e.proven.high < self.chance]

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
    declared: str
    """In words, what the threat model holds besides the norm: units, whole numbers, directions, a target."""
    boards: tuple[Board, ...]

    @property
    def ground(self) -> tuple[object, ...]:
        """Contests that share this differ in their adversary alone."""
        return self.dataset, self.points_digest, self.norm, self.rejection, *filter(None, [self.declared])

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

    @cached_property
    def version(self) -> str:
        """Of the adversary, as most rows met it. The others are marked."""
        return Counter(series.version for series in self.series).most_common(1)[0][0]

    @property
    def entries(self) -> list[Entry]:
        return [entry for board in self.boards for entry in board.entries]


def kind_of(flag: str) -> str:
    return flag.partition(":")[0]
