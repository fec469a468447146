"""The columns of a board, with their meanings. Markdown, HTML, LaTeX and the terminal all print these."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sepbench.reports.standings.boards import Board, Contest, Entry
from sepbench.reports.text import notes, wording
from sepbench.reports.text.wording import NOTHING, Display, Name, Phrase

SEVERAL_PROOFS = "A number after a proof counts the other methods that proved some of the points."


@dataclass(frozen=True)
class Cell:
    main: Phrase = ()
    """Empty where the column has nothing to say of this board."""
    mark: str = ""
    """A warning that must stay with the number."""
    aside: str = ""
    """Detail that a narrow table may drop."""


@dataclass(frozen=True)
class TableColumn:
    key: str
    title: str
    meaning: str
    cell: Callable[[Entry, Board], Cell]
    numeric: bool = True


def columns(display: Display) -> list[TableColumn]:
    attacked, certified, better = (display.term(key) for key in ("attacked", "certified", "better"))
    clean_meaning, attacked_meaning, certified_meaning = _ACCURACIES if display.accuracy else _RISKS
    over_seeds = "The mean over seeds, ± their standard deviation, and the 95% interval."

    def found(entry: Entry, _: Board) -> Cell:
        rate = entry.attacked
        spread = f"±{100 * rate.spread:.1f}, " if rate.spread >= 0.0005 else ""
        return Cell([display.rate(rate.mean)], aside=spread + display.interval(rate))

    def proved(entry: Entry, board: Board) -> Cell:
        if entry.certified is None:
            return _absent(board)
        return Cell([display.rate(entry.certified.mean)], caveat(entry), display.interval(entry.certified))

    return [
        TableColumn(
            "rank",
            "Rank",
            f"By {certified}: one more than the number of rows that are clearly better. An = marks a shared rank. "
            "A row has none if its certificate is missing, flagged or only claimed. " + notes.BOLD,
            lambda entry, board: Cell([str(entry.rank)]) if entry.rank else _absent(board),
        ),
        TableColumn("defense", "Defense", "", lambda entry, _: Cell(display.defense(entry.series)), numeric=False),
        TableColumn("model", "Model", "", lambda entry, _: Cell([display.name(entry.series.model)]), numeric=False),
        TableColumn(
            "clean",
            display.heading("clean"),
            f"{clean_meaning} An abstention counts as an error. {better.capitalize()} is better.",
            lambda entry, _: Cell([display.rate(entry.risk.mean)]),
        ),
        TableColumn("attacked", display.heading("attacked"), f"{attacked_meaning} {over_seeds}", found),
        TableColumn(
            "strong",
            "Strong adversary",
            f"The same row's {attacked} under the strong adversary, on the same seeds.",
            lambda entry, board: Cell([display.rate(entry.under_strong)] if board.aside else ()),
        ),
        TableColumn("certified", display.heading("certified"), f"{certified_meaning} With its 95% interval.", proved),
        TableColumn(
            "proof",
            "Proof",
            f"Who proved the certificate. {SEVERAL_PROOFS} A claimed one comes from code that is not sepbench's: "
            "attacks test it, but nothing here proves it, so it has no rank.",
            lambda entry, board: Cell([Name(proof([entry]))]) if entry.certified else _absent(board),
            numeric=False,
        ),
        TableColumn(
            "replayed",
            "Replayed",
            "The share of the row's certified points whose stored proof the independent checker has replayed.",
            lambda entry, board: Cell(
                [wording.percent(entry.replayed)] if any(e.replayed >= 0 for e in board.entries) else ()
            ),
        ),
        TableColumn(
            "by_attack",
            "By attack",
            f"The rank by {attacked}, among the rows that met the same version of the adversary. A flagged row has "
            "none, unless the flag is about timing or a trusted proof makes the row exact.",
            _by_attack,
        ),
        TableColumn(
            "ratio",
            "Ratio",
            "Adversarial risk over the floor of these test points. No classifier gets below 1. Absent where the "
            "floor is 0.",
            lambda entry, board: _ratio(entry, board.floor),
        ),
        TableColumn(
            "ratio_all",
            "Ratio, all data",
            "Adversarial risk over the floor of all labelled points. That floor is a better estimate, but no bound "
            "on the test points, so this can fall below 1.",
            lambda entry, board: _ratio(entry, board.floor_all),
        ),
        TableColumn(
            "time", "µs/query", "Time per query in a batch, warm.", lambda e, _: Cell([wording.figure(e.query_us)])
        ),
        TableColumn(
            "single",
            "µs/query, alone",
            "Time of a query that is asked by itself, warm.",
            lambda entry, board: Cell(
                [wording.figure(entry.single_us)] if any(e.single_us >= 0 for e in board.entries) else ()
            ),
        ),
        TableColumn(
            "status",
            "Status",
            "Exact: attacks and certificate meet. Bracketed: the truth lies between them. Attack only: there is no "
            "certificate, so the truth may be any worse. Flags follow.",
            lambda entry, _: Cell(wording.listed([[status(entry)], *([Name(flag)] for flag in entry.flags)])),
            numeric=False,
        ),
    ]


_RISKS = (
    "The share of test points that are misclassified as they are.",
    "The share of points that are misclassified, or have an adversarial example that was found. The truth is no lower.",
    "The share of points not proven correct for every change within ε. The truth is no higher.",
)
_ACCURACIES = (
    "The share of test points that are classified correctly as they are.",
    "The share of points that are correct, and for which no adversarial example was found. The truth is no higher.",
    "The share of points proven correct for every change within ε. The truth is no lower.",
)


def used(display: Display, boards: Iterable[Board]) -> list[TableColumn]:
    """The columns that say something about `boards`."""
    rows = [(entry, board) for board in boards for entry in board.entries]
    return [column for column in columns(display) if any(column.cell(*row).main for row in rows)]


def legend(display: Display, every: Iterable[Contest]) -> dict[str, str]:
    boards = [board for contest in every for board in contest.boards]
    return {column.title: column.meaning for column in used(display, boards) if column.meaning}


def caveat(entry: Entry) -> str:
    """What must be said wherever the entry's certified rate is."""
    return ", ".join(["claimed"] * entry.claimed + ["not trusted"] * entry.disqualified)


def proof(entries: Iterable[Entry]) -> str:
    """The last method that these rows needed, and how many came before it. A claim is named in full."""
    proofs = sorted({text for entry in entries for text in entry.each("proof")}, key=lambda text: (-len(text), text))
    if claims := [text for text in proofs if text.startswith("claimed: ")]:
        return ", ".join(claims)
    others = len({method for text in proofs for method in text.split("+")}) - 1
    return proofs[0].rpartition("+")[2] + (f" +{others}" if others else "") if proofs else ""


def status(entry: Entry) -> str:
    remarks = [caveat(entry) if entry.certified else "", "mean error" if entry.draws else ""]
    return entry.status + (f" ({', '.join(filter(None, remarks))})" if any(remarks) else "")


def _absent(board: Board) -> Cell:
    return Cell([NOTHING] if any(entry.certified for entry in board.entries) else ())


def _by_attack(entry: Entry, board: Board) -> Cell:
    if entry.attack_rank is None:
        return Cell([NOTHING])
    version = wording.Quoted(f" in {wording.version(entry.series.version)}")
    return Cell([str(entry.attack_rank), *([version] if board.versions[1:] else [])])


def _ratio(entry: Entry, floor: float) -> Cell:
    return Cell([wording.figure(entry.attacked.mean / floor)] if floor and not math.isnan(floor) else ())
