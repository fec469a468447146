"""The leaderboard in a terminal: one table for each contest, with a block for each ε."""

import itertools
import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sepbench.host.plain import plain
from sepbench.reports.standings.boards import Board, Contest, Entry, kind_of
from sepbench.reports.standings.contests import contests
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text.wording import Display
from sepbench.results.tables import Tables

_SHORT = {
    "Rank": "#",
    "Certified": "cert.",
    "accuracy": "acc.",
    "Robust": "rob.",
    "Strong adversary": "strong\nadv.",
    "By attack": "by\nattack",
    "Ratio, all data": "ratio\n(all)",
    "µs/query, alone": "µs/q\nalone",
    "µs/query": "µs/q",
    "\xa0": "",
}
_ROOMY = 120
_UNLIMITED = 1000


def print_table(tables: Tables, console: Console, *, accuracy: bool = False) -> None:
    """Print every result. Into a pipe or a file, each row stays on one line."""
    print_contests(contests(tables.results, tables.points), console, Display(accuracy))


def print_contests(every: Sequence[Contest], console: Console, display: Display, *, headlines: bool = False) -> None:
    """With `headlines`, only each contest's headline ε."""
    shown = {contest: [contest.headline] if headlines else contest.boards for contest in every}
    entries = [entry for boards in shown.values() for board in boards for entry in board.entries]
    flags, meanings = sorted({flag for entry in entries for flag in entry.flags}), notes.flag_meanings(entries)
    for contest, boards in shown.items():
        title = f"{display.name(contest.dataset)}: {wording.threat(contest, every)}"
        console.print(Text(f"\n{plain(title)}", style="bold"), soft_wrap=True)
        console.print(Text(plain(notes.threat_model(contest))), soft_wrap=not console.is_terminal)
        for note in notes.about_contest(contest):
            console.print(Text(note, style="yellow"))
        roomy = console.width >= _ROOMY or not console.is_terminal
        print_whole(_table(contest, boards, flags, display, roomy=roomy), console)
        if unranked := notes.unranked(boards):
            console.print(Text(unranked))
        inversions = filter(None, (notes.about_ranks(board, display) for board in boards))
        for phrase in (*itertools.islice(inversions, 1), *notes.about_rows(contest, display)):
            console.print(Text(wording.text(phrase)), soft_wrap=True)
    if every:
        bold = f" {notes.BOLD}" * (console.is_terminal and any(b.winners for boards in shown.values() for b in boards))
        console.print(
            Text(f"\nRates are in percent. {notes.how_to_read(display)} {notes.ties(every)}{bold}", style="dim")
        )
    explained = {
        "proof": any(e.claimed or "+" in columns.proof([e]) for e in entries),
        "replayed": True,
        "ratio": True,
        "ratio_all": True,
    }
    for column in columns.used(display, [board for boards in shown.values() for board in boards]):
        if explained.get(column.key):
            console.print(Text(f"{column.title}: {column.meaning}", style="dim"))
    for number, flag in enumerate(flags, 1):
        console.print(Text(plain(f"!{number} {flag}: {meanings[wording.Name(kind_of(flag))]}")))


def blank_table(*, roomy: bool = True) -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(roomy), 0, 0))


def print_cells(rows: Sequence[Sequence[str]], console: Console) -> None:
    """A table whose first row holds the titles, and whose first column holds names."""
    table = blank_table()
    for place, title in enumerate(rows[0]):
        table.add_column(Text(title), justify="right" if place else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(plain(cell)) for cell in row))
    print_whole(table, console)


def print_whole(table: Table, console: Console) -> None:
    """Into a pipe or a file, a table is as wide as it needs."""
    if not console.is_terminal:
        table.width = console.measure(table, options=console.options.update_width(_UNLIMITED)).maximum
    console.print(table, crop=False)


def _table(contest: Contest, boards: Sequence[Board], flags: list[str], display: Display, *, roomy: bool) -> Table:
    # A narrow table has the proof in its status, and ranks by attack only where it has no other ranks.
    every = columns.used(display, boards)
    ranked = any(entry.rank for board in boards for entry in board.entries)
    dropped = () if roomy else ("single", "proof", "by_attack") if ranked else ("single",)
    shown, table = [column for column in every if column.key not in dropped], blank_table(roomy=roomy)
    for column in shown:
        if column.numeric:
            table.add_column(_title(column.title), justify="right", no_wrap=True)
        else:
            table.add_column(_title(column.title), overflow="fold", min_width=9 if column.key == "status" else None)
    for board in boards:
        caption = Text(_caption(contest, board, display), style="cyan")
        table.add_row(*(caption if column.key == "defense" else "" for column in shown))
        for entry in board.entries:
            cells = (
                _status(entry, flags, with_proof="proof" in dropped)
                if c.key == "status"
                else _cell(c, entry, board, roomy=roomy)
                for c in shown
            )
            table.add_row(*cells, style="bold" if entry in board.winners else "")
    return table


def _title(title: str) -> str:
    title = title.replace(" ", "\n") if "\xa0" in title else title
    for long, short in _SHORT.items():
        title = title.replace(long, short)
    return title.lower()


def _caption(contest: Contest, board: Board, display: Display) -> str:
    everywhere = "" if math.isnan(board.floor_all) else f" (all data {display.rate(board.floor_all)})"
    symbol = f" {wording.floor_symbol(contest)}" if contest.rejection and not display.accuracy else ""
    return f"ε={board.eps:g}, {display.term('floor')}{symbol} {display.rate(board.floor)}{everywhere}"


def _cell(column: columns.TableColumn, entry: Entry, board: Board, *, roomy: bool) -> Text:
    text = wording.text(column.cell(entry, board).main)
    if column.numeric:
        return Text(text.removesuffix("%") or wording.NOTHING)
    # In a narrow terminal, a long spec then breaks between its parameters.
    return Text(text if roomy else plain(text.replace(",", ", ")))


def _status(entry: Entry, flags: list[str], *, with_proof: bool) -> Text:
    prover = columns.proof([entry]).removeprefix("claimed: ")
    proof = f" by {plain(prover)}" if with_proof and entry.certified and prover else ""
    marks = "".join(f" !{flags.index(flag) + 1}" for flag in entry.flags)
    colour = "yellow" if not entry.proven else "green" if entry.status == "exact" else ""
    return Text.assemble((columns.status(entry), colour), proof, (marks, "red"))
