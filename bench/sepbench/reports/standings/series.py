"""Which rows of `results.csv` describe one classifier, and a name for each that no other has."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from sepbench.plugins.registry import default_name
from sepbench.reports.standings.training import title_of

Row: TypeAlias = dict[Any, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, order=True)
class Series:
    """One defense on one base model in one contest, over its seeds and ε."""

    defense: str
    params: str
    model: str
    verifier: str
    version: str
    """The adversary's."""
    label: str
    grid: tuple[float, ...]
    """The ε that its `auto` parameters were tuned for."""
    chosen: tuple[tuple[int, str], ...]
    """Each seed's tuned values."""
    tags: tuple[str, ...] = ()
    """What tells it from the others of its label and model."""

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """What stays the same from one adversary to another."""
        return self.defense, self.params, self.model, self.verifier

    @property
    def title(self) -> str:
        """Its label, unless its defense is the model's training."""
        return title_of(self.defense, self.label, self.model)

    @property
    def method(self) -> str:
        """Its title without parameters. Rows that differ in this are different defenses."""
        return title_of(self.defense, self.defense, self.model)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def commonest_model(rows: Iterable[Series]) -> str:
    """The base model of most rows. Of equals, the plainest."""
    uses = Counter(series.model for series in rows)
    return min(uses, key=lambda model: (-uses[model], len(model), model))


def with_grids(rows: list[Row]) -> list[Row]:
    """`rows` with each `grid` as numbers. Where a table does not give it, it is the ε of the job's rows.

    A defense that has an `auto` parameter and reports no choice may have learned for its grid, as `voronoi` does.
    The grid then stands as what it chose, so that two grids never pass for one classifier.
    """
    jobs = grouped(rows, lambda row: row["record"])
    grids = {record: tuple(sorted({row["eps"] for row in own})) for record, own in jobs.items()}

    def completed(row: Row) -> Row:
        grid = tuple(map(float, row["grid"].split("+"))) if row.get("grid") else grids[row["record"]]
        untold = not row["chosen"] and "=auto," in row["params"] + ","
        chosen = "left at auto for ε = " + ",".join(f"{eps:g}" for eps in grid) if untold else row["chosen"]
        return row | {"grid": grid, "chosen": chosen}

    return list(map(completed, rows))


def split(rows: list[Row]) -> dict[Series, list[Row]]:
    """One contest's rows, from `with_grids`, by series."""
    found = {}
    named = ("defense", "params", "model", "verifier", "adversary_version")
    for (defense, params, model, verifier, version), own in grouped(rows, lambda r: tuple(r[n] for n in named)).items():
        for part in _tunings(own):
            label = min((row["label"] for row in part), key=lambda label: (len(label), label))
            chosen = tuple(sorted({(row["seed"], row["chosen"]) for row in part if row["chosen"]}))
            found[Series(defense, params, model, verifier, version, label, part[0]["grid"], chosen)] = part
    namesakes = grouped(found, lambda series: (series.label, series.model))
    return {replace(s, tags=_tags(s, namesakes[s.label, s.model])): found[s] for s in sorted(found)}


def _tunings(rows: list[Row]) -> list[list[Row]]:
    """Seeds of one grid belong together whatever each chose. Two grids do only if they chose alike."""
    choices = grouped(sorted({(row["grid"], row["seed"], row["chosen"]) for row in rows}), lambda job: job[:2])
    turn = {job: number for jobs in choices.values() for number, job in enumerate(jobs)}
    batches = grouped(rows, lambda row: (row["grid"], turn[row["grid"], row["seed"], row["chosen"]]))
    parts: list[list[Row]] = []
    for _, batch in sorted(batches.items()):
        if home := next((part for part in parts if _chose_alike(part, batch)), None):
            home += batch
        else:
            parts.append(batch)
    return parts


def _chose_alike(some: list[Row], others: list[Row]) -> bool:
    a, b = ({row["seed"]: row["chosen"] for row in rows} for rows in (some, others))
    shared = a.keys() & b.keys()
    return all(a[seed] == b[seed] for seed in shared) if shared else set(a.values()) == set(b.values())


def _tags(series: Series, namesakes: Sequence[Series]) -> tuple[str, ...]:
    tags = [] if series.verifier == default_name("verifier") else [f"verifier {series.verifier}"]
    rivals = [other for other in namesakes if other != series and other.verifier == series.verifier]
    marks: list[Callable[[Series], str]] = [
        lambda s: f"adversary {s.version or 'unversioned'}",
        lambda s: "tuned for ε = " + ", ".join(f"{eps:g}" for eps in s.grid) if s.chosen else "untuned",
        lambda s: s.params,
        lambda s: "; ".join(dict.fromkeys(values for _, values in s.chosen)),
    ]
    for mark in marks:
        if any(mark(other) != mark(series) for other in rivals):
            tags.append(mark(series))
            rivals = [other for other in rivals if mark(other) == mark(series)]
    return tuple(filter(None, tags))
