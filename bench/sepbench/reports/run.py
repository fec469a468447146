"""What `sepbench run` leaves in its folder: the four tables, and one Markdown page."""

from pathlib import Path

from sepbench.host.files import write_atomic
from sepbench.reports import markdown as md
from sepbench.reports import sections, summary, wording
from sepbench.reports.breakdown import Breakdown, totals
from sepbench.reports.csv_tables import csv_files
from sepbench.reports.standings import contests, grouped, main_contests
from sepbench.results.tables import Tables

MARK = "<!-- Written by `sepbench run`. Edits are overwritten. -->"


def write_run_report(tables: Tables, folder: Path) -> None:
    """Write `run_report_files` into `folder`, each file whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in run_report_files(tables).items():
        write_atomic(folder / name, contents)


def run_report_files(tables: Tables) -> dict[str, bytes]:
    """The contents of each file by name: a function of `tables` alone."""
    return csv_files(tables) | {"README.md": _page(tables)}


def _page(tables: Tables) -> bytes:
    every, breakdown = contests(tables.results), Breakdown(totals(tables.attacks))
    datasets = []
    for dataset, own in grouped(every, lambda contest: contest.dataset).items():
        datasets += [
            f"## {md.text(dataset)}",
            sections.about_dataset(tables.results[tables.results["dataset"] == dataset]),
        ]
        for contest in own:
            heading = f"### {sections.contest_heading(contest, own)}"
            datasets += [heading, sections.boards(contest, own), breakdown.of(contest)]
    return md.document(
        MARK,
        "# sepbench results",
        wording.HOW_TO_READ if every else "No job has a result.",
        summary.winners(main_contests(every), md.code),
        summary.failures(tables.skipped),
        *datasets,
        md.section("## Jobs without a result", sections.skipped(tables.skipped, with_dataset=True)),
        md.section("## Defenses", sections.defenses(every, tables.results)),
        md.section("## Reading the tables", sections.legend(tables.results) if every else ""),
        md.section("## Made by", sections.provenance(tables.runs)),
    )
