"""Which pages and plots a leaderboard has, and their file names: a function of the CSV files alone."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.contests import contests, main_contests
from sepbench.reports.standings.series import Series, grouped
from sepbench.reports.text import wording
from sepbench.results.tables import Tables


@dataclass(frozen=True)
class Chapter:
    """One dataset's share of the leaderboard. `slug` is safe in a path and a link, and unique among chapters."""

    dataset: str
    slug: str
    contests: list[Contest]
    planar: bool
    """Whether the records of the first plotted contest hold pictures."""

    @property
    def plotted(self) -> list[Contest]:
        return main_contests(self.contests)

    @property
    def page(self) -> str:
        return f"datasets/{self.slug}.md"

    @property
    def cost_plot(self) -> str:
        return f"plots/{self.slug}.cost.png"

    @property
    def planar_plot(self) -> str:
        return f"plots/{self.slug}.cells.png"

    @property
    def pictures(self) -> list[str]:
        """Every plot and figure."""
        return [
            *(self.figure(contest, kind) for contest in self.contests for kind in ("pdf", "svg")),
            *map(self.risk_plot, self.plotted),
            *[self.cost_plot] * bool(self.plotted),
            *[self.planar_plot] * self.planar,
        ]

    def risk_plot(self, contest: Contest) -> str:
        return f"plots/{self.stem(contest)}.png"

    def curve_plot(self, contest: Contest) -> str:
        """A run draws this for a contest that has a row without a given ε."""
        return f"plots/{self.stem(contest)}.curve.png" if any(entry.curve for entry in contest.entries) else ""

    def figure(self, contest: Contest, kind: str) -> str:
        return f"figures/{self.stem(contest)}.{kind}"

    def stem(self, contest: Contest) -> str:
        earlier = sum(other.norm == contest.norm for other in self.contests[: self.contests.index(contest)])
        return f"{self.slug}.l{contest.norm}{f'-{earlier + 1}' if earlier else ''}"


def chapters(tables: Tables) -> list[Chapter]:
    """One for each dataset, also where none of its jobs has a result."""
    results = tables.results
    by_dataset = grouped(contests(results, tables.points), lambda contest: contest.dataset)
    pictured = set(results.loc[(results["dimension"] == 2) & (results["seed"] == 0), "record"])
    found = []
    for dataset, slug in slugs_of(sorted({*by_dataset, *tables.skipped["dataset"]})).items():
        own = by_dataset.get(dataset, [])
        first = [entry for contest in main_contests(own)[:1] for entry in contest.headline.entries]
        found.append(Chapter(dataset, slug, own, any(entry.record in pictured for entry in first)))
    return found


def row_slugs(every: Sequence[Contest]) -> dict[tuple[Contest, Series], str]:
    """For each series of each contest, a different start for the names of its files."""
    titles = {
        (contest, series): wording.row_title(contest, series, every) for contest in every for series in contest.series
    }
    slugs = slugs_of([title.replace("ℓ∞", "linf").replace("ℓ", "l") for title in titles.values()])
    return dict(zip(titles, slugs.values(), strict=True))


def slugs_of(names: list[str]) -> dict[str, str]:
    """For each name, a different one that is safe in a path and a link."""
    slugs = {name: "-".join(re.findall("[a-z0-9]+", name.lower()))[:60] for name in names}
    uses = Counter(slugs.values())
    return {
        name: slug if slug and uses[slug] == 1 else f"{slug}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
        for name, slug in slugs.items()
    }
