"""One self-contained page that sorts and filters. Sorting reorders rows within a board, never across boards."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from sepbench.reports import wording
from sepbench.reports.layout import Chapter
from sepbench.reports.plain import plain
from sepbench.reports.standings import STATUSES, adversary_of
from sepbench.results.tables import Tables


def html_page(tables: Tables, chapters: Sequence[Chapter]) -> bytes:
    environment = Environment(
        loader=PackageLoader("sepbench.reports"),
        autoescape=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    results = tables.results
    contests = [contest for chapter in chapters for contest in chapter.contests]
    filters = {
        "dataset": [contest.dataset for contest in contests],
        "norm": [wording.norm_symbol(contest.norm) for contest in contests],
        "adversary": [contest.adversary for contest in contests],
        "model": sorted(results["model"]),
        "status": STATUSES,
    }
    page = environment.get_template("index.html.jinja").render(
        wording=wording,
        adversary_of=adversary_of,
        contests=contests,
        filters={name: list(dict.fromkeys(values)) for name, values in filters.items()},
        descriptions=sorted(dict(zip(results["defense"], results["description"], strict=True)).items()),
        flags=wording.flag_meanings(results["flags"]),
        skipped=tables.skipped.to_dict("records"),
        runs=tables.runs.to_dict("records"),
    )
    return page.encode()
