"""What a reader must be told beside the numbers. Every format takes its notes from here."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from sepbench.host.plain import shortened
from sepbench.reports.standings.boards import Board, Contest, Entry, kind_of
from sepbench.reports.standings.contests import is_strong
from sepbench.reports.standings.series import Row, grouped
from sepbench.reports.text import wording
from sepbench.reports.text.wording import Display, Name, Phrase, Quoted
from sepbench.results.flags import MEANINGS, MOST_ALPHA

OBLIVIOUS = (
    "This adversary never sees the defense's random bits, which are redrawn every k queries. It is a weaker threat "
    "model, ranked on its own, and the floor holds in expectation only. Nothing here is certified, so nothing wins."
)
REJECTION = (
    "A defense may reject a changed input here. A point is lost if it is misclassified or rejected as it is, or if "
    "some input within ε is accepted with a wrong label. These rows are ranked on their own, and their floor is Ŝ(ε)."
)
NAMED_ATTACKS = "Only the named attacks ran here, so these figures may flatter a defense."
ASIDE = "This table measures those attacks, and has no winner: see the strong adversary's."
NO_ATTACK = "No attack ran here, so only the certificates say how robust a row is."
BOLD = "Bold marks a winner: it has rank 1, and is proved clearly better than a constant answer."
_INVERSION = (
    "A rank counts the rows that are clearly better. A row that loses the same points as another and a few more is "
    "clearly behind it, while one that loses different points may not be."
)
_MEASURES = {"1": "the sum of the changes", "2": "the Euclidean distance", "inf": "the largest change of a feature"}
CLAIMED = "Its certificate is only claimed, by code that is not sepbench's, so it has no rank and cannot win."
VERSIONS = "These rows met different versions of the adversary, so each version has its own ranks by attack."

RULES = (
    "Rows are ranked together only on the same test points, under the same threat model, ε and adversary.",
    "A row ranks by its certificate, which no weak attack can improve. It has no rank if the certificate is missing, "
    "flagged, or only claimed by code that is not sepbench's.",
    "A rank is one more than the number of rows that are clearly better, by a paired test at the 5% level with Holm's "
    "correction. An = marks a shared rank.",
    BOLD,
    "An abstention counts as an error. A probabilistic certificate ranks if it fails with a chance of at most "
    f"{MOST_ALPHA:g} at each point.",
    "Every number comes from running the code, and each row opens to the command that makes it again.",
)

GLOSSARY = {
    "Adversarial example": "An input within ε of a test point that gets a wrong answer. Also called a witness.",
    "Certificate": "A proof that a point has no adversarial example within ε.",
    "Bracket": "The range from what attacks found to what certificates allow. The truth lies inside it.",
    "Robust accuracy": "100% minus the adversarial risk. Certified accuracy is 100% minus the certified risk.",
    "Floor": "The share of test points that any classifier must lose, because points of different classes are within "
    "2ε of each other. Written Ŝ(2ε). The ceiling is 100% minus the floor.",
    "ε": "How far an attacker may move an input, in the norm ℓ1, ℓ2 or ℓ∞.",
    "Contest": "One set of test points, one threat model and one adversary. Rows are ranked within it, at each ε.",
    "Headline": "The one ε of a contest that the table of winners shows.",
    "Strong adversary": "sepbench's default ensemble of attacks.",
}


def how_to_read(display: Display) -> str:
    attacked, certified, floor, better = (display.term(key) for key in ("attacked", "certified", "floor", "better"))
    what = "stay correct under any change" if display.accuracy else "an attacker can turn into errors with a change"
    return (
        f"{attacked.capitalize()} is the share of test points that {what} of size at most ε: {better} is better. "
        f"Its true value lies between the figure from attacks and the {certified}, which is proved. No classifier "
        f"does better than the {floor}. Rows rank by {certified}, so a weak attack never makes a winner."
    )


def ties(every: Iterable[Contest]) -> str:
    """How ties were decided in these contests."""
    entries = [entry for contest in every for entry in contest.entries]
    rates = [
        rate for e in entries for rate, rank in ((e.certified, e.rank), (e.attacked, e.attack_rank)) if rate and rank
    ]
    known = {rate.losses is not None for rate in rates}
    paired = "Rows tie unless a paired test on their points, corrected for the number of rows, tells them apart."
    if known == {False}:
        return "These rows have no per-point results for a paired test, so they tie if their 95% intervals overlap."
    if known == {True, False}:
        return f"{paired} A row without per-point results ties with any whose 95% interval overlaps its own."
    return paired if known else ""


def about_contest(contest: Contest) -> list[str]:
    """What sets this contest apart from the usual one."""
    named = not contest.oblivious and not is_strong(contest.adversary)
    idle = named and all(row["attack_s"] == 0 for entry in contest.entries for row in entry.rows)
    notes = {
        OBLIVIOUS: contest.oblivious,
        REJECTION: contest.rejection,
        NAMED_ATTACKS: named and not idle,
        NO_ATTACK: idle,
        ASIDE: contest.boards[0].aside,
        VERSIONS: any(board.versions[1:] for board in contest.boards),
    }
    return [note for note, holds in notes.items() if holds]


def threat_model(contest: Contest, eps: float | None = None) -> str:
    """In words, to stand above a table. It quotes the user."""
    size = "ε" if eps is None else f"ε = {eps:g}"
    measure = f"the {wording.norm_symbol(contest.norm)} norm ({_MEASURES[contest.norm]})"
    ball = f"An attacker may change each test point by at most {size} in {measure}. Units: {contest.units}."
    return f"{ball} {contest.declared}".strip()


def about_ranks(board: Board, display: Display) -> Phrase:
    """Why a row ranks behind one with a worse mean, if any does."""
    for key, scores in (
        ("certified", [(e, e.proven.mean, e.rank.place) for e in board.entries if e.proven and e.rank]),
        ("attacked", [(e, e.attacked.mean, e.attack_rank.place) for e in board.entries if e.attack_rank]),
    ):
        for (a, mean, place), (b, other_mean, other_place) in itertools.permutations(scores, 2):
            if (
                mean < other_mean
                and place > other_place
                and (key == "certified" or a.series.version == b.series.version)
            ):
                why = f", though its {display.term(key)} is better. {_INVERSION}"
                by = " by attack" * (key == "attacked")
                return [
                    f"At ε = {board.eps:g}, ",
                    *display.who(a.series),
                    f" ranks{by} behind ",
                    *display.who(b.series),
                    why,
                ]
    return ()


def about_board(contest: Contest, board: Board, display: Display) -> str:
    """`Floor Ŝ(2ε) = 2.0%; on all 1,797 labelled points 3.1%.`"""
    symbol = ("1 − " if display.accuracy else "") + wording.floor_symbol(contest)
    floors = {
        f"{display.term('floor').capitalize()} {symbol} =": board.floor,
        f"on all {board.n_all:,} labelled points": board.floor_all,
        "closed form": board.closed_form,
    }
    known = "; ".join(f"{name} {display.rate(value)}" for name, value in floors.items() if not math.isnan(value))
    return f"{known}. {unranked([board])}".strip()


def unranked(boards: Iterable[Board]) -> str:
    radii = ", ".join(f"{board.eps:g}" for board in boards if board.trivial)
    return radii and f"At ε = {radii} no row does better than a constant answer, so none is ranked."


def about_row(contest: Contest, entries: Sequence[Entry]) -> list[str]:
    """Sentences on one series that its cells have no room for. They may quote a plugin."""
    reasons = dict.fromkeys(note for entry in entries if not entry.certified for note in entry.each("proof_note"))
    notes = [f"No certificate: {shortened('; '.join(reasons)).rstrip('.')}."] if reasons else []
    if any(entry.claimed for entry in entries):
        notes.append(CLAIMED)
    if entries[-1].curve and entries[-1].attacked.losses:
        notes.append(_median_radius(entries[-1]))
    if draws := max(entry.draws for entry in entries):
        notes.append(f"Its answers are random, so its rates are mean errors over {draws:,} fresh draws at each point.")
    if (version := entries[0].series.version) != contest.version:
        notes.append(f"Adversary: {wording.version(version)}, where most rows met {wording.version(contest.version)}.")
    return notes


def _median_radius(entry: Entry) -> str:
    lower, upper = (np.median([getattr(seed, end) for seed in entry.brackets]) for end in ("lower", "upper"))
    ends = [f"at least {lower:.4g}"] * bool(entry.proven) + [f"at most {upper:.4g}"] * math.isfinite(upper)
    return f"The median distance to the nearest error is {' and '.join(ends) or 'not known'}."


def remarks(contest: Contest, entries: Collection[Entry]) -> str:
    """What a figure must say after the name of these rows, as in ` (claimed, flagged)`."""
    untagged = (entry.series for entry in entries if not any(t.startswith("adversary ") for t in entry.series.tags))
    versions = sorted({series.version for series in untagged} - {contest.version})
    words = [
        *["claimed"] * any(entry.claimed for entry in entries),
        *["flagged"] * any(entry.doubts for entry in entries),
        *(f"adversary {wording.version(version)}" for version in versions),
    ]
    return f" ({', '.join(words)})" if words else ""


def about_rows(contest: Contest, display: Display) -> list[Phrase]:
    """Each such sentence once, after the rows that it is about."""
    said = [(note, series) for series, own in contest.series.items() for note in about_row(contest, [*own.values()])]
    return [
        [*wording.listed(display.who(series) for _, series in pairs), ". ", Quoted(note)]
        for note, pairs in grouped(said, lambda pair: pair[0]).items()
    ]


def flag_meanings(entries: Iterable[Entry]) -> dict[Name, str]:
    """The kinds of flag that these rows have, each with its sentence."""
    kinds = {kind_of(flag) for entry in entries for flag in entry.flags}
    return {Name(kind): MEANINGS.get(kind, "") for kind in sorted(kinds)}


def failures(skipped: pd.DataFrame) -> str:
    failed = int((skipped["outcome"] == "failed").sum())
    kept = "One with a false certificate keeps its row, without a rank. Others have no row."
    return f"{wording.counted(failed, 'job')} failed. {kept}" if failed else ""


def about_dataset(row: Row) -> str:
    """From any of its rows of results. It quotes the dataset's plugin."""
    facts = f"{wording.counted(row['dimension'], 'dimension')}, {row['classes']} classes. Units of ε: {row['units']}."
    return f"{row['dataset_description']} {facts}"
