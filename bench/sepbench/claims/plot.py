"""Draws an experiment's panels: measurements as markers with their intervals, theory as solid lines."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from sepbench.claims.evidence import Measurement
from sepbench.claims.experiment import Finding, Panel
from sepbench.reports.figures import style


def plot(finding: Finding) -> bytes:
    """A PNG file."""
    panels = finding.experiment.panels
    columns = 3 if len(panels) == 3 else 2
    lines = math.ceil(len(panels) / columns)
    names = list(dict.fromkeys(row.series for row in finding.measurements))
    with style.styled():
        figure = Figure(figsize=(9, 3.9 * lines))
        for axes, panel in zip(figure.subplots(lines, columns, squeeze=False).flat, panels, strict=True):
            _draw(axes, panel, [row for row in finding.measurements if row.panel == panel.title], names)
        return style.png(figure)


def _draw(axes: Axes, panel: Panel, rows: Sequence[Measurement], names: list[str]) -> None:
    axes.set(title=panel.title, xlabel=panel.x, ylabel=panel.y)
    groups = {name: own for name in names if (own := [row for row in rows if row.series == name])}
    # A logarithmic axis has no place for 0, so a rate of 0 sits on its lower edge.
    bottom = min((row.estimate.value for row in rows if row.estimate.value > 0), default=1) / 2.5 if panel.log_y else 0
    for name, own in groups.items():
        look = style.series(names.index(name))
        look.update(linestyle=":", linewidth=1, markerfacecolor="none", markersize=5.5)
        x, y = [row.x for row in own], [max(bottom, row.estimate.value) for row in own]
        zeros = ", 0 on the edge" if panel.log_y and bottom in y else ""
        axes.plot(x, y, label=name + zeros, clip_on=False, zorder=3, **look)
        low, high = ([max(bottom, getattr(row.estimate, end)) for row in own] for end in ("low", "high"))
        axes.vlines(x, low, high, color=look["color"], linewidth=1)
    _draw_theory(axes, panel, groups, names)
    for is_log, axis, scale in ((panel.log_x, axes.xaxis, axes.set_xscale), (panel.log_y, axes.yaxis, axes.set_yscale)):
        if is_log:
            scale("log")
            first, last = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 3) if last / first < 500 else (1,)))
            style.plain_log_ticks(axis)
    if not panel.log_x and all(isinstance(row.x, int) for row in rows):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_ylim(bottom=bottom)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, columnspacing=1)


def _draw_theory(axes: Axes, panel: Panel, groups: dict[str, list[Measurement]], names: list[str]) -> None:
    """One grey line if the series share their theory; otherwise one for each, marked like its series."""
    known = {name: [(row.x, row.theory) for row in own if not math.isnan(row.theory)] for name, own in groups.items()}
    together = sorted({point for points in known.values() for point in points})
    if not together:
        return
    if len({x for x, _ in together}) == len(together):
        axes.plot(*zip(*together, strict=True), color=style.FLOOR, label=panel.theory)
        return
    axes.plot([], [], color=style.FLOOR, label=panel.theory)
    for name, points in known.items():
        if points:
            look = style.series(names.index(name))
            look.update(linestyle="-", linewidth=1.1, markersize=3)
            axes.plot(*zip(*points, strict=True), **look)
