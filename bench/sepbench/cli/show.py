"""`sepbench show`."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import parse_eps
from sepbench.host.files import Output
from sepbench.host.plain import plain
from sepbench.reports.folders.examples import Example, examples_of
from sepbench.reports.folders.merging import is_run
from sepbench.reports.folders.originals import Originals
from sepbench.reports.standings import selecting
from sepbench.reports.standings.contests import contests
from sepbench.reports.text import wording
from sepbench.reports.text.layout import slugs_of
from sepbench.reports.text.terminal import blank_table, print_whole
from sepbench.results.store import Store
from sepbench.results.tables import load_tables

_MOST_ROWS = 12
_MOST_CHANGES = 30


def show_command(
    folder: Path,
    row: str | None,
    dataset: str | None,
    norm: str | None,
    eps: str | None,
    count: int,
    out: Path | None,
    plugins: Sequence[Path],
) -> None:
    if not is_run(folder):
        raise InputError(f"{folder} holds no records. Give the --out folder of `sepbench run`.")
    within = math.inf if eps is None else parse_eps(eps)
    if not within >= 0:
        raise InputError(f"eps: expected a number of at least 0, got {eps!r}.")
    whole = contests(load_tables([folder]).results)
    every = selecting.narrow(whole, dataset, norm)
    if row is not None:
        selecting.require(row, every)
    titles = {
        (
            contest,
            series,
        ): f"{wording.text(wording.Display().who(series))}, {contest.dataset}: {wording.threat(contest, whole)}"
        for contest in whole
        for series in contest.series
    }
    slugs = slugs_of([title.replace("ℓ∞", "linf").replace("ℓ", "l") for title in titles.values()])
    files = dict(zip(titles, slugs.values(), strict=True))
    shown = [(c, series) for c in every for series in (c.series if row is None else selecting.matching(row, c))]
    records = {record.header.job.slot: record for record in Store(folder).read().records if record.header.score}
    console, originals = Console(highlight=False, soft_wrap=True), Originals(folder, plugins)
    for contest, series in shown[:_MOST_ROWS]:
        by_eps, title = contest.series[series], titles[contest, series]
        record = records[by_eps[max(by_eps)].record]
        examples = examples_of(record, originals.task(record), count, within)
        console.print(Text(f"\n{plain(title)}", style="bold"))
        if not examples:
            console.print("No adversarial example was found" + ("." if eps is None else f" within ε = {within:g}."))
        elif examples[0].images is None:
            _list(examples, console)
        else:
            from sepbench.reports.figures.gallery import gallery

            path = Output(out or folder / "examples", "show").write(
                f"{files[contest, series]}.png", gallery(examples, title)
            )
            console.print(Text(f"Wrote {path}"))
    if more := len(shown[_MOST_ROWS:]):
        console.print(f"\n{wording.counted(more, 'row')} more. Choose with a row's name, --dataset or --norm.")
    if not shown:
        console.print("No job has a result.")


def _list(examples: Sequence[Example], console: Console) -> None:
    for example in examples:
        answer = f", answer: {example.answer}" if example.answer else ""
        changed = wording.counted(len(example.changes), "column")
        about = (
            f"Row {example.index}, class {example.label}{answer}. A change of size {example.distance:.4g} in {changed}:"
        )
        table = blank_table()
        table.add_column("column", overflow="fold")
        for title in ("original", "adversarial"):
            table.add_column(title, justify="right", overflow="fold")
        for change in example.changes[:_MOST_CHANGES]:
            table.add_row(*(Text(plain(text)) for text in change))
        if more := len(example.changes[_MOST_CHANGES:]):
            table.add_row(f"{more:,} smaller changes")
        console.print(Text(f"\n{plain(about)}"))
        print_whole(table, console)
