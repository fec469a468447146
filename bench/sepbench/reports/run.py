"""What `sepbench run` leaves in its folder: the tables, and one Markdown page."""

from pathlib import Path

from sepbench.host.files import Output
from sepbench.reports.folders.csv_tables import csv_files
from sepbench.reports.folders.merging import is_run
from sepbench.reports.folders.signatures import is_page, looks_generated, mark
from sepbench.reports.folders.totals import totals
from sepbench.reports.standings.contests import contests
from sepbench.reports.standings.series import grouped
from sepbench.reports.text import markdown as md
from sepbench.reports.text import sections, wording
from sepbench.reports.text.breakdown import Breakdown
from sepbench.results.tables import COLUMNS, Tables

MARK = mark("run")
_PLOTS = ("plots/*.features.png", "plots/*.curve.png")


def claim_folder(folder: Path) -> Output:
    """Raises `InputError` if a run's report would replace a file of the user's in `folder`."""

    def recognise(path: Path) -> bool:
        # A leaderboard has tables of the same names, but no records to make them again from.
        return is_page(path, MARK) or (
            looks_generated(path) and (is_run(folder) or is_page(folder / "README.md", MARK))
        )

    output = Output(folder, "run", recognise)
    output.claim(
        "README.md", *(f"{name}.csv" for name in COLUMNS), *(name for kind in _PLOTS for name in output.existing(kind))
    )
    return output


def write_run_report(tables: Tables, folder: Path) -> None:
    """Write `run_report_files` into `folder`, each file whole or not at all."""
    output = claim_folder(folder)
    for name, contents in run_report_files(tables).items():
        output.write(name, contents)


def run_report_files(tables: Tables) -> dict[str, bytes]:
    """The contents of each file by name: a function of `tables` alone."""
    return csv_files(tables) | {"README.md": _page(tables)}


def _page(tables: Tables) -> bytes:
    display, every = wording.Display(), contests(tables.results, tables.points)
    breakdown = Breakdown(totals(tables.attacks), display)
    datasets = []
    for dataset, own in grouped(every, lambda contest: contest.dataset).items():
        datasets += [
            f"## {md.text(dataset)}",
            sections.about_dataset(tables.results[tables.results["dataset"] == dataset]),
        ]
        for contest in own:
            datasets += [f"### {md.text(wording.threat(contest, own))}", sections.contest(contest, breakdown, display)]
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
