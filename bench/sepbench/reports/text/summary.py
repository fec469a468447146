"""Who wins where, and how far from the floor: the first screen of a report, in any format."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sepbench.plugins.registry import default_name
from sepbench.reports.standings.boards import Board, Contest, Entry
from sepbench.reports.standings.contests import main_contests
from sepbench.reports.text import notes, wording
from sepbench.reports.text.wording import Display, Name, Phrase, Quoted


@dataclass(frozen=True)
class Summary:
    """A table with a row for each contest, at its headline ε. The first column, the dataset, is left to the format."""

    title: str
    note: str
    rows: dict[Contest, dict[str, Phrase]]
    """Cells by their column's title, which ends in a colon if it holds numbers."""

    @property
    def header(self) -> list[str]:
        """The titles of the columns that are not empty."""
        rows = list(self.rows.values())
        return [title for title in rows[0] if any(row[title] for row in rows)]


def summaries(every: Sequence[Contest], display: Display) -> list[Summary]:
    """The usual contests, and then each kind that must not be read as one of them."""
    main = main_contests(every)
    about_winners = " ".join(map(meanings(display).__getitem__, ("Winner", "Gap", "Unproven", "ε")))
    kinds = [
        ("Who wins where", about_winners, [c for c in main if not c.rejection]),
        ("With rejection allowed", notes.REJECTION, [c for c in main if c.rejection]),
        ("Oblivious adversary", notes.OBLIVIOUS, [c for c in every if c.oblivious]),
    ]
    return [Summary(title, note, {c: _row(c, own, display) for c in own}) for title, note, own in kinds if own]


def meanings(display: Display) -> dict[str, str]:
    """Of the columns that only a summary has."""
    floor, certified = display.term("floor"), display.term("certified")
    return {
        "Threat": "The norm in which a change is measured, the adversary unless it is the strong one, and any "
        "limits on what may change.",
        "ε": "The ε shown is the one whose floor is positive and nearest 10%, or else the largest, among those at "
        "which most rows ran and one beats a constant answer.",
        floor.capitalize(): notes.GLOSSARY["Floor"],
        f"{floor.capitalize()}, all data": f"The {floor} of all labelled points: a better estimate of the task's, but "
        "no bound on the test points.",
        "Winner": f"The winner has the best proved {certified}.",
        "Gap": f"The gap is from the winner's {certified} to the {floor}, in percentage points.",
        "Next defense": f"The best row of another defense, with its {certified}.",
        "Unproven": "An unproven row did clearly better under attack than the winner's certificate, but its own is "
        "loose, missing or only claimed.",
        "Least broken": "The row against which attacks did least.",
    }


def _row(contest: Contest, peers: Sequence[Contest], display: Display) -> dict[str, Phrase]:
    board, floor = contest.headline, display.term("floor").capitalize()
    threat = wording.norm_symbol(contest.norm) + f", {contest.adversary}" * (
        contest.adversary != default_name("attack")
    )
    threat += wording.declared(contest)
    if any(other.dataset == contest.dataset and other.points_digest != contest.points_digest for other in peers):
        threat = wording.threat(contest, peers)
    row: dict[str, Phrase] = {
        "Threat": [Quoted(threat)],
        "ε:": [f"{board.eps:g}"],
        f"{floor}:": [display.rate(board.floor)],
        f"{floor}, all data:": () if math.isnan(board.floor_all) else [display.rate(board.floor_all)],
    }
    return row | (_least_broken(board, display) if contest.oblivious else _winner(board, display))


def _winner(board: Board, display: Display) -> dict[str, Phrase]:
    best = board.winners[0] if board.winners else None
    cells: list[Phrase]
    if best and best.certified:
        gap = f"{100 * (best.certified.mean - board.floor):.1f}"
        cells = [[*_who(best, display), _tie(len(board.first) - 1)], [_bound(best, display)], [gap]]
    else:
        certificates = any(entry.proven for entry in board.entries)
        cells = [["none proven better than a constant" if certificates else "none: no proved certificate"], (), ()]
    titles = ("Winner", f"{display.heading('certified')}:", "Gap:", "Next defense", "Unproven")
    return dict(zip(titles, [*cells, _runner_up(board, display), _challenger(board, display)], strict=True))


def _runner_up(board: Board, display: Display) -> Phrase:
    """The best proven row of another defense, if it ties with the winner or clearly beats a constant answer."""
    for entry in board.entries:
        rival = board.winners and entry.series.method != board.winners[0].series.method
        if rival and entry.proven and (entry in board.first or entry.proven.high < board.chance):
            return [*_who(entry, display), f", {_bound(entry, display)}"]
    return ()


def _challenger(board: Board, display: Display) -> Phrase:
    """The row that attacks broke least, where that is clearly less than the winner's bound."""
    entry, bound = board.least_broken, board.winners[0].proven if board.winners else None
    if entry is None or (bound and entry.attacked.high >= bound.low):
        return ()
    claim = f", {_bound(entry, display)} claimed" if entry.claimed else ""
    return [*_who(entry, display), f", {display.rate(entry.attacked.mean)} under attack{claim}"]


def _least_broken(board: Board, display: Display) -> dict[str, Phrase]:
    title = f"{display.heading('attacked')}:"
    if (entry := board.least_broken) is None:
        return {"Least broken": ["none better than a constant"], title: ()}
    peers = [other.attack_rank for other in board.entries if other.series.version == entry.series.version]
    tied = sum(rank is not None and rank.place == 1 for rank in peers) - 1
    return {"Least broken": [*_who(entry, display), _tie(tied)], title: [display.rate(entry.attacked.mean)]}


def _who(entry: Entry, display: Display) -> Phrase:
    flags = [" (flagged ", *wording.listed([Name(flag)] for flag in entry.doubts), ")"] if entry.doubts else []
    return [*display.who(entry.series), *flags]


def _bound(entry: Entry, display: Display) -> str:
    assert entry.certified is not None
    return display.rate(entry.certified.mean)


def _tie(others: int) -> str:
    return f", tied with {wording.counted(others, 'row')}" if others > 0 else ""


def tally(contests: Sequence[Contest], display: Display) -> list[tuple[Phrase, tuple[int, int, int]]]:
    """For each defense: how often it is first alone, tied for first, and neither, over every ε that has a winner."""

    def name(entry: Entry) -> tuple[str, ...]:
        return display.name(entry.series.title), *[" (claimed)"] * entry.claimed

    entered, shared, alone = (Counter[tuple[str, ...]]() for _ in range(3))
    for board in (board for contest in contests for board in contest.attended if board.winners):
        first = set(map(name, board.first))
        entered.update(set(map(name, board.entries)))
        (shared if len(first) > 1 else alone).update(first)
    order = sorted(entered, key=lambda who: (-(alone[who] + shared[who]) / entered[who], -alone[who], who))
    return [(who, (alone[who], shared[who], entered[who] - alone[who] - shared[who])) for who in order]
