"""`sepbench show`, and what `sepbench run` shows of a user's own model."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import parse_eps
from sepbench.contracts.task import Task
from sepbench.host.files import Output
from sepbench.host.plain import plain
from sepbench.reports.folders.examples import Example, examples_of, is_image
from sepbench.reports.folders.merging import is_run
from sepbench.reports.folders.moves import FeatureMoves, moves_of
from sepbench.reports.folders.originals import Originals
from sepbench.reports.standings import selecting
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.contests import contests
from sepbench.reports.standings.series import Series
from sepbench.reports.text import wording
from sepbench.reports.text.classes import class_table
from sepbench.reports.text.layout import row_slugs
from sepbench.reports.text.terminal import print_cells
from sepbench.reports.text.wording import Display
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.results.tables import Tables, load_tables

_MOST_ROWS = 12
_MOST_ROWS_OF_A_RUN = 4
_MOST_CHANGES = 30
_MOST_FEATURES = 10
_IN_A_PICTURE = 64


@dataclass(frozen=True)
class _Row:
    """A series at the ε that is shown, with the record of its first seed."""

    title: str
    stem: str
    """How the names of its files start."""
    eps: float
    record: Record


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
    within = None if eps is None else parse_eps(eps)
    if within is not None and not within >= 0:
        raise InputError(f"eps: expected a number of at least 0, got {eps!r}.")
    whole = contests(load_tables([folder]).results)
    every = selecting.narrow(whole, dataset, norm)
    if row is not None:
        selecting.require(row, every)
    chosen = [(c, series) for c in every for series in (c.series if row is None else selecting.matching(row, c))]
    describe = _describer(whole, Store(folder))
    rows = [describe(contest, series, _eps_shown(contest.series[series], within)) for contest, series in chosen]
    shown, output = rows[:_MOST_ROWS], Output(out or folder / "examples", "show")
    output.claim(*(name for each in shown for name in output.existing(f"{each.stem}.*png")))
    console, originals = Console(highlight=False, soft_wrap=True), Originals(folder, plugins)
    for each in shown:
        console.print(Text(f"\n{plain(each.title)}", style="bold"))
        _show(each, originals.task(each.record), count, output, console)
    if more := len(rows[_MOST_ROWS:]):
        console.print(f"\n{wording.counted(more, 'row')} more. Choose with a row's name, --dataset or --norm.")
    if not rows:
        console.print("No job has a result.")


def report_on(
    slots: Collection[str], tables: Tables, tasks: Mapping[str, Task], store: Store, *, accuracy: bool
) -> None:
    """For the rows of a run's `tables` whose records are in `slots`: results by class, and the features moved."""
    if not slots:
        return
    every, console = contests(tables.results, tables.points), Console(highlight=False, soft_wrap=True)
    own = [(c, s) for c in every for s, by_eps in c.series.items() if any(e.record in slots for e in by_eps.values())]
    describe, output = _describer(every, store), Output(store.folder, "run")
    for contest, series in own[:_MOST_ROWS_OF_A_RUN]:
        by_eps, task = contest.series[series], tasks[contest.dataset]
        row = describe(contest, series, max(by_eps))
        caption, cells = class_table(by_eps, task.class_names, Display(accuracy))
        console.print(Text(f"\n{plain(wording.row_title(contest, series, every))}", style="bold"))
        if cells:
            console.print(Text(caption))
            print_cells(cells, console)
        if not is_image(task):
            _show_moves(row, task, output, f"plots/{row.stem}.features.png", console)
    if more := len(own[_MOST_ROWS_OF_A_RUN:]):
        console.print(f"\nREADME.md has the classes of {wording.counted(more, 'row')} more.")
    if own:
        console.print(Text(f"\nFor the adversarial examples themselves: sepbench show {store.folder}", style="dim"))


def _describer(every: Sequence[Contest], store: Store) -> Callable[[Contest, Series, float], _Row]:
    records = {record.header.job.slot: record for record in store.read().records if record.header.score}
    slugs = row_slugs(every)

    def describe(contest: Contest, series: Series, eps: float) -> _Row:
        by_eps = contest.series[series]
        entry = by_eps[min((radius for radius in by_eps if radius >= eps), default=max(by_eps))]
        title = f"{wording.row_title(contest, series, every)}, ε = {eps:g}"
        return _Row(title, f"{slugs[contest, series]}-eps-{eps:g}".replace(".", "_"), eps, records[entry.record])

    return describe


def _eps_shown(by_eps: Collection[float], asked: float | None) -> float:
    """Tables print six digits, so an ε copied from one stands for the grid's own."""
    return max(by_eps) if asked is None else next((e for e in by_eps if math.isclose(e, asked, rel_tol=1e-5)), asked)


def _show(row: _Row, task: Task, count: int, output: Output, console: Console) -> None:
    examples, broken = examples_of(row.record, task, count, row.eps)
    if not examples:
        console.print(f"No adversarial example was found within ε = {row.eps:g}.")
        return
    more = " --count shows more." * (len(examples) < broken)
    console.print(f"Examples for {len(examples):,} of the {wording.counted(broken, 'point')} broken.{more}")
    if is_image(task):
        from sepbench.reports.figures.gallery import gallery

        for number, start in enumerate(range(0, len(examples), _IN_A_PICTURE), 1):
            name = f"{row.stem}{f'.{number}' * (number > 1)}.png"
            console.print(Text(f"Wrote {output.write(name, gallery(examples[start:][:_IN_A_PICTURE], row.title))}"))
        return
    for example in examples:
        _list(example, console)
    _show_moves(row, task, output, f"{row.stem}.features.png", console)


def _list(example: Example, console: Console) -> None:
    who = f"Row {example.index}, class {example.label}" + (f", answer: {example.answer}" if example.answer else "")
    if not example.changes:
        console.print(Text(f"\n{plain(who)}. It is misclassified as it is."))
        return
    changed = wording.counted(len(example.changes), "column")
    console.print(Text(f"\n{plain(who)}. A change of size {example.distance:.4g} in {changed}:"))
    rest = [[f"{more:,} smaller changes"]] if (more := len(example.changes[_MOST_CHANGES:])) else []
    print_cells([("column", "original", "adversarial"), *example.changes[:_MOST_CHANGES], *rest], console)


def _show_moves(row: _Row, task: Task, output: Output, name: str, console: Console) -> None:
    moves = moves_of(row.record, task, row.eps)
    if not moves:
        output.discard(name)
        return
    from sepbench.reports.figures.features import feature_plot

    examples = wording.counted(len(moves[0].changes), "adversarial example")
    console.print(f"\nThe features that move most, in {examples} within ε = {row.eps:g}. Sizes are in their own units.")
    titles = ("Feature", "Raised", "Lowered", "Median size", "Largest")
    print_cells([titles, *map(_cells, moves[:_MOST_FEATURES])], console)
    console.print(Text(f"Wrote {output.write(name, feature_plot(moves, row.title))}"))


def _cells(moves: FeatureMoves) -> list[str]:
    sizes = (np.median(moves.sizes), moves.sizes.max())
    return [moves.name, f"{moves.up:.0%}", f"{moves.down:.0%}", *(wording.size(size) for size in sizes)]
