"""What each attack finds on its own, and at what cost, summed over seeds and ε."""

import math

import pandas as pd

from sepbench.host.plain import shortened
from sepbench.plugins.registry import attack_libraries, default_name
from sepbench.reports.folders.totals import PER_JOB, ROW
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.contests import adversary_of
from sepbench.reports.standings.series import Row, grouped
from sepbench.reports.standings.training import title_of
from sepbench.reports.text import markdown as md
from sepbench.reports.text import wording


class Breakdown:
    """The per-attack tables of each contest, from `totals`."""

    def __init__(self, summed: pd.DataFrame, display: wording.Display) -> None:
        self._display = display
        self._rows = grouped(
            summed.to_dict("records"),
            lambda row: (row["dataset"], row["norm"], adversary_of(row), row["rejection"] == "allowed", row["threat"]),
        )

    def of(self, contest: Contest) -> str:
        rows = self._rows.get(
            (contest.dataset, contest.norm, contest.adversary, contest.rejection, contest.declared), []
        )
        if contest.oblivious or not rows:
            return ""
        return md.folded(
            "What each attack finds on its own",
            "Every attack is run by itself on a sample of correctly classified points. Each cell is its share of "
            "the points that any attack broke there, summed over ε and seeds; n/a where it could not run.",
            _finds(rows, self._display),
            _costs(rows),
        )


def _share(row: Row | None) -> str:
    if row is None or (row["reason"] and not row["alone"] and not row["queries"]):
        return "n/a"
    return f"{math.floor(100 * row['alone'] / row['together'])}%" if row["together"] else wording.NOTHING


def _best(steps: list[Row], attacks: set[str]) -> str:
    among = [row for row in steps if row["attack"].partition(":")[0] in attacks]
    return f"**{_share(max(among, key=lambda row: (row['alone'], row['queries'])))}**" if among else ""


def _finds(rows: list[Row], display: wording.Display) -> str:
    names = list(dict.fromkeys(row["attack"] for row in rows))
    body, libraries = [], attack_libraries()
    for (*_, verifier), steps in sorted(grouped(rows, lambda row: tuple(row[name] for name in ROW)).items()):
        by_name = {row["attack"]: row for row in steps}
        body.append(
            [
                md.code(display.name(title_of(steps[0]["defense"], steps[0]["label"], steps[0]["model"])))
                + ("" if verifier == default_name("verifier") else f" (verifier {md.text(verifier)})"),
                md.code(display.name(steps[0]["model"])),
                f"{steps[0]['together']:,}",
                *(_best(steps, attacks) for attacks in libraries.values()),
                *(_share(by_name.get(name)) for name in names),
            ]
        )
    titles = [*(f"Best of {md.text(library)}" for library in libraries), *map(md.code, names)]
    return md.table(["Defense", "Model", "Broken:", *(f"{title}:" for title in titles)], body)


def _costs(rows: list[Row]) -> str:
    body = []
    for name, steps in grouped(rows, lambda row: row["attack"]).items():
        tried, queries, seconds = (math.fsum(row[column] for row in steps) for column in PER_JOB)
        body.append(
            [
                md.code(name),
                md.text(steps[0]["access"]),
                f"{sum(row['first'] for row in steps):,}",
                wording.figure(queries / tried if tried else math.nan),
                wording.figure(1000 * seconds / tried if tried else math.nan),
                " ".join(md.text(shortened(reason)) for reason in sorted({row["reason"] for row in steps} - {""})[:2]),
            ]
        )
    header = ["Attack", "Access", "First to break:", "Queries per point:", "ms per point:", "Where it did not run"]
    return md.table(header, body)
