"""The competition's plot: how many instances are decided within each time."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sepbench.proving.lists import DECIDED, Row
from sepbench.reports.figures.style import plain_log_ticks, png, series, styled


def cactus(rows: Sequence[Row]) -> bytes:
    with styled():
        figure = Figure(figsize=(5.6, 3.6))
        axes, limit = figure.subplots(), max(row.limit for row in rows)
        for number, (name, words) in enumerate({"decided": DECIDED, "unsat": ("unsat",), "sat": ("sat",)}.items()):
            times = sorted(max(row.seconds, 0.01) for row in rows if row.answer in words)
            axes.plot(range(1, len(times) + 1), times, label=f"{name}: {len(times)}", **series(number, markersize=3))
        axes.axhline(limit, color="#555555", linewidth=1, label=f"limit: {limit:g} s")
        least = min(max(row.seconds, 0.01) for row in rows)
        axes.set(xlim=(0, len(rows) * 1.02), yscale="log", ylim=(min(least, limit / 10) / 2, limit * 1.5))
        axes.set(xlabel=f"instances, of {len(rows)}", ylabel="seconds for each")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        plain_log_ticks(axes.yaxis)
        figure.legend(loc="outside upper center", ncols=4)
        return png(figure)
