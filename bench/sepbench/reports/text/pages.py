"""The leaderboard's Markdown: a front page, and a page for each dataset."""

from collections.abc import Sequence

from sepbench.reports.folders.signatures import mark
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.contests import main_contests
from sepbench.reports.text import markdown as md
from sepbench.reports.text import sections, summary, wording
from sepbench.reports.text.breakdown import Breakdown
from sepbench.reports.text.layout import Chapter
from sepbench.reports.text.wording import Display
from sepbench.results.tables import Tables

MARK = mark("leaderboard")


def front_page(
    tables: Tables, chapters: Sequence[Chapter], display: Display, csv_names: Sequence[str], *, claims: bool
) -> bytes:
    links = {chapter.dataset: f"[{md.text(display.name(chapter.dataset))}]({chapter.page})" for chapter in chapters}
    every = [contest for chapter in chapters for contest in chapter.contests]
    elsewhere = [
        "[Explore every row, and compare curves](index.html)",
        *(["[The paper's claims, tested](claims/README.md)"] if claims else []),
        "CSV: " + ", ".join(f"[{name.partition('.')[0]}]({name})" for name in csv_names),
        "[LaTeX](leaderboard.tex)",
    ]
    return md.document(
        MARK,
        "# sepbench leaderboard",
        sections.introduction(every, tables.skipped, display),
        " · ".join(elsewhere),
        sections.winners(every, display, links.__getitem__),
        _first_places([contest for contest in main_contests(every) if not contest.rejection], display),
        md.section("## Datasets", _contents(tables, links)),
        md.section("## Defenses", sections.defenses(every, display)),
        sections.provenance(tables.runs),
    )


def dataset_page(tables: Tables, chapter: Chapter, breakdown: Breakdown, display: Display) -> bytes:
    results, skipped = (frame[frame["dataset"] == chapter.dataset] for frame in (tables.results, tables.skipped))
    runs = tables.runs[tables.runs["run"].isin({*results["run"], *skipped["run"]})]
    rate = display.term("attacked").capitalize()
    body = []
    for contest in chapter.contests:
        figures = " or ".join(f"[{kind.upper()}](../{chapter.figure(contest, kind)})" for kind in ("pdf", "svg"))
        body += [
            f"## {md.text(wording.threat(contest, chapter.contests))}",
            _image(f"{rate} against ε", chapter.risk_plot(contest)) if contest in chapter.plotted else "",
            f"The leading defenses in one figure: {figures}.",
            sections.contest(contest, breakdown, display),
        ]
    return md.document(
        MARK,
        f"# {md.text(display.name(chapter.dataset))}",
        sections.about_dataset(results),
        "[All datasets](../README.md)" + (" · [Reading the tables](#reading-the-tables)" if body else ""),
        sections.introduction(chapter.contests, skipped, display),
        sections.winners(chapter.contests, display, lambda _: ""),
        _image("Each defense's cells, decisions and adversarial examples", chapter.planar_plot)
        if chapter.planar
        else "",
        _image(f"{rate} against time per query", chapter.cost_plot) if chapter.plotted else "",
        *body,
        sections.skipped(skipped, display, with_dataset=False),
        md.section("## Defenses", sections.defenses(chapter.contests, display)),
        sections.legend(chapter.contests, display),
        sections.provenance(runs),
    )


def _image(description: str, path: str) -> str:
    return f"![{description}](../{path})"


def _first_places(contests: Sequence[Contest], display: Display) -> str:
    rows = [[md.phrase(who), *map(str, counts)] for who, counts in summary.tally(contests, display)]
    table = md.table(["Defense", "First alone:", "Tied for first:", "Behind or unproven:"], rows)
    about = "Over every dataset, norm and ε that has most of the rows and a winner, on a defense's best row."
    return table and md.join("## First places", about, table)


def _contents(tables: Tables, links: dict[str, str]) -> str:
    rows = []
    for dataset, link in links.items():
        results, skipped = (frame[frame["dataset"] == dataset] for frame in (tables.results, tables.skipped))
        failed = int((skipped["outcome"] == "failed").sum())
        counts = (results["record"].nunique(), len(skipped) - failed, failed)
        rows.append([link, sections.about_dataset(results), *map(str, counts)])
    return md.table(["Dataset", "What it is", "Jobs with a row:", "Not applicable:", "Failed:"], rows)
