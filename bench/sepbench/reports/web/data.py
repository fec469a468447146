"""What the page's script reads, as JSON. A value that differs between risk and accuracy is {"modes": [both]}."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import Markup

from sepbench.host.plain import plain
from sepbench.reports.standings.boards import Board, Contest, Entry, kind_of
from sepbench.reports.standings.curves import FEWEST_CURVES, MOST_CURVES, curve, leaders
from sepbench.reports.standings.series import Row, Series, grouped
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text.commands import command_of
from sepbench.reports.text.layout import Chapter
from sepbench.reports.text.wording import Display
from sepbench.results.tables import Tables

_SAMPLES = 50
_BRACKET = (
    "The range from what attacks found to what certificates allow, on a scale from 0 to 100%. It is hatched where "
    "no proof bounds it, and no classifier reaches the dark grey."
)
_RATES = ("risk", "adv_risk", "adv_risk_certified")


class PageData:
    def __init__(
        self, tables: Tables, chapters: Sequence[Chapter], examples: pd.DataFrame, modes: tuple[Display, Display]
    ) -> None:
        self._modes, self._display = modes, modes[0]
        self._stems = {contest: chapter.stem(contest) for chapter in chapters for contest in chapter.contests}
        self._looks = _looks(list(self._stems))
        self._columns = list(zip(*map(columns.columns, modes), strict=True))
        self._runs = dict(zip(tables.runs["run"], tables.runs["command"], strict=True))
        self._versions = dict(zip(tables.runs["run"], tables.runs["version"], strict=True))
        self._examples = grouped(examples.to_dict("records"), lambda example: example["record"])

    def embedded(self, display: Display) -> Markup:
        contests = list(self._stems)
        ties = notes.ties(contests)
        data = {
            "accuracy": display.accuracy,
            "terms": {
                key: _either(*(mode.term(key) for mode in self._modes)) for key in ("attacked", "certified", "floor")
            },
            "bold": notes.BOLD,
            "bracket": _BRACKET,
            "curves": {"fewest": FEWEST_CURVES, "most": MOST_CURVES},
            "flags": notes.flag_meanings(entry for contest in contests for entry in contest.entries),
            "columns": [
                {
                    "key": a.key,
                    "numeric": a.numeric,
                    "title": _either(a.title, b.title),
                    "meaning": _either(a.meaning, b.meaning),
                }
                for a, b in self._columns
            ],
            "contests": [self._contest(contest, contests, ties) for contest in contests],
        }
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        # Without a "<", nothing in a user's text can end the script. A line for each row keeps diffs readable.
        return Markup(
            text.replace("<", "\\u003c").replace(',{"series":', ',\n{"series":').replace(',{"id":', ',\n{"id":')
        )

    def _contest(self, contest: Contest, every: Sequence[Contest], usual_ties: str) -> dict[str, Any]:
        places = {series: place for place, series in enumerate(contest.series)}
        return {
            "id": _id(contest.ground, contest.adversary),
            "stem": self._stems[contest],
            "dataset": plain(contest.dataset),
            "norm": contest.norm,
            "adversary": plain(contest.adversary),
            "title": plain(f"{self._display.name(contest.dataset)}: {wording.threat(contest, every)}"),
            "about": plain(notes.about_dataset(contest.entries[0].rows[0])),
            "notes": notes.about_contest(contest),
            "ties": "" if (ties := notes.ties([contest])) == usual_ties else ties,
            "headline": contest.boards.index(contest.headline),
            "leaders": [places[series] for series in leaders(contest)],
            "series": [self._series(contest, series, own) for series, own in contest.series.items()],
            "boards": [self._board(contest, board, places) for board in contest.boards],
        }

    def _series(self, contest: Contest, series: Series, by_eps: Mapping[float, Entry]) -> dict[str, Any]:
        entries, line = list(by_eps.values()), curve(by_eps, _SAMPLES)
        rows = [row for entry in entries for row in entry.rows]
        records = dict.fromkeys(entry.record for entry in entries)
        alpha = max((row["alpha"] for row in rows if row["alpha"] > 0), default=0)
        return {
            "id": _id(series.identity, series.tags),
            "name": wording.text([*self._display.who(series), notes.remarks(contest, entries)]),
            "look": self._looks[_kind(series)],
            "proven": all(entry.proven for entry in entries),
            "label": plain(series.label),
            "model": plain(series.model),
            "about": plain(entries[0].description),
            "proof": plain("; ".join(dict.fromkeys(p.replace("+", ", ") for e in entries for p in e.each("proof")))),
            "params": plain(series.params.replace(",", ", ")),
            "tuned": {seed: plain(values.replace(",", ", ")) for seed, values in series.chosen},
            "notes": [
                *map(plain, notes.about_row(contest, entries)),
                *([f"The certificate of a point is false with a chance of at most α = {alpha:g}."] if alpha else []),
            ],
            "commands": list(dict.fromkeys(command_of(contest, entry, self._runs) for entry in entries)),
            "release": ", ".join(sorted({plain(self._versions.get(row["run"], "")) for row in rows})),
            "adversary": plain(series.version),
            "curve": [
                [float(f"{eps:.5g}") for eps in line.eps],
                _shares(line.attacked),
                _shares(line.proven),
                line.measured,
            ],
            "examples": [_example(example) for record in records for example in self._examples.get(record, [])],
        }

    def _board(self, contest: Contest, board: Board, places: Mapping[Series, int]) -> dict[str, Any]:
        used = {column.key for column in columns.used(self._display, [board])}
        shown = [pair for pair in self._columns if pair[0].key in used]
        rows = []
        for entry in board.entries:
            own = contest.series[entry.series].values()
            commands = list(dict.fromkeys(command_of(contest, each, self._runs) for each in own))
            rows.append(
                {
                    "series": places[entry.series],
                    "cells": [_either(*(_cell(column, entry, board) for column in pair)) for pair in shown],
                    "status": entry.status,
                    "seeds": [[row["seed"], *_shares([row[rate] for rate in _RATES])] for row in entry.rows],
                    "bracket": _shares([entry.attacked.mean, entry.proven.mean if entry.proven else math.nan]),
                    **({"winner": True} if entry in board.winners else {}),
                    **({"flags": [[plain(flag), kind_of(flag)] for flag in entry.flags]} if entry.flags else {}),
                    **({"command": place} if (place := commands.index(command_of(contest, entry, self._runs))) else {}),
                }
            )
        return {
            "eps": board.eps,
            "name": f"{board.eps:g}",
            "floor": round(board.floor, 5),
            "about": _either(
                *(
                    plain(f"{notes.threat_model(contest)} {notes.about_board(contest, board, mode)}")
                    for mode in self._modes
                )
            ),
            "ranks": _either(*(wording.text(notes.about_ranks(board, mode)) for mode in self._modes)),
            "columns": [pair[0].key for pair in shown],
            "rows": rows,
        }


def _kind(series: Series) -> tuple[str, ...]:
    return series.method, series.label, series.model, *series.tags


def _looks(contests: Sequence[Contest]) -> dict[tuple[str, ...], tuple[int, int]]:
    """For each kind of row, in any contest: the number of its defense, and its own among that defense's.

    Those that are drawn most often come first, and get the clearest colours and the plainest lines.
    """
    kinds = Counter(_kind(series) for contest in contests for series in leaders(contest))
    kinds.update({_kind(series): 0 for contest in contests for series in contest.series})
    defenses = grouped((kind for kind, _ in kinds.most_common()), lambda kind: kind[0]).values()
    return {kind: (defense, own) for defense, group in enumerate(defenses) for own, kind in enumerate(group)}


def _cell(column: columns.TableColumn, entry: Entry, board: Board) -> object:
    """Text, or [text, aside, mark]. Flags are drawn apart from the status, each with its meaning."""
    cell = column.cell(entry, board)
    text = columns.status(entry) if column.key == "status" else wording.text(cell.main)
    return [text, cell.aside, cell.mark] if cell.aside or cell.mark else text


def _either(risk: object, accuracy: object) -> object:
    return risk if risk == accuracy else {"modes": [risk, accuracy]}


def _shares(values: Sequence[float]) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 5) for value in values]


def _example(example: Row) -> dict[str, Any]:
    texts = {name: plain(example[name]) for name in ("label", "answer", "changes", "original", "adversarial")}
    return {"index": example["index"], "distance": float(f"{example['distance']:.6g}"), **texts}


def _id(*parts: object) -> str:
    """Stays the same when other rows join, so that links keep working."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:6]
