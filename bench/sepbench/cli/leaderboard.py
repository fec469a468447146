"""`sepbench leaderboard`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.task import Task
from sepbench.host.plain import plain
from sepbench.reports.folders import merging
from sepbench.reports.folders.examples import examples_table
from sepbench.reports.folders.merging import Material
from sepbench.reports.folders.originals import Originals
from sepbench.reports.site import write_leaderboard
from sepbench.reports.standings.boards import Board, Contest
from sepbench.reports.text import wording
from sepbench.reports.text.terminal import print_contests
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.results.tables import Tables


def leaderboard_command(
    folders: Sequence[Path], out: Path, names: Sequence[str] = (), only: Sequence[str] = (), *, accuracy: bool = False
) -> None:
    if merging.is_run(out):
        raise InputError(f"--out {out} is a run's folder, whose tables this would replace. Choose another.")
    if only and any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"--out {out} is also a source, and would lose the rows that --only drops. Choose another.")
    notices = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    sources = [_with_examples(merging.open_folder(folder), folder, notices) for folder in folders]
    merged = merging.merge(sources)
    display = wording.Display(accuracy, _names(names, merged.tables))
    merged = merging.only(merged, only)
    newcomers = set(sources[-1].tables.results["record"] if folders[1:] else ())
    chapters = write_leaderboard(
        merged.tables, out, display=display, examples=merged.examples, newcomers=newcomers, earlier=folders
    )
    every = [contest for chapter in chapters for contest in chapter.contests]
    entered = [contest for contest in every if any(entry.record in newcomers for entry in contest.entries)]
    joined = [contest for contest in entered if any(_is_mixed(board, newcomers) for board in contest.boards)]
    print_contests(joined, Console(), display, headlines=True)
    for contest in entered:
        if contest not in joined and (reason := _why_apart(contest, every, newcomers)):
            where = f"{contest.dataset} in {wording.norm_symbol(contest.norm)}"
            notices.print(
                plain(f"warning: {folders[-1]} stands apart on {where}: {reason}. See `sepbench run --beside`.")
            )
    print(f"Wrote {out / 'README.md'}, {out / 'index.html'}, {out / 'leaderboard.tex'} and {out / 'figures'}")


def _with_examples(source: Material, folder: Path, notices: Console) -> Material:
    if not merging.is_run(folder):
        return source
    results = source.tables.results
    shown = set(results.loc[results["seed"] == 0, "record"])
    records = {
        r.header.job.slot: r for r in Store(folder).read().records if r.header.job.slot in shown and r.header.score
    }

    def with_tasks() -> Iterator[tuple[Record, Task]]:
        originals, lost = Originals(folder), set()
        for record in sorted(
            records.values(), key=lambda r: (r.header.job.identity.dataset, r.header.job.points, r.header.job.slot)
        ):
            dataset = record.header.job.identity.dataset
            try:
                if dataset not in lost:
                    yield record, originals.task(record)
            except InputError as error:
                lost.add(dataset)
                notices.print(plain(f"note: the page has no adversarial examples of {dataset}: {error}"))

    return replace(source, examples=examples_table(with_tasks()))


def _names(given: Sequence[str], tables: Tables) -> dict[str, str]:
    """A spec may hold = itself, so each is the longest known one that fits."""
    known, names = merging.specs_of(tables), {}
    for text in given:
        spec = max((spec for spec in known if text.startswith(f"{spec}=")), key=len, default=None)
        if spec is None or not text[len(spec) + 1 :].strip():
            hint = suggest(text.rpartition("=")[0] or text, known)
            raise InputError(f"name: {text!r} is not SPEC=NAME for a dataset, model or defense of these rows. {hint}")
        names[spec] = text[len(spec) + 1 :].strip()
    return names


def _is_mixed(board: Board, newcomers: set[str]) -> bool:
    return len({entry.record in newcomers for entry in board.entries}) > 1


def _why_apart(contest: Contest, every: Sequence[Contest], newcomers: set[str]) -> str:
    """Why the newcomers meet no other row in `contest`, if there are any that they might have met."""

    def threat(each: Contest) -> tuple[object, ...]:
        return each.dataset, each.norm, each.adversary, each.rejection

    for other in every:
        radii = {entry.rows[0]["eps"] for entry in other.entries if entry.record not in newcomers}
        if radii and other is contest:
            return f"the other rows have ε = {', '.join(f'{eps:g}' for eps in sorted(radii))}"
        if radii and threat(other) == threat(contest) and other.declared != contest.declared:
            return "its threat model is not that of the other rows"
        if radii and threat(other) == threat(contest):
            return f"its {contest.n:,} test points are not the {other.n:,} of the other rows"
    return ""
