"""The Markdown sections that a run's report and the leaderboard's pages share."""

import math
from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from sepbench.reports import markdown as md
from sepbench.reports import wording
from sepbench.reports.plain import shortened
from sepbench.reports.standings import Board, Contest, Entry, adversary_of, grouped, is_strong

OBLIVIOUS = (
    "This adversary never sees the defense's random bits, which are redrawn every k queries. It is a weaker threat "
    "model, ranked on its own, and the floor holds in expectation only."
)
NAMED_ATTACKS = "Only the named attacks ran here, so these figures may flatter a defense."


def who(entry: Entry) -> str:
    return f"{md.code(entry.label)} on {md.code(entry.model)}"


def contest_heading(contest: Contest, every: Sequence[Contest]) -> str:
    """The threat model, and the hash of the test points where a dataset has several sets of them."""
    several = len({other.points_digest for other in every if other.dataset == contest.dataset}) > 1
    return md.text(wording.threat(contest) + (f" ({contest.points_digest[:8]})" if several else ""))


def boards(contest: Contest, every: Sequence[Contest]) -> str:
    """A table for each ε. Rows of named attacks stand beside what the strong adversary found."""
    strong: dict[tuple[float, tuple[str, str, str]], Entry] = {}
    note = OBLIVIOUS if contest.oblivious else ""
    if not contest.oblivious and not is_strong(contest.adversary):
        note = NAMED_ATTACKS
        rivals = [other for other in every if other.ground == contest.ground and is_strong(other.adversary)]
        strong = {(b.eps, entry.identity): entry for other in rivals for b in other.boards for entry in b.entries}
    return md.join(note, *(_board(board, strong) for board in contest.boards), _chosen(contest))


def _board(board: Board, strong: dict[tuple[float, tuple[str, str, str]], Entry]) -> str:
    certificates = any(entry.certified for entry in board.entries)
    winners = board.winners
    rows = []
    for entry in board.entries:
        rival = strong.get((board.eps, entry.identity))
        rank = str(entry.rank or wording.NOTHING)
        rows.append(
            [
                (f"**{rank}**" if entry in winners else rank) if certificates else "",
                md.code(entry.label),
                md.code(entry.model),
                wording.mean(entry.risk),
                wording.mean_and_spread(entry.attacked).replace(" ", "\xa0"),
                wording.interval(entry.attacked),
                _on_the_same_seeds(rival, entry) if rival else "",
                wording.mean(entry.certified) if certificates else "",
                str(entry.attack_rank or wording.NOTHING),
                wording.figure(entry.ratio) if board.floor else "",
                wording.figure(entry.query_us),
                ", ".join((entry.status, *map(md.code, entry.flags))),
            ]
        )
    header = ["Rank:", "Defense", "Model", "Risk:", "Adv. risk:", "95% interval:", "Strong adversary:", "Certified:"]
    remark = " No row does better than a constant answer, so none is ranked." if board.trivial else ""
    caption = f"**ε = {board.eps:g}**, floor {wording.floor(board)}.{remark}"
    return md.join(caption, md.table([*header, "By attack:", "Ratio:", "µs/query:", "Status"], rows))


def _chosen(contest: Contest) -> str:
    entries = sorted(contest.headline.entries, key=lambda entry: entry.identity)
    rows = [[who(entry), "; ".join(map(md.code, entry.chosen))] for entry in entries if entry.chosen]
    return md.folded(
        "Parameters left at auto, as chosen", md.table(["Row", "Values (one set for each that a seed chose)"], rows)
    )


def _on_the_same_seeds(rival: Entry, entry: Entry) -> str:
    return wording.percent(fmean(rival.adv_risk_by_seed.get(seed, math.nan) for seed in entry.adv_risk_by_seed))


def about_dataset(results: pd.DataFrame) -> str:
    """One paragraph on the dataset that all of `results` share."""
    if results.empty:
        return ""
    row = results.iloc[0]
    facts = f"{wording.counted(row['dimension'], 'dimension')}, {row['classes']} classes. Units of ε: {row['units']}."
    return md.text(f"{row['dataset_description']} {facts}")


def defenses(every: Sequence[Contest], results: pd.DataFrame) -> str:
    """Each defense's own description, and its parameters in full."""
    descriptions = dict(zip(results["defense"], results["description"], strict=True))
    entries = [entry for contest in every for board in contest.boards for entry in board.entries]
    rows = [
        [md.code(group[0].label), md.text(descriptions[name]), ", ".join(map(md.code, filter(None, params.split(","))))]
        for (name, params), group in sorted(grouped(entries, lambda entry: (entry.defense, entry.params)).items())
    ]
    return md.table(["Defense", "What it is", "Parameters"], rows)


def skipped(jobs: pd.DataFrame, *, with_dataset: bool) -> str:
    """Failed and inapplicable jobs, one row for those of a defense that share a reason."""
    groups = grouped(jobs.to_dict("records"), lambda row: (row["outcome"], row["dataset"], row["label"], row["reason"]))
    rows = [
        [
            "**failed**" if outcome == "failed" else md.text(outcome),
            md.code(dataset) if with_dataset else "",
            md.code(label),
            ", ".join(map(md.code, sorted({row["model"] for row in group}))),
            ", ".join(sorted({md.text(f"{wording.norm_symbol(row['norm'])} {adversary_of(row)}") for row in group})),
            str(len(group)),
            md.text(shortened(reason)),
        ]
        for (outcome, dataset, label, reason), group in sorted(groups.items())
    ]
    return md.table(["Outcome", "Dataset", "Defense", "Model", "Threat", "Jobs:", "Reason"], rows)


def legend(results: pd.DataFrame) -> str:
    """The columns, and the flags that occur in `results`."""
    flags = wording.flag_meanings(results["flags"])
    return md.join(
        md.table(["Column", "Meaning"], wording.COLUMN_MEANINGS.items()),
        md.table(["Flag", "Meaning"], ([md.code(flag), md.text(meaning)] for flag, meaning in flags.items())),
    )


def provenance(runs: pd.DataFrame) -> str:
    """The command, version and hardware of each run."""
    rows = [
        [md.code(run["command"]), md.text(run["version"]), md.text(run["hardware"]), md.text(run["libraries"])]
        for run in runs.to_dict("records")
    ]
    return md.table(["Command", "sepbench", "Hardware", "Libraries"], sorted({tuple(row) for row in rows}))
