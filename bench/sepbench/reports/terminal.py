"""The leaderboard in a terminal: one table for each contest, with a block for each ε."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sepbench.reports import wording
from sepbench.reports.plain import plain
from sepbench.reports.standings import Contest, contests
from sepbench.results.flags import MEANINGS
from sepbench.results.tables import Tables

_STATUS_STYLES = {"exact": "green", "bracketed": "", "attack only": "yellow"}
_UNRANKED = "No rank: no trusted certificate, or no row at that ε beats a constant answer."
_ROOMY = 100
_UNLIMITED = 1000


def print_table(tables: Tables, console: Console) -> None:
    """Print every result. Into a pipe or a file, each row stays on one line."""
    every = contests(tables.results)
    flags = sorted({flag for c in every for board in c.boards for entry in board.entries for flag in entry.flags})
    for contest in every:
        title = f"{contest.dataset}: {wording.threat(contest)}; units of ε: {contest.units}"
        console.print(Text(f"\n{plain(title)}", style="bold"), soft_wrap=True)
        table = _table(contest, flags, roomy=console.width >= _ROOMY or not console.is_terminal)
        if not console.is_terminal:
            table.width = console.measure(table, options=console.options.update_width(_UNLIMITED)).maximum
        console.print(table, crop=False)
    if every:
        console.print(Text(f"\nRates are in percent. {wording.HOW_TO_READ} {_UNRANKED}", style="dim"))
    for number, flag in enumerate(flags, 1):
        console.print(Text(plain(f"!{number} {flag}: {MEANINGS.get(flag.partition(':')[0], '')}")))


def _table(contest: Contest, flags: list[str], *, roomy: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1 if roomy else 0, 0, 0))
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("defense", overflow="fold")
    table.add_column("model", overflow="fold")
    for title in ("risk", "adv.", "cert.", "ratio", "µs/q"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("status", min_width=len("attack only"), overflow="fold")
    for board in contest.boards:
        table.add_row("", Text(f"ε={board.eps:g}, floor {wording.percent(board.floor)}", style="cyan"))
        winners = board.winners
        for entry in board.entries:
            marks = "".join(f" !{flags.index(flag) + 1}" for flag in entry.flags)
            cells = (
                str(entry.rank or wording.NOTHING),
                # In a narrow terminal, a long spec then breaks between its parameters.
                *(plain(spec if roomy else spec.replace(",", ", ")) for spec in (entry.label, entry.model)),
                *(wording.mean(rate, sign="") for rate in (entry.risk, entry.attacked, entry.certified)),
                wording.figure(entry.ratio),
                wording.figure(entry.query_us),
            )
            status = Text.assemble((entry.status, _STATUS_STYLES[entry.status]), (marks, "red"))
            table.add_row(*map(Text, cells), status, style="bold" if entry in winners else "")
    return table
