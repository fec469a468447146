"""A row's results by class, as cells that any format can lay out."""

import math
from collections.abc import Mapping, Sequence

from sepbench.reports.standings.boards import Entry
from sepbench.reports.standings.comparison import by_class
from sepbench.reports.text.wording import NOTHING, Display

_MOST_CLASSES = 25
_MOST_EPS = 6


def class_name(label: int, names: Sequence[str]) -> str:
    """A class whose name was not stored is numbered, with a mark so that the number is not taken for a label."""
    return names[label] if label < len(names) else f"#{label}"


def class_table(by_eps: Mapping[float, Entry], names: Sequence[str], display: Display) -> tuple[str, list[list[str]]]:
    """A caption, and rows of which the first holds the titles. There are none without per-point results.

    The weakest classes come first.
    """
    radii = list(by_eps)[:: -math.ceil(len(by_eps) / _MOST_EPS)][::-1]
    entries = [by_eps[eps] for eps in radii]
    classes = by_class(entries)
    if not any(entry.attacked.losses for entry in entries):
        return "", []
    order = sorted(classes, key=lambda label: -sum(risk for risk in classes[label][1]["attacked"] if risk > 0))
    rows = [["Class", "Points", display.heading("clean"), *(f"ε = {eps:g}" for eps in radii)]]
    for label in order[:_MOST_CLASSES]:
        count, risks = classes[label]
        brackets = (_bracket(*ends, display) for ends in zip(risks["attacked"], risks["certified"], strict=True))
        rows.append([class_name(label, names), f"{count:,}", display.rate(risks["clean"][0]), *brackets])
    certified = f", and in parentheses the {display.term('certified')}" * any(entry.certified for entry in entries)
    certified += ", as claimed" * any(entry.claimed for entry in entries)
    certified += ", which is not trusted" * any(entry.certified is not None and entry.disqualified for entry in entries)
    weakest = f" These are the weakest {_MOST_CLASSES} of {len(order):,} classes." * (len(order) > _MOST_CLASSES)
    return f"The {display.term('attacked')} by class{certified}.{weakest}", rows


def _bracket(attacked: float, certified: float, display: Display) -> str:
    proved = "" if math.isnan(certified) else f" ({display.rate(certified, '')})"
    return (NOTHING if math.isnan(attacked) else display.rate(attacked)) + proved
