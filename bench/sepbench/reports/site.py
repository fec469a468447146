"""Writes a leaderboard: Markdown, HTML, LaTeX, CSV and plots."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from sepbench.host.files import Output
from sepbench.reports.folders import examples as gallery
from sepbench.reports.folders import points
from sepbench.reports.folders.csv_tables import csv_files, write_table
from sepbench.reports.folders.signatures import linked_from
from sepbench.reports.folders.totals import totals
from sepbench.reports.text.breakdown import Breakdown
from sepbench.reports.text.latex import latex_tables
from sepbench.reports.text.layout import Chapter, chapters
from sepbench.reports.text.pages import MARK, dataset_page, front_page
from sepbench.reports.text.wording import Display
from sepbench.reports.web.page import html_page
from sepbench.results.tables import Picture, Tables


def write_leaderboard(
    tables: Tables,
    out: Path | str,
    *,
    claims: bool | None = None,
    plots: bool = True,
    display: Display | None = None,
    examples: pd.DataFrame | None = None,
    newcomers: Collection[str] = (),
    earlier: Sequence[Path] = (),
) -> list[Chapter]:
    """Write the leaderboard into `out`, where it may replace an earlier leaderboard and nothing else.

    Every file but the plots is a function of `display` and the CSV files written beside it. `claims` says
    whether to link to `claims/README.md`; by default, whether that file exists. The figures for papers include the
    records `newcomers`. A picture of cells that `tables` cannot draw is copied from the `earlier` leaderboards.
    """
    out, display = Path(out), display or Display()
    examples = gallery.no_examples() if examples is None else examples
    tables = replace(tables, attacks=totals(tables.attacks), points=points.coarsened(tables.points, tables.results))
    parts, breakdown = chapters(tables), Breakdown(tables.attacks, display)
    claims = (out / "claims" / "README.md").is_file() if claims is None else claims
    data = csv_files(tables, without=["points"])
    data |= {points.FILE: points.packed(tables.points), gallery.FILE: write_table(examples, gallery.COLUMNS)}
    absent = [name for name, frame in ((points.FILE, tables.points), (gallery.FILE, examples)) if frame.empty]
    links = {"Results (CSV)": "results.csv", "LaTeX tables": "leaderboard.tex", "Pages and figures": "README.md"}
    links |= {"The paper's claims, tested": "claims/README.md"} if claims else {}
    files = {
        "README.md": front_page(tables, parts, display, [name for name in data if name not in absent], claims=claims),
        **{name: contents for name, contents in data.items() if name not in absent},
        **{chapter.page: dataset_page(tables, chapter, breakdown, display) for chapter in parts},
        "index.html": html_page(tables, parts, examples, display, links),
        "leaderboard.tex": latex_tables(parts, display),
    }
    output = Output(out, "leaderboard", linked_from(out, MARK))
    # An empty table is written only over an earlier one, whose rows would otherwise be taken for these.
    files |= {name: data[name] for name in absent if (out / name).exists()}
    output.claim(*files, *(name for chapter in parts for name in chapter.pictures if plots))
    drawn = dict(_plots(parts, tables.pictures, display, newcomers, earlier) if plots else ())
    for name, contents in (files | drawn).items():
        output.write(name, contents)
    return parts


def _plots(
    parts: Sequence[Chapter],
    pictures: Sequence[Picture],
    display: Display,
    newcomers: Collection[str],
    earlier: Sequence[Path],
) -> Iterator[tuple[str, bytes]]:
    from sepbench.reports.figures.planar import planar_plot
    from sepbench.reports.figures.plots import cost_plot, paper_figure, risk_plot

    by_record = {picture.record: picture for picture in pictures}
    for chapter in parts:
        for contest in chapter.contests:
            for kind, contents in paper_figure(contest, display, newcomers).items():
                yield chapter.figure(contest, kind), contents
        for contest in chapter.plotted:
            yield chapter.risk_plot(contest), risk_plot(contest, display)
        if chapter.plotted:
            yield chapter.cost_plot, cost_plot(chapter.plotted, display)
        if chapter.planar:
            copies = [path for folder in earlier if (path := folder / chapter.planar_plot).is_file()]
            if drawn := planar_plot(chapter.plotted[0], by_record, display):
                yield chapter.planar_plot, drawn
            elif copies:
                yield chapter.planar_plot, copies[-1].read_bytes()
