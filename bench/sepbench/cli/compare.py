"""`sepbench compare`."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import parse_eps
from sepbench.host.plain import plain
from sepbench.reports.folders.merging import is_run, open_folder
from sepbench.reports.folders.originals import Originals
from sepbench.reports.standings import comparison, selecting
from sepbench.reports.standings.boards import Board, Contest, Entry
from sepbench.reports.standings.comparison import MEASURES
from sepbench.reports.standings.contests import contests
from sepbench.reports.text import notes, wording
from sepbench.reports.text.terminal import blank_table, print_whole
from sepbench.reports.text.wording import Display
from sepbench.results.store import Store

_LEGEND = (
    "Only A counts the points that A lost and B did not, as a mean over seeds. p is from the exact two-sided paired "
    "test, which for one seed is McNemar's; a verdict needs p ≤ 0.05. Corrected is p after Holm's correction for the "
    "other rows at that ε, which is what ranks use."
)
_UNPAIRED = "Where there is no p, the per-point results are missing, and the verdict is from the 95% intervals."

Meeting = tuple[Board, Entry, Entry]


def compare_command(
    folder: Path, a: str, b: str, dataset: str | None, norm: str | None, eps: str | None, *, accuracy: bool = False
) -> None:
    tables = open_folder(folder).tables
    every = selecting.narrow(contests(tables.results, tables.points), dataset, norm)
    for name in (a, b):
        selecting.require(name, every)
    found = []
    for contest in every:
        for pair in comparison.pairs(a, b, contest):
            first, second = (contest.series[series] for series in pair)
            shared = [board for board in contest.boards if board.eps in first.keys() & second.keys()]
            found.append((contest, [(board, first[board.eps], second[board.eps]) for board in shared]))
    radii = sorted({board.eps for _, meetings in found for board, *_ in meetings})
    if not radii:
        raise InputError(f"{a!r} and {b!r} are not two rows with the same test points, threat model and ε.")
    if eps is not None:
        # Tables print six digits.
        wanted = [radius for radius in radii if math.isclose(radius, parse_eps(eps), rel_tol=1e-5)]
        if not wanted:
            raise InputError(
                f"eps: these rows do not meet at {eps}. Choose from: {', '.join(f'{r:g}' for r in radii)}."
            )
        found = [(contest, [each for each in meetings if each[0].eps in wanted]) for contest, meetings in found]
    console, display, classes = Console(highlight=False), Display(accuracy), _ClassNames(folder)
    unpaired = False
    for contest, meetings in found:
        if meetings:
            console.print(Text(f"\n{plain(f'{contest.dataset}: {wording.threat(contest, every)}')}", style="bold"))
            console.print(Text(plain(notes.threat_model(contest))), soft_wrap=True)
            _introduce(contest, meetings, console, display)
            unpaired |= _tests(meetings, console, display)
            meeting = next((each for each in meetings if each[0] is contest.headline), meetings[-1])
            _classes(meeting, classes.of(meeting[1]), console, display)
    direction = f"Rates are in percent; {display.term('better')} is better."
    console.print(Text(f"\n{direction} {_LEGEND}" + f" {_UNPAIRED}" * unpaired, style="dim"))


def _introduce(contest: Contest, meetings: Sequence[Meeting], console: Console, display: Display) -> None:
    for letter, entries in zip("AB", ([each[1] for each in meetings], [each[2] for each in meetings]), strict=True):
        flags = sorted({flag for entry in entries for flag in entry.doubts})
        who, seeds = wording.text(display.who(entries[0].series)), wording.counted(len(entries[0].rows), "seed")
        said = [
            f"{letter} is {who}, {seeds}.",
            "Its certificate is not trusted." if entries[0].certified and entries[0].disqualified else "",
            f"Flagged: {', '.join(flags)}." if flags else "",
            *notes.about_row(contest, entries),
        ]
        console.print(Text(plain(" ".join(said))), soft_wrap=True)
    for note in notes.about_contest(contest):
        if note != notes.VERSIONS:
            console.print(Text(note, style="yellow"))


def _tests(meetings: Sequence[Meeting], console: Console, display: Display) -> bool:
    """Returns whether any verdict had to do without a paired test."""
    table, unpaired = blank_table(), False
    for title in ("ε", "", "A", "B", "only A", "only B", "p", "corrected", "verdict"):
        table.add_column(title, justify="left" if title in ("", "verdict") else "right", overflow="fold")
    for board, a, b in meetings:
        for measure, each in comparison.differences(a, b, board):
            if measure == "clean" and board is not meetings[0][0]:
                continue
            unpaired |= each.p is None
            table.add_row(
                "" if measure == "clean" else f"{board.eps:g}",
                display.term(measure),
                *(display.rate(rate.mean, "") for rate in (each.a, each.b)),
                *(wording.NOTHING if n is None else f"{n:.1f}".removesuffix(".0") for n in (each.only_a, each.only_b)),
                *(
                    wording.NOTHING if p is None else "<0.0001" if p < 1e-4 else f"{p:.4f}"
                    for p in (each.p, each.corrected)
                ),
                each.verdict,
            )
    console.print()
    print_whole(table, console)
    return unpaired


def _classes(meeting: Meeting, names: Sequence[str], console: Console, display: Display) -> None:
    board, a, b = meeting
    if not (rows := comparison.by_class([a, b])):
        return
    table = blank_table()
    table.add_column("class", overflow="fold")
    for title in ("points", *(f"{measure}\n{letter}" for measure in MEASURES for letter in "AB")):
        table.add_column(title, justify="right")
    for label, (count, risks) in rows.items():
        rates = (display.rate(risk, "") for measure in MEASURES for risk in risks[measure])
        table.add_row(Text(plain(names[label]) if label < len(names) else str(label)), str(count), *rates)
    console.print(f"\n{'Accuracy' if display.accuracy else 'Risk'} by class, at ε = {board.eps:g}:")
    print_whole(table, console)


class _ClassNames:
    """Tables number the classes. A run whose data is still at hand can name them."""

    def __init__(self, folder: Path) -> None:
        records = Store(folder).read().records if is_run(folder) else []
        self._records = {record.header.job.slot: record for record in records if record.header.score}
        self._originals = Originals(folder)

    def of(self, entry: Entry) -> Sequence[str]:
        try:
            return self._originals.task(self._records[entry.record]).class_names if self._records else ()
        except InputError:
            return ()
