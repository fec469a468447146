"""How names, numbers and threat models are written, the same in every format."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sepbench.host.plain import plain, shortened
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.ranks import Rate
from sepbench.reports.standings.series import Series

NOTHING = "–"
_LONGEST_THREAT = 50

_TERMS = {
    "clean": ("clean risk", "clean accuracy"),
    "attacked": ("adversarial risk", "robust accuracy"),
    "certified": ("certified risk", "certified accuracy"),
    "floor": ("floor", "ceiling"),
    "better": ("lower", "higher"),
    "arrow": ("↓", "↑"),
}


class Name(str):
    """A spec or a name from a user or a plugin. Formats that have code type use it."""

    __slots__ = ()


class Quoted(str):
    """Prose from a user or a plugin, which must not be read as markup."""

    __slots__ = ()


Phrase: TypeAlias = Sequence[str]
"""Pieces of text to be joined. One that is neither a `Name` nor `Quoted` is sepbench's own, and holds no markup."""


@dataclass(frozen=True)
class Display:
    """What a reader has chosen. Neither choice changes a rank."""

    accuracy: bool = False
    """Whether rates are shown as 1 − risk."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What to call datasets, models and defenses, by their specs."""

    def term(self, key: str) -> str:
        return _TERMS[key][self.accuracy]

    def heading(self, key: str) -> str:
        """`Certified risk ↓`."""
        return f"{self.term(key).replace('adversarial', 'adv.').capitalize()}\xa0{self.term('arrow')}"

    def share(self, risk: float) -> float:
        return 1 - risk if self.accuracy else risk

    def rate(self, risk: float, sign: str = "%") -> str:
        return percent(self.share(risk), sign)

    def interval(self, rate: Rate) -> str:
        return "–".join(f"{100 * end:.1f}" for end in sorted(map(self.share, (rate.low, rate.high))))

    def name(self, spec: str) -> Name:
        return Name(self.names.get(spec, spec))

    def defense(self, series: Series) -> Phrase:
        """Its title, and what tells it from others of that title."""
        return self.name(series.title), *((" (", Quoted("; ".join(series.tags)), ")") if series.tags else ())

    def who(self, series: Series) -> Phrase:
        return *self.defense(series), " on ", self.name(series.model)


def text(phrase: Phrase) -> str:
    return plain("".join(phrase))


def listed(phrases: Iterable[Phrase], between: str = ", ") -> Phrase:
    return [piece for phrase in phrases for piece in (between, *phrase)][1:]


def percent(share: float, sign: str = "%") -> str:
    """A share to one decimal, never rounded onto 0 or 100 from between them."""
    if math.isnan(share):
        return NOTHING
    digits = f"{100 * share:.1f}"
    if digits in ("0.0", "100.0") and 0 < share < 1:
        digits = "<0.1" if share < 0.5 else ">99.9"
    return digits + sign


def figure(value: float) -> str:
    """About three significant digits, without an exponent."""
    if math.isnan(value):
        return NOTHING
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:.{1 if value >= 9.995 else 2}f}"


def size(value: float) -> str:
    """Four significant digits, or all those before the point."""
    return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def version(adversary_version: str) -> str:
    return f"v{adversary_version}" if adversary_version else "no version"


def norm_symbol(norm: str) -> str:
    return "ℓ∞" if norm == "inf" else f"ℓ{norm}"


def floor_symbol(contest: Contest) -> str:
    """Where a defense may reject, two points conflict only within ε of each other."""
    return "Ŝ(ε)" if contest.rejection else "Ŝ(2ε)"


def threat(contest: Contest, every: Sequence[Contest] = ()) -> str:
    """`ℓ2, strong, 500 points`, and what else tells it from the rest of `every`. Alone, it names its declarations."""
    twins = any(
        (c.dataset, c.n) == (contest.dataset, contest.n) and c.points_digest != contest.points_digest for c in every
    )
    rivals = not every or any(c.dataset == contest.dataset and c.declared != contest.declared for c in every)
    rejection = ", rejection allowed" if contest.rejection else ""
    points = counted(contest.n, "point") + (f" ({contest.points_digest[:8]})" if twins else "")
    return f"{norm_symbol(contest.norm)}, {contest.adversary}{rejection}, {points}{declared(contest) * rivals}"


def declared(contest: Contest) -> str:
    """What a title adds for a threat model of the user's own. Where that is cut short, a hash tells it from others."""
    words = plain(contest.declared).removeprefix("Threat model: ").removesuffix(".")
    if len(words) > _LONGEST_THREAT:
        words = f"{shortened(words, _LONGEST_THREAT - 9)} ({hashlib.sha256(ascii(words).encode()).hexdigest()[:6]})"
    return words and f"; {words}"


def row_title(contest: Contest, series: Series, every: Sequence[Contest]) -> str:
    return f"{text(Display().who(series))}, {contest.dataset}: {threat(contest, every)}"
