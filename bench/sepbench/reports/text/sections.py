"""The Markdown sections that a run's report and the leaderboard's pages share."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from sepbench.host.plain import shortened
from sepbench.reports.standings.boards import Board, Contest
from sepbench.reports.standings.contests import adversary_of
from sepbench.reports.standings.series import grouped
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text import markdown as md
from sepbench.reports.text.breakdown import Breakdown
from sepbench.reports.text.classes import class_table
from sepbench.reports.text.summary import summaries
from sepbench.reports.text.wording import Display


def introduction(every: Sequence[Contest], skipped: pd.DataFrame, display: Display) -> str:
    failures = notes.failures(skipped)
    opening = f"{notes.how_to_read(display)} {notes.ties(every)}".strip() if every else "No job has a result."
    return md.join(opening, failures and f"**{failures}**")


def winners(every: Sequence[Contest], display: Display, dataset: Callable[[str], str]) -> str:
    """`dataset` writes a dataset's name in Markdown."""
    blocks = []
    for summary in summaries(every, display):
        header = summary.header
        rows = ([dataset(c.dataset), *(md.phrase(row[title]) for title in header)] for c, row in summary.rows.items())
        blocks += [f"## {summary.title}", md.table(["Dataset", *header], rows), summary.note]
    return md.join(*blocks)


def contest(contest: Contest, breakdown: Breakdown, display: Display) -> str:
    """Its notes, a table for each ε, and what lies behind them."""
    return md.join(
        " ".join(notes.about_contest(contest)),
        *(_board(contest, board, display) for board in contest.boards),
        *map(md.phrase, notes.about_rows(contest, display)),
        _chosen(contest, display),
        breakdown.of(contest),
    )


def _board(contest: Contest, board: Board, display: Display) -> str:
    shown = columns.used(display, [board])
    rows = []
    for entry in board.entries:
        cells = {column.key: _cell(column.cell(entry, board)) for column in shown}
        if entry in board.winners:
            cells["rank"] = f"**{cells['rank']}**"
        rows.append(list(cells.values()))
    caption = (
        f"**ε = {board.eps:g}.** {md.text(notes.threat_model(contest))} {notes.about_board(contest, board, display)}"
    )
    return md.join(
        caption,
        md.table([column.title + ":" * column.numeric for column in shown], rows),
        md.phrase(notes.about_ranks(board, display)),
    )


def _cell(cell: columns.Cell) -> str:
    aside = f"<sub>{cell.aside}</sub>".replace(" ", "\xa0") if cell.aside else ""
    return " ".join(filter(None, (md.phrase(cell.main), cell.mark, aside)))


def classes(contest: Contest, names: Mapping[str, Sequence[str]], display: Display) -> str:
    """Each row's results by class, folded away if there are many. `names` are by record."""
    blocks = []
    for series, by_eps in contest.series.items():
        caption, rows = class_table(by_eps, names.get(by_eps[max(by_eps)].record, ()), display)
        if rows:
            header = [rows[0][0], *(f"{title}:" for title in rows[0][1:])]
            body = ([md.code(row[0]), *map(md.text, row[1:])] for row in rows[1:])
            blocks.append(md.join(f"{md.phrase(display.who(series))}. {caption}", md.table(header, body)))
    return md.folded("By class", *blocks) if blocks[2:] else md.section("#### By class", *blocks)


def _chosen(contest: Contest, display: Display) -> str:
    rows = [
        [md.phrase(display.who(series)), "; ".join(map(md.code, dict.fromkeys(values for _, values in series.chosen)))]
        for series in sorted(contest.series)
        if series.chosen
    ]
    return md.folded("Tuned values", md.table(["Row", "Values (one set for each that a seed chose)"], rows))


def about_dataset(results: pd.DataFrame) -> str:
    """One paragraph on the dataset that all of `results` share."""
    return "" if results.empty else md.text(notes.about_dataset(results.iloc[0].to_dict()))


def defenses(every: Sequence[Contest], display: Display) -> str:
    """Each defense's own description, and its parameters in full."""
    entries = [entry for contest in every for entry in contest.entries]
    rows = [
        [
            md.code(display.name(group[0].series.title)),
            md.text(group[0].description),
            ", ".join(map(md.code, filter(None, params.split(",")))),
        ]
        for (_, params), group in sorted(grouped(entries, lambda e: (e.series.method, e.series.params)).items())
    ]
    return md.table(["Defense", "What it is", "Parameters"], rows)


def skipped(jobs: pd.DataFrame, display: Display, *, with_dataset: bool) -> str:
    """Failed and inapplicable jobs, one row for those of a defense that share a reason."""
    groups = grouped(jobs.to_dict("records"), lambda row: (row["outcome"], row["dataset"], row["label"], row["reason"]))
    rows = [
        [
            "**failed**" if outcome == "failed" else md.text(outcome),
            md.code(display.name(dataset)) if with_dataset else "",
            md.code(display.name(label)),
            ", ".join(map(md.code, sorted({display.name(row["model"]) for row in group}))),
            ", ".join(
                sorted(
                    {
                        md.text(
                            f"{wording.norm_symbol(row['norm'])} {adversary_of(row)} {shortened(row['threat'], 50)}"
                        )
                        for row in group
                    }
                )
            ),
            str(len(group)),
            md.text(shortened(reason)),
        ]
        for (outcome, dataset, label, reason), group in sorted(groups.items())
    ]
    table = md.table(["Outcome", "Dataset", "Defense", "Model", "Threat", "Jobs:", "Reason"], rows)
    return md.section("## Jobs that failed or do not apply", table)


def legend(every: Sequence[Contest], display: Display) -> str:
    """The columns and flags that occur in `every`, and the words behind them."""
    flags = notes.flag_meanings(entry for contest in every for entry in contest.entries)
    return md.section(
        "## Reading the tables",
        md.table(["Column", "Meaning"], columns.legend(display, every).items()),
        md.table(["Flag", "Meaning"], ([md.code(flag), md.text(meaning)] for flag, meaning in flags.items())),
        md.table(["Word", "Meaning"], notes.GLOSSARY.items() if every else ()),
    )


def provenance(runs: pd.DataFrame) -> str:
    """The command, version and hardware of each run."""
    rows = [
        [md.code(run["command"]), md.text(run["version"]), md.text(run["hardware"]), md.text(run["libraries"])]
        for run in runs.to_dict("records")
    ]
    table = md.table(["Command", "sepbench", "Hardware", "Libraries"], sorted({tuple(row) for row in rows}))
    return md.section("## Made by", table)
