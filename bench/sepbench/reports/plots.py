"""Adversarial risk against ε, and against the cost of a query."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sepbench.reports import style, wording
from sepbench.reports.panels import caption, name_panel, panels
from sepbench.reports.standings import Board, Contest, Entry, grouped

_FLOOR_AREA: dict[str, Any] = {"facecolor": "#d4d4d4", "edgecolor": style.FLOOR, "linewidth": 0.6}
_CLOSED_FORM: dict[str, Any] = {"color": style.FLOOR, "linestyle": ":", "linewidth": 1.2}
_FILLS = ("full", "none", "left", "bottom", "right", "top")


def risk_plot(contest: Contest) -> bytes:
    """A panel for each defense and a line for each base model, with its bracket as a band above the floor."""
    rows = [(board.eps, entry) for board in contest.boards for entry in board.entries]
    by_defense = sorted(grouped(rows, lambda row: (row[1].defense, row[1].params)).items())
    models = sorted({entry.model for _, entry in rows})
    # Later markers are smaller, so that lines which coincide can all be seen.
    looks = {model: style.series(i, markersize=max(3, 6.5 - 2 * i)) for i, model in enumerate(models)}
    keys: list[Any] = [Line2D([], [], label=caption(model), **look) for model, look in looks.items()]
    keys += [
        Patch(color=style.COLOURS[0], alpha=0.25, linewidth=0, label="up to the certified bound"),
        Line2D([], [], color="black", marker="o", fillstyle="none", linestyle="", label="hollow: unproven"),
        Patch(label="floor Ŝ(2ε)", **_FLOOR_AREA),
    ]
    if any(not math.isnan(board.closed_form) for board in contest.boards):
        keys.append(Line2D([], [], label="closed form S(2ε)", **_CLOSED_FORM))
    title, top = f"{contest.dataset}: {wording.threat(contest)}", _top(contest.boards)
    with style.styled():
        figure, axes = panels(len(by_defense), title, keys, labels=("ε", "adversarial risk (%)"), height=1.6)
        for ax, (_, own) in zip(axes, by_defense, strict=True):
            name_panel(ax, own[0][1].label)
            _floor(ax, contest.boards)
            for model, curve in sorted(grouped(own, lambda row: row[1].model).items()):
                _curve(ax, curve, looks[model])
            reach = contest.boards[-1].eps or 1
            ax.set(xlim=(-0.04 * reach, 1.04 * reach), ylim=(-0.04 * top, 1.04 * top), yticks=(0, top / 2, top))
            ax.locator_params("x", nbins=4)
        return style.png(figure)


def _top(boards: Sequence[Board]) -> int:
    """A round percentage above all that is plotted, so that small rates can be told apart."""
    rates = [(entry.proven or entry.attacked).mean for board in boards for entry in board.entries]
    rates += [board.closed_form for board in boards]
    return next((top for top in (10, 20, 30, 50) if not any(100 * rate > top for rate in rates)), 100)


def _spanned(eps: list[float], *curves: list[float]) -> list[list[float]]:
    """Curves to fill between. A single ε gets some width, or its band could not be seen."""
    return [eps, *curves] if len(eps) > 1 else [[0.96 * eps[0], 1.04 * eps[0]], *(2 * curve for curve in curves)]


def _floor(ax: Axes, boards: Sequence[Board]) -> None:
    eps, floor, known = _spanned(
        [b.eps for b in boards], [100 * b.floor for b in boards], [100 * b.closed_form for b in boards]
    )
    ax.fill_between(eps, floor, **_FLOOR_AREA)
    ax.plot(eps, known, **_CLOSED_FORM)


def _curve(ax: Axes, curve: list[tuple[float, Entry]], look: dict[str, Any]) -> None:
    eps, attacked = [eps for eps, _ in curve], [100 * entry.attacked.mean for _, entry in curve]
    proven = [100 * entry.proven.mean if entry.proven else math.nan for _, entry in curve]
    ax.plot(eps, attacked, fillstyle="none" if any(map(math.isnan, proven)) else "full", **look)
    span, lower, upper = _spanned(eps, attacked, proven)
    ax.fill_between(span, lower, upper, color=look["color"], alpha=0.2, linewidth=0)
    ax.plot(span, upper, color=look["color"], linestyle=look["linestyle"], linewidth=0.6)


def cost_plot(contests: Sequence[Contest]) -> bytes:
    """A panel for each contest at its headline ε. The marker tells the defense, and its filling the base model."""
    entries = [entry for contest in contests for entry in contest.headline.entries]
    labels, models = sorted({entry.label for entry in entries}), sorted({entry.model for entry in entries})
    looks = {label: style.series(i, linestyle="", markersize=6.5) for i, label in enumerate(labels)}
    fills: dict[str, Any] = {model: _FILLS[i % len(_FILLS)] for i, model in enumerate(models)}
    keys: list[Any] = [Line2D([], [], label=caption(label), **look) for label, look in looks.items()]
    keys += [
        Line2D([], [], color=style.FLOOR, marker="o", linestyle="", fillstyle=fill, label=caption(f"on {model}"))
        for model, fill in fills.items()
    ]
    keys += [
        Line2D([], [], color=style.FLOOR, marker="|", markersize=10, linestyle="", label="up to the certified bound"),
        Line2D([], [], color=style.FLOOR, linestyle=":", label="dotted: unproven"),
        Patch(label="floor Ŝ(2ε)", **_FLOOR_AREA),
    ]
    ticks = _log_ticks([entry.query_us for entry in entries if entry.query_us > 0] or [1.0])
    with style.styled():
        names = ("µs per query, warm and batched", "adversarial risk (%)")
        title = f"{contests[0].dataset}: robustness against query cost"
        figure, axes = panels(len(contests), title, keys, labels=names, columns=3, height=2.7)
        for ax, contest in zip(axes, contests, strict=True):
            board = contest.headline
            ax.set_title(caption(f"{wording.threat(contest)}, ε = {board.eps:g}"), fontsize=8, pad=3)
            ax.set(xscale="log", xlim=(ticks[0], ticks[-1]), ylim=(-4, 104))
            style.plain_log_ticks(ax.xaxis)
            ax.minorticks_off()
            ax.set_xticks(ticks[:-1])
            ax.axhspan(0, 100 * board.floor, **_FLOOR_AREA)
            for entry in board.entries:
                look, low = looks[entry.label], 100 * entry.attacked.mean
                high, dash = (100 * entry.proven.mean, "-") if entry.proven else (100, ":")
                ax.plot([entry.query_us] * 2, [low, high], color=look["color"], linestyle=dash, linewidth=0.7)
                ax.plot(entry.query_us, low, fillstyle=fills[entry.model], zorder=3, **look)
        return style.png(figure)


def _log_ticks(values: list[float]) -> list[float]:
    """Round numbers from a power of ten below `values` to one above them."""
    low, high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
    steps = (1, 2, 5) if high - low <= 2 else (1,)
    return [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]
