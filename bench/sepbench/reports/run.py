"""What `sepbench run` leaves in its folder: the tables, one Markdown page, and the curves of rows without an ε."""

from collections.abc import Iterator
from pathlib import Path

from sepbench.host.files import Output
from sepbench.reports.folders.csv_tables import csv_files
from sepbench.reports.folders.merging import is_run
from sepbench.reports.folders.signatures import is_page, looks_generated, mark
from sepbench.reports.folders.totals import totals
from sepbench.reports.text import markdown as md
from sepbench.reports.text import sections, wording
from sepbench.reports.text.breakdown import Breakdown
from sepbench.reports.text.layout import chapters
from sepbench.results.tables import COLUMNS, Tables

MARK = mark("run")
CURVES, _FEATURES = "plots/*.curve.png", "plots/*.features.png"


def claim_folder(folder: Path) -> Output:
    """Raises `InputError` if a run's report would replace a file of the user's in `folder`."""

    def recognise(path: Path) -> bool:
        # A leaderboard has tables of the same names, but no records to make them again from.
        return is_page(path, MARK) or (
            looks_generated(path) and (is_run(folder) or is_page(folder / "README.md", MARK))
        )

    output = Output(folder, "run", recognise)
    output.claim(
        "README.md", *(f"{name}.csv" for name in COLUMNS), *output.existing(CURVES), *output.existing(_FEATURES)
    )
    return output


def write_run_report(tables: Tables, folder: Path, *, accuracy: bool = False) -> None:
    """Write `run_report_files` into `folder`, each file whole or not at all."""
    output = claim_folder(folder)
    files = run_report_files(tables, accuracy=accuracy)
    files |= dict(_curves(tables, wording.Display(accuracy))) if tables.results["curve"].any() else {}
    for name, contents in files.items():
        output.write(name, contents)
    for name in set(output.existing(CURVES)) - files.keys():
        output.discard(name)


def run_report_files(tables: Tables, *, accuracy: bool = False) -> dict[str, bytes]:
    """The contents of each file of text, by name: a function of the arguments alone."""
    return csv_files(tables) | {"README.md": _page(tables, wording.Display(accuracy))}


def _curves(tables: Tables, display: wording.Display) -> Iterator[tuple[str, bytes]]:
    from sepbench.reports.figures.plots import paper_figure

    for chapter in chapters(tables):
        for contest in filter(chapter.curve_plot, chapter.contests):
            yield chapter.curve_plot(contest), paper_figure(contest, display, kinds=["png"])["png"]


def _page(tables: Tables, display: wording.Display) -> bytes:
    parts = [chapter for chapter in chapters(tables) if chapter.contests]
    every = [contest for chapter in parts for contest in chapter.contests]
    breakdown = Breakdown(totals(tables.attacks), display)
    datasets = []
    for chapter in parts:
        datasets += [
            f"## {md.text(chapter.dataset)}",
            sections.about_dataset(tables.results[tables.results["dataset"] == chapter.dataset]),
        ]
        for contest in chapter.contests:
            datasets += [
                f"### {md.text(wording.threat(contest, chapter.contests))}",
                (plot := chapter.curve_plot(contest))
                and f"![{display.term('attacked').capitalize()} against ε]({plot})",
                sections.contest(contest, breakdown, display),
                sections.classes(contest, tables.class_names, display),
            ]
    return md.document(
        MARK,
        "# sepbench results",
        sections.introduction(every, tables.skipped, display),
        sections.winners(every, display, md.code),
        *datasets,
        sections.skipped(tables.skipped, display, with_dataset=True),
        md.section("## Defenses", sections.defenses(every, display)),
        sections.legend(every, display),
        sections.provenance(tables.runs),
    )
