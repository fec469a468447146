"""One self-contained page. Python writes every word and number into it; its script only chooses what to show."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sepbench.host.plain import plain, shortened
from sepbench.reports.standings.boards import STATUSES, Board, Contest, Entry, kind_of
from sepbench.reports.standings.contests import adversary_of
from sepbench.reports.standings.curves import curve, leaders
from sepbench.reports.standings.series import Row, Series, grouped
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text.commands import command_of
from sepbench.reports.text.layout import Chapter
from sepbench.reports.text.summary import meanings, summaries
from sepbench.reports.text.wording import Display, Name, Phrase
from sepbench.results.tables import Tables

_SAMPLES = 50
_RATES = ("risk", "adv_risk", "adv_risk_certified")


def html_page(tables: Tables, chapters: Sequence[Chapter], examples: pd.DataFrame, display: Display) -> bytes:
    environment = Environment(
        loader=PackageLoader("sepbench.reports.web"),
        autoescape=True,
        finalize=lambda value: plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"phrase": _phrase, "breakable": _breakable, "shortened": shortened}
    contests = [contest for chapter in chapters for contest in chapter.contests]
    modes = (replace(display, accuracy=False), replace(display, accuracy=True))
    filters = {
        "dataset": {contest.dataset: display.name(contest.dataset) for contest in contests},
        "norm": {contest.norm: wording.norm_symbol(contest.norm) for contest in contests},
        "adversary": {contest.adversary: contest.adversary for contest in contests},
        "model": {model: display.name(model) for model in sorted(set(tables.results["model"]))},
        "status": {status: status for status in STATUSES},
    }
    skipped = grouped(
        tables.skipped.to_dict("records"), lambda job: (job["outcome"], job["dataset"], job["label"], job["reason"])
    )
    page = environment.get_template("index.html.jinja").render(
        wording=wording,
        notes=notes,
        adversary_of=adversary_of,
        modes=[(mode, summaries(contests, mode), columns.legend(mode, contests), meanings(mode)) for mode in modes],
        display=display,
        contests=contests,
        filters=filters,
        flags=notes.flag_meanings(entry for contest in contests for entry in contest.entries),
        failures=notes.failures(tables.skipped),
        skipped=sorted(skipped.items()),
        runs=tables.runs.to_dict("records"),
        data=_Data(tables, examples, modes).embedded(contests, display),
    )
    return page.encode(errors="backslashreplace")


def _phrase(pieces: Phrase) -> Markup:
    return Markup().join(Markup("<code>{}</code>").format(_breakable(p)) if isinstance(p, Name) else p for p in pieces)


def _breakable(name: str) -> Markup:
    return Markup("<wbr>").join(re.split("(?<=[:,=+])", plain(name)))


class _Data:
    """What the script reads. A value that differs between risk and accuracy is {"modes": [risk, accuracy]}."""

    def __init__(self, tables: Tables, examples: pd.DataFrame, modes: tuple[Display, Display]) -> None:
        self._modes, self._display = modes, modes[0]
        self._columns = list(zip(*map(columns.columns, modes), strict=True))
        self._runs = dict(zip(tables.runs["run"], tables.runs["command"], strict=True))
        self._versions = dict(zip(tables.runs["run"], tables.runs["version"], strict=True))
        self._examples = grouped(examples.to_dict("records"), lambda example: example["record"])

    def embedded(self, contests: Sequence[Contest], display: Display) -> Markup:
        ties = notes.ties(contests)
        data = {
            "accuracy": display.accuracy,
            "terms": {
                key: _either(*(mode.term(key) for mode in self._modes)) for key in ("attacked", "certified", "floor")
            },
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
            "columns": [pair[0].key for pair in shown],
            "rows": rows,
        }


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
