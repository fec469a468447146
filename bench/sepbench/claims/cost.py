"""Appendix C: what a query costs, on the first visit to a cell and after it."""

import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from sepbench.claims.draws import Draw, draws_of
from sepbench.claims.evidence import Check, Measurement, at_most, pick, spread
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.keeping.built import build
from sepbench.plugins.building import load_task

CUBE_DIAMETERS = (0.3, 0.12, 0.05, 0.02)
CARVING_DIAMETERS = (0.8, 0.32, 0.13, 0.05)
DEFENSES = {
    "cube A": ("cube:scheme=A", CUBE_DIAMETERS),
    "cube B": ("cube:scheme=B", CUBE_DIAMETERS),
    "ball-carving A, scan": ("ball-carving:scheme=A,lookup=scan", CARVING_DIAMETERS),
    "ball-carving B, scan": ("ball-carving:scheme=B,lookup=scan", CARVING_DIAMETERS),
    "ball-carving B, tree": ("ball-carving:scheme=B,lookup=tree", CARVING_DIAMETERS),
}
CELLS = 24
"""In each cold batch, whatever the partition, so that a call's fixed cost weighs the same at every size."""
SLACK = 0.25
"""On a power of Q. It admits logarithms and the processor's caches, and not √Q."""

COLD = Panel("First visit to a cell", "cells Q", "µs per query", log_y=True)
WARM = Panel("Later visits", "cells Q", "µs per query", log_y=True)
COLD_CALLS = Panel("Base model, first visit", "cells Q", "evaluations per query", "8·ln(200·Q)")
WARM_CALLS = Panel("Base model, later visits", "cells Q", "evaluations per query", "0")


def measure(effort: float) -> list[Measurement]:
    sizes = f"n={max(100, sized(1000, effort))},train={max(40, sized(4000, effort))},unlabeled={sized(20_000, effort)}"
    task = load_task(f"gaussians:{sizes}")
    base = build(task, model="mlp").setting.base
    rows: list[Measurement] = []
    for series, (spec, diameters) in DEFENSES.items():
        for diameter in diameters:
            rows += _measure(series, f"{spec},diameter={diameter}", task, base, sized(9, effort))
    return rows


def _measure(series: str, spec: str, task: Task, base: Model, count: int) -> Iterator[Measurement]:
    x, cold, warm, cells = task.test.x, [], [], []
    for draw in draws_of(build(task, spec, model=base).classifier, count, spec):
        one_each = x[np.sort(np.unique(draw.cells(x).numpy(), return_index=True)[1])]
        # The appendix counts Scheme A's sorting of the data as preprocessing. Other cells set it off.
        draw(one_each[1::2][:CELLS])
        cold.append(_cost(draw, base, one_each[::2][:CELLS]))
        draw(x)
        warm.append(min(_cost(draw, base, x) for _ in range(3)))
        cells.append(draw.statistics(x[:1])["cells"])
    q = round(float(np.mean(cells)))
    for costs, times, calls, bound in ((cold, COLD, COLD_CALLS, 8 * math.log(200 * q)), (warm, WARM, WARM_CALLS, 0.0)):
        yield Measurement(times.title, series, q, spread([cost[0] for cost in costs]))
        yield Measurement(calls.title, series, q, spread([cost[1] for cost in costs]), bound)


def _cost(draw: Draw, base: Model, x: Tensor) -> tuple[float, float]:
    """Microseconds of processor time, and base-model evaluations, for each query of a batch."""
    before, start = base.evaluations, time.process_time()
    draw(x)
    return 1e6 * (time.process_time() - start) / len(x), (base.evaluations - before) / len(x)


def judge(rows: Sequence[Measurement]) -> list[Check]:
    warm = pick(rows, WARM_CALLS.title)
    most = max(row.estimate.high for row in warm)
    return [
        at_most("A first visit takes O(log Q) evaluations: at most Hoeffding's count.", pick(rows, COLD_CALLS.title)),
        Check("A later visit takes none.", most == 0, f"At most {most:g} a query, in {len(warm)} settings."),
        _grows_at_most("The cube's time hardly depends on Q", rows, "cube", 0),
        _grows_at_most("Ball carving's time is at most linear in Q", rows, "ball-carving", 1),
    ]


def _grows_at_most(statement: str, rows: Sequence[Measurement], family: str, power: float) -> Check:
    """By the slope of log time on log Q. Disturbance only adds time, so each setting counts by its fastest draw."""
    slopes = {}
    for panel, visit in ((COLD, "first"), (WARM, "later")):
        for series in dict.fromkeys(row.series for row in pick(rows, panel.title, family)):
            points = np.log([(row.x, row.estimate.low) for row in pick(rows, panel.title, series)])
            slopes[f"{series}, {visit}"] = float(np.polyfit(points[:, 0], points[:, 1], 1)[0])
    return Check(
        f"{statement}: it grows no faster than Q^{power + SLACK:g}.",
        all(slope <= power + SLACK for slope in slopes.values()),
        "; ".join(f"{name}: Q^{slope:.2f}" for name, slope in slopes.items()) + ".",
    )


EXPERIMENT = Experiment(
    "cost",
    "Appendix C: a query costs O(log Q) evaluations once, and a lookup after that",
    claim="With Q cells, the first query in a cell takes O(log Q) evaluations of the base model, and later ones none. "
    "Finding the cell takes constant time for the cube, and O(Q) for ball carving.",
    method="Batched queries on `gaussians` in the plane with the `mlp` model, in processor time, as Δ shrinks. Q "
    "counts the cubes that hold unlabeled data, or the net's centres. Bars span the draws. Scheme A asks the base "
    "model while it is fitted, not at a query. Scheme B stops early in a cell whose first votes agree. `scan` is the "
    "appendix's linear search, and `tree` this project's own index.",
    panels=(COLD, WARM, COLD_CALLS, WARM_CALLS),
    measure=measure,
    judge=judge,
)
