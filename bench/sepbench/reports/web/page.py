"""One self-contained page. Python writes every word and number into it; its script only chooses what to show."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sepbench.host.plain import plain, shortened
from sepbench.reports.standings.boards import STATUSES
from sepbench.reports.standings.contests import adversary_of
from sepbench.reports.standings.series import grouped
from sepbench.reports.text import columns, notes, wording
from sepbench.reports.text.layout import Chapter
from sepbench.reports.text.summary import meanings, summaries
from sepbench.reports.text.wording import Display, Name, Phrase
from sepbench.reports.web.data import PageData
from sepbench.results.tables import Tables


def html_page(
    tables: Tables, chapters: Sequence[Chapter], examples: pd.DataFrame, display: Display, links: Mapping[str, str]
) -> bytes:
    """`links` are the files beside the page, by what to call them."""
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
        data=PageData(tables, chapters, examples, modes).embedded(display),
        links=links,
        versions=sorted(set(tables.runs["version"])),
    )
    return page.encode(errors="backslashreplace")


def _phrase(pieces: Phrase) -> Markup:
    return Markup().join(Markup("<code>{}</code>").format(_breakable(p)) if isinstance(p, Name) else p for p in pieces)


def _breakable(name: str) -> Markup:
    return Markup("<wbr>").join(re.split("(?<=[:,=+])", plain(name)))
