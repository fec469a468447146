"""How numbers and threat models are written, the same in every format."""

import math
from collections.abc import Iterable

from sepbench.reports.standings import Board, Contest, Rate
from sepbench.results.flags import MEANINGS

NOTHING = "–"

HOW_TO_READ = (
    "The true adversarial risk lies between what attacks found and what a certificate allows, and no classifier "
    "gets below the floor Ŝ(2ε). Rows rank by the certified bound, so a weak attack never makes a winner. "
    "Ranks with = are ties within the 95% intervals."
)
COLUMN_MEANINGS = {
    "Rank": "By the certified bound: one more than the number of rows whose 95% interval lies wholly below. "
    "An = marks a tie. A row without a trusted certificate has none.",
    "Risk": "Error on clean points. An abstention is an error.",
    "Adv. risk": "Share of points that some attack broke: a lower bound. The mean over seeds, ± their standard "
    "deviation.",
    "95% interval": "Of adv. risk, by Clopper–Pearson: the mean over seeds, widened to hold each seed's value.",
    "Certified": "Share of points not proven correct on the whole ball: an upper bound.",
    "By attack": "Where a row would stand by adv. risk, if no better attack existed. A flagged row has no such rank.",
    "Ratio": "Adv. risk over the floor Ŝ(2ε), which no classifier beats on these points. Absent where Ŝ is 0.",
    "µs/query": "Time per query, warm and batched.",
    "Status": "Exact: the two bounds meet. Bracketed: the truth lies between them. Attack only: no certificate.",
}


def percent(share: float, sign: str = "%") -> str:
    """A share to one decimal, never rounded onto 0 or 100 from between them."""
    if math.isnan(share):
        return NOTHING
    text = f"{100 * share:.1f}"
    if text in ("0.0", "100.0") and 0 < share < 1:
        text = "<0.1" if share < 0.5 else ">99.9"
    return text + sign


def mean(rate: Rate | None, sign: str = "%") -> str:
    return percent(rate.mean, sign) if rate else NOTHING


def mean_and_spread(rate: Rate | None) -> str:
    return f"{mean(rate)} ±{100 * rate.spread:.1f}" if rate and rate.spread >= 0.0005 else mean(rate)


def interval(rate: Rate) -> str:
    return f"{100 * rate.low:.1f}–{100 * rate.high:.1f}"


def figure(value: float) -> str:
    """About three significant digits, without an exponent."""
    if math.isnan(value):
        return NOTHING
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:.{1 if value >= 9.995 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def norm_symbol(norm: str) -> str:
    return "ℓ∞" if norm == "inf" else f"ℓ{norm}"


def threat(contest: Contest) -> str:
    """`ℓ2, strong, 500 points`."""
    return f"{norm_symbol(contest.norm)}, {contest.adversary}, {counted(contest.n, 'point')}"


def floor(board: Board) -> str:
    """`Ŝ(2ε) = 2.0%, closed form 2.3%`."""
    known = "" if math.isnan(board.closed_form) else f", closed form {percent(board.closed_form)}"
    return f"Ŝ(2ε) = {percent(board.floor)}{known}"


def flag_meanings(column: Iterable[str]) -> dict[str, str]:
    """The kinds of flag that occur in a `flags` column, each with its sentence."""
    kinds = {flag.partition(":")[0] for flags in column for flag in flags.split(";") if flag}
    return {kind: MEANINGS.get(kind, "") for kind in sorted(kinds)}
