"""Adversarial risk against ε, and against the cost of a query."""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike, NDArray

from sepbench.reports.figures import style
from sepbench.reports.figures.panels import caption, name_panel, panels
from sepbench.reports.standings.boards import Contest, Entry
from sepbench.reports.standings.curves import curve, is_whole, leaders, reach
from sepbench.reports.standings.series import Series, grouped
from sepbench.reports.text import notes, wording
from sepbench.reports.text.wording import Display

_FLOOR_AREA: dict[str, Any] = {"facecolor": "#d4d4d4", "edgecolor": style.FLOOR, "linewidth": 0.6}
_CLOSED_FORM: dict[str, Any] = {"color": "black", "linestyle": "", "marker": "x", "markeredgewidth": 0.8, "zorder": 3}
_FILLS = ("full", "none", "left", "bottom", "right", "top")
_MARGIN = 0.04


def risk_plot(contest: Contest, display: Display) -> bytes:
    """A panel for each defense and a line for each base model, with its bracket as a band above the floor."""
    by_defense = grouped(sorted(contest.series), lambda series: (series.method, series.params, series.tags))
    models = sorted({series.model for series in contest.series})
    # Later markers are smaller, so that lines which coincide can all be seen.
    looks = {model: style.series(i, markersize=max(3, 6.5 - 2 * i)) for i, model in enumerate(models)}
    keys: list[Any] = [Line2D([], [], label=caption(display.name(model)), **look) for model, look in looks.items()]
    keys += _keys(contest, list(contest.series), display)
    with style.styled():
        labels = ("ε", f"{display.term('attacked')} (%)")
        figure, axes = panels(len(by_defense), _title(contest, display), keys, labels=labels, height=1.6)
        for ax, ((*_, tags), own) in zip(axes, by_defense.items(), strict=True):
            remarks = notes.remarks(contest, [entry for series in own for entry in contest.series[series].values()])
            name_panel(ax, display.name(own[0].title), *filter(None, ["; ".join(tags) + remarks]))
            _frame(ax, contest, list(contest.series), display)
            for series in own:
                _curve(ax, contest.series[series], looks[series.model], display)
            ax.locator_params("x", nbins=4)
            ax.xaxis.set_major_formatter("{x:g}")
            ax.locator_params("y", nbins=3)
        return style.png(figure)


def paper_figure(
    contest: Contest, display: Display, newcomers: Collection[str] = (), kinds: Sequence[str] = ("pdf", "svg")
) -> dict[str, bytes]:
    """The leading defenses on one pair of axes, as wide as a paper's text. By file format."""
    shown, keys = leaders(contest, newcomers), []
    with style.styled():
        figure = Figure(dpi=170)
        ax = figure.add_subplot(xlabel=f"ε ({wording.norm_symbol(contest.norm)})")
        ax.set(ylabel=f"{display.term('attacked')} (%)")
        figure.suptitle(caption(f"{display.name(contest.dataset)}: {wording.threat(contest, [contest])}", 70), size=9)
        ax.set_title(textwrap.fill(caption(contest.declared, 280), 95), fontsize=7)
        _frame(ax, contest, shown, display)
        for i, series in enumerate(shown):
            _curve(ax, contest.series[series], style.series(i), display)
            remarks = notes.remarks(contest, contest.series[series].values())
            name = caption(wording.text(display.who(series)), 80) + remarks
            keys.append(Line2D([], [], label=name, fillstyle=_fill(contest.series[series]), **style.series(i)))
        handles = [*keys, *_keys(contest, shown, display)]
        across = 2 if max(len(str(key.get_label())) for key in keys) <= 42 else 1
        figure.legend(handles=handles, loc="outside lower center", ncols=across, handlelength=2.8, fontsize=7.5)
        figure.set_size_inches(5.5, 3.4 + 0.16 * math.ceil(len(handles) / across))
        return {kind: style.saved(figure, kind) for kind in kinds}


def _title(contest: Contest, display: Display) -> str:
    return f"{display.name(contest.dataset)}: {wording.threat(contest)}"


def _fill(by_eps: Mapping[float, Entry]) -> Literal["full", "none"]:
    return "full" if all(entry.proven for entry in by_eps.values()) else "none"


def _keys(contest: Contest, shown: Sequence[Series], display: Display) -> list[Any]:
    entries = [entry for series in shown for entry in contest.series[series].values()]
    symbol = ("1 − " if display.accuracy else "") + wording.floor_symbol(contest)
    whole = all(is_whole(contest.series[series]) for series in shown)
    band = f"band: to the {display.term('certified')}" + ("" if whole else " at the marks")
    keys = [
        (Patch(color=style.COLOURS[0], alpha=0.25, linewidth=0, label=band), any(entry.bound for entry in entries)),
        (
            Line2D([], [], color="black", marker="o", fillstyle="none", linestyle="", label="hollow: unproven"),
            not all(entry.proven for entry in entries),
        ),
        (Patch(label=f"{display.term('floor')} {symbol}", **_FLOOR_AREA), True),
        (Line2D([], [], label="its closed form", **_CLOSED_FORM), any(b.closed_form >= 0 for b in contest.boards)),
    ]
    return [key for key, needed in keys if needed]


def _percent(risks: ArrayLike, display: Display) -> NDArray[np.float64]:
    shares = np.asarray(risks, dtype=np.float64)
    return 100 * (1 - shares if display.accuracy else shares)


def _frame(ax: Axes, contest: Contest, shown: Sequence[Series], display: Display) -> None:
    """The floor, and limits that hold the rows `shown`.

    The floor and its closed form are known at the grid alone, and a chord could cross whole curves. So under those
    each floor holds until the next, and the closed form has marks without a line.
    """
    boards, own = contest.boards, [contest.series[series] for series in shown]
    end = max(boards[-1].eps, *map(reach, own)) or 1
    eps, floors = [board.eps for board in boards], [board.floor for board in boards]
    floor = _percent([*floors, floors[-1]], display)
    whole = any(map(is_whole, own))
    span = [*eps, (1 + _MARGIN) * end]
    ax.fill_between(span, floor, _percent(0, display), step="post" if whole else None, **_FLOOR_AREA)
    ax.plot(eps, _percent([board.closed_form for board in boards], display), **_CLOSED_FORM)
    rates = [risk for line in map(curve, own) for risk in (*line.attacked, *line.proven)]
    rates += [board.closed_form for board in boards]
    ax.set(xlim=(-_MARGIN * end, (1 + _MARGIN) * end), ylim=_limits(rates, display))


def _limits(risks: Sequence[float], display: Display) -> list[float]:
    top = next((top for top in (0.1, 0.2, 0.3, 0.5) if not any(risk > top for risk in risks)), 1)
    return sorted(_percent([-_MARGIN * top, (1 + _MARGIN) * top], display).tolist())


def _spanned(eps: list[float]) -> list[float]:
    """A single ε gets some width, or its band could not be seen."""
    return eps if eps[1:] else [(1 - _MARGIN) * eps[0], (1 + _MARGIN) * eps[0]]


def _curve(ax: Axes, by_eps: Mapping[float, Entry], look: dict[str, Any], display: Display) -> None:
    line = curve(by_eps)
    attacked, proven, span = _percent(line.attacked, display), _percent(line.proven, display), _spanned(line.eps)
    ax.plot(line.eps, attacked, markevery=line.measured, fillstyle=_fill(by_eps), **look)
    attacked, proven = np.resize(attacked, len(span)), np.resize(proven, len(span))
    ax.fill_between(span, attacked, proven, color=look["color"], alpha=0.2, linewidth=0)
    ax.plot(span, proven, color=look["color"], linestyle=look["linestyle"], linewidth=0.6)


def cost_plot(contests: Sequence[Contest], display: Display) -> bytes:
    """A panel for each contest at its headline ε. The marker tells the defense, and its filling the base model."""
    entries = {
        entry: caption(wording.text(display.defense(entry.series))) + notes.remarks(contest, [entry])
        for contest in contests
        for entry in contest.headline.entries
    }
    labels, models = sorted(set(entries.values())), sorted({entry.series.model for entry in entries})
    looks = {name: style.series(i, linestyle="", markersize=6.5) for i, name in enumerate(labels)}
    fills: dict[str, Any] = {model: _FILLS[i % len(_FILLS)] for i, model in enumerate(models)}
    grey: dict[str, Any] = {"color": style.FLOOR, "linestyle": ""}
    keys: list[Any] = [Line2D([], [], label=name, **look) for name, look in looks.items()]
    keys += [
        *(
            Line2D([], [], marker="o", fillstyle=fills[m], label=caption(f"on {display.name(m)}"), **grey)
            for m in models
        ),
        Line2D([], [], marker="|", markersize=10, label=f"to the {display.term('certified')}", **grey),
        *[Line2D([], [], color=style.FLOOR, linestyle=":", label="unproven")] * any(not e.proven for e in entries),
        Patch(label=display.term("floor"), **_FLOOR_AREA),
    ]
    limits = _limits([(entry.bound or entry.attacked).mean for entry in entries], display)
    ticks = _log_ticks([entry.query_us for entry in entries if entry.query_us > 0] or [1.0])
    with style.styled():
        names = ("µs per query, warm and batched", f"{display.term('attacked')} (%)")
        title = f"{display.name(contests[0].dataset)}: robustness against query cost"
        figure, axes = panels(len(contests), title, keys, labels=names, columns=3, height=2.7)
        for ax, contest in zip(axes, contests, strict=True):
            board = contest.headline
            ax.set_title(caption(f"{wording.threat(contest)}, ε = {board.eps:g}", 56), fontsize=8, pad=3)
            ax.set(xscale="log", xlim=(ticks[0], ticks[-1]), ylim=limits)
            style.plain_log_ticks(ax.xaxis)
            ax.minorticks_off()
            ax.set_xticks(ticks[:-1])
            ax.axhspan(*sorted(_percent([0, board.floor], display)), **_FLOOR_AREA)
            for entry in board.entries:
                look, dash = looks[entries[entry]], "-" if entry.proven else ":"
                ends = _percent([entry.attacked.mean, entry.bound.mean if entry.bound else 1], display)
                ax.plot([entry.query_us] * 2, ends, color=look["color"], linestyle=dash, linewidth=0.7)
                ax.plot(entry.query_us, ends[0], fillstyle=fills[entry.series.model], zorder=3, **look)
        return style.png(figure)


def _log_ticks(values: list[float]) -> list[float]:
    """Round numbers from a power of ten below `values` to one above them."""
    low, high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
    steps = (1, 2, 5) if high - low <= 2 else (1,)
    return [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]
