"""A plot of the features that adversarial examples move: how often, which way, and how far."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from sepbench.reports.figures import style
from sepbench.reports.figures.panels import caption
from sepbench.reports.folders.moves import FeatureMoves
from sepbench.reports.text import wording

_MOST_FEATURES = 20
_MOST_DOTS = 300
_UP, _DOWN = style.COLOURS[1], style.COLOURS[0]


def feature_plot(moves: Sequence[FeatureMoves], title: str) -> bytes:
    """A line for each of the first features. Sizes are in standard deviations, so that columns can be compared."""
    shown = moves[:_MOST_FEATURES]
    lines, count = np.arange(len(shown)), len(shown[0].changes)
    with style.styled():
        figure = Figure(figsize=(8.4, 1.7 + 0.27 * len(shown)))
        more = f"; {len(shown)} of the {len(moves)} features that move" * (len(moves) > len(shown))
        figure.suptitle(
            f"{caption(title, 110)}\nWhat its {count:,} adversarial example{'s' * (count != 1)} change{more}"
        )
        often, far = figure.subplots(1, 2, sharey=True, width_ratios=(2, 3))
        down, up = (100 * np.array([getattr(each, way) for each in shown]) for way in ("down", "up"))
        often.barh(lines, down, 0.65, color=_DOWN, label="lowered")
        often.barh(lines, up, 0.65, left=down, color=_UP, hatch="////", edgecolor="white", linewidth=0, label="raised")
        often.set(xlim=(0, 100), ylim=(len(shown) - 0.4, -0.6), xlabel="examples that move it (%)")
        often.set_yticks(lines, [caption(each.name, 32) for each in shown])
        for line, each in zip(lines, shown, strict=True):
            moved = each.changes[each.changes != 0] / (each.spread or np.nan)
            # Examples come nearest first, so a stride keeps the range of sizes.
            dots = moved[:: -(-len(moved) // _MOST_DOTS)]
            heights = line + 0.5 * (np.arange(len(dots)) * 0.618 % 1 - 0.5)
            far.scatter(dots, heights, 9, np.where(dots > 0, _UP, _DOWN), alpha=0.6, linewidths=0)
        far.axvline(0, color=style.FLOOR, linewidth=0.8)
        far.set(xlabel="each change, in standard deviations of the feature")
        far.tick_params(left=False)
        own = far.secondary_yaxis("right")
        own.set_yticks(lines, [wording.size(float(np.median(each.sizes))) for each in shown])
        own.tick_params(length=0)
        own.spines[:].set_visible(False)
        far.set_title("median size, in its own units", loc="right", x=1.1, fontsize=8)
        for ax in (often, far):
            ax.grid(visible=False, axis="y")
        often.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
        return style.saved(figure, "png")
