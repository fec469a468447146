"""A planar task as each defense sees it: cells, decisions, test points and adversarial examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import NDArray

from sepbench.reports.figures import style
from sepbench.reports.figures.panels import name_panel, panels
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.series import commonest_model
from sepbench.reports.text import wording
from sepbench.results.tables import Picture

# The first two differ in lightness as well as hue.
_CLASS_COLOURS = np.array([to_rgb(style.COLOURS[i]) for i in (0, 4, 2, 3, 1, 5)])
_TINTS = 1 - 0.38 * (1 - _CLASS_COLOURS)
_CLASSES_IN_LEGEND = 4


def planar_plot(contest: Contest, pictures: Mapping[str, Picture], display: wording.Display) -> bytes | None:
    """A panel for each defense on the commonest base model, at the headline ε. None if no row has a picture."""
    board = contest.headline
    entries = [entry for entry in board.entries if entry.record in pictures]
    if not entries:
        return None
    model = commonest_model(entry.series for entry in entries)
    entries = sorted((entry for entry in entries if entry.series.model == model), key=lambda entry: entry.series)
    classes = np.unique(pictures[entries[0].record].y)[:_CLASSES_IN_LEGEND]
    keys: list[Any] = [Patch(color=_TINTS[c % len(_TINTS)], label=f"answers class {c}") for c in classes]
    keys += [
        Patch(facecolor="white", edgecolor=style.FLOOR, label="abstains"),
        Line2D([], [], color=style.FLOOR, linewidth=0.6, label="cell edge, unless too fine"),
        Line2D([], [], color=style.FLOOR, marker="o", markersize=2.5, linestyle="", label="test point"),
        Line2D([], [], color="black", marker="x", linewidth=0.7, label="adversarial example"),
    ]
    title = f"{display.name(contest.dataset)}: {wording.threat(contest)}, ε = {board.eps:g}"
    title += f", seed 0, on {display.name(model)}"
    with style.styled():
        figure, axes = panels(len(entries), title, keys, height=1.85)
        for ax, entry in zip(axes, entries, strict=True):
            name_panel(ax, display.name(entry.series.title), *entry.series.tags[:1])
            _draw(ax, pictures[entry.record], board.eps)
        return style.png(figure)


def _draw(ax: Axes, picture: Picture, eps: float) -> None:
    ax.imshow(_image(picture), extent=picture.extent, origin="lower", interpolation="nearest")
    for label in np.unique(picture.y):
        colour, marker = 0.75 * _CLASS_COLOURS[label % len(_TINTS)], style.MARKERS[label % len(style.MARKERS)]
        ax.plot(*picture.x[picture.y == label].T, color=colour, marker=marker, markersize=1.2, linestyle="")
    counts = picture.witness_eps <= eps
    witnesses, points = picture.witness[counts], picture.x[picture.witness_point[counts]]
    ax.add_collection(LineCollection(list(np.stack([points, witnesses], 1)), colors="black", linewidths=0.5))
    ax.plot(*witnesses.T, color="black", marker="x", markersize=3, markeredgewidth=0.6, linestyle="")
    ax.set(xticks=(), yticks=(), xlim=picture.extent[:2], ylim=picture.extent[2:])
    ax.spines[:].set(visible=True, color=style.FLOOR, linewidth=0.5)


def _image(picture: Picture) -> NDArray[np.float64]:
    """(h, w, 3) colours: a tint for each class, white for abstention, and darker where the cell changes."""
    image: NDArray[np.float64] = np.where(picture.labels[..., None] < 0, 1.0, _TINTS[picture.labels % len(_TINTS)])
    if (cells := picture.cells) is not None:
        edge = (np.diff(cells, axis=0, prepend=cells[:1]) != 0) | (np.diff(cells, axis=1, prepend=cells[:, :1]) != 0)
        # Cells of a few pixels would be all edge, and only darken the picture.
        image[edge] *= 0.8 if edge.mean() < 0.5 else 1
    return image
