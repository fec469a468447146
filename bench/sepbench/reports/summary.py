"""Who wins where, and how far from the floor: the first screen of a report."""

from collections import Counter
from collections.abc import Callable, Sequence

import pandas as pd

from sepbench.reports import markdown as md
from sepbench.reports import wording
from sepbench.reports.sections import OBLIVIOUS, who
from sepbench.reports.standings import Board, Contest

ABOUT_WINNERS = (
    "*Over floor* is the winner's certified bound minus Ŝ(2ε), in points. A row that attacks broke clearly less often "
    "than that bound, but whose certificate is loose or missing, is named as *unproven*. Of the ε at which some "
    "row beats a constant answer, the one shown has the positive floor nearest 10%, or else is the largest. Each "
    "dataset's page has every ε, and its units."
)


def winners(contests: Sequence[Contest], name: Callable[[str], str]) -> str:
    """One row for each contest, at its headline ε. `name` writes a dataset's name in Markdown."""
    several_norms = len({contest.norm for contest in contests}) > 1
    several_adversaries = any(contest.adversary != "strong" for contest in contests)
    rows = []
    for contest in contests:
        board = contest.headline
        rows.append(
            [
                name(contest.dataset),
                md.code(contest.adversary) if several_adversaries else "",
                wording.norm_symbol(contest.norm) if several_norms else "",
                f"{board.eps:g}",
                wording.percent(board.floor),
                *_proven(board),
                _runner_up(board),
                _challenger(board),
            ]
        )
    eps = "ε" if several_norms or not contests else f"ε\xa0in\xa0{wording.norm_symbol(contests[0].norm)}"
    return md.table(
        [
            "Dataset",
            "Adversary",
            "Norm",
            f"{eps}:",
            "Floor:",
            "Winner",
            "Certified:",
            "Over floor:",
            "Next defense",
            "Unproven",
        ],
        rows,
    )


def _proven(board: Board) -> list[str]:
    if not board.winners:
        certificates = any(entry.proven for entry in board.entries)
        return ["none proven better than a constant" if certificates else "none: no certificate", "", ""]
    best = board.winners[0]
    assert best.certified is not None
    excess = f"{100 * (best.certified.mean - board.floor):+.1f}"
    return [who(best) + _tie(len(board.first) - 1), wording.mean(best.certified), excess]


def _runner_up(board: Board) -> str:
    """The best proven row of another defense, if it ties with the winner or clearly beats a constant answer."""
    winners = board.winners
    for entry in board.entries:
        rival = winners and entry.defense != winners[0].defense
        if rival and entry.proven and (entry in board.first or entry.proven.high < board.chance):
            return f"{who(entry)}, {wording.mean(entry.proven)}"
    return ""


def _tie(others: int) -> str:
    return f", tied with {wording.counted(others, 'row')}" if others > 0 else ""


def _challenger(board: Board) -> str:
    """The row that attacks broke least, where that is clearly less than the winner's bound."""
    entry, bound = board.least_broken, board.winners[0].certified if board.winners else None
    if entry is None or (bound and entry.attacked.high >= bound.low):
        return ""
    return f"{who(entry)}, {wording.mean(entry.attacked)}"


def oblivious_leaders(contests: Sequence[Contest], name: Callable[[str], str]) -> str:
    """One row for each oblivious contest. These have no winners, since nothing in them is proven."""
    rows = []
    for contest in contests:
        board, entry = contest.headline, contest.headline.least_broken
        tied = sum(other.attack_rank is not None and other.attack_rank.place == 1 for other in board.entries) - 1
        rows.append(
            [
                name(contest.dataset),
                md.code(contest.adversary),
                wording.norm_symbol(contest.norm),
                f"{board.eps:g}",
                wording.percent(board.floor),
                who(entry) + _tie(tied) if entry else "none better than a constant",
                wording.mean(entry.attacked) if entry else "",
            ]
        )
    table = md.table(["Dataset", "Adversary", "Norm", "ε:", "Floor:", "Least broken", "Adv. risk:"], rows)
    return table and md.join(f"{OBLIVIOUS} Nothing here is certified, so nothing wins.", table)


def tally(contests: Sequence[Contest]) -> str:
    """How often each defense is in first place, on any base model, over every ε that has a winner."""
    entered, shared, alone = Counter[str](), Counter[str](), Counter[str]()
    for board in (board for contest in contests for board in contest.boards if board.winners):
        first = {entry.label for entry in board.first}
        entered.update({entry.label for entry in board.entries})
        (shared if len(first) > 1 else alone).update(first)
    order = sorted(entered, key=lambda label: (-(alone[label] + shared[label]) / entered[label], -alone[label], label))
    rows = [
        [md.code(label), *map(str, (alone[label], shared[label], entered[label] - alone[label] - shared[label]))]
        for label in order
    ]
    table = md.table(["Defense", "First alone:", "Tied for first:", "Behind or unproven:"], rows)
    return table and md.join("Over every dataset, norm and ε that has a winner, on a defense's best base model.", table)


def failures(skipped: pd.DataFrame) -> str:
    failed = int((skipped["outcome"] == "failed").sum())
    return f"**{wording.counted(failed, 'job')} failed**, and these tables lack their rows." if failed else ""
