"""The leaderboard's Markdown: a front page, and a page for each dataset."""

from collections.abc import Sequence

from sepbench.reports import markdown as md
from sepbench.reports import sections, summary, wording
from sepbench.reports.breakdown import Breakdown
from sepbench.reports.layout import Chapter
from sepbench.reports.standings import NORMS, main_contests
from sepbench.results.tables import COLUMNS, Tables

MARK = "<!-- Written by `sepbench leaderboard`. Edits are overwritten. -->"


def front_page(tables: Tables, chapters: Sequence[Chapter], *, claims: bool) -> bytes:
    links = {chapter.dataset: f"[{md.text(chapter.dataset)}]({chapter.page})" for chapter in chapters}
    every = [contest for chapter in chapters for contest in chapter.contests]
    main, oblivious = main_contests(every), [contest for contest in every if contest.oblivious]
    by_norm = {norm: summary.winners([c for c in main if c.norm == norm], links.__getitem__) for norm in NORMS}
    first, *others = [norm for norm in NORMS if by_norm[norm]] or NORMS[:1]
    elsewhere = [
        "[Sort and filter every row](index.html)",
        *(["[The paper's claims, tested](claims/README.md)"] if claims else []),
        "CSV: " + ", ".join(f"[{name}]({name}.csv)" for name in COLUMNS),
        "[LaTeX](leaderboard.tex)",
    ]
    return md.document(
        MARK,
        "# sepbench leaderboard",
        wording.HOW_TO_READ if every else "No job has a result.",
        summary.failures(tables.skipped),
        by_norm[first],
        summary.ABOUT_WINNERS if main else "",
        " · ".join(elsewhere),
        *(md.section(f"## In {wording.norm_symbol(norm)}", by_norm[norm]) for norm in others),
        md.section("## First places", summary.tally(main)),
        md.section("## Oblivious adversary", summary.oblivious_leaders(oblivious, links.__getitem__)),
        md.section("## Datasets", _contents(tables, links)),
        md.section("## Defenses", sections.defenses(every, tables.results)),
        md.section("## Made by", sections.provenance(tables.runs)),
    )


def dataset_page(tables: Tables, chapter: Chapter, breakdown: Breakdown) -> bytes:
    results, skipped = (frame[frame["dataset"] == chapter.dataset] for frame in (tables.results, tables.skipped))
    runs = tables.runs[tables.runs["run"].isin({*results["run"], *skipped["run"]})]
    body = []
    for contest in chapter.contests:
        plotted = contest in chapter.plotted
        body += [
            f"## {sections.contest_heading(contest, chapter.contests)}",
            _image("Adversarial risk against ε", chapter.risk_plot(contest)) if plotted else "",
            sections.boards(contest, chapter.contests),
            breakdown.of(contest),
        ]
    return md.document(
        MARK,
        f"# {md.text(chapter.dataset)}",
        sections.about_dataset(results),
        "[All datasets](../README.md)" + (" · [Reading the tables](#reading-the-tables)" if body else ""),
        summary.winners(chapter.plotted, lambda _: ""),
        _image("Each defense's cells, decisions and witnesses", chapter.planar_plot) if chapter.planar else "",
        _image("Adversarial risk against time per query", chapter.cost_plot) if chapter.plotted else "",
        *body,
        md.section("## Jobs without a result", sections.skipped(skipped, with_dataset=False)),
        md.section("## Defenses", sections.defenses(chapter.contests, results)),
        md.section("## Reading the tables", sections.legend(results) if body else ""),
        md.section("## Made by", sections.provenance(runs)),
    )


def _image(description: str, path: str) -> str:
    return f"![{description}](../{path})"


def _contents(tables: Tables, links: dict[str, str]) -> str:
    rows = []
    for dataset, link in links.items():
        results, skipped = (frame[frame["dataset"] == dataset] for frame in (tables.results, tables.skipped))
        failed = int((skipped["outcome"] == "failed").sum())
        counts = (results["record"].nunique(), len(skipped) - failed, failed)
        rows.append([link, sections.about_dataset(results), *map(str, counts)])
    return md.table(["Dataset", "What it is", "Jobs done:", "Not applicable:", "Failed:"], rows)
