"""A grid of small plots under one title and over one legend."""

import math
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sepbench.host.plain import plain

_WIDTH = 8.4
_LEGEND_CHARACTERS = 140


def caption(text: str, room: int = 44) -> str:
    """A name on one line of at most `room` characters, shortened in the middle."""
    text = plain(text)
    text = text if len(text) <= room else f"{text[: room // 2]}…{text[1 - room // 2 :]}"
    # A legend drops any label that starts with an underscore.
    return f" {text}" if text.startswith("_") else text


def name_panel(ax: Axes, *lines: str) -> None:
    """Title a panel, in type small enough for a quarter of the figure's width."""
    captions = [caption(line) for line in lines]
    ax.set_title("\n".join(captions), fontsize=min(8, 240 / max(1, *map(len, captions))), pad=3)


def panels(
    count: int,
    title: str,
    keys: Sequence[Artist],
    *,
    labels: tuple[str, str] | None = None,
    columns: int = 4,
    height: float = 1.3,
) -> tuple[Figure, list[Axes]]:
    """`count` axes, each `height` inches tall, with ticks on the outer ones if the axes have `labels`.

    Margins are fixed in inches: solving for them would take longer than drawing the plot.
    """
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    across = min(4, _LEGEND_CHARACTERS // (8 + max(len(str(key.get_label())) for key in keys)))
    legend = 0.12 + 0.18 * math.ceil(len(keys) / across)
    top, gap = 0.65, 0.38
    bottom, left = (legend + 0.45, 0.62) if labels else (legend + 0.05, 0.1)
    tall = top + rows * height + (rows - 1) * gap + bottom
    figure = Figure(figsize=(_WIDTH, tall))
    figure.set_layout_engine("none")
    margins = {"left": left / _WIDTH, "right": 1 - 0.1 / _WIDTH, "top": 1 - top / tall, "bottom": bottom / tall}
    grid = figure.add_gridspec(rows, columns, hspace=gap / height, wspace=0.08, **margins)
    axes = [figure.add_subplot(grid[i]) for i in range(count)]
    for i, ax in enumerate(axes):
        ax.tick_params(labelleft=i % columns == 0, labelbottom=i + columns >= count, labelsize=8)
    figure.suptitle(caption(title, 100), y=1 - 0.08 / tall)
    figure.legend(handles=keys, loc="lower center", ncols=across, borderaxespad=0.2, handlelength=2.8)
    if labels:
        figure.supxlabel(labels[0], x=(1 + left / _WIDTH) / 2, y=(legend + 0.04) / tall)
        figure.supylabel(labels[1], x=0.01, y=(bottom + tall - top) / 2 / tall)
    return figure, axes
