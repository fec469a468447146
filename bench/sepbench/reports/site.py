"""Writes a leaderboard: Markdown, HTML, LaTeX, CSV and plots."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sepbench.contracts.errors import InputError
from sepbench.host.files import write_atomic
from sepbench.reports.breakdown import Breakdown, totals
from sepbench.reports.csv_tables import csv_files
from sepbench.reports.html import html_page
from sepbench.reports.latex import latex_tables
from sepbench.reports.layout import Chapter, chapters
from sepbench.reports.pages import MARK, dataset_page, front_page
from sepbench.results.tables import Picture, Tables


def write_leaderboard(tables: Tables, out: Path | str, *, claims: bool | None = None, plots: bool = True) -> None:
    """Write the leaderboard into `out`, where it may replace an earlier leaderboard and nothing else.

    Every file but the plots is a function of the CSV files written beside it. `claims` says whether to link
    to `claims/README.md`; by default, whether that file exists.
    """
    out = Path(out)
    tables = replace(tables, attacks=totals(tables.attacks))
    parts, breakdown = chapters(tables), Breakdown(tables.attacks)
    claims = (out / "claims" / "README.md").is_file() if claims is None else claims
    # The front page goes first: it marks the folder as a leaderboard, should the writing be interrupted.
    files = {
        "README.md": front_page(tables, parts, claims=claims),
        **csv_files(tables),
        **{chapter.page: dataset_page(tables, chapter, breakdown) for chapter in parts},
        "index.html": html_page(tables, parts),
        "leaderboard.tex": latex_tables(parts),
    }
    _refuse_to_overwrite(out, list(files))
    for name, contents in (files | dict(_plots(parts, tables.pictures) if plots else ())).items():
        write_atomic(out / name, contents)


def _refuse_to_overwrite(out: Path, names: list[str]) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"out: {str(out)!r} is not a folder.")
    taken = [name for name in names if (out / name).exists()]
    if taken and not ((out / "README.md").is_file() and (out / "README.md").read_bytes().startswith(MARK.encode())):
        raise InputError(f"out: {str(out / taken[0])!r} exists and is not part of a leaderboard. Use another folder.")


def _plots(parts: Sequence[Chapter], pictures: Sequence[Picture]) -> Iterator[tuple[str, bytes]]:
    from sepbench.reports.planar import planar_plot
    from sepbench.reports.plots import cost_plot, risk_plot

    by_record = {picture.record: picture for picture in pictures}
    for chapter in parts:
        for contest in chapter.plotted:
            yield chapter.risk_plot(contest), risk_plot(contest)
        if chapter.plotted:
            yield chapter.cost_plot, cost_plot(chapter.plotted)
        if chapter.planar and (drawn := planar_plot(chapter.plotted[0], by_record)):
            yield chapter.planar_plot, drawn
