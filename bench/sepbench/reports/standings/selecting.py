"""Finds the contests and rows that a command names."""

from collections.abc import Iterable, Sequence

from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.geometry import norm_name, parse_norm
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.series import Series


def narrow(every: Sequence[Contest], dataset: str | None, norm: str | None) -> list[Contest]:
    kept = [contest for contest in every if dataset in (None, contest.dataset)]
    if dataset is not None and not kept:
        raise InputError(f"dataset: {dataset!r} has no results. {suggest(dataset, {c.dataset for c in every})}")
    norms = {contest.norm for contest in kept}
    if norm is not None and (norm := norm_name(parse_norm(norm))) not in norms:
        raise InputError(f"norm: {norm} has no results. Choose from: {', '.join(sorted(norms))}.")
    return [contest for contest in kept if norm in (None, contest.norm)]


def matching(name: str, contest: Contest) -> list[Series]:
    """The rows that `name` stands for: parts joined by @, each a defense, a model, a verifier or a tag.

    A defense's bare name stands for all its specs, unless one of them is just that.
    """
    found = list(contest.series)
    for part in [name] if any(name in _names(series) for series in found) else name.split("@"):
        found = [s for s in found if part in _names(s)] or [s for s in found if part == s.defense]
    return found


def require(name: str, every: Sequence[Contest]) -> None:
    if not any(matching(name, contest) for contest in every):
        known = {each for c in every for s in c.series for each in (s.label, s.title, s.model, full_name(s))}
        raise InputError(f"no row is called {name!r}. {suggest(name, known)}")


def full_name(series: Series) -> str:
    return "@".join((series.label, series.model, *series.tags))


def choices(rows: Iterable[Series]) -> str:
    return ", ".join(repr(full_name(series)) for series in rows)


def _names(series: Series) -> tuple[str, ...]:
    return series.label, series.title, series.model, series.verifier, *series.tags
